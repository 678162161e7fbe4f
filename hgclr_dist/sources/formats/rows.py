"""The row type that every format's parser yields."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from hgclr_dist.config.schema import Split


class Row(NamedTuple):
    """The named fields of one record, or the reason why it could not be parsed."""

    location: str
    """The position in its file, for messages."""
    fields: Mapping[str, Any]
    raw_text: str | None = None
    error: str | None = None
    split: Split | None = None
    """Set by a sheet's name or by a corpus importer."""
    line_number: int | None = None
    """Set for formats that have one document per line. Predictions use it in place of a missing id."""


def convert_mappings(items: Iterable[Any]) -> Iterator[Row]:
    """Yield a row for each item. One that is not a mapping becomes an invalid row."""
    for row_number, item in enumerate(items, 1):
        if isinstance(item, Mapping):
            yield Row(f"row {row_number}", item)
        else:
            yield Row(f"row {row_number}", {}, repr(item), format_invalid_object_error(repr(item)))


def format_invalid_object_error(raw_text: str) -> str:
    """Return the error message for a row that is not a JSON object."""
    example = '{"text": "...", "labels": ["A > B"]}'
    return f"{raw_text.strip()[:40]!r} is not a complete JSON object. Each row must have the form {example}."
