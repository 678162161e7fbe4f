"""Matches the labels of two taxonomies, and merges, reorders and compares them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from hgclr_dist.taxonomy.graph import Label, Taxonomy, validate_label_count
from hgclr_dist.taxonomy.lookup import LabelLookup


class TaxonomyDiff(TypedDict):
    """Descriptions of the labels that changed."""

    added: list[str]
    removed: list[str]
    renamed: list[str]
    moved: list[str]


def align_labels(source: Taxonomy, target: Taxonomy, *, allow_moves: bool = True) -> dict[int, int]:
    """Map labels of `source` to labels of `target`: by id, or else by their path of names.

    If both taxonomies have path ids, moving a label changes its id. With `allow_moves`, a name that occurs once in each
    then identifies the label.
    """
    target_lookup = LabelLookup(target)
    alignment = {}
    for index, label in enumerate(source.labels):
        if matches := target_lookup.find_by_name("id", label.id):
            alignment[index] = min(matches)
    matched_targets = set(alignment.values())

    def add_unique_match(index: int, matches: set[int]) -> None:
        if index not in alignment and len(matches) == 1 and not matches & matched_targets:
            alignment[index] = min(matches)
            matched_targets.update(matches)

    for index in range(len(source)):
        add_unique_match(index, target_lookup.find_by_path(source.get_name_path(index)))
    if allow_moves and source.has_path_ids and target.has_path_ids:
        source_lookup = LabelLookup(source)
        for index, label in enumerate(source.labels):
            if len(source_lookup.find_by_name("any", label.name)) == 1:
                add_unique_match(index, target_lookup.find_by_name("any", label.name))
    return alignment


def remap_labels(
    label_set: Sequence[int], source: Taxonomy, target: Taxonomy, alignment: Mapping[int, int]
) -> list[int]:
    """Convert a document's labels from `source` to `target`. An unmatched label is replaced by its parents."""
    leaves = source.get_leaf_labels(label_set)
    while unmatched := {label for label in leaves if label not in alignment}:
        label_set = [label for label in label_set if label not in unmatched]
        leaves = source.get_leaf_labels(label_set)
    return target.add_ancestors(alignment[label] for label in leaves)


def _remap_parents(label: Label, new_indices: Mapping[int, int]) -> Label:
    return replace(label, parents=tuple(new_indices[parent] for parent in label.parents))


def merge_labels(base: Taxonomy, other: Taxonomy, *, allow_moves: bool = True) -> Taxonomy:
    """Return the labels of `base`, followed by those that only `other` has."""
    labels = list(base.labels)
    new_indices = align_labels(other, base, allow_moves=allow_moves)
    for index, label in enumerate(other.labels):
        if index not in new_indices:
            new_indices[index] = len(labels)
            labels.append(_remap_parents(label, new_indices))
    validate_label_count(len(labels))
    return Taxonomy(tuple(labels))


def reorder_labels(taxonomy: Taxonomy, first_labels: Iterable[int]) -> Taxonomy:
    """Move `first_labels` to the front, each preceded by its ancestors."""
    requested = (*first_labels, *range(len(taxonomy)))
    order = dict.fromkeys(ancestor for label in requested for ancestor in sorted(taxonomy.ancestor_sets[label]))
    new_indices = {label: index for index, label in enumerate(order)}
    return Taxonomy(tuple(_remap_parents(taxonomy.labels[label], new_indices) for label in order))


def diff_labels(old: Taxonomy, new: Taxonomy) -> TaxonomyDiff:
    """Describe the labels that were added, removed, renamed and moved."""
    alignment = align_labels(old, new)
    retained = set(alignment.values())
    renamed = []
    moved = []
    for old_index, new_index in sorted(alignment.items()):
        old_label = old.labels[old_index]
        new_label = new.labels[new_index]
        if old_label.name != new_label.name:
            renamed.append(f"{old.format_path(old_index)} to {new_label.name}")
        if {alignment.get(parent) for parent in old_label.parents} != set(new_label.parents):
            moved.append(f"{old.format_path(old_index)} to {new.format_path(new_index)}")
    return {
        "added": [new.format_path(label) for label in range(len(new)) if label not in retained],
        "removed": [old.format_path(label) for label in range(len(old)) if label not in alignment],
        "renamed": renamed,
        "moved": moved,
    }
