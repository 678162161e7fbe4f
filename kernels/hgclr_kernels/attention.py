"""Launches the attention kernels and connects them to autograd."""

from typing import Any, Literal, override

import torch
import triton
from torch import Tensor

from hgclr_kernels import attention_kernels as kernels
from hgclr_kernels.arguments import TILE_ROWS, Dropout
from hgclr_kernels.compilation import is_hopper, launch_kernel
from hgclr_kernels.triton_random import get_dropout_arguments

Pass = Literal["forward", "query", "key"]
MIN_BLOCK = 16  # The smallest size of a tensor-core product.


def get_launch_options(
    kernel: Pass, head_size: int, dtype: torch.dtype, *, has_tree: bool, cls_only: bool
) -> dict[str, int]:
    """Return blocks that compile without spills. A program holds an outer block, and loops over inner ones."""
    block_columns = max(triton.next_power_of_2(head_size), MIN_BLOCK)
    is_wide = block_columns > 64
    block_outer = TILE_ROWS
    block_inner = 32 if kernel == "key" else 64
    warp_count = 4
    stage_count = 3
    if dtype == torch.float32:
        block_outer = block_inner = MIN_BLOCK
        warp_count = 8 if is_wide else 4
        stage_count = 1
    elif is_wide or has_tree or head_size % 8:  # Unaligned heads need an address for each element.
        block_inner //= 2
        stage_count = 2
        if not is_hopper():  # Other GPUs hold the operands of a product in registers.
            block_outer = 32
            block_inner = MIN_BLOCK
            warp_count = 2 if kernel == "query" else 4
    elif kernel != "forward" and not is_hopper():
        block_inner //= 2
    if cls_only and kernel == "key":
        block_inner = MIN_BLOCK
        stage_count = 1
    elif cls_only:
        block_outer = MIN_BLOCK
    blocks = {"BLOCK_OUTER": block_outer, "BLOCK_INNER": block_inner, "BLOCK_COLUMNS": block_columns}
    return blocks | {"num_warps": warp_count, "num_stages": stage_count}


def _launch(kernel: Pass, tensors: list[Tensor | None], arguments: dict[str, Any]) -> None:
    cls_only = arguments["CLS_ONLY"]
    assert tensors[0] is not None
    options = get_launch_options(
        kernel, arguments["HEAD_SIZE"], tensors[0].dtype, has_tree=arguments["depth"] > 0, cls_only=cls_only
    )
    blocks_per_tile = 1 if cls_only and kernel != "key" else TILE_ROWS // options["BLOCK_OUTER"]
    tiles = arguments["tiles_ptr"]
    tile_count = triton.cdiv(arguments["query_row_count"], TILE_ROWS) if tiles is None else len(tiles)
    grid = tile_count * arguments["HEAD_COUNT"], blocks_per_tile
    function = {
        "forward": kernels.attention_forward_kernel,
        "query": kernels.attention_backward_query_kernel,
        "key": kernels.attention_backward_key_kernel,
    }[kernel]
    launch_kernel(function, grid, *tensors, **arguments, **options)


def _split_operands(projections: Tensor, cls_queries: Tensor | None) -> list[Tensor]:
    """Return views that start at the first query and at the first key. Each row's values follow its keys."""
    return [projections[:, 0], projections[:, 1]] if cls_queries is None else [cls_queries, projections[:, 0]]


class ComputeAttention(torch.autograd.Function):
    """The Triton implementation of `compute_attention` and `compute_tree_attention`."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        projections: Tensor,
        cls_queries: Tensor | None,
        tiles: Tensor | None,
        window: int | None,
        dropout: Dropout | None,
        ancestors: Tensor | None,
        edge_bias: Tensor | None,
        spatial_bias: Tensor | None,
    ) -> Tensor:
        projections = projections.contiguous()
        cls_queries = None if cls_queries is None else cls_queries.contiguous()
        queries, keys = _split_operands(projections, cls_queries)
        query_count, head_count, head_size = queries.shape
        ctx.arguments = get_dropout_arguments(dropout) | {
            "tiles_ptr": tiles,
            "ancestors_ptr": ancestors,
            "edge_bias_ptr": None if edge_bias is None else edge_bias.detach().contiguous(),
            "spatial_bias_ptr": None if spatial_bias is None else spatial_bias.detach(),
            "query_row_count": query_count,
            "HEAD_COUNT": head_count,
            "HEAD_SIZE": head_size,
            "QUERY_STRIDE": queries.stride(0),
            "KEY_STRIDE": keys.stride(0),
            "CLS_ONLY": cls_queries is not None,
            "WINDOW": window,
            "depth": 0 if ancestors is None else len(ancestors),
        }
        # An empty sequence has a row of `cls_queries` but no tile, so no program writes its output.
        allocate = queries.new_empty if cls_queries is None else queries.new_zeros
        output = allocate((query_count, head_count * head_size))
        lse = queries.new_empty((head_count, query_count), dtype=torch.float32)
        _launch("forward", [queries, keys, output, lse], ctx.arguments)
        ctx.save_for_backward(projections, cls_queries, output, lse)
        return output

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        projections, cls_queries, output, lse = ctx.saved_tensors
        operands = _split_operands(projections, cls_queries)
        grad_output = grad_output.contiguous()
        grad_projections = torch.empty_like(projections)
        grad_cls_queries = None if cls_queries is None else torch.zeros_like(cls_queries)
        grad_queries, grad_keys = _split_operands(grad_projections, grad_cls_queries)
        delta = torch.empty_like(lse)

        depth = ctx.arguments["depth"]
        slot_count = triton.next_power_of_2(3 * depth + 1)
        arguments = ctx.arguments | {"TREE_SLOTS": slot_count}
        grad_tree = lse.new_empty((2, *lse.shape, slot_count)) if depth else None
        query_side, key_side = (None, None) if grad_tree is None else grad_tree
        _launch("query", [*operands, output, grad_output, lse, delta, grad_queries, query_side], arguments)
        _launch("key", [*operands, grad_output, lse, delta, grad_keys, key_side], arguments)

        grad_edge_bias = grad_spatial_bias = None
        if grad_tree is not None:
            totals = grad_tree.sum((0, 1))
            grad_edge_bias = totals[:, :depth].T
            grad_spatial_bias = totals[:, depth : 3 * depth + 1].sum(0)
        return grad_projections, grad_cls_queries, None, None, None, None, grad_edge_bias, grad_spatial_bias
