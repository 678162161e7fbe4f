from collections import Counter

import hiclass.metrics
import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from hgclr_dist.evaluation.metrics import ThresholdSweep
from hgclr_dist.inference.decoding import LabelDecoder
from hgclr_dist.reporting.console import build_score_table
from hgclr_dist.taxonomy.graph import Taxonomy

TAXONOMY = Taxonomy.from_paths({(parent, leaf): 1 for parent in "ab" for leaf in "xyz"})
DECODER = LabelDecoder(TAXONOMY, None)
THRESHOLDS = [0, -1, -3]


@pytest.fixture(scope="module")
def logits_and_targets():
    """Noisy logits that are too low, and targets in which one label never occurs."""
    rng = np.random.default_rng(0)
    targets = DECODER.decode(rng.normal([0, -1, -1, -2, -9, -1, -1, -2], size=(200, 8)))
    return rng.normal(2 * targets - 2.5), targets


def build_sweep(logits, targets, thresholds=THRESHOLDS, decoder=DECODER):
    sweep = ThresholdSweep(targets.shape[1], thresholds)
    sweep.add(logits, targets, decoder)
    return sweep


def assert_f1_matches_scikit_learn(scores, targets, predicted):
    assert scores["labels"] == targets.shape[1]
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(f1_score(targets, predicted, average=average, zero_division=0))


def test_compute_scores_matches_scikit_learn(logits_and_targets):
    logits, targets = logits_and_targets
    scores = build_sweep(logits, targets).compute_scores(TAXONOMY, "dev")
    predicted = DECODER.decode(logits, -1)
    assert (scores["split"], scores["documents"], scores["threshold"]) == ("dev", 200, -1)
    assert scores["absent_labels"] == 1
    assert build_score_table(scores, "dev").caption.endswith("Macro-F1: 1")
    assert scores["exact_match"] == pytest.approx(accuracy_score(targets, predicted))
    assert scores["labels_per_document"] == predicted.sum(axis=1).mean()
    assert_f1_matches_scikit_learn(scores, targets, predicted)
    assert_f1_matches_scikit_learn(scores["paper_protocol"], targets, logits > 0)
    for level_scores, labels in zip(scores["levels"], [slice(2), slice(2, 8)], strict=True):
        assert_f1_matches_scikit_learn(level_scores, targets[:, labels], predicted[:, labels])
    label_f1 = f1_score(targets, predicted, average=None, zero_division=0)
    assert [row["f1"] for row in scores["by_label"]] == pytest.approx(label_f1)
    assert [row["gold"] for row in scores["by_label"]] == targets.sum(axis=0).tolist()
    assert [row["predicted"] for row in scores["by_label"]] == predicted.sum(axis=0).tolist()


def test_sweep_in_batches_or_merged_equals_single_batch(logits_and_targets):
    logits, targets = logits_and_targets
    sweep = build_sweep(logits[:70], targets[:70])
    sweep.add(logits[70:100], targets[70:100], DECODER)
    sweep.merge(build_sweep(logits[100:], targets[100:]))
    assert sweep.compute_scores(TAXONOMY, "dev") == build_sweep(logits, targets).compute_scores(TAXONOMY, "dev")


def test_select_threshold_tie_prefers_nearest_to_zero(logits_and_targets):
    _, targets = logits_and_targets
    assert build_sweep(np.where(targets, 9, -9), targets, [-3, 1, -0.5, 2]).select_threshold() == -0.5


def test_compute_scores_matches_hiclass_and_counts_confusions():
    paths = [["a", "x", "p"], ["a", "x", "q"], ["a", "y"], ["b", "z"], ["c"]]
    taxonomy = Taxonomy.from_paths({tuple(path): 1 for path in paths})
    masks = np.array([[label.name in path for label in taxonomy.labels] for path in paths])
    target_indices, predicted_indices = np.random.default_rng(0).integers([[5], [4]], size=(2, 300))
    logits = np.where(masks[predicted_indices], 1.0, -1.0)
    sweep = build_sweep(logits, masks[target_indices], [0], LabelDecoder(taxonomy, None))
    scores = sweep.compute_scores(taxonomy, "dev")

    padded_paths = np.array([path + [""] * (3 - len(path)) for path in paths])
    for name in ("precision", "recall", "f1"):
        expected = getattr(hiclass.metrics, name)(padded_paths[target_indices], padded_paths[predicted_indices])
        assert scores[f"hierarchical_{name}"] == pytest.approx(expected)
    pairs = Counter(zip(target_indices, predicted_indices, strict=True))
    expected_counts = {pair: count for pair, count in pairs.items() if pair[0] != pair[1]}
    confusions = scores["confusions"]
    actual_counts = {(paths.index(row["gold"]), paths.index(row["predicted"])): row["documents"] for row in confusions}
    assert actual_counts == expected_counts
    assert list(actual_counts.values()) == sorted(expected_counts.values(), reverse=True)
