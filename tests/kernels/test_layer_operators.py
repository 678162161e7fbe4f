from types import SimpleNamespace

import pytest
import torch

from hgclr_kernels import (
    add_and_normalize,
    apply_dropout,
    apply_gelu,
    apply_linear,
    apply_rotary,
    gather_rows,
    sum_rows,
)
from tests.kernels.comparison import DEVICE, DTYPES, assert_matches_float64, build_dropout

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.parametrize(
    ("row_count", "width", "probability", "pre_norm"),
    [(1, 16, 0, False), (37, 312, 0.1, False), (21, 100, 0.5, True), (9, 768, 0, True)],
)
def test_add_and_normalize_matches_float64(row_count, width, probability, pre_norm, dtype):
    def operator(branch, residual, branch_bias, weight, bias, fused):
        norm = SimpleNamespace(weight=weight, bias=bias, eps=1e-5)
        options = {"branch_bias": branch_bias, "dropout": build_dropout(probability), "pre_norm": pre_norm}
        return add_and_normalize(branch, residual, norm, **options, fused=fused)

    assert_matches_float64(operator, dtype, [(row_count, width)] * 2, [(width,)] * 3)


def test_add_and_normalize_without_optional_inputs_matches_float64(dtype):
    def operator(branch, weight, fused):
        return add_and_normalize(branch, None, SimpleNamespace(weight=weight, bias=None, eps=1e-12), fused=fused)[0]

    assert_matches_float64(operator, dtype, [(70, 40)], [(40,)])


@pytest.mark.parametrize(("row_count", "width", "gated"), [(1, 8, False), (70, 300, False), (67, 2 * 260, True)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_gelu_matches_float64(row_count, width, gated, has_bias, dtype):
    def operator(inputs, bias=None, *, fused):
        return apply_gelu(3 * inputs, bias, gated=gated, fused=fused)

    assert_matches_float64(operator, dtype, [(row_count, width)], [(width,)] if has_bias else [])


@pytest.mark.parametrize(("row_count", "head_count", "head_size"), [(1, 1, 2), (45, 3, 26), (33, 2, 64)])
def test_rotary_matches_float64(row_count, head_count, head_size, dtype):
    angles = torch.arange(row_count * head_size // 2, device=DEVICE).view(row_count, -1)

    def operator(projections, fused):
        return apply_rotary(projections, angles.cos(), angles.sin(), fused=fused)

    assert_matches_float64(operator, dtype, [(row_count, 3, head_count, head_size)])


def test_dropout_matches_float64(dtype):
    assert_matches_float64(
        lambda values, fused: apply_dropout(values, build_dropout(0.3), fused=fused), dtype, [(35, 130)]
    )


@pytest.mark.parametrize("row_count", [3, 50])
def test_linear_with_several_weights_matches_float64(row_count, dtype):
    def operator(inputs, *parameters, fused):
        return apply_linear(inputs, parameters[:2], parameters[2:], fused=fused)

    assert_matches_float64(operator, dtype, [(row_count, 24)], [(8, 24), (16, 24), (8,), (16,)])


@pytest.mark.parametrize("width", [1, 200])
def test_gather_rows_and_sum_rows_match_float64(width, dtype):
    indices = torch.tensor([5] * 33 + [0, 8] * 16 + [2, 5], device=DEVICE)
    assert_matches_float64(lambda table, fused: gather_rows(table, indices, fused=fused), dtype, [(9, width)])
    assert_matches_float64(lambda values, fused: sum_rows(values, indices, 10, fused=fused), dtype, [(67, width)])
