"""Decodes logits into label sets that contain the ancestors of all their labels."""

import math

import numpy as np
from numpy.typing import NDArray

from hgclr_dist.errors import UserError
from hgclr_dist.taxonomy.graph import Taxonomy

Logits = NDArray[np.float32]
"""[documents, labels]."""
LabelMask = NDArray[np.bool_]
"""[documents, labels]: whether each document has each label."""


def validate_min_confidence(min_confidence: float) -> None:
    """Raise `UserError` unless `min_confidence` is a probability below 1."""
    if not 0 <= min_confidence < 1:
        raise UserError(f"min_confidence must be in [0, 1), got {min_confidence}.")


class LabelDecoder:
    """Predicts one path if every training document had one, and otherwise every label above a threshold."""

    def __init__(self, taxonomy: Taxonomy, path_ends: list[int] | None, min_confidence: float = 0) -> None:
        """Build the decoder's index tables.

        Args:
            taxonomy: The model's labels.
            path_ends: The labels at which training paths end, or None if a document can have several paths. A
                predicted path ends at one of these or at a leaf.
            min_confidence: A predicted label with a lower probability falls back to its nearest ancestor that has it.
        """
        validate_min_confidence(min_confidence)
        self.is_single_path = path_ends is not None
        self._min_logit = math.log(min_confidence / (1 - min_confidence)) if min_confidence else None
        self._label_count = len(taxonomy)
        leaves = taxonomy.get_leaf_labels(range(self._label_count))
        self._end_labels = np.array(sorted({*leaves, *(path_ends or [])}))
        # Row i lists label i and its ancestors, padded with the index of an extra column.
        max_ancestor_count = max(map(len, taxonomy.ancestor_sets))
        self._ancestor_table = np.full((self._label_count, max_ancestor_count), self._label_count)
        for label, ancestors in enumerate(taxonomy.ancestor_sets):
            self._ancestor_table[label, : len(ancestors)] = sorted(ancestors)

    def decode(self, logits: Logits, threshold: float = 0) -> LabelMask:
        """Return the predicted labels. `threshold` is a logit, and single-path decoding ignores it."""
        document_count = len(logits)
        if self.is_single_path:
            document_indices = np.arange(document_count)
            labels = self._find_best_end_labels(logits)
        else:
            document_indices, labels = np.nonzero(logits > threshold)
        predicted = self._build_mask_with_ancestors(document_indices, labels, document_count)
        if self._min_logit is None:
            return predicted
        document_indices, labels = np.nonzero(predicted & (logits >= self._min_logit))
        return self._build_mask_with_ancestors(document_indices, labels, document_count)

    def _find_best_end_labels(self, logits: Logits) -> NDArray[np.intp]:
        """Return the end of each most probable path. Under independent sigmoids, its logits have the largest sum."""
        padded_logits = np.pad(logits, ((0, 0), (0, 1)))
        path_scores = np.zeros((len(logits), len(self._end_labels)), logits.dtype)
        for labels in self._ancestor_table[self._end_labels].T:
            path_scores += padded_logits.take(labels, axis=1)  # `take` is six times as fast as indexing.
        return self._end_labels[path_scores.argmax(axis=1)]

    def _build_mask_with_ancestors(
        self, document_indices: NDArray[np.intp], labels: NDArray[np.intp], document_count: int
    ) -> LabelMask:
        padded_mask = np.zeros((document_count, self._label_count + 1), bool)
        padded_mask[document_indices[:, None], self._ancestor_table[labels]] = True
        return padded_mask[:, :-1]
