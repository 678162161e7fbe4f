"""A taxonomy: labels in a tree or a directed acyclic graph."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Self

from hgclr_dist.errors import UserError

MAX_LABELS = 32_768  # The Graphormer's time grows with the square of the label count.
MAX_DEPTH = 64

NamePath = tuple[str, ...]
"""Names from the top level downward."""


def normalize_name(name: str) -> str:
    """Return a form of `name` that ignores letter case, whitespace and the Unicode composition of accents."""
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def validate_label_count(label_count: int) -> None:
    """Raise `UserError` if a taxonomy cannot have this size."""
    if not 0 < label_count <= MAX_LABELS:
        raise UserError(f"The taxonomy has {label_count:,} labels, and must have from 1 to {MAX_LABELS:,}.")


@dataclass(frozen=True)
class Label:
    """A node of a taxonomy. `parents` are label indices."""

    id: str
    name: str
    parents: tuple[int, ...]
    description: str = ""


@dataclass(frozen=True)
class Taxonomy:
    """Labels in topological order. All other code refers to a label by its index here."""

    labels: tuple[Label, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def from_parents(
        cls,
        parents: Mapping[str, Sequence[str]],
        names: Mapping[str, str],
        descriptions: Mapping[str, str] | None = None,
    ) -> Self:
        """Build a taxonomy from mappings by label id.

        Labels are sorted by depth and then by id, so the order of a file's lines does not matter.
        """
        validate_label_count(len(parents))
        depths: dict[str, int] = {}
        try:
            for label_id in TopologicalSorter(parents).static_order():
                depths[label_id] = 1 + max((depths[parent] for parent in parents[label_id]), default=0)
        except CycleError as error:
            raise UserError(f"The taxonomy has a cycle: {' > '.join(error.args[1])}. Remove one edge.") from None
        if max(depths.values()) > MAX_DEPTH:
            raise UserError(f"The taxonomy is {max(depths.values())} levels deep, and the limit is {MAX_DEPTH}.")
        sorted_ids = sorted(parents, key=lambda label_id: (depths[label_id], label_id))
        indices = {label_id: index for index, label_id in enumerate(sorted_ids)}
        labels = []
        for label_id in sorted_ids:
            parent_indices = tuple(indices[parent] for parent in parents[label_id])
            labels.append(Label(label_id, names[label_id], parent_indices, (descriptions or {}).get(label_id, "")))
        return cls(tuple(labels))

    @classmethod
    def from_paths(cls, path_counts: Mapping[NamePath, int]) -> Self:
        """Build a tree from paths of names. Each name takes its most frequent spelling, and each id is a path."""
        spellings: dict[NamePath, Counter[str]] = defaultdict(Counter)
        for path, count in path_counts.items():
            key = tuple(map(normalize_name, path[: MAX_DEPTH + 1]))
            for level in range(len(key)):
                spellings[key[: level + 1]][" ".join(path[level].split())] += count
            if len(spellings) > MAX_LABELS:
                raise UserError(f"There are over {MAX_LABELS:,} labels, which is the limit. Is this the right column?")
        ids: dict[NamePath, str] = {}
        parents: dict[str, list[str]] = {}
        names = {}
        for key, counts in sorted(spellings.items()):
            name = min(counts, key=lambda spelling: (-counts[spelling], spelling))
            parent_ids = [ids[key[:-1]]] if key[:-1] else []
            escaped_name = name.replace("\\", "\\\\").replace(">", "\\>")
            label_id = ids[key] = " > ".join([*parent_ids, escaped_name])
            parents[label_id] = parent_ids
            names[label_id] = name
        return cls.from_parents(parents, names)

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """Each label's path from the top level, through first parents."""
        paths: list[tuple[int, ...]] = []
        for index, label in enumerate(self.labels):
            parent_path = paths[label.parents[0]] if label.parents else ()
            paths.append((*parent_path, index))
        return paths

    @cached_property
    def ancestor_sets(self) -> list[frozenset[int]]:
        """Each label together with all its ancestors."""
        ancestor_sets: list[frozenset[int]] = []
        for index, label in enumerate(self.labels):
            ancestor_sets.append(frozenset([index]).union(*(ancestor_sets[parent] for parent in label.parents)))
        return ancestor_sets

    @cached_property
    def has_path_ids(self) -> bool:
        """Whether the ids are only paths of names, so that moving a label changes its id."""
        return all(
            label.id.replace("\\", "").endswith(label.name.replace("\\", ""))
            and all(label.id.startswith(self.labels[parent].id) for parent in label.parents)
            for label in self.labels
        )

    def add_ancestors(self, labels: Iterable[int]) -> list[int]:
        """Return `labels` with all their ancestors, sorted."""
        return sorted(frozenset[int]().union(*(self.ancestor_sets[label] for label in labels)))

    def get_leaf_labels(self, label_set: Sequence[int]) -> list[int]:
        """Return the labels that have no child in `label_set`, which must include its ancestors."""
        parents = {parent for label in label_set for parent in self.labels[label].parents}
        return [label for label in label_set if label not in parents]

    def get_covering_paths(self, label: int) -> list[tuple[int, ...]]:
        """Return paths from the top level to `label` that together contain all its ancestors. A tree has one."""
        paths = [self.paths[label]]
        suffixes: dict[int, tuple[int, ...]] = {label: (label,)}
        for child in sorted(self.ancestor_sets[label], reverse=True):
            for parent in self.labels[child].parents:
                suffixes.setdefault(parent, (parent, *suffixes[child]))
                if not any(parent in path for path in paths):
                    paths.append(self.paths[parent] + suffixes[child])
        return paths

    def get_names(self, labels: Iterable[int]) -> list[str]:
        """Return the labels' names."""
        return [self.labels[label].name for label in labels]

    def get_name_path(self, label: int) -> list[str]:
        """Return the names on a label's path."""
        return self.get_names(self.paths[label])

    def format_path(self, label: int) -> str:
        """Return a label's path for display."""
        return " > ".join(self.get_name_path(label))

    def get_label_texts(self) -> list[str]:
        """Return the text that the encoder reads for each label."""
        return [f"{label.name}: {label.description}" if label.description else label.name for label in self.labels]

    def count_labels_by_level(self) -> list[int]:
        """Return the number of labels on each level, from the top."""
        counts = Counter(map(len, self.paths))
        return [counts[level] for level in sorted(counts)]
