"""Detects the layout of a taxonomy file that has no header.

Each detector returns the file as a table with named columns, or None if the file has another layout.
"""

import itertools
import re
from collections.abc import Callable

from hgclr_dist.errors import UserError
from hgclr_dist.sources.columns import normalize_column_name
from hgclr_dist.sources.label_syntax import detect_separator
from hgclr_dist.sources.taxonomy_files.adjacency_list import is_root, parse_adjacency_list
from hgclr_dist.sources.taxonomy_files.table import COLUMN_NAMES_BY_ROLE, NO_PARENT_VALUES, Table, parse_table
from hgclr_dist.taxonomy.graph import Taxonomy, normalize_name

Grid = list[list[str]]
"""Rows of cells."""

_RCV1_LINE = re.compile(r"parent:\s*(\S+)\s+child:\s*(\S+)\s+child-description:\s*(.*)", re.IGNORECASE)
_NUMBERED_LINE = re.compile(r"(\S+)\s[-\u2013\u2014]\s(.*)")


def parse_headerless(grid: Grid) -> Taxonomy:
    """Build a taxonomy with the first layout that matches, or else as an adjacency list."""
    if not grid:
        raise UserError("The file contains no labels.")
    for detect_layout in _LAYOUT_DETECTORS:
        if (table := detect_layout(grid)) is not None:
            return parse_table(table)
    return parse_adjacency_list(_drop_empty_cells(grid))


def detect_parent_table(grid: Grid) -> Table | None:
    """Match rows of an id, a parent, a name and an optional description."""
    if not all(len(row) in (3, 4) and row[2] for row in grid):
        return None
    undefined_parents = {row[1] for row in grid} - {row[0] for row in grid}
    if not undefined_parents or not NO_PARENT_VALUES.issuperset(map(normalize_name, undefined_parents)):
        return None
    return [dict(zip(("id", "parent", "name", "description"), row, strict=False)) for row in grid]


def _detect_rcv1_hierarchy(grid: Grid) -> Table | None:
    """Match lines such as `parent: CCAT child: C11 child-description: STRATEGY/PLANS`."""
    table = []
    for row in _drop_empty_cells(grid):
        match = _RCV1_LINE.match(" ".join(row))
        if not match:
            return None
        parent_id, label_id, name = match.groups()
        if not is_root(label_id):
            table.append({"id": label_id, "parent": parent_id, "name": name})
    return table


def _detect_numbered_path_lines(grid: Grid) -> Table | None:
    """Match lines such as `123 - A > B`, which may follow a title."""
    lines = _get_single_column(grid)
    if lines is None or not detect_separator(lines):
        return None
    untitled_lines = list(itertools.dropwhile(lambda line: not _NUMBERED_LINE.fullmatch(line), lines))
    paths_by_id = {match[1]: match[2] for line in untitled_lines if (match := _NUMBERED_LINE.fullmatch(line))}
    has_unique_ids = len(paths_by_id) == len(untitled_lines)
    has_numeric_ids = all(re.search(r"\d", label_id) for label_id in paths_by_id)
    if has_unique_ids and has_numeric_ids and 2 * len(untitled_lines) > len(lines):
        return [{"id": label_id, "path": path} for label_id, path in paths_by_id.items()]
    return None


def _detect_path_lines(grid: Grid) -> Table | None:
    """Match lines such as `A > B`, which may follow the name of their column."""
    lines = _get_single_column(grid)
    if lines is None or not detect_separator(lines):
        return None
    if normalize_column_name(lines[0]) in COLUMN_NAMES_BY_ROLE["path"] + COLUMN_NAMES_BY_ROLE["name"]:
        del lines[0]
    return [{"path": line} for line in lines]


def _reject_single_column(grid: Grid) -> None:
    """Raise `UserError` for one column that is not a list of paths, since it defines no hierarchy."""
    if _get_single_column(grid) is not None:
        raise UserError(
            "The file has no tabs, no paths such as 'A > B', and no header such as 'id,parent,name'. "
            "Without paths or a header, each line must contain a parent and then its children, delimited by tabs."
        )


def _detect_numbered_path_rows(grid: Grid) -> Table | None:
    """Match rows of a unique integer id followed by a path, in one cell or in one cell for each level."""
    rows = _drop_empty_cells(grid)
    ids = {row[0] for row in rows if row[0].isdigit()}
    has_numeric_children = any(ids.intersection(row[1:]) or row[-1].isdigit() for row in rows)
    if len(ids) < len(rows) or has_numeric_children:
        return None
    has_level_cells = any(len(row) > 2 for row in rows)
    return [{"id": label_id, "path": cells if has_level_cells else cells[0]} for label_id, *cells in rows]


_LAYOUT_DETECTORS: tuple[Callable[[Grid], Table | None], ...] = (
    detect_parent_table,
    _detect_rcv1_hierarchy,
    _detect_numbered_path_lines,
    _detect_path_lines,
    _reject_single_column,
    _detect_numbered_path_rows,
)


def _drop_empty_cells(grid: Grid) -> Grid:
    return [list(filter(None, row)) for row in grid]


def _get_single_column(grid: Grid) -> list[str] | None:
    """Return each row's only non-empty cell, or None if a row has several."""
    rows = _drop_empty_cells(grid)
    return [row[0] for row in rows] if all(len(row) == 1 for row in rows) else None
