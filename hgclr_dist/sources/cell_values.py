"""Converts the values of cells into texts, ids and labels."""

import ast
import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from numbers import Integral
from typing import Any

from hgclr_dist.errors import UserError
from hgclr_dist.sources.file_io import LENGTH_LIMIT_MESSAGE, MAX_DOCUMENT_CHARACTERS
from hgclr_dist.taxonomy.graph import NamePath
from hgclr_dist.taxonomy.lookup import LabelReference

DocumentId = str | int

RawLabels = str | tuple[LabelReference, ...]
"""A document's labels as the source has them: a list of references, or one string that may contain several."""

_MAX_PYTHON_LITERAL_LENGTH = 100_000

parse_json = json.JSONDecoder(parse_float=str, strict=False).decode
"""Parses JSON, but keeps decimals as strings, because the label code 1.10 is not the number 1.1."""


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JSON allows and tokenizers reject."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def is_missing(value: Any) -> bool:
    """Return whether a cell is null or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_document_id(value: Any) -> DocumentId | None:
    """Return the id in a cell, or None if the cell is empty."""
    if value in (None, ""):
        return None
    return value.strip() if isinstance(value, str) else _normalize_number(value)


def parse_text(values: list[Any], *, trim: bool) -> str:
    """Join a document's text cells with line breaks. Each is a string or a list of words, and some may be null.

    Raises:
        UserError: A cell has another type, all are null, or the text is too long.
    """
    present_values = [value for value in values if value is not None]
    parts = []
    for value in present_values or values:
        part = value if isinstance(value, str) else _join_words(value)
        parts.append(part.strip() if trim else part)
    text = "\n".join(filter(None, parts))
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"The text has {len(text):,} characters. {LENGTH_LIMIT_MESSAGE}")
    return replace_surrogates(text)


def parse_label_name(value: Any) -> str:
    """Return a string or a number as a label's name. A missing value becomes an empty string."""
    if isinstance(value, str):
        return replace_surrogates(value).strip()
    if is_missing(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, Integral | float | Decimal):
        raise UserError(f"A label must be a string or a list of names, got {_format_value(value)}.")
    return str(_normalize_number(value))


def parse_label_path(level_values: Sequence[Any]) -> NamePath:
    """Return the path in one cell per level. Only trailing cells may be empty."""
    names = list(map(parse_label_name, level_values))
    path = tuple(filter(None, names))
    if not all(names[: len(path)]):
        raise UserError(f"The label {path[-1]!r} has an empty level above it.")
    return path


def parse_labels(value: Any) -> RawLabels:
    """Return the labels in one cell, which contains a string, a number, a list, or a list printed as a string."""
    value = _convert_to_list(value)
    if isinstance(value, list):
        return tuple(filter(None, map(_parse_label_reference, value)))
    text = parse_label_name(value)
    if text.startswith(("[", "(")):
        return _parse_printed_list(text)
    return text or ()


def _parse_label_reference(value: Any) -> LabelReference:
    value = _convert_to_list(value)
    if isinstance(value, list):
        return tuple(filter(None, map(parse_label_name, value)))
    return parse_label_name(value)


@lru_cache(4096)
def _parse_printed_list(text: str) -> RawLabels:
    """Parse a list as JSON, Python or NumPy prints it. Any other text in brackets is a label's name."""
    for parse in (parse_json, _parse_python_literal):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return parse_labels(value) if isinstance(value, list | tuple) else text
    return text


def _parse_python_literal(text: str) -> Any:
    # NumPy prints no commas between strings, and Python would concatenate them.
    return ast.literal_eval(re.sub(r"'\s+'", "', '", text[:_MAX_PYTHON_LITERAL_LENGTH]))


def _join_words(value: Any) -> str:
    words = _convert_to_list(value)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise UserError(f"The text must be a string or a list of words, got {_format_value(words)}.")
    return " ".join(words)


def _convert_to_list(value: Any) -> Any:
    """Return an array, a tuple or a set as a list, and any other value unchanged."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | set) else value


def _normalize_number(value: Any) -> int | str:
    """Return an integral value as an int, since pandas stores integers as floats in a column with missing values."""
    is_integral = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_integral else str(value)


def _format_value(value: Any) -> str:
    return json.dumps(value, default=str)[:40]
