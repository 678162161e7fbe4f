"""Gathering rows by index and summing rows by index. Each is the other's gradient, and neither adds atomically."""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.compilation import launch_kernel
from hgclr_kernels.tiles import load_tile

BLOCK_ROWS = 16
MAX_BLOCK_COLUMNS = 128


@triton.jit(do_not_specialize=["index_count"])
def sum_rows_kernel(
    values_ptr: tl.tensor, sorted_indices_ptr: tl.tensor, order_ptr: tl.tensor, output_ptr: tl.tensor,
    index_count: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The program at the start of each run of equal `sorted_indices` adds that run's rows, in order."""
    start = tl.program_id(0)
    index = tl.load(sorted_indices_ptr + start)
    if index != tl.load(sorted_indices_ptr + start - 1, start > 0, -1):
        columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        total = tl.zeros((BLOCK_COLUMNS,), tl.float32)
        next_index = index
        while next_index == index:
            positions = start + tl.arange(0, BLOCK_ROWS)
            in_run = tl.load(sorted_indices_ptr + positions, positions < index_count, -1) == index
            rows = tl.load(order_ptr + positions, positions < index_count, 0)
            start += BLOCK_ROWS
            next_index = tl.load(sorted_indices_ptr + start, start < index_count, -1)
            total += tl.sum(load_tile(values_ptr, rows, in_run, columns, WIDTH).to(tl.float32), 0)
        output_ptr += index.to(tl.int64) * WIDTH
        tl.store(output_ptr + columns, total.to(output_ptr.dtype.element_ty), columns < WIDTH)


def _launch_sum(values: Tensor, indices: Tensor, row_count: int, dtype: torch.dtype) -> Tensor:
    width = values.shape[1]
    output = values.new_zeros((row_count, width), dtype=dtype)
    sorted_indices, order = indices.int().sort(stable=True)
    block_columns = min(triton.next_power_of_2(width), MAX_BLOCK_COLUMNS)
    launch_kernel(
        sum_rows_kernel,
        (len(indices), triton.cdiv(width, block_columns)),
        values.contiguous(),
        sorted_indices,
        order,
        output,
        len(indices),
        width,
        BLOCK_ROWS,
        block_columns,
        num_warps=1,
    )
    return output


class GatherRows(torch.autograd.Function):
    """The Triton implementation of `gather_rows`."""

    @staticmethod
    @override
    def forward(ctx: Any, table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.row_count = len(table)
        ctx.table_dtype = table.dtype
        return table.index_select(0, indices).to(dtype)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        [indices] = ctx.saved_tensors
        return _launch_sum(grad_output, indices, ctx.row_count, ctx.table_dtype), None, None


class SumRows(torch.autograd.Function):
    """The Triton implementation of `sum_rows`."""

    @staticmethod
    @override
    def forward(ctx: Any, values: Tensor, indices: Tensor, row_count: int) -> Tensor:
        ctx.save_for_backward(indices)
        return _launch_sum(values, indices, row_count, values.dtype)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        [indices] = ctx.saved_tensors
        return grad_output.index_select(0, indices), None, None
