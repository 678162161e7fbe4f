"""Bias and GELU, or bias and GeGLU, in one pass. The backward pass also sums the bias's gradient."""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.compilation import launch_kernel
from hgclr_kernels.tiles import load_tile, load_vector, store_tile

BLOCK_ROWS = 8
BLOCK_COLUMNS = 256
BACKWARD_ROWS = 64  # Rows for each program, and so for each partial sum.


@triton.jit
def compute_gelu(inputs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the exact GELU and its derivative.

    The normal tail is formula 26.2.17 of Abramowitz and Stegun, with an error below 1e-7. It shares its exponential
    with the derivative.
    """
    density = 0.3989422804 * tl.exp2(inputs * inputs * -0.7213475204444817)
    t = 1 / (1 + 0.2316419 * tl.abs(inputs))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    cdf = tl.where(inputs > 0, 1 - tail, tail)
    return inputs * cdf, cdf + inputs * density


@triton.jit
def _load_inputs(
    input_ptr: tl.tensor, bias_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inputs = load_tile(input_ptr + OFFSET, rows, row_mask, columns, WIDTH, STRIDE).to(tl.float32)
    if bias_ptr is not None:
        inputs += load_vector(bias_ptr + OFFSET, columns, WIDTH)
    return inputs


@triton.jit(do_not_specialize=["row_count"])
def activation_forward_kernel(
    input_ptr: tl.tensor, bias_ptr: tl.tensor, output_ptr: tl.tensor, row_count: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of GELU(input + bias). With `GATED`, the second half of the columns multiplies it."""
    STRIDE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    column_blocks = tl.cdiv(WIDTH, BLOCK_COLUMNS)
    rows = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = rows < row_count
    columns = tl.program_id(0) % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    output, _ = compute_gelu(_load_inputs(input_ptr, bias_ptr, rows, row_mask, columns, 0, WIDTH, STRIDE))
    if GATED:
        output *= _load_inputs(input_ptr, bias_ptr, rows, row_mask, columns, WIDTH, WIDTH, STRIDE)
    store_tile(output_ptr, output, rows, row_mask, columns, WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def activation_backward_kernel(
    input_ptr: tl.tensor, bias_ptr: tl.tensor, grad_output_ptr: tl.tensor, grad_input_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr,
    PROGRAM_ROWS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the input's gradient for `PROGRAM_ROWS` rows, and their column sums to `partial_sums`."""
    STRIDE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    input_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    gate_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, PROGRAM_ROWS, BLOCK_ROWS):
        rows = tl.program_id(1).to(tl.int64) * PROGRAM_ROWS + start + tl.arange(0, BLOCK_ROWS)
        row_mask = rows < row_count
        grad_output = load_tile(grad_output_ptr, rows, row_mask, columns, WIDTH).to(tl.float32)
        activations, slopes = compute_gelu(_load_inputs(input_ptr, bias_ptr, rows, row_mask, columns, 0, WIDTH, STRIDE))
        grad_input = grad_output * slopes
        if GATED:
            grad_input *= _load_inputs(input_ptr, bias_ptr, rows, row_mask, columns, WIDTH, WIDTH, STRIDE)
            grad_gate = grad_output * activations
            store_tile(grad_input_ptr + WIDTH, grad_gate, rows, row_mask, columns, WIDTH, STRIDE)
            gate_sums += grad_gate
        store_tile(grad_input_ptr, grad_input, rows, row_mask, columns, WIDTH, STRIDE)
        input_sums += grad_input
    if bias_ptr is not None:
        partial_sums_ptr += tl.program_id(1) * STRIDE + columns
        tl.store(partial_sums_ptr, tl.sum(input_sums, 0), columns < WIDTH)
        if GATED:
            tl.store(partial_sums_ptr + WIDTH, tl.sum(gate_sums, 0), columns < WIDTH)


class ApplyGelu(torch.autograd.Function):
    """The Triton implementation of `apply_gelu`."""

    @staticmethod
    @override
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        inputs = inputs.contiguous()
        row_count = len(inputs)
        width = inputs.shape[1] // 2 if gated else inputs.shape[1]
        output = inputs.new_empty((row_count, width))
        launch_kernel(
            activation_forward_kernel,
            (triton.cdiv(row_count, BLOCK_ROWS) * triton.cdiv(width, BLOCK_COLUMNS),),
            inputs,
            bias,
            output,
            row_count,
            width,
            gated,
            BLOCK_ROWS,
            BLOCK_COLUMNS,
        )
        ctx.save_for_backward(inputs, bias)
        ctx.gated = gated
        return output

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, bias = ctx.saved_tensors
        row_count, width = grad_output.shape
        grad_input = torch.empty_like(inputs)
        partial_sums = inputs.new_empty((triton.cdiv(row_count, BACKWARD_ROWS), inputs.shape[1]), dtype=torch.float32)
        launch_kernel(
            activation_backward_kernel,
            (triton.cdiv(width, BLOCK_COLUMNS), len(partial_sums)),
            inputs,
            bias,
            grad_output.contiguous(),
            grad_input,
            partial_sums,
            row_count,
            width,
            ctx.gated,
            BACKWARD_ROWS,
            BLOCK_ROWS,
            BLOCK_COLUMNS,
        )
        return grad_input, None if bias is None else partial_sums.sum(0), None
