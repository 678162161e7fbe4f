"""Stores and sorts tables in temporary files, so that memory use does not grow with the corpus."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hgclr_dist.errors import UserError

BUFFER_BYTES = 2**25  # Rows are buffered before partitioning, so that many partitions do not cause tiny writes.


class SpillFile:
    """Tables in an unnamed temporary file, which is deleted even if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="hgclr-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._byte_ranges: dict[int, list[range]] = defaultdict(list)

    def write_table(self, table: pa.Table, partition_index: int = 0) -> None:
        """Append a table to a partition."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        content = sink.getvalue()
        offset = self._file.tell()
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot write to {tempfile.gettempdir()}: {error}. Free some space, or set TMPDIR."
            ) from None
        self._byte_ranges[partition_index].append(range(offset, offset + len(content)))

    def read_tables(self, partition_index: int = 0) -> Iterator[pa.Table]:
        """Yield a partition's tables in the order in which they were written."""
        for byte_range in self._byte_ranges[partition_index]:
            yield pa.ipc.open_stream(os.pread(self._file.fileno(), len(byte_range), byte_range.start)).read_all()


class HashPartitionedSorter:
    """Partitions rows by the hash in their column `key`, and sorts one partition at a time in memory."""

    def __init__(self, partition_count: int) -> None:
        self._partition_count = max(partition_count, 1)
        self._spill_file = SpillFile()
        self._buffered_tables: list[pa.Table] = []
        self._buffered_bytes = 0

    def add_table(self, table: pa.Table) -> None:
        """Add rows to sort."""
        self._buffered_tables.append(table)
        self._buffered_bytes += table.nbytes
        if self._buffered_bytes > BUFFER_BYTES:
            self._flush_buffer()

    def read_partitions(self) -> Iterator[pa.Table]:
        """Yield each non-empty partition, sorted by `key`."""
        self._flush_buffer()
        for partition_index in range(self._partition_count):
            if tables := list(self._spill_file.read_tables(partition_index)):
                partition = pa.concat_tables(tables).sort_by("key")
                del tables  # Free the unsorted copy while the caller works.
                yield partition

    def _flush_buffer(self) -> None:
        if not self._buffered_tables:
            return
        table = pa.concat_tables(self._buffered_tables).combine_chunks()
        self._buffered_tables = []
        self._buffered_bytes = 0
        row_partitions = table["key"].to_numpy() % self._partition_count
        for partition_index in np.unique(row_partitions).tolist():
            rows = table.take(np.flatnonzero(row_partitions == partition_index))
            self._spill_file.write_table(rows, partition_index)
