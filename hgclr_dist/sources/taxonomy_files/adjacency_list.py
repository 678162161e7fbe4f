"""HiAGM's taxonomy layout: each line has a parent and then its children."""

import itertools
from collections.abc import Mapping

from hgclr_dist.errors import UserError
from hgclr_dist.taxonomy.graph import Taxonomy, normalize_name


def is_root(name: str) -> bool:
    """Return whether `name` is that of the virtual parent of the top-level labels."""
    return normalize_name(name) == "root"


def derive_label_names(parents: Mapping[str, list[str]]) -> dict[str, str]:
    """Return each id as its own name, or its last component if all ids are slash-separated paths, as in NYT."""
    ids_are_paths = any(parents.values()) and all(
        label_id.startswith(f"{parent_id}/") for label_id, parent_ids in parents.items() for parent_id in parent_ids
    )
    return {label_id: label_id.rpartition("/")[2] if ids_are_paths else label_id for label_id in parents}


def parse_adjacency_list(rows: list[list[str]]) -> Taxonomy:
    """Build a taxonomy from rows of non-empty cells. A child that appears in two rows has two parents."""
    rows = _drop_title_and_header(rows)
    child_ids = {child_id for row in rows for child_id in row[1:]}
    child_ids_by_key = {normalize_name(child_id): child_id for child_id in sorted(child_ids)}
    if "root" in child_ids_by_key and not any(is_root(row[0]) for row in rows):
        raise UserError(
            "Root is listed as a child. Put each line's parent first, or add a header that names the columns."
        )
    _validate_no_orphans([row for row in rows if normalize_name(row[0]) not in child_ids_by_key])

    parents: dict[str, list[str]] = {}
    for parent_id, *children in rows:
        if parent_id not in child_ids:
            parent_id = child_ids_by_key.get(normalize_name(parent_id), parent_id)
        is_virtual = is_root(parent_id) and parent_id not in child_ids
        if not is_virtual:
            parents.setdefault(parent_id, [])
        for child_id in children:
            parent_ids = parents.setdefault(child_id, [])
            if not is_virtual and parent_id not in parent_ids:
                parent_ids.append(parent_id)
    return Taxonomy.from_parents(parents, derive_label_names(parents))


def _drop_title_and_header(rows: list[list[str]]) -> list[list[str]]:
    untitled_rows = list(itertools.dropwhile(lambda row: len(row) == 1, rows))
    if untitled_rows and is_root(untitled_rows[0][0]):
        return untitled_rows
    is_header = normalize_name(rows[0][0]) == "parent" and normalize_name(rows[0][-1]) in ("child", "children")
    return rows[1:] if is_header else rows


def _validate_no_orphans(top_level_rows: list[list[str]]) -> None:
    """Reject a line, such as a title, that would silently become a label. These rows start with no label's child."""
    has_root = any(is_root(row[0]) for row in top_level_rows)
    for name, *children in top_level_rows:
        if not is_root(name) and (has_root or not children):
            cause = "is not listed under Root or any other label" if children else "has no tab"
            raise UserError(f"The line {name!r} {cause}. Remove it, or list it as a child of Root.")
