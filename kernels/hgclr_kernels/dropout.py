"""Dropout on its own, for the sites that no other kernel includes."""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.arguments import Dropout
from hgclr_kernels.compilation import launch_kernel
from hgclr_kernels.tiles import load_tile, store_tile
from hgclr_kernels.triton_random import drop_elements, get_dropout_arguments

BLOCK_ROWS = 16
BLOCK_COLUMNS = 128


@triton.jit(do_not_specialize=["row_count", "site"])
def dropout_kernel(
    input_ptr: tl.tensor, output_ptr: tl.tensor, row_count: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor,
    DROPOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Apply dropout to one tile. The backward pass applies the same mask to the gradient."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    values = load_tile(input_ptr, rows.to(tl.int64), rows < row_count, columns, WIDTH).to(tl.float32)
    values = drop_elements(values, rows, columns, seed_ptr, site, DROPOUT)
    store_tile(output_ptr, values, rows.to(tl.int64), rows < row_count, columns, WIDTH)


def _launch_dropout(values: Tensor, dropout: Dropout) -> Tensor:
    row_count, width = values.shape
    output = values.new_empty(values.shape)
    launch_kernel(
        dropout_kernel,
        (triton.cdiv(row_count, BLOCK_ROWS), triton.cdiv(width, BLOCK_COLUMNS)),
        values.contiguous(),
        output,
        row_count,
        WIDTH=width,
        BLOCK_ROWS=BLOCK_ROWS,
        BLOCK_COLUMNS=BLOCK_COLUMNS,
        **get_dropout_arguments(dropout),
    )
    return output


class ApplyDropout(torch.autograd.Function):
    """The Triton implementation of `apply_dropout`."""

    @staticmethod
    @override
    def forward(ctx: Any, values: Tensor, dropout: Dropout) -> Tensor:
        ctx.dropout = dropout
        return _launch_dropout(values, dropout)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _launch_dropout(grad_output, ctx.dropout), None
