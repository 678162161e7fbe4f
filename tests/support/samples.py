"""Tiny encoders, and a generated corpus in which each label path has its own keyword."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

MODEL_TYPES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
TREE = {"animal": ["cat", "dog", "other"], "plant": ["oak", "rose", "other"], "stone": []}
PATHS = [(parent, leaf) for parent, leaves in TREE.items() for leaf in leaves] + [("stone",)]
MANY_PATHS = [(f"top{index // 2}", f"leaf{index}") for index in range(20)]
FILLER_WORDS = [f"word{index}" for index in range(40)]
KEYWORDS = [f"key{index}" for index in range(20)]
LABEL_NAMES = sorted({name for path in PATHS + MANY_PATHS for name in path})
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLER_WORDS, *KEYWORDS, *LABEL_NAMES]


def write_tokenizer(directory, vocabulary):
    token_ids = {word: index for index, word in enumerate(vocabulary)}
    backend = Tokenizer(models.WordLevel(token_ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    special_tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(directory)


def write_encoder(directory, model_type, vocabulary=VOCABULARY, **config_overrides):
    """Write a tokenizer and an encoder with seeded random weights."""
    write_tokenizer(directory, vocabulary)
    fields = {
        "vocab_size": len(vocabulary),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 80,
        "pad_token_id": 0,
        "initializer_range": 0.08,
    }
    fields["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 96
    if model_type == "modernbert":
        fields |= {"local_attention": 8, "num_hidden_layers": 3}
        fields |= {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **fields | config_overrides)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return directory


def generate_documents(document_count, seed=0, max_path_count=1, label_paths=PATHS):
    rng = random.Random(seed)
    for index in range(document_count):
        paths = rng.sample(label_paths, rng.randint(1, max_path_count))
        words = rng.choices(FILLER_WORDS, k=rng.randint(2, 14))
        words += [KEYWORDS[label_paths.index(path)] for path in paths * 2]
        rng.shuffle(words)
        yield {"id": f"{seed}-{index}", "text": " ".join(words), "labels": [" > ".join(path) for path in paths]}


def write_json_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_corpus(directory, split_sizes=(200, 41, 50), **document_options):
    for seed, (split, size) in enumerate(zip(("train", "dev", "test"), split_sizes, strict=True)):
        write_json_lines(directory / f"{split}.jsonl", generate_documents(size, seed, **document_options))
    return directory


def read_records(run_directory, key="loss"):
    """Return the records of a run's metrics.jsonl that have `key`."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]
