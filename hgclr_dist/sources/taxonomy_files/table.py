"""Taxonomies from tables with named columns: ids and parents, paths, or one column for each level."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hgclr_dist.errors import UserError
from hgclr_dist.sources.cell_values import parse_label_name, parse_label_path
from hgclr_dist.sources.columns import (
    NUMBERED_LEVEL_NAME,
    find_level_columns,
    format_column_names,
    normalize_column_name,
)
from hgclr_dist.sources.label_syntax import detect_separator
from hgclr_dist.sources.taxonomy_files.adjacency_list import derive_label_names
from hgclr_dist.taxonomy.graph import NamePath, Taxonomy, normalize_name
from hgclr_dist.taxonomy.lookup import LabelLookup, LabelReference, split_label_path

# Normalized names, in order of precedence.
COLUMN_NAMES_BY_ROLE = {
    "id": ("id", "uniqueid", "labelid", "categoryid", "nodeid", "childid", "code", "uri", "child"),
    "parent": ("parentid", "parentids", "parent", "parents", "parentcode", "parenturi", "broader"),
    "name": ("name", "labelname", "categoryname", "preflabel", "label", "title", "category"),
    "description": ("description", "definition", "desc"),
    "path": ("path", "fullpath", "categorypath"),
}
NO_PARENT_VALUES = frozenset({"", "root", "none", "null", "n/a", "na", "nan", "-", "0", "-1"})
"""Normalized values that mark a top-level label, unless a label has that id."""

Table = Sequence[Mapping[str, Any]]


class TaxonomyHeaderMatcher:
    """The `HeaderMatcher` for taxonomy tables."""

    is_headerless = False

    def count_known_columns(self, cells: Sequence[str]) -> int:
        """Return the number of roles and levels that `cells` name. A single match may be a label, and counts as 0."""
        keys = set(map(normalize_column_name, cells))
        role_count = sum(1 for names in COLUMN_NAMES_BY_ROLE.values() if keys.intersection(names))
        level_count = sum(1 for key in keys if NUMBERED_LEVEL_NAME.fullmatch(key))
        known_count = role_count + level_count
        return known_count if known_count > 1 else 0

    def count_required_cells(self, names: Sequence[str]) -> int:
        """Return 1, because a row may omit any trailing cell."""
        return 1


class _LabelRow(NamedTuple):
    """A label with some of its parents."""

    id: str
    parents: str | list[Any]
    name: str
    description: str


def parse_table(table: Table) -> Taxonomy:
    """Build a taxonomy from rows of named cells.

    Raises:
        UserError: The table is empty, its columns match no layout, or its rows are inconsistent.
    """
    if not table:
        raise UserError("The file contains no labels.")
    names = list(dict.fromkeys(name for row in table for name in row))
    columns = _find_role_columns(names)
    if "parent" in columns and ("id" in columns or "name" in columns):
        return _build_from_parent_links([_parse_label_row(row, columns) for row in table])
    if level_columns := find_level_columns(names):
        paths = [parse_label_path([row.get(column) for column in level_columns]) for row in table]
    elif "path" in columns or "name" in columns:
        paths = _parse_path_column(table, columns.get("path") or columns["name"])
    else:
        raise UserError(
            "The table needs the columns id and parent, a path column, or one column for each level. "
            f"The columns are: {format_column_names(names)}."
        )
    return _build_from_paths(paths, table, columns)


def _find_role_columns(names: Sequence[str]) -> dict[str, str]:
    names_by_key = {normalize_column_name(name): name for name in names}
    columns = {}
    for role, known_keys in COLUMN_NAMES_BY_ROLE.items():
        if matches := [names_by_key[key] for key in known_keys if key in names_by_key]:
            columns[role] = matches[0]
    return columns


def _get_text(row: Mapping[str, Any], column: str | None) -> str:
    """Return a cell with its whitespace collapsed, or an empty string if there is no such cell."""
    return " ".join(parse_label_name(row.get(column)).split()) if column else ""


def _get_text_or_list(row: Mapping[str, Any], column: str) -> str | list[Any]:
    value = row.get(column)
    return value if isinstance(value, list) else _get_text(row, column)


def _parse_label_row(row: Mapping[str, Any], columns: Mapping[str, str]) -> _LabelRow:
    return _LabelRow(
        id=_get_text(row, columns.get("id") or columns["name"]),
        parents=_get_text_or_list(row, columns["parent"]),
        name=_get_text(row, columns.get("name")),
        description=_get_text(row, columns.get("description")),
    )


def _parse_path_column(table: Table, column: str) -> list[NamePath]:
    values = [_get_text_or_list(row, column) for row in table]
    references: list[LabelReference] = [tuple(value) if isinstance(value, list) else value for value in values]
    separator = detect_separator(references)
    return [split_label_path(reference, separator) for reference in references]


def _build_from_paths(paths: list[NamePath], table: Table, columns: Mapping[str, str]) -> Taxonomy:
    """Build the tree of each row's path. A label takes its id and description from its row, if it has one."""
    tree = Taxonomy.from_paths(Counter(filter(None, paths)))
    lookup = LabelLookup(tree)
    rows_by_label = {lookup.resolve_label(path): row for path, row in zip(paths, table, strict=True) if path}
    label_rows: list[_LabelRow] = []
    for index, label in enumerate(tree.labels):
        row = rows_by_label.get(index, {})
        label_id = _get_text(row, columns.get("id")) or label.id
        parent_ids = [label_rows[parent].id for parent in label.parents]
        label_rows.append(_LabelRow(label_id, parent_ids, label.name, _get_text(row, columns.get("description"))))
    return _build_from_parent_links(label_rows)


