"""Tiles of a `TreeBias` and of its gradient, computed from the ancestor table inside the attention kernels.

`depth` is a run-time value, so that the loops over levels are not unrolled and need few registers at any depth.
"""

import triton
import triton.language as tl


@triton.jit
def _load_level(table_ptr: tl.tensor, level: tl.tensor, labels: tl.tensor, label_count: tl.tensor) -> tl.tensor:
    return tl.load(table_ptr + level * label_count + tl.minimum(labels, label_count - 1))


@triton.jit
def compute_tree_bias(
    logits: tl.tensor, ancestors_ptr: tl.tensor, edge_bias_ptr: tl.tensor, spatial_bias_ptr: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, label_count: tl.tensor, depth: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the [rows, columns] tiles of the bias and of the distances. Both are symmetric in the two labels."""
    distances = logits * 0.0  # Derived from `logits`, these tiles keep the tensor cores' register layout.
    bias = distances
    for level in range(depth):
        row_ancestors = _load_level(ancestors_ptr, level, rows[:, None], label_count)
        column_ancestors = _load_level(ancestors_ptr, level, columns[None, :], label_count)
        row_edges = _load_level(edge_bias_ptr, level, rows[:, None], label_count)
        column_edges = _load_level(edge_bias_ptr, level, columns[None, :], label_count)
        edge_counts = (row_ancestors >= 0).to(tl.float32) + (column_ancestors >= 0).to(tl.float32)
        diverges = row_ancestors != column_ancestors
        distances = tl.where(diverges, distances + edge_counts, distances)
        bias = tl.where(diverges, bias + (row_edges + column_edges), bias)
    bias /= tl.maximum(distances, 1.0)
    for distance in range(2 * depth + 1):
        bias = tl.where(distances == distance, bias + tl.load(spatial_bias_ptr + distance), bias)
    return bias, distances


@triton.jit
def accumulate_tree_gradient(
    totals: tl.tensor, grad_bias: tl.tensor, distances: tl.tensor, ancestors_ptr: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, label_count: tl.tensor, depth: tl.tensor, SPATIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add a tile's gradient to each row's `totals`: for the row's own edges, and then for each distance if `SPATIAL`.

    The query kernel covers the edges on the query's path and the distances. The key kernel covers the key's path.
    """
    slots = tl.arange(0, totals.shape[1])[None, :]
    if SPATIAL:
        for distance in range(2 * depth + 1):
            row_sums = tl.sum(tl.where(distances == distance, grad_bias, 0.0), 1, keep_dims=True)
            totals += tl.where(slots == depth + distance, row_sums, 0.0)
    grad_edges = grad_bias / tl.maximum(distances, 1.0)
    for level in range(depth):
        row_ancestors = _load_level(ancestors_ptr, level, rows[:, None], label_count)
        column_ancestors = _load_level(ancestors_ptr, level, columns[None, :], label_count)
        row_sums = tl.sum(tl.where(row_ancestors != column_ancestors, grad_edges, 0.0), 1, keep_dims=True)
        totals += tl.where(slots == level, row_sums, 0.0)
    return totals
