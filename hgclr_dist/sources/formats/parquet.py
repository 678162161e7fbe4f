"""Rows from Parquet files and Arrow record batches."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from hgclr_dist.sources.file_io import open_decompressed
from hgclr_dist.sources.formats.rows import Row, convert_mappings
from hgclr_dist.storage.path import StoragePath

ROWS_PER_RECORD_BATCH = 1024


def read_parquet_rows(path: StoragePath) -> Iterator[Row]:
    """Stream a Parquet file, without loading a complete row group."""
    with open_decompressed(path) as stream:
        parquet_file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        yield from convert_record_batches(parquet_file.iter_batches(ROWS_PER_RECORD_BATCH))


def convert_record_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    """Yield the rows of Arrow record batches."""
    return convert_mappings(itertools.chain.from_iterable(batch.to_pylist() for batch in batches))
