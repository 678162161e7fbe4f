"""Rows from data frames and mappings in memory."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from hgclr_dist.sources.formats.parquet import ROWS_PER_RECORD_BATCH, convert_record_batches
from hgclr_dist.sources.formats.rows import Row, convert_mappings


def is_dataframe(value: Any) -> bool:
    """Return whether `value` is a pandas, Polars or Arrow table, without importing those libraries."""
    return hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__")


def read_in_memory_rows(source: Any) -> Iterator[Row]:
    """Yield the rows of a data frame or of an iterable of mappings."""
    if not is_dataframe(source):
        return convert_mappings(source)
    if hasattr(source, "itertuples"):  # pandas allows columns of mixed types, which Arrow rejects.
        names = list(map(str, source.columns))
        tuples = source.astype(object).where(source.notna(), None).itertuples(index=False, name=None)
        return convert_mappings(dict(zip(names, values, strict=True)) for values in tuples)
    return convert_record_batches(pa.table(source).to_batches(ROWS_PER_RECORD_BATCH))
