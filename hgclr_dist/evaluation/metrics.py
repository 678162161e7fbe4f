"""F1 scores, computed from counts that can be summed over batches and workers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hgclr_dist.artifacts.records import Confusion, F1Scores, LabelScores, LevelScores, Scores
from hgclr_dist.inference.decoding import LabelDecoder, LabelMask, Logits
from hgclr_dist.taxonomy.graph import Taxonomy

MAX_CONFUSIONS = 20


class LabelCounts(NamedTuple):
    """Each label's numbers of documents. The arrays are [labels], or [labels, resamples] in the bootstrap."""

    true_positives: NDArray[Any]
    predicted_positives: NDArray[Any]
    actual_positives: NDArray[Any]

    def select_labels(self, labels: list[int] | NDArray[np.bool_]) -> "LabelCounts":
        """Return the counts of a subset of the labels."""
        return LabelCounts(*(counts[labels] for counts in self))

    def sum_labels(self) -> "LabelCounts":
        """Return the totals over all labels."""
        return LabelCounts(*(counts.sum(axis=0) for counts in self))

    def compute_f1(self) -> NDArray[np.float64]:
        """Return the elementwise F1, which is 0 for a label that no document has or is predicted to have."""
        return 2 * self.true_positives / np.maximum(self.predicted_positives + self.actual_positives, 1)

    def compute_micro_f1(self) -> NDArray[np.float64]:
        """Return the F1 of the totals."""
        return self.sum_labels().compute_f1()

    def compute_macro_f1(self) -> NDArray[np.float64]:
        """Return the mean of the labels' F1."""
        return self.compute_f1().mean(axis=0)

    def compute_f1_scores(self) -> F1Scores:
        """Return Micro-F1 and Macro-F1 of one-dimensional counts."""
        return {
            "micro_f1": float(self.compute_micro_f1()),
            "macro_f1": float(self.compute_macro_f1()),
            "labels": len(self.true_positives),
        }


def build_positive_masks(predicted: LabelMask, targets: LabelMask) -> tuple[LabelMask, LabelMask, LabelMask]:
    """Return the masks that the fields of `LabelCounts` count, in the order of those fields."""
    return predicted & targets, predicted, targets


class ConfusionCounts:
    """Accumulates the agreement between predicted and target labels."""

    def __init__(self, label_count: int) -> None:
        self.label_counts = LabelCounts(*np.zeros((len(LabelCounts._fields), label_count), np.int64))
        self.document_count = 0
        self.exact_match_count = 0
        self.confused_pairs: Counter[tuple[int, int]] = Counter()
        """Documents by their last false negative and last false positive. A label follows its ancestors."""

    def add(self, predicted: LabelMask, targets: LabelMask) -> None:
        """Count a batch of documents."""
        for counts, mask in zip(self.label_counts, build_positive_masks(predicted, targets), strict=True):
            counts += mask.sum(axis=0)
        false_negatives = targets & ~predicted
        false_positives = predicted & ~targets
        has_false_negative = false_negatives.any(axis=1)
        has_false_positive = false_positives.any(axis=1)
        self.document_count += len(targets)
        self.exact_match_count += int(np.count_nonzero(~has_false_negative & ~has_false_positive))
        is_confused = has_false_negative & has_false_positive
        missed_labels = _find_last_labels(false_negatives[is_confused])
        incorrect_labels = _find_last_labels(false_positives[is_confused])
        self.confused_pairs.update(zip(missed_labels, incorrect_labels, strict=True))

    def merge(self, other: Self) -> None:
        """Add the counts of other documents."""
        for counts, other_counts in zip(self.label_counts, other.label_counts, strict=True):
            counts += other_counts
        self.document_count += other.document_count
        self.exact_match_count += other.exact_match_count
        self.confused_pairs += other.confused_pairs


def _find_last_labels(mask: LabelMask) -> list[int]:
    return (mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)).tolist()


