"""Determines which columns contain the text, the labels, the id and the split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hgclr_dist.config.schema import Source, Split
from hgclr_dist.errors import UserError
from hgclr_dist.sources.cell_values import (
    DocumentId,
    RawLabels,
    is_missing,
    parse_document_id,
    parse_label_name,
    parse_label_path,
    parse_labels,
    parse_text,
)
from hgclr_dist.taxonomy.lookup import SEPARATORS

SPLIT_ALIASES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "dev": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "test": "test",
    "testing": "test",
}

# Normalized column names, in order of precedence.
_ID_NAMES = ("id", "docid", "documentid", "articleid", "uuid")
_TITLE_NAMES = ("title", "headline", "subject", "productname")
_BODY_NAMES = (
    *("text", "token", "doctoken", "tokens", "body", "content", "abstract", "document", "article", "description"),
    *("sentence", "utterance", "query", "question", "message", "review", "comment", "summary", "fulltext"),
)
# Only these take precedence over columns for each level.
_FULL_LABEL_NAMES = ("labels", "label", "doclabel", "labelpath", "labelpaths", "categorypath")
_LABEL_NAMES = (
    *_FULL_LABEL_NAMES,
    *("categories", "category", "paths", "path", "topics", "topic", "tags"),
    *("classes", "class", "codes", "intent", "target"),
)
_LEVEL_NAME_SEQUENCES = (
    ("category", "subcategory", "subsubcategory"),
    ("domain", "area"),
    ("domain", "intent"),
    ("topic", "subtopic"),
    ("class", "subclass"),
    ("maincategory", "subcategory"),
)
_KNOWN_NAMES = frozenset[str]().union(_ID_NAMES, _TITLE_NAMES, _BODY_NAMES, _LABEL_NAMES, *_LEVEL_NAME_SEQUENCES)

NUMBERED_LEVEL_NAME = re.compile(r"(?:label|cat|category)?(?:l|lv|lvl|level|cat|category|tier)(\d+)(?:name)?")


def normalize_column_name(name: str) -> str:
    """Return a form of `name` that ignores letter case, whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", name[:200].casefold())


def format_column_names(names: Sequence[str]) -> str:
    """Return the first column names for an error message."""
    return ", ".join(repr(name[:30]) for name in names[:30]) or "none"


def find_level_columns(names: Sequence[str]) -> list[str]:
    """Return the columns that each contain one level of a label's path, from the top level."""
    names_by_key = {normalize_column_name(name): name for name in names}
    names_by_level = {}
    for name in names:
        if match := NUMBERED_LEVEL_NAME.fullmatch(normalize_column_name(name)):
            names_by_level[int(match[1])] = name
    if names_by_level:
        return [names_by_level[level] for level in sorted(names_by_level)]
    for keys in _LEVEL_NAME_SEQUENCES:
        if all(key in names_by_key for key in keys[:2]):
            return [names_by_key[key] for key in keys if key in names_by_key]
    return []


@dataclass(frozen=True)
class ColumnMapping:
    """The names of the columns that make up a document."""

    text: list[str]
    labels: list[str]
    """One column of labels, one column for each level, or none for inference."""
    id: str | None
    split: str | None
    conflicting_column: str | None = None
    """The top level's column, if a row has columns for each level in addition to the label column."""

    def extract_id(self, fields: Mapping[str, Any]) -> DocumentId | None:
        """Return a row's id, if it has one."""
        return parse_document_id(fields[self.id]) if self.id else None

    def extract_text(self, fields: Mapping[str, Any], *, trim: bool) -> str:
        """Return a row's text."""
        return parse_text([fields[name] for name in self.text], trim=trim)

    def extract_labels(self, fields: Mapping[str, Any]) -> RawLabels:
        """Return a row's labels. Raise `UserError` if it is ambiguous which columns contain them."""
        if len(self.labels) != 1:
            path = parse_label_path([fields[name] for name in self.labels])
            return (path,) if path else ()
        labels = parse_labels(fields[self.labels[0]])
        if self.conflicting_column and _is_single_name(labels):
            top_level_name = parse_label_name(fields[self.conflicting_column])
            if labels != top_level_name:
                raise UserError(
                    f"The labels could be in {self.labels[0]!r}, or in one column per level starting at "
                    f"{self.conflicting_column!r}. Name the column with --source.labels, or repeat it for each level."
                )
        return labels

    def extract_split(self, fields: Mapping[str, Any]) -> Split | None:
        """Return a row's split, or None if its cell is empty. Raise `UserError` for an unknown value."""
        if not self.split or is_missing(fields[self.split]):
            return None
        value = str(fields[self.split]).strip()
        split = SPLIT_ALIASES.get(normalize_column_name(value))
        if value and not split:
            raise UserError(
                f"The column {self.split!r} must contain train, dev or test, got {value[:40]!r}. "
                "To ignore the column, pass --source.split ''."
            )
        return split

    def describe(self) -> str:
        """Describe the mapping for a dataset's summary."""
        names_by_role: dict[str, Sequence[str | None]] = {
            "text": self.text,
            "labels": self.labels,
            "id": [self.id],
            "split": [self.split],
        }
        return "; ".join(
            f"{role} from {', '.join(map(repr, names))}" for role, names in names_by_role.items() if any(names)
        )


