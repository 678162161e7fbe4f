"""Index arithmetic for sequences that are concatenated in one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Lengths = NDArray[np.int64]


def ceil_div(numerator: int, denominator: int) -> int:
    """Return the quotient, rounded up."""
    return (numerator + denominator - 1) // denominator


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def get_partition_range(total: int, partition_index: int, partition_count: int) -> range:
    """Return one of the consecutive ranges that cover `range(total)` and differ in length by at most one."""
    start = ceil_div(total * partition_index, partition_count)
    return range(start, ceil_div(total * (partition_index + 1), partition_count))


def compute_offsets(lengths: Lengths) -> Indices:
    """Return the index at which each sequence starts."""
    return lengths.cumsum() - lengths


def concatenate_ranges(starts: Indices, lengths: Lengths) -> Indices:
    """Return `range(start, start + length)` for each sequence, concatenated."""
    shifts = (starts - compute_offsets(lengths)).repeat(lengths)
    return shifts + np.arange(len(shifts))


def compute_position_ids(lengths: Lengths) -> Indices:
    """Return each element's position in its sequence."""
    return concatenate_ranges(np.zeros_like(lengths), lengths)


def pad_to(values: NDArray[Any], size: int, dtype: type, fill_value: int = 0) -> NDArray[Any]:
    """Return `values` in `dtype`, followed by `fill_value` up to `size` elements."""
    padded: NDArray[Any] = np.full(size, fill_value, dtype)
    padded[: len(values)] = values
    return padded
