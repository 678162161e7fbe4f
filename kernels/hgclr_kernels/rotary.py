"""Rotary position embeddings, applied to the queries and keys of a packed QKV projection."""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.compilation import launch_kernel
from hgclr_kernels.tiles import load_tile, store_tile

BLOCK_ROWS = 32


@triton.jit(do_not_specialize=["row_count"])
def rotary_kernel(
    input_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, output_ptr: tl.tensor,
    row_count: tl.tensor, direction: tl.tensor,
    HEAD_COUNT: tl.constexpr, HALF_SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program handles one query, key or value head. `direction` is 1, or -1 for the inverse rotation."""
    STRIDE: tl.constexpr = 6 * HEAD_COUNT * HALF_SIZE
    head = tl.program_id(0) % (3 * HEAD_COUNT)
    rows = (tl.program_id(0) // (3 * HEAD_COUNT)).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = rows < row_count
    columns = tl.arange(0, BLOCK_COLUMNS)
    input_ptr += head * 2 * HALF_SIZE
    output_ptr += head * 2 * HALF_SIZE
    low = load_tile(input_ptr, rows, row_mask, columns, HALF_SIZE, STRIDE).to(tl.float32)
    high = load_tile(input_ptr + HALF_SIZE, rows, row_mask, columns, HALF_SIZE, STRIDE).to(tl.float32)
    if head < 2 * HEAD_COUNT:
        cos = load_tile(cos_ptr, rows, row_mask, columns, HALF_SIZE)
        sin = load_tile(sin_ptr, rows, row_mask, columns, HALF_SIZE) * direction
        low, high = low * cos - high * sin, high * cos + low * sin
    store_tile(output_ptr, low, rows, row_mask, columns, HALF_SIZE, STRIDE)
    store_tile(output_ptr + HALF_SIZE, high, rows, row_mask, columns, HALF_SIZE, STRIDE)


def _launch_rotation(projections: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    row_count, _, head_count, head_size = projections.shape
    output = projections.new_empty(projections.shape)
    launch_kernel(
        rotary_kernel,
        (triton.cdiv(row_count, BLOCK_ROWS) * 3 * head_count,),
        projections.contiguous(),
        cos.contiguous(),
        sin.contiguous(),
        output,
        row_count,
        direction,
        head_count,
        head_size // 2,
        BLOCK_ROWS,
        triton.next_power_of_2(head_size // 2),
    )
    return output


class ApplyRotary(torch.autograd.Function):
    """The Triton implementation of `apply_rotary`."""

    @staticmethod
    @override
    def forward(ctx: Any, projections: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _launch_rotation(projections, cos, sin, 1.0)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _launch_rotation(grad_output, cos, sin, -1.0), None, None
