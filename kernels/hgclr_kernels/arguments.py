"""Structured arguments that the Triton implementations and the reference implementations share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

TILE_ROWS = 64


class Dropout(NamedTuple):
    """A dropout mask, defined as a hash of (seed, site, row, column).

    The mask needs no generator state, so the backward pass recomputes it and a CUDA graph can replay it.
    """

    probability: float
    seed: Tensor
    """[1] int32, on the device."""
    site: int
    """Distinguishes the masks that share `seed`."""


class TreeBias(NamedTuple):
    """An attention bias for pairs of labels: a term for their distance, plus the mean over the edges between them."""

    ancestors: Tensor
    """[depth, labels] int32: each label's ancestor at each level, itself included, and -1 below its own level."""
    edge_bias: Tensor
    """[depth, labels]: the term for the edge above each entry of `ancestors`, and 0 where that entry is -1."""
    spatial_bias: Tensor
    """[2 * depth + 1]: the term for each distance."""


@dataclass(frozen=True)
class SequenceLayout:
    """The boundaries of sequences that are concatenated along the rows of a tensor. A sequence may be empty."""

    lengths: NDArray[np.int64]
    """On the host. Only the reference implementation reads it."""
    cu_seqlens: Tensor
    """[sequences + 1] int32: each sequence's first row, and then the row count."""
    tiles: Tensor
    """The result of `build_tile_table`, on the device."""
    max_seqlen: int
    """An upper bound on `lengths`."""


def build_tile_table(lengths: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return one (first row, length, tile offset, sequence index) for each tile of `TILE_ROWS` rows in a sequence.

    Empty entries pad the table, so that its shape depends only on the numbers of rows and sequences.
    """
    # The longest sequences come first, so that the last wave of programs is short.
    order = np.argsort(-lengths, kind="stable")
    tile_counts = (lengths[order] + TILE_ROWS - 1) // TILE_ROWS
    sequence_indices = np.repeat(order, tile_counts)
    first_tiles = np.repeat(np.cumsum(tile_counts) - tile_counts, tile_counts)
    offsets = (np.arange(len(sequence_indices)) - first_tiles) * TILE_ROWS
    first_rows = np.cumsum(lengths) - lengths
    entries = np.stack([first_rows[sequence_indices], lengths[sequence_indices], offsets, sequence_indices], axis=1)
    table = np.zeros((lengths.sum() // TILE_ROWS + len(lengths), 4), np.int32)
    table[: len(entries)] = entries
    return table
