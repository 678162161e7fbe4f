"""The kernels draw the reference's masks (see their tests), so these statistics are theirs too."""

import numpy as np
import pytest
import torch
from scipy import stats

from hgclr_kernels import Dropout, apply_dropout

SHAPE = (4096, 512)


def draw_mask(probability, seed=0, site=0):
    dropout = Dropout(probability, torch.tensor([seed], dtype=torch.int32), site)
    return (apply_dropout(torch.ones(SHAPE), dropout, fused=False) == 0).double().numpy()


def standardize(mask, probability):
    return (mask - probability) / np.sqrt(probability * (1 - probability))


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_counts_are_binomial_overall_by_row_and_by_column(probability):
    values = standardize(draw_mask(probability), probability)
    assert abs(values.mean()) < 4 / np.sqrt(values.size)
    for axis in (0, 1):
        scores = values.sum(axis) / np.sqrt(SHAPE[axis])
        assert 0.0005 < stats.chi2.cdf((scores**2).sum(), len(scores)) < 0.9995


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_every_pair_of_columns_and_of_rows_is_uncorrelated(probability):
    values = standardize(draw_mask(probability), probability)
    for matrix in (values.T, values[:512]):
        scores = (matrix @ matrix.T / np.sqrt(matrix.shape[1]))[np.triu_indices(len(matrix), 1)]
        assert scores.std() == pytest.approx(1, abs=0.02)
        assert np.abs(scores).max() < 6.5


@pytest.mark.parametrize("lag", [1, 2, 12, 64])
def test_corners_of_rectangles_are_jointly_independent(lag):
    """A hash that only combined a row's bits with a column's would fail this."""
    mask = draw_mask(0.5).astype(int)
    corners = mask[:-lag, :-lag] + 2 * mask[lag:, :-lag] + 4 * mask[:-lag, lag:] + 8 * mask[lag:, lag:]
    assert stats.chisquare(np.bincount(corners[:: lag + 1 + lag % 2, :: 2 * lag + 1].ravel())).pvalue > 0.001


@pytest.mark.parametrize(("seed", "site"), [(1, 0), (0, 1), (-(2**31), 0), (1, 1)])
def test_other_seeds_and_sites_give_independent_masks(seed, site):
    product = standardize(draw_mask(0.1), 0.1) * standardize(draw_mask(0.1, seed, site), 0.1)
    assert abs(product.mean()) < 4 / np.sqrt(product.size)


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    values = torch.ones(1001, 333, requires_grad=True)
    output = apply_dropout(values, Dropout(0.1, torch.tensor([7], dtype=torch.int32), 0), fused=False)
    output.sum().backward()
    assert output.mean().item() == pytest.approx(1, abs=0.002)
    assert torch.equal(values.grad, output)
