"""Records from CSV and other delimited text.

The standard library's parser is used because it accepts short rows, and lets an invalid quote be reported by line.
"""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from hgclr_dist.sources.file_io import MAX_ROW_LENGTH, find_encoding_error
from hgclr_dist.sources.formats.header import HeaderMatcher, Record

CELL_DELIMITERS = "\t,;|"


def parse_delimited(lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """Yield records. A line with invalid quoting becomes one record, and parsing resumes at the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    unread_lines = iter(lines)
    replayed_lines: deque[str] = deque()
    record_lines: list[str] = []  # The lines that the parser has consumed for the current record.
    line_number = 1

    def feed_lines() -> Iterator[str]:
        while (line := replayed_lines.popleft() if replayed_lines else next(unread_lines, None)) is not None:
            record_lines.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed_lines(), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t"):
                raw_text = "".join(record_lines)
                yield Record(f"line {line_number}", cells, raw_text, find_encoding_error(raw_text))
                line_number += len(record_lines)
                record_lines.clear()
            return
        except csv.Error:
            yield _parse_unquoted(record_lines[0], line_number, delimiter)
            replayed_lines.extendleft(reversed(record_lines[1:]))
            line_number += 1
            record_lines.clear()


def _parse_unquoted(line: str, line_number: int, delimiter: str) -> Record:
    """Split a line whose quoting is invalid. That is no error in TSV, which is often written without quoting."""
    error = find_encoding_error(line) if delimiter == "\t" else "A quoted cell does not end at its closing quote."
    return Record(f"line {line_number}", line.rstrip("\n").split(delimiter), line, error)


def detect_delimiter(first_lines: Sequence[str], matcher: HeaderMatcher) -> str:
    """Return the delimiter that gives a line the most known column names, or else gives most lines the most cells."""

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [record.cells for record in parse_delimited(first_lines, delimiter) if any(record.cells)]
        if known_count := max(map(matcher.count_known_columns, rows), default=0):
            return known_count, 0
        cell_counts = sorted(map(len, rows)) or [0]
        return 0, cell_counts[len(cell_counts) // 4]  # The lower quartile ignores a few title lines.

    return max(CELL_DELIMITERS, key=score_delimiter)