def _build_from_parent_links(rows: list[_LabelRow]) -> Taxonomy:
    """Build a DAG. A label with several parents has a row for each, or lists them in one cell."""
    resolver = _ParentResolver(rows)
    parents: dict[str, list[str]] = {row.id: [] for row in rows}
    names: dict[str, str] = {}
    descriptions: dict[str, str] = {}
    for row in rows:
        if not row.id:
            raise UserError(f"The label {row.name!r} has no id.")
        if row.name:
            first_name = names.setdefault(row.id, row.name)
            if normalize_name(first_name) != normalize_name(row.name):
                raise UserError(f"The id {row.id!r} belongs to both {first_name!r} and {row.name!r}.")
        descriptions[row.id] = descriptions.get(row.id) or row.description
        for parent_id in resolver.resolve_parents(row):
            parents.setdefault(parent_id, [])
            if parent_id != row.id and parent_id not in parents[row.id]:
                parents[row.id].append(parent_id)
    return Taxonomy.from_parents(parents, derive_label_names(parents) | names, descriptions)


class _ParentResolver:
    """Resolves parent cells, which contain ids or unique names, to ids."""

    def __init__(self, rows: list[_LabelRow]) -> None:
        self._ids = {row.id for row in rows if row.id}
        name_counts = Counter(row.name for row in rows)
        self._ids_by_key = {normalize_name(row.name): row.id for row in rows if row.name and name_counts[row.name] == 1}
        self._ids_by_key |= {normalize_name(row.id): row.id for row in rows if row.id}
        # An edge list has no names apart from its ids. Its top-level labels need no row, so NA may be one of them.
        self._is_edge_list = not any(row.name for row in rows) or all(row.name == row.id for row in rows)
        self._no_parent_values = NO_PARENT_VALUES - {"na"} if self._is_edge_list else NO_PARENT_VALUES

    def resolve_parents(self, row: _LabelRow) -> list[str]:
        parent_ids = []
        for reference in map(parse_label_name, self._split_cell(row.parents)):
            key = normalize_name(reference)
            if reference in self._ids:
                parent_ids.append(reference)
            elif key in self._ids_by_key:
                parent_ids.append(self._ids_by_key[key])
            elif key not in self._no_parent_values:
                if not self._is_edge_list:
                    raise UserError(f"The parent {reference!r} of {row.id!r} has no row of its own.")
                parent_ids.append(reference)
        return parent_ids

    def _split_cell(self, cell: str | list[Any]) -> list[Any]:
        if isinstance(cell, list):
            return cell
        if self._is_edge_list or normalize_name(cell) in self._ids_by_key:
            return [cell]
        return re.split("[|;,]", cell)
