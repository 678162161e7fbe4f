"""Converts the labels that a source contains to label indices, and collects those that are not in the taxonomy."""

import json
from functools import lru_cache
from typing import NamedTuple

from hgclr_dist.config.schema import Source
from hgclr_dist.data.hashing import compute_stable_hash
from hgclr_dist.errors import UserError
from hgclr_dist.sources.cell_values import RawLabels
from hgclr_dist.sources.label_syntax import LabelSyntax, infer_label_syntax, resolve_labels
from hgclr_dist.taxonomy.graph import MAX_LABELS, NamePath, Taxonomy
from hgclr_dist.taxonomy.lookup import LabelLookup, UnknownLabelError

LABEL_CACHE_SIZE = 2 * MAX_LABELS  # In distinct label values. The syntax is inferred from as many.


class LabelSet(NamedTuple):
    """A document's label indices."""

    labels: list[int]
    """With all ancestors, sorted."""
    leaves: list[int]
    checksum: int
    """A stable hash of the leaves' ids."""


def deserialize_labels(labels_json: str) -> RawLabels:
    """Invert `json.dumps` for a document's labels."""
    value = json.loads(labels_json)
    if isinstance(value, str):
        return value
    return tuple(reference if isinstance(reference, str) else tuple(reference) for reference in value)


class LabelParser:
    """Resolves labels in a known taxonomy, or else parses them as paths of names.

    Args:
        config: The source's separator and delimiter, where they are not to be inferred.
        known_taxonomy: Without one, every label is new.
        allow_new_labels: Accept labels that `known_taxonomy` lacks.
    """

    def __init__(self, config: Source, known_taxonomy: Taxonomy | None, *, allow_new_labels: bool) -> None:
        self.known_taxonomy = known_taxonomy
        self.allows_new_labels = allow_new_labels or known_taxonomy is None
        self.syntax: LabelSyntax | None = None
        """Inferred on the first use, which follows the scan of the source."""
        self._config = config
        self._known_lookup = LabelLookup(known_taxonomy) if known_taxonomy else None
        self._get_known_labels = lru_cache(LABEL_CACHE_SIZE)(self._resolve_known_labels)
        self._syntax_sample: dict[RawLabels, None] = {}  # An ordered set.
        self._validated_sample_size = 0

    def record_labels(self, labels: RawLabels) -> None:
        """Add one document's labels to the sample for syntax inference, or raise `UserError` if they are invalid."""
        result = self._get_known_labels(labels)
        if isinstance(result, str):
            raise UserError(result)
        if self.allows_new_labels and len(self._syntax_sample) < LABEL_CACHE_SIZE:
            self._syntax_sample[labels] = None

    def validate_limits(self) -> None:
        """Raise `UserError` if the sample has too many labels or levels. It is checked each time its size doubles."""
        sample_size = len(self._syntax_sample)
        next_sample_size = min(2 * self._validated_sample_size, LABEL_CACHE_SIZE)
        if sample_size == self._validated_sample_size or sample_size < next_sample_size:
            return
        self._validated_sample_size = sample_size
        try:
            syntax = infer_label_syntax(self._syntax_sample, self._config)
        except UserError:  # Later rows may resolve the ambiguity.
            return
        if path_counts := {path: 1 for labels in self._syntax_sample for path in syntax.parse_paths(labels)}:
            Taxonomy.from_paths(path_counts)

    def find_new_paths(self, labels: RawLabels) -> list[NamePath]:
        """Return the paths in one document's labels that the known taxonomy lacks."""
        if self._get_known_labels(labels) is not None:
            return []
        return [path for path in self._parse_paths(labels) if self._is_new_path(path)]

    def resolve_label_set(self, labels: RawLabels, lookup: LabelLookup) -> LabelSet:
        """Return one document's labels in the final taxonomy of `lookup`, which starts with the known labels."""
        indices = self._get_known_labels(labels)
        if not isinstance(indices, list):
            indices = []
            for path in self._parse_paths(labels):
                is_known_name = len(path) == 1 and not self._is_new_path(path)  # It can be an id, at any level.
                indices.append(lookup.resolve_label(path[0] if is_known_name else path))
        taxonomy = lookup.taxonomy
        label_set = taxonomy.add_ancestors(indices)
        leaves = taxonomy.get_leaf_labels(label_set)
        leaf_ids = sorted(taxonomy.labels[label].id for label in leaves)
        return LabelSet(label_set, leaves, compute_stable_hash(repr(leaf_ids)))

    def _resolve_known_labels(self, labels: RawLabels) -> list[int] | str | None:
        """Return the label indices, or None if a label is new, or an error message so that failures are cached too."""
        if self._known_lookup is None:
            return None
        try:
            return resolve_labels(labels, self._known_lookup, self._config)
        except UserError as error:
            return None if self.allows_new_labels and isinstance(error, UnknownLabelError) else str(error)

    def _parse_paths(self, labels: RawLabels) -> list[NamePath]:
        if self.syntax is None:
            self.syntax = infer_label_syntax(self._syntax_sample, self._config)
        return self.syntax.parse_paths(labels)

    def _is_new_path(self, path: NamePath) -> bool:
        lookup = self._known_lookup
        if lookup is None:
            return True
        if lookup.find_candidates(path if len(path) > 1 else path[0]):
            return False
        if len(path) == 1 and not lookup.taxonomy.has_path_ids:
            error = UnknownLabelError(path[0], lookup.taxonomy)
            raise UserError(f"{error} Pass a new label's full path, or a --taxonomy that contains it.")
        return True
