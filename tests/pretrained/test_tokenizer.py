from pathlib import Path

import transformers

from hgclr_dist.pretrained.tokenizer import Tokenizer


def test_encode_with_long_texts_truncates_like_hugging_face(encoders):
    texts = ["word1 word22 " * 900, "word1" + " " * 5000 + "word2 " * 30, "x" * 900 + " word3", "word1," * 900]
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(encoders["bert"])
    actual = Tokenizer(Path(encoders["bert"]), 12).encode(texts)
    assert actual.to_pylist() == hf_tokenizer(texts, truncation=True, max_length=12).input_ids


def test_tokenizer_after_loading_restores_transformers_verbosity(encoders, caplog):
    with caplog.at_level("INFO", logger="transformers"):
        Tokenizer(Path(encoders["bert"]))
        assert transformers.logging.get_verbosity() == transformers.logging.INFO
