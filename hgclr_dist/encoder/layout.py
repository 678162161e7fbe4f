"""The order of sequences in the encoder's rows, computed on the host."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hgclr_dist.runtime.ragged import Indices, Lengths, ceil_div, compute_offsets, concatenate_ranges, round_up
from hgclr_kernels import build_tile_table

BUCKETS_PER_DOUBLING = 16
MIN_ROW_MULTIPLE = 16
FILLER_LENGTH = 64  # Filler rows form short sequences of their own, so that attention writes every row cheaply.


class LayoutArrays[Array](NamedTuple):
    """The sequences' boundaries, as in `SequenceLayout`."""

    cu_seqlens: Array
    tiles: Array
    cls_indices: Array
    """Each sequence's first row. An empty sequence gets the last row."""


class RowOrder(NamedTuple):
    """Sequences sorted by length, followed by filler sequences and empty ones where shapes are static."""

    lengths: Lengths
    token_indices: Indices
    """For each row, its token's index in the caller's order. Filler rows repeat real tokens."""
    sequence_indices: Indices
    """For each of the caller's sequences, its index in `lengths`."""

    def build_arrays(self) -> LayoutArrays[NDArray[Any]]:
        """Return the arrays that the encoder's layers need on the device."""
        cu_seqlens = np.append(0, self.lengths.cumsum()).astype(np.int32)
        cls_indices = np.minimum(cu_seqlens[:-1], cu_seqlens[-1] - 1)
        return LayoutArrays(cu_seqlens, build_tile_table(self.lengths), cls_indices)


def _get_row_multiple(row_count: int) -> int:
    """Return the distance between buckets near `row_count`."""
    return max(2 ** (row_count.bit_length() - 1) // BUCKETS_PER_DOUBLING, MIN_ROW_MULTIPLE)


def order_rows(lengths: Lengths, sequence_capacity: int | None = None) -> RowOrder:
    """Sort sequences by length.

    With `sequence_capacity`, which is at least `len(lengths)`, also round the row count up to a bucket. All shapes
    then depend only on the bucket and on `sequence_capacity`.
    """
    order = np.argsort(lengths, kind="stable")
    sorted_lengths = lengths[order]
    token_indices = concatenate_ranges(compute_offsets(lengths)[order], sorted_lengths)
    if sequence_capacity is not None:
        token_count = len(token_indices)
        row_count = round_up(token_count, _get_row_multiple(token_count))
        filler_row_count = row_count - token_count
        extra_count = sequence_capacity - len(lengths) + ceil_div(_get_row_multiple(row_count), FILLER_LENGTH)
        extra_lengths = (filler_row_count - FILLER_LENGTH * np.arange(extra_count)).clip(0, FILLER_LENGTH)
        sorted_lengths = np.append(sorted_lengths, extra_lengths)
        token_indices = np.append(token_indices, np.arange(filler_row_count) % token_count)
    return RowOrder(sorted_lengths, token_indices, np.argsort(order))
