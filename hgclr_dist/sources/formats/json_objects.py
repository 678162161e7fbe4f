"""Rows from JSON Lines, from a JSON array, and from concatenated JSON objects."""

from collections.abc import Iterable, Iterator
from typing import Any

import ijson

from hgclr_dist.sources.cell_values import parse_json
from hgclr_dist.sources.file_io import find_encoding_error
from hgclr_dist.sources.formats.rows import Row, convert_mappings, format_invalid_object_error


def try_parse_json(text: str) -> Any:
    """Return the value of a JSON text, or None if it is invalid."""
    try:
        return parse_json(text)
    except (ValueError, RecursionError):
        return None


def parse_json_lines(lines: Iterable[str]) -> Iterator[Row]:
    """Yield a row for each line that is not blank."""
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            fields = try_parse_json(line)
            error = find_encoding_error(line) if isinstance(fields, dict) else format_invalid_object_error(line)
            yield Row(f"line {line_number}", {} if error else fields, line, error, line_number=line_number)


def parse_json_stream(chunks: Iterable[str], *, is_array: bool) -> Iterator[Row]:
    """Stream the objects of one array, or top-level objects that each span several lines."""
    stream = ijson.from_iter(chunk.encode() for chunk in chunks if chunk)
    return convert_mappings(ijson.items(stream, "item" if is_array else "", multiple_values=True))
