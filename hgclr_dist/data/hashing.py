"""Hashes of texts and of Arrow columns."""

import hashlib

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def compute_stable_hash(text: str) -> int:
    """Return a 64-bit hash that is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def format_checksum(total: int) -> str:
    """Return the stored form of a sum of stable hashes: its low 64 bits, in hexadecimal."""
    return f"{total % 2**64:016x}"


def view_rows_as_bytes(column: pa.ChunkedArray) -> pa.Array:
    """Reinterpret each list of int32 values as a byte string."""
    rows = column.combine_chunks()
    offsets = pa.py_buffer(4 * rows.offsets.to_numpy().astype(np.int64))
    values = rows.values.buffers()[1] or offsets  # If all lists are empty there is no buffer, and any will do.
    return pa.Array.from_buffers(pa.large_binary(), len(rows), [None, offsets, values])


def hash_column(column: pa.ChunkedArray) -> Hashes:
    """Hash each string or list of int32 values. The hashes are comparable only within this process."""
    rows = view_rows_as_bytes(column) if pa.types.is_list(column.type) else column
    values = rows.to_numpy(zero_copy_only=False)
    return np.fromiter(map(hash, values), np.int64, len(values)).view(np.uint64)
