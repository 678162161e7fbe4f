"""Converts Arrow tables of tokenized documents to packed tensors, which have no padding."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from hgclr_dist.runtime.ragged import Lengths, compute_position_ids

_DUMMY_SAMPLE = pa.table(
    {"tokens": pa.array([[0, 0]], pa.list_(pa.int32())), "labels": pa.array([[]], pa.list_(pa.int32()))}
)


def _flatten_lists(rows: pa.Array | pa.ChunkedArray) -> tuple[NDArray[np.int32], Lengths]:
    if isinstance(rows, pa.ChunkedArray):
        rows = rows.combine_chunks()
    return rows.flatten().to_numpy(), rows.value_lengths().to_numpy().astype(np.int64)


def pack_sequences(sequences: pa.Array | pa.ChunkedArray, max_tokens: int) -> tuple[Tensor, Lengths]:
    """Concatenate lists of token ids. A sequence that is truncated to `max_tokens` keeps its closing token.

    Returns:
        The int64 token ids, [tokens], and each sequence's length, [sequences].
    """
    input_ids, lengths = _flatten_lists(sequences)
    if lengths.max(initial=0) > max_tokens:
        is_kept = compute_position_ids(lengths) < max_tokens - 1
        is_kept[np.cumsum(lengths) - 1] = True
        input_ids = input_ids[is_kept]
        lengths = np.minimum(lengths, max_tokens)
    return torch.from_numpy(input_ids.astype(np.int64)), lengths


def encode_multi_hot(label_sets: pa.Array | pa.ChunkedArray, label_count: int) -> NDArray[np.bool_]:
    """Convert lists of label indices to a Boolean matrix, [documents, label_count]."""
    labels, lengths = _flatten_lists(label_sets)
    multi_hot = np.zeros((len(lengths), label_count), bool)
    multi_hot[np.repeat(np.arange(len(lengths)), lengths), labels] = True
    return multi_hot


@dataclass(frozen=True)
class Batch:
    """A micro-batch of documents on the host."""

    input_ids: Tensor
    """All documents' token ids, [tokens]."""
    lengths: Lengths
    """Each document's token count, [documents]."""
    targets: Tensor
    """Multi-hot labels, [documents, labels]."""
    host_targets: NDArray[np.bool_]
    """`targets` as a NumPy array."""
    seeds: NDArray[np.int32]
    """Each document's seed for dropout and sampling, [documents]."""
    document_count: int
    """The number of real documents. If it is 0, the batch has a dummy sample, so that the worker joins collectives."""

    @classmethod
    def from_table(cls, table: pa.Table, seeds: NDArray[np.int32], label_count: int, max_tokens: int) -> Self:
        """Build a batch from the columns `tokens` and `labels`."""
        document_count = len(table)
        if not document_count:
            table = _DUMMY_SAMPLE
            seeds = np.zeros(1, np.int32)
        input_ids, lengths = pack_sequences(table["tokens"], max_tokens)
        host_targets = encode_multi_hot(table["labels"], label_count)
        return cls(input_ids, lengths, torch.from_numpy(host_targets), host_targets, seeds, document_count)
