"""Reads a taxonomy file in any supported format and layout."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hgclr_dist.errors import UserError
from hgclr_dist.sources.columns import normalize_column_name
from hgclr_dist.sources.file_io import decode_stream, detect_encoding, iter_lines, open_decompressed
from hgclr_dist.sources.formats.delimited import detect_delimiter, parse_delimited
from hgclr_dist.sources.formats.detection import FileFormat, RowReader, detect_format
from hgclr_dist.sources.formats.excel import iter_matching_sheets
from hgclr_dist.sources.formats.header import HEADER_SEARCH_LINES, Record
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.sources.taxonomy_files.headerless import Grid, detect_parent_table, parse_headerless
from hgclr_dist.sources.taxonomy_files.table import TaxonomyHeaderMatcher, parse_table
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import MAX_LABELS, Taxonomy

_MAX_LINES = 16 * MAX_LABELS
_HEADER_MATCHER = TaxonomyHeaderMatcher()
_ROOT_LINE = re.compile(r'\s*"?root"?\s*([;,\t])', re.IGNORECASE)


def read_taxonomy(path: StoragePath) -> Taxonomy:
    """Read a taxonomy file, detecting its format and layout.

    Raises:
        UserError: The file cannot be read, its layout is unknown, or it is not a valid DAG.
    """
    if detect_format(path) in (FileFormat.JSON, FileFormat.PARQUET):
        return _read_table(path)
    records = _read_records(path)
    grid = _clean_records(records)
    if _has_known_columns(grid) and not _is_adjacency_list(grid):
        return _read_table(path)
    _validate_rows(records, path)
    with _prefix_errors(path):
        return parse_headerless(grid)


def _read_table(path: StoragePath) -> Taxonomy:
    rows = _collect_within_limit(RowReader(_HEADER_MATCHER).read_file(path), path)
    _validate_rows(rows, path)
    with _prefix_errors(path):
        return parse_table([row.fields for row in rows if not _is_code_fence(row.fields.values())])


def _read_records(path: StoragePath) -> list[Record]:
    if detect_format(path) == FileFormat.EXCEL:
        sheets = iter_matching_sheets(path, _HEADER_MATCHER)
        return _collect_within_limit((record for _, records in sheets for record in records), path)
    with open_decompressed(path) as stream:
        lines = _collect_within_limit(iter_lines(decode_stream(stream, detect_encoding(path)), str(path)), path)
    return list(parse_delimited(lines, _select_delimiter(lines)))


def _select_delimiter(lines: list[str]) -> str:
    """Return a tab, since names may contain commas, unless Root's line or a table's structure shows another one."""
    for line in lines:
        if match := _ROOT_LINE.match(line):
            return match[1]
    delimiter = detect_delimiter(lines[:HEADER_SEARCH_LINES], _HEADER_MATCHER)
    if delimiter == "\t":
        return delimiter
    grid = [record.cells for record in parse_delimited(lines, delimiter)]
    is_table = _has_known_columns(grid) or detect_parent_table(list(filter(None, grid)))
    return delimiter if is_table else "\t"


def _clean_records(records: list[Record]) -> Grid:
    """Collapse the whitespace in cells, and drop empty rows, comments and code fences."""
    rows = ([" ".join(cell.split()) for cell in record.cells] for record in records)
    return [row for row in rows if any(row) and not re.match(r"#(\s|$)", row[0]) and not _is_code_fence(row)]


def _is_code_fence(cells: Iterable[Any]) -> bool:
    """Return whether a row is one of the lines that enclose text copied from Markdown."""
    return str(next(iter(cells), "")).startswith("```")


def _has_known_columns(grid: Grid) -> bool:
    return any(map(_HEADER_MATCHER.count_known_columns, grid[:HEADER_SEARCH_LINES]))


def _is_adjacency_list(grid: Grid) -> bool:
    """Recognize one despite labels that are named like columns, or a header above rows with several children."""
    first_row, *other_rows = (list(filter(None, map(normalize_column_name, row))) for row in grid)
    if first_row == ["parent", "child"]:
        return any(len(row) > 2 for row in other_rows)
    return first_row[:1] == ["root"]


def _collect_within_limit[Item](items: Iterable[Item], path: StoragePath) -> list[Item]:
    collected = list(itertools.islice(items, _MAX_LINES + 1))
    if len(collected) > _MAX_LINES:
        raise UserError(f"{path} has over {_MAX_LINES:,} lines, and the limit is {MAX_LABELS:,} labels.")
    return collected


def _validate_rows(rows: Iterable[Row | Record], path: StoragePath) -> None:
    for row in rows:
        if row.error:
            raise UserError(f"{path}, {row.location}: {row.error}")


@contextmanager
def _prefix_errors(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
