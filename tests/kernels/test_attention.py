import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hgclr_kernels import TreeBias, build_tile_table, compute_attention, compute_tree_attention, reference_attention
from tests.kernels.comparison import DEVICE, DTYPES, assert_matches_float64, build_dropout, build_layout


def get_shapes(lengths, head_size, cls_only, head_count=2):
    if cls_only:
        return [(sum(lengths), 2, head_count, head_size), (len(lengths), head_count, head_size)]
    return [(sum(lengths), 3, head_count, head_size)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "head_size", "window", "probability", "cls_only"),
    [
        ([1, 64, 65, 7, 7], 26, None, 0.1, False),
        ([3, 140], 32, 20, 0.3, False),
        ([70, 2, 0], 8, None, 0, False),
        ([33], 128, None, 0.1, False),
        ([1, 5, 5, 70, 0, 0], 64, None, 0.1, True),
        ([2, 90], 26, 4, 0, True),
    ],
)
def test_attention_matches_float64(lengths, head_size, window, probability, cls_only, dtype):
    def operator(projections, cls_queries=None, *, fused):
        options = {"cls_queries": cls_queries, "window": window, "dropout": build_dropout(probability)}
        return compute_attention(
            projections, build_layout(lengths), **options, backend="triton" if fused else "reference"
        )

    assert_matches_float64(operator, dtype, get_shapes(lengths, head_size, cls_only))


def compute_flash_as_documented(query, key, value, offsets, _, max_length, *__, scale, window_size_left, **___):
    assert offsets.dtype == torch.int32 and offsets[-1] == len(query) and offsets.diff().max() <= max_length
    assert query.shape[-1] % 8 == 0
    outputs = []
    for start, stop in itertools.pairwise(offsets.tolist()):
        positions = torch.arange(stop - start)
        mask = (positions[:, None] - positions).abs() <= (max_length if window_size_left is None else window_size_left)
        operands = (operand[start:stop].transpose(0, 1) for operand in (query, key, value))
        outputs.append(scaled_dot_product_attention(*operands, mask, scale=scale).transpose(0, 1))
    return (torch.cat(outputs),)


@pytest.mark.parametrize(("head_size", "window", "cls_only"), [(26, None, False), (32, 4, True)])
def test_flash_backend_matches_float64(head_size, window, cls_only, monkeypatch):
    """Without a GPU, this checks the arguments that the operator gets."""
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", compute_flash_as_documented)
    lengths = [1, 9, 70, 0, 0]

    def operator(projections, cls_queries=None, *, fused):
        backend = "flash" if fused else "reference"
        return compute_attention(
            projections, build_layout(lengths), cls_queries=cls_queries, window=window, backend=backend
        )

    assert_matches_float64(operator, DTYPES[-1], get_shapes(lengths, head_size, cls_only))


def test_attention_with_dropout_averages_to_attention_without():
    torch.manual_seed(0)
    projections = torch.randn(6, 3, 2, 8, device=DEVICE)
    expected = compute_attention(projections, build_layout([6]), backend="reference")
    repeated = projections.repeat(4000, 1, 1, 1)
    actual = compute_attention(repeated, build_layout([6] * 4000), dropout=build_dropout(0.2), backend="reference")
    torch.testing.assert_close(actual.view(4000, 6, -1).mean(0), expected, atol=0.05, rtol=0)
    assert actual.view(4000, 6, -1).std(0).min() > 0.01


def test_explicit_products_match_sdpa(monkeypatch):
    projections = torch.randn(30, 3, 4, 8, device=DEVICE)
    expected = compute_attention(projections, build_layout([30]), window=5, backend="reference")
    monkeypatch.setattr(reference_attention, "_should_use_sdpa", lambda _: False)
    monkeypatch.delattr(reference_attention, "scaled_dot_product_attention")
    torch.testing.assert_close(
        compute_attention(projections, build_layout([30]), window=5, backend="reference"), expected
    )


def build_ancestors(label_count, depth):
    rng = np.random.default_rng(label_count)
    paths = [(0,)]
    for label in range(1, label_count):
        parent = paths[-1] if label < depth else paths[rng.integers(label)]
        paths.append((*parent, label) if len(parent) < depth else (label,))
    return torch.tensor([path + (-1,) * (depth - len(path)) for path in paths], dtype=torch.int32).T.contiguous()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("label_count", "depth", "head_size", "probability"), [(2, 1, 8, 0), (70, 4, 48, 0.1)])
def test_tree_attention_matches_float64(label_count, depth, head_size, probability, dtype):
    ancestors = build_ancestors(label_count, depth).to(DEVICE)

    def operator(projections, edge_bias, spatial_bias, fused):
        tree = TreeBias(ancestors, edge_bias[ancestors] * (ancestors >= 0), spatial_bias)
        return compute_tree_attention(
            projections, tree, dropout=build_dropout(probability), block_pairs=2000, fused=fused
        )

    assert_matches_float64(operator, dtype, [(label_count, 3, 2, head_size)], [(label_count,), (2 * depth + 1,)])


@pytest.mark.parametrize("seed", range(20))
def test_tile_table_covers_each_row_once(seed):
    lengths = np.random.default_rng(seed).choice([0, 1, 63, 64, 65, 128, 300], 9)
    table = build_tile_table(lengths)
    rows = [
        row for start, length, offset, _ in table for row in range(start + offset, start + min(offset + 64, length))
    ]
    assert sorted(rows) == list(range(lengths.sum()))
    assert all(lengths[sequence_index] == length for _, length, _, sequence_index in table if length)
