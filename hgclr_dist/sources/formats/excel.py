"""Rows from Excel workbooks."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from hgclr_dist.sources.columns import SPLIT_ALIASES, normalize_column_name
from hgclr_dist.sources.file_io import open_decompressed, wrap_read_errors
from hgclr_dist.sources.formats.header import HEADER_SEARCH_LINES, HeaderMatcher, Record, apply_header
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.storage.path import StoragePath


def read_excel_rows(path: StoragePath, matcher: HeaderMatcher) -> Iterator[Row]:
    """Yield the rows of the matching sheets. A sheet's title may name their split."""
    for title, records in iter_matching_sheets(path, matcher):
        split = SPLIT_ALIASES.get(normalize_column_name(title))
        yield from apply_header(records, matcher, f"{path}, sheet {title!r}", split)


def iter_matching_sheets(path: StoragePath, matcher: HeaderMatcher) -> Iterator[tuple[str, Iterator[Record]]]:
    """Yield the title and records of the sheets with the most known column names, preferring visible sheets."""
    import openpyxl  # It is slow to import, and most sources do not need it.

    def score_sheet(sheet: Any) -> tuple[bool, int]:
        first_records = itertools.islice(_iter_records(sheet, path), HEADER_SEARCH_LINES)
        known_count = max((matcher.count_known_columns(record.cells) for record in first_records), default=-1)
        return sheet.sheet_state == "visible", known_count

    with open_decompressed(path) as stream:
        sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False).worksheets
        scores = list(map(score_sheet, sheets))
        for sheet, score in zip(sheets, scores, strict=True):
            if score == max(scores):
                yield sheet.title, _iter_records(sheet, path)


def _iter_records(sheet: Any, path: StoragePath) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs store incorrect dimensions.
    column_count = 0
    with wrap_read_errors(path):
        for row_number, cells in enumerate(sheet.iter_rows(), 1):
            column_count = max(column_count, len(cells))
            if cells:
                padding = [""] * (column_count - len(cells))
                yield Record(f"row {row_number} of {sheet.title!r}", [*map(_format_cell, cells), *padding])


def _format_cell(cell: Any) -> str:
    """Return a cell's value as a string. A number format such as 000 or 0.00 is applied, since it may define a code."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "")  # Excel's escape for a carriage return.
    if type(value) in (int, float) and (match := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format)):
        width = len(match[0])
        precision = len(match[1] or "")
        return f"{value:0{width}.{precision}f}"
    return str(value)
