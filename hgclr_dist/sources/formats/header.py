"""Finds the header of a delimited file or a sheet, and names the cells below it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from hgclr_dist.config.schema import Split
from hgclr_dist.errors import UserError
from hgclr_dist.sources.formats.rows import Row

HEADER_SEARCH_LINES = 30


class Record(NamedTuple):
    """A table row whose cells have no names yet. The other fields are those of `Row`."""

    location: str
    cells: list[str]
    raw_text: str | None = None
    error: str | None = None


class HeaderMatcher(Protocol):
    """Recognizes the header of one type of table: documents or a taxonomy."""

    @property
    def is_headerless(self) -> bool:
        """Whether the table has no header, so that its columns are named by number."""

    def count_known_columns(self, cells: Sequence[str]) -> int:
        """Return the number of cells that are recognized as column names."""

    def count_required_cells(self, names: Sequence[str]) -> int:
        """Return the minimum number of cells in a row. Raise `UserError` if the header `names` is unusable."""


def apply_header(
    records: Iterable[Record], matcher: HeaderMatcher, table_name: str, split: Split | None = None
) -> Iterator[Row]:
    """Yield the rows below the header, except for empty rows and repetitions of the header."""
    non_empty_records = (record for record in records if any(map(str.strip, record.cells)))
    first_records = list(itertools.islice(non_empty_records, HEADER_SEARCH_LINES))
    if not first_records:
        return
    if matcher.is_headerless:
        header_cells = None
        column_count = max(len(record.cells) for record in first_records)
        names = [str(number) for number in range(1, column_count + 1)]
    else:
        header_index = _find_header_index(first_records, matcher)
        header_cells = first_records[header_index].cells
        names = [cell.strip() or f"column {number}" for number, cell in enumerate(header_cells, 1)]
        del first_records[: header_index + 1]
    try:
        min_cell_count = matcher.count_required_cells(names)
    except UserError as error:
        raise UserError(f"{table_name}: {error}") from None
    for record in itertools.chain(first_records, non_empty_records):
        if record.cells != header_cells:
            yield _name_cells(record, names, min_cell_count, split)


def _find_header_index(records: Sequence[Record], matcher: HeaderMatcher) -> int:
    """Return the first record with two known names, or else with one, or else with more cells than a title has."""

    def score_record(index: int) -> tuple[int, int]:
        cells = records[index].cells
        if known_count := matcher.count_known_columns(cells):
            return min(known_count, 2), 0
        non_empty_count = sum(1 for cell in cells if cell)
        return 0, min(non_empty_count, 2)

    return max(range(len(records)), key=score_record)


def _name_cells(record: Record, names: list[str], min_cell_count: int, split: Split | None) -> Row:
    """Pair cells with names. A row may omit optional trailing cells, or have extra empty ones."""
    location, cells, raw_text, error = record
    if len(cells) != len(names):
        has_extra_values = any(map(str.strip, cells[len(names) :]))
        if not error and (len(cells) < min_cell_count or has_extra_values):
            error = f"The row has {len(cells)} cells, and the header has {len(names)}."
        cells = (cells + [""] * len(names))[: len(names)]
    return Row(location, dict(zip(names, cells, strict=True)), raw_text, error, split)
