"""Tokenizes batches of texts into Arrow arrays."""

import array
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from hgclr_dist.errors import UserError
from hgclr_dist.pretrained.download import read_model_config, silence_transformers

DEFAULT_MAX_TOKENS = 512
CHARACTERS_PER_TOKEN = 8  # An upper estimate: English has about five.
FINGERPRINT_TEXTS = ["Ab", " é", "É.", "中文", "a-1", "\n ß", "ﬁ", "it's", "unaffable"]


def _truncate_at_word(text: str, max_characters: int) -> str:
    if len(text) <= max_characters:
        return text
    space_index = text.rfind(" ", max_characters // 2, max_characters)
    return text[: max_characters if space_index < 0 else space_index].rstrip()


def _get_position_limit(directory: Path) -> int:
    config = read_model_config(directory)
    limit = config.get("max_position_embeddings", DEFAULT_MAX_TOKENS)
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert"):
        limit -= config.get("pad_token_id", 1) + 1
    return limit


class Tokenizer:
    """An encoder's tokenizer. A truncated text keeps its closing special token."""

    def __init__(self, directory: Path, max_tokens: int | None = None) -> None:
        import transformers

        try:
            with silence_transformers():
                self.hf_tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load a tokenizer from {directory}: {error}") from None
        if len(self.hf_tokenizer) <= len(self.hf_tokenizer.all_special_ids):
            raise UserError(f"{directory} has no tokenizer files. Save the tokenizer beside the encoder.")
        limit = _get_position_limit(directory)
        if max_tokens and max_tokens > limit:
            raise UserError(f"This encoder reads at most {limit} tokens. Lower --model.max-tokens from {max_tokens}.")
        self.max_tokens: int = max_tokens or min(limit, DEFAULT_MAX_TOKENS)
        self.hf_tokenizer.model_max_length = self.max_tokens
        self._backend = self.hf_tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.enable_truncation(self.max_tokens)

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> pa.ListArray:
        """Return the int32 token ids of each text."""
        max_characters = CHARACTERS_PER_TOKEN * self.max_tokens
        rows = self._encode_prefixes(texts, max_characters, add_special_tokens=add_special_tokens)
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        token_ids = array.array("I")  # This converts lists three times as fast as NumPy or Arrow.
        for row in rows:
            token_ids.fromlist(row)
        return pa.ListArray.from_arrays(offsets, np.frombuffer(token_ids, np.int32))

    def _encode_prefixes(
        self, texts: Sequence[str], max_characters: int, *, add_special_tokens: bool
    ) -> list[list[int]]:
        """Tokenize only a prefix of each text, because the library truncates after tokenizing all of it."""
        prefixes = [_truncate_at_word(text, max_characters) for text in texts]
        encodings = self._backend.encode_batch_fast(prefixes, add_special_tokens=add_special_tokens)
        rows = [encoding.ids for encoding in encodings]
        retry_indices = [
            index
            for index, text in enumerate(texts)
            if len(text) > max_characters and len(rows[index]) < self.max_tokens
        ]
        if retry_indices:
            retry_texts = [texts[index] for index in retry_indices]
            longer_rows = self._encode_prefixes(retry_texts, 4 * max_characters, add_special_tokens=add_special_tokens)
            for index, row in zip(retry_indices, longer_rows, strict=True):
                rows[index] = row
        return rows

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers with the same vocabulary and normalization, whatever saved them."""
        first_ids = [self._backend.encode(text, add_special_tokens=False).ids[:1] for text in FINGERPRINT_TEXTS]
        content = [sorted(self._backend.get_vocab().items()), first_ids, self._backend.encode("").ids]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()
