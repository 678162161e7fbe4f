"""Statistics of the reference's Gumbel noise. The kernel tests verify that the kernels compute the same values."""

import numpy as np
import pytest
import torch
from scipy import stats

from hgclr_dist.model.positive_views import compute_token_seeds
from hgclr_kernels.hashing import compute_gumbel_noise


@pytest.fixture(scope="module", params=["consecutive seeds", "token seeds"])
def noise(request):
    """[8192 tokens, 141 labels]."""
    seeds = torch.arange(8192, dtype=torch.int32)
    if request.param == "token seeds":
        document_seeds = torch.from_numpy(np.random.default_rng(0).integers(-(2**31), 2**31, 16, dtype=np.int32))
        seeds = compute_token_seeds(document_seeds, seeds // 512, seeds % 512)
    return compute_gumbel_noise(seeds, 141).double().numpy()


def test_noise_has_standard_gumbel_distribution(noise):
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 0.001
    assert stats.kstest(noise.ravel(), "gumbel_r", args=(0.01,)).pvalue < 0.001  # The test detects a shift of 0.01.


def test_noise_is_uncorrelated_between_labels_and_between_tokens(noise):
    label_correlations = np.corrcoef(noise.T) - np.eye(noise.shape[1])
    assert np.abs(label_correlations).max() < 5.5 / len(noise) ** 0.5
    for lag in (1, 2, 512):
        assert abs(np.corrcoef(noise[lag:].ravel(), noise[:-lag].ravel())[0, 1]) < 4 / noise.size**0.5


def test_noise_added_to_scores_gives_argmax_with_softmax_distribution(noise):
    scores = np.linspace(-1, 1, noise.shape[1])
    argmax_counts = np.bincount((scores + noise).argmax(1), minlength=len(scores))
    assert stats.chisquare(argmax_counts, len(noise) * np.exp(scores) / np.exp(scores).sum()).pvalue > 0.001
