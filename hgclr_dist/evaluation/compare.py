"""Compares two models on the same documents, to decide whether the new one may replace the old one."""

from collections.abc import Iterator, Mapping
from typing import TypedDict

import numpy as np

from hgclr_dist.artifacts.records import F1Scores
from hgclr_dist.config.schema import Source, Split
from hgclr_dist.errors import UserError
from hgclr_dist.evaluation.bootstrap import LabelMasks, PairedBootstrap, ScoreDifference
from hgclr_dist.evaluation.evaluate import iter_logits_and_targets
from hgclr_dist.evaluation.evaluation_set import EvaluationSet
from hgclr_dist.evaluation.metrics import ConfusionCounts, LabelCounts
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.inference.decoding import LabelMask
from hgclr_dist.sources.reader import DocumentSource
from hgclr_dist.taxonomy.alignment import TaxonomyDiff, align_labels, diff_labels
from hgclr_dist.taxonomy.graph import Taxonomy


class LabelRegression(TypedDict):
    """A label whose F1 decreased, and its number of documents."""

    label: list[str]
    old: float
    new: float
    gold: int


class Comparison(TypedDict):
    """The differences between two models."""

    passed: bool
    split: str
    documents: int
    labels: int
    """The number of labels that both models have. `micro_f1`, `macro_f1` and `worse` cover only these."""
    micro_f1: ScoreDifference
    macro_f1: ScoreDifference
    changed: float
    """The fraction of documents whose predicted labels differ."""
    worse: list[LabelRegression]
    taxonomy: TaxonomyDiff
    old: F1Scores
    """Like `new`, over all the model's own labels."""
    new: F1Scores


def compare(
    old: Classifier,
    new: Classifier,
    documents: DocumentSource,
    split: Split = "test",
    max_drop: float | None = None,
    source: Source | None = None,
) -> Comparison:
    """Compare two models' Micro-F1 and Macro-F1 over their shared labels, with 95% confidence intervals.

    Args:
        old: The baseline.
        new: The candidate.
        documents: As for `evaluate`.
        split: As for `evaluate`.
        max_drop: `new` fails if an interval extends below `-max_drop`. By default it fails only if an interval lies
            entirely below zero.
        source: As for `evaluate`.

    Returns:
        The object that `hgclr compare --json` prints.

    Raises:
        UserError: An argument or a document is invalid, the split is empty, or the models share no label.
    """
    if max_drop is not None and not 0 <= max_drop < 1:
        raise UserError(f"max_drop must be in [0, 1), such as 0.01 for one point of F1, got {max_drop}.")
    old_taxonomy = old.metadata.taxonomy
    new_taxonomy = new.metadata.taxonomy
    alignment = align_labels(old_taxonomy, new_taxonomy)
    if not alignment:
        raise UserError("The two models have no label in common, so they cannot be compared.")
    evaluation_set = EvaluationSet.open([new.metadata, old.metadata], documents, split, source)

    old_counts = ConfusionCounts(len(old_taxonomy))
    new_counts = ConfusionCounts(len(new_taxonomy))
    bootstrap = PairedBootstrap(len(alignment))
    changed_count = 0
    paired_blocks = zip(_iter_label_masks(old, evaluation_set), _iter_label_masks(new, evaluation_set), strict=True)
    for old_masks, new_masks in paired_blocks:
        old_counts.add(old_masks.predicted, old_masks.targets)
        new_counts.add(new_masks.predicted, new_masks.targets)
        old_shared = old_masks.select_labels(list(alignment))
        new_shared = new_masks.select_labels(list(alignment.values()))
        bootstrap.add(old_shared, new_shared)
        changed_count += _count_changed(
            old_masks.predicted, new_masks.predicted, old_shared.predicted & new_shared.predicted
        )

    micro_f1 = bootstrap.compare_micro_f1()
    macro_f1 = bootstrap.compare_macro_f1()
    return {
        "passed": _is_acceptable(micro_f1, max_drop) and _is_acceptable(macro_f1, max_drop),
        "split": evaluation_set.split,
        "documents": old_counts.document_count,
        "labels": len(alignment),
        "micro_f1": micro_f1,
        "macro_f1": macro_f1,
        "changed": changed_count / old_counts.document_count,
        "worse": _find_regressions(old_counts.label_counts, new_counts.label_counts, alignment, new_taxonomy),
        "taxonomy": diff_labels(old_taxonomy, new_taxonomy),
        "old": old_counts.label_counts.compute_f1_scores(),
        "new": new_counts.label_counts.compute_f1_scores(),
    }


def _iter_label_masks(classifier: Classifier, evaluation_set: EvaluationSet) -> Iterator[LabelMasks]:
    for logits, targets in iter_logits_and_targets(classifier, evaluation_set.read_tables(classifier)):
        yield LabelMasks(classifier.decoder.decode(logits, classifier.metadata.threshold), targets)


def _count_changed(old_predicted: LabelMask, new_predicted: LabelMask, both_predicted: LabelMask) -> int:
    """Count the documents for which one model predicts a label that the other does not predict, or does not have."""
    max_label_counts = np.maximum(old_predicted.sum(axis=1), new_predicted.sum(axis=1))
    return int(np.count_nonzero(max_label_counts > both_predicted.sum(axis=1)))


def _is_acceptable(difference: ScoreDifference, max_drop: float | None) -> bool:
    lower_bound, upper_bound = difference["interval"]
    if max_drop is None:
        return upper_bound >= 0
    return lower_bound >= -max_drop


def _find_regressions(
    old_counts: LabelCounts, new_counts: LabelCounts, alignment: Mapping[int, int], new_taxonomy: Taxonomy
) -> list[LabelRegression]:
    """Return the shared labels whose F1 decreased, the largest decrease first."""
    old_f1 = old_counts.compute_f1().tolist()
    new_f1 = new_counts.compute_f1().tolist()
    regressions: list[LabelRegression] = [
        {
            "label": new_taxonomy.get_name_path(new_label),
            "old": old_f1[old_label],
            "new": new_f1[new_label],
            "gold": int(new_counts.actual_positives[new_label]),
        }
        for old_label, new_label in alignment.items()
        if new_f1[new_label] < old_f1[old_label]
    ]
    return sorted(regressions, key=lambda regression: regression["new"] - regression["old"])