@dataclass(frozen=True)
class ColumnResolver:
    """Selects the columns that `config` names, or else those that `stored_config` names, or else known ones.

    It is also the `HeaderMatcher` for tables of documents.
    """

    config: Source
    stored_config: Source
    labeled: bool

    @property
    def is_headerless(self) -> bool:
        """Whether the user has selected the text columns by number."""
        return self.config.text is not None and all(name.isdigit() for name in self.config.text)

    def count_known_columns(self, cells: Sequence[str]) -> int:
        """Return the number of distinct cells that are known or configured column names."""
        configured_keys: set[str] = set()
        for config in (self.config, self.stored_config):
            configured_keys.update(map(normalize_column_name, (config.text or []) + (config.labels or [])))
        keys = set(map(normalize_column_name, cells))
        return sum(
            1 for key in keys if key in _KNOWN_NAMES or key in configured_keys or NUMBERED_LEVEL_NAME.fullmatch(key)
        )

    def count_required_cells(self, names: Sequence[str]) -> int:
        """Return the number of cells that a row needs to include its text and its first label column."""
        columns = self.resolve_columns(names)
        return 1 + max(map(names.index, columns.text + columns.labels[:1]))

    def resolve_columns(self, names: Sequence[str]) -> ColumnMapping:
        """Return the mapping for rows that have the columns `names`.

        Raises:
            UserError: A required column is missing or duplicated.
        """
        default_text_columns = _match_columns(names, _TITLE_NAMES)[:1] + _match_columns(names, _BODY_NAMES)[:1]
        text_columns = self._select_columns("text", names, default_text_columns)
        label_columns, conflicting_column = self._select_label_columns(names) if self.labeled else ([], None)
        _validate_columns_found("text", text_columns, names)
        id_column = self._select_optional_column("id", names, _ID_NAMES)
        split_column = None
        if self.labeled:
            _validate_columns_found("labels", label_columns, names)
            split_column = self._select_optional_column("split", names, ["split"])
        return ColumnMapping(text_columns, label_columns, id_column, split_column, conflicting_column)

    def _select_label_columns(self, names: Sequence[str]) -> tuple[list[str], str | None]:
        """Return the label columns and the conflicting column."""
        level_columns = find_level_columns(names)
        single_column = _match_columns(names, _FULL_LABEL_NAMES if level_columns else _LABEL_NAMES)[:1]
        label_columns = self._select_columns("labels", names, single_column or level_columns)
        has_conflict = level_columns and label_columns == single_column and not self.config.labels
        return label_columns, level_columns[0] if has_conflict else None

    def _select_optional_column(self, setting: str, names: Sequence[str], known_names: Sequence[str]) -> str | None:
        return next(iter(self._select_columns(setting, names, _match_columns(names, known_names))), None)

    def _select_columns(self, setting: str, names: Sequence[str], default: list[str]) -> list[str]:
        if (requested := _get_requested_columns(self.config, setting)) is not None:
            matches = _match_columns(names, requested)
            if len(matches) < len(requested):
                raise UserError(
                    f"--source.{setting} names a column that does not exist. "
                    f"The columns are: {format_column_names(names)}."
                )
            return matches
        if (stored := _get_requested_columns(self.stored_config, setting)) is not None:
            matches = _match_columns(names, stored)
            if len(matches) == len(stored):
                return matches
        return default


def _get_requested_columns(config: Source, setting: str) -> list[str] | None:
    """Return a column setting as a list, which is empty if the column is disabled, or None if it is unset."""
    value = getattr(config, setting)
    if isinstance(value, str):
        return [value] if value else []
    return value


def _match_columns(names: Sequence[str], candidates: Sequence[str]) -> list[str]:
    """Return the `names` that match a candidate, in the order of `candidates`."""
    keys = list(map(normalize_column_name, names))
    matching_keys = [key for key in map(normalize_column_name, candidates) if key in keys]
    if matching_keys and keys.count(matching_keys[0]) > 1:
        raise UserError(f"Two columns are named {matching_keys[0]!r}. Rename one.")
    return [names[keys.index(key)] for key in matching_keys]


def _validate_columns_found(setting: str, selected: list[str], names: Sequence[str]) -> None:
    if not selected:
        raise UserError(
            f"No column has a known name for the {setting}. The columns are: {format_column_names(names)}. "
            f"Pass its name as --source.{setting}, or its number if the file has no header."
        )


def _is_single_name(labels: RawLabels) -> bool:
    return isinstance(labels, str) and not any(separator in labels for separator in SEPARATORS)
