"""Confidence intervals for the difference between two models' F1, from a paired Poisson bootstrap."""

from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from hgclr_dist.evaluation.metrics import LabelCounts, build_positive_masks
from hgclr_dist.inference.decoding import LabelMask

RESAMPLE_COUNT = 1000
INTERVAL_QUANTILES = (0.025, 0.975)


class LabelMasks(NamedTuple):
    """One model's predicted and target labels for a batch of documents."""

    predicted: LabelMask
    targets: LabelMask

    def select_labels(self, labels: list[int]) -> "LabelMasks":
        """Return the columns of a subset of the labels."""
        return LabelMasks(self.predicted[:, labels], self.targets[:, labels])


class ScoreDifference(TypedDict):
    """One score of two models, and the 95% confidence interval of `new - old`."""

    old: float
    new: float
    difference: float
    interval: list[float]


class PairedBootstrap:
    """Resamples documents in one pass: each resample gives each document a Poisson weight that both models share."""

    def __init__(self, label_count: int) -> None:
        self._rng = np.random.default_rng(0)
        shape = (len(LabelCounts._fields), label_count, 1 + RESAMPLE_COUNT)  # Column 0 is the original sample.
        self._old_counts = LabelCounts(*np.zeros(shape))
        self._new_counts = LabelCounts(*np.zeros(shape))

    def add(self, old: LabelMasks, new: LabelMasks) -> None:
        """Count both models' results for the same batch of documents."""
        weights = self._rng.poisson(size=(len(old.predicted), 1 + RESAMPLE_COUNT)).astype(np.float64)
        weights[:, 0] = 1
        _add_weighted_counts(self._old_counts, old, weights)
        _add_weighted_counts(self._new_counts, new, weights)

    def compare_micro_f1(self) -> ScoreDifference:
        """Return the difference in Micro-F1."""
        return _summarize_difference(self._old_counts.compute_micro_f1(), self._new_counts.compute_micro_f1())

    def compare_macro_f1(self) -> ScoreDifference:
        """Return the difference in Macro-F1."""
        return _summarize_difference(self._old_counts.compute_macro_f1(), self._new_counts.compute_macro_f1())


def _add_weighted_counts(label_counts: LabelCounts, masks: LabelMasks, weights: NDArray[np.float64]) -> None:
    for counts, mask in zip(label_counts, build_positive_masks(masks.predicted, masks.targets), strict=True):
        for document_index, label in np.argwhere(mask).tolist():  # The mask is too sparse for a matrix product.
            counts[label] += weights[document_index]


def _summarize_difference(old_scores: NDArray[np.float64], new_scores: NDArray[np.float64]) -> ScoreDifference:
    differences = new_scores - old_scores
    return {
        "old": float(old_scores[0]),
        "new": float(new_scores[0]),
        "difference": float(differences[0]),
        "interval": np.quantile(differences[1:], INTERVAL_QUANTILES).tolist(),
    }