class ThresholdSweep:
    """Counts after decoding at each threshold, and under the paper's protocol: a probability of 0.5, no decoding."""

    def __init__(self, label_count: int, thresholds: Sequence[float]) -> None:
        self.decoded_counts = {threshold: ConfusionCounts(label_count) for threshold in thresholds}
        self.undecoded_counts = ConfusionCounts(label_count)

    def add(self, logits: Logits, targets: LabelMask, decoder: LabelDecoder) -> None:
        """Count a batch of documents."""
        self.undecoded_counts.add(logits > 0, targets)
        for threshold, counts in self.decoded_counts.items():
            counts.add(decoder.decode(logits, threshold), targets)

    def merge(self, other: Self) -> None:
        """Add the counts of other documents at the same thresholds."""
        self.undecoded_counts.merge(other.undecoded_counts)
        for threshold, counts in self.decoded_counts.items():
            counts.merge(other.decoded_counts[threshold])

    def select_threshold(self) -> float:
        """Return the threshold with the largest sum of Micro-F1 and Macro-F1. A tie goes to the one nearest zero."""

        def compute_sort_key(threshold: float) -> tuple[float, float]:
            scores = self.decoded_counts[threshold].label_counts.compute_f1_scores()
            return scores["micro_f1"] + scores["macro_f1"], -abs(threshold)

        return max(self.decoded_counts, key=compute_sort_key)

    def compute_scores(self, taxonomy: Taxonomy, split: str) -> Scores:
        """Return the scores at the best threshold. Macro-F1 averages over all the taxonomy's labels."""
        threshold = self.select_threshold()
        counts = self.decoded_counts[threshold]
        label_counts = counts.label_counts
        f1_scores = label_counts.compute_f1_scores()
        true_positives, predicted_positives, actual_positives = map(int, label_counts.sum_labels())
        return {
            "split": split,
            "documents": counts.document_count,
            **f1_scores,
            # Both label sets include their ancestors, so these are the hierarchical measures of Kiritchenko et al.
            "hierarchical_precision": true_positives / max(predicted_positives, 1),
            "hierarchical_recall": true_positives / max(actual_positives, 1),
            "hierarchical_f1": f1_scores["micro_f1"],
            "exact_match": counts.exact_match_count / max(counts.document_count, 1),
            "absent_labels": int(np.count_nonzero(label_counts.actual_positives == 0)),
            "labels_per_document": predicted_positives / max(counts.document_count, 1),
            "levels": _compute_level_scores(label_counts, taxonomy),
            "by_label": _compute_label_scores(label_counts, taxonomy),
            "confusions": _list_top_confusions(counts.confused_pairs, taxonomy),
            "threshold": threshold,
            "paper_protocol": self.undecoded_counts.label_counts.compute_f1_scores(),
        }


def _compute_level_scores(label_counts: LabelCounts, taxonomy: Taxonomy) -> list[LevelScores]:
    label_levels = np.array([len(path) for path in taxonomy.paths])
    return [
        {"level": level, **label_counts.select_labels(label_levels == level).compute_f1_scores()}
        for level in range(1, label_levels.max() + 1)
    ]


def _compute_label_scores(label_counts: LabelCounts, taxonomy: Taxonomy) -> list[LabelScores]:
    return [
        {
            "label": taxonomy.get_name_path(label),
            "f1": f1,
            "gold": int(label_counts.actual_positives[label]),
            "predicted": int(label_counts.predicted_positives[label]),
        }
        for label, f1 in enumerate(label_counts.compute_f1().tolist())
    ]


def _list_top_confusions(confused_pairs: Counter[tuple[int, int]], taxonomy: Taxonomy) -> list[Confusion]:
    top_pairs = sorted(confused_pairs, key=lambda pair: (-confused_pairs[pair], pair))[:MAX_CONFUSIONS]
    return [
        {
            "gold": taxonomy.get_name_path(missed_label),
            "predicted": taxonomy.get_name_path(incorrect_label),
            "documents": confused_pairs[missed_label, incorrect_label],
        }
        for missed_label, incorrect_label in top_pairs
    ]
