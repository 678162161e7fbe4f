import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import f1_score

from hgclr_dist.evaluation.bootstrap import LabelMasks, PairedBootstrap

DOCUMENT_COUNT = 400


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_bootstrap_interval_matches_scipy(average):
    rng = np.random.default_rng(0)
    targets = rng.random((DOCUMENT_COUNT, 6)) < [0.05, 0.1, 0.2, 0.3, 0.5, 0.6]
    old = targets ^ (rng.random(targets.shape) < 0.2)
    new = np.where(rng.random(targets.shape) < 0.2, targets, old)
    all_indices = np.arange(DOCUMENT_COUNT)
    bootstrap = PairedBootstrap(6)
    for indices in np.array_split(all_indices, 3):
        bootstrap.add(LabelMasks(old[indices], targets[indices]), LabelMasks(new[indices], targets[indices]))
    actual = getattr(bootstrap, f"compare_{average}_f1")()

    def compute_f1(predicted, indices):
        axis = 0 if average == "macro" else None
        true_positives = (predicted & targets)[indices].sum(axis)
        return np.mean(2 * true_positives / (predicted[indices].sum(axis) + targets[indices].sum(axis)))

    def compute_difference(indices):
        return compute_f1(new, indices) - compute_f1(old, indices)

    expected = scipy.stats.bootstrap([all_indices], compute_difference, n_resamples=3000, method="percentile", rng=0)
    assert actual["old"] == pytest.approx(f1_score(targets, old, average=average))
    assert actual["new"] == pytest.approx(f1_score(targets, new, average=average))
    assert actual["difference"] == pytest.approx(compute_difference(all_indices))
    assert actual["interval"] == pytest.approx(expected.confidence_interval, abs=0.0012)
