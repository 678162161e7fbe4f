"""Bias, dropout, residual addition and LayerNorm in one pass over the activations."""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.arguments import Dropout
from hgclr_kernels.compilation import launch_kernel
from hgclr_kernels.tiles import load_tile, load_vector, store_tile
from hgclr_kernels.triton_random import drop_elements, get_dropout_arguments

TILE_ELEMENTS = 2048
MAX_BACKWARD_PROGRAMS = 528  # Four for each multiprocessor of an H100.


@triton.jit
def _standardize_rows(
    values: tl.tensor, columns: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows with mean 0 and variance 1, and the reciprocals of their standard deviations."""
    mean = tl.sum(values, 1, keep_dims=True) / WIDTH
    centered = tl.where(columns[None, :] < WIDTH, values - mean, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / WIDTH + epsilon)
    return centered * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["row_count", "site"])
def normalization_forward_kernel(
    branch_ptr: tl.tensor, branch_bias_ptr: tl.tensor, residual_ptr: tl.tensor,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, output_ptr: tl.tensor, sum_ptr: tl.tensor,
    row_count: tl.tensor, epsilon: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor,
    DROPOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `BLOCK_ROWS` normalized rows, and the sums before normalization if `sum_ptr` is given."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = rows < row_count
    wide_rows = rows.to(tl.int64)
    columns = tl.arange(0, BLOCK_COLUMNS)
    values = load_tile(branch_ptr, wide_rows, row_mask, columns, WIDTH).to(tl.float32)
    if branch_bias_ptr is not None:
        values += load_vector(branch_bias_ptr, columns, WIDTH)
    values = drop_elements(values, rows, columns, seed_ptr, site, DROPOUT)
    if residual_ptr is not None:
        values += load_tile(residual_ptr, wide_rows, row_mask, columns, WIDTH).to(tl.float32)
    if sum_ptr is not None:
        store_tile(sum_ptr, values, wide_rows, row_mask, columns, WIDTH)
    standardized, _ = _standardize_rows(values, columns, epsilon, WIDTH)
    output = standardized * load_vector(weight_ptr, columns, WIDTH)
    if bias_ptr is not None:
        output += load_vector(bias_ptr, columns, WIDTH)
    store_tile(output_ptr, output, wide_rows, row_mask, columns, WIDTH)


@triton.jit(do_not_specialize=["row_count", "site"])
def normalization_backward_kernel(
    grad_output_ptr: tl.tensor, grad_stream_ptr: tl.tensor, sum_ptr: tl.tensor, weight_ptr: tl.tensor,
    grad_branch_ptr: tl.tensor, grad_residual_ptr: tl.tensor, partial_sums_ptr: tl.tensor,
    row_count: tl.tensor, epsilon: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor,
    DROPOUT: tl.constexpr, PRE_NORM: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the inputs' gradients, and this program's terms of the weight's and biases' to `partial_sums`."""
    columns = tl.arange(0, BLOCK_COLUMNS)
    weight = load_vector(weight_ptr, columns, WIDTH)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    grad_branch_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first_row in tl.range(tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS, num_stages=3):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        row_mask = rows < row_count
        wide_rows = rows.to(tl.int64)
        values = load_tile(sum_ptr, wide_rows, row_mask, columns, WIDTH).to(tl.float32)
        grad_output = load_tile(grad_output_ptr, wide_rows, row_mask, columns, WIDTH).to(tl.float32)
        grad_stream = load_tile(grad_stream_ptr, wide_rows, row_mask, columns, WIDTH).to(tl.float32)
        if not PRE_NORM:
            grad_output += grad_stream
        standardized, inverse_deviation = _standardize_rows(values, columns, epsilon, WIDTH)
        grad_standardized = grad_output * weight
        mean = tl.sum(grad_standardized, 1, keep_dims=True) / WIDTH
        projection = tl.sum(grad_standardized * standardized, 1, keep_dims=True) / WIDTH
        grad_sum = (grad_standardized - mean - standardized * projection) * inverse_deviation
        if PRE_NORM:
            grad_sum += grad_stream
        store_tile(grad_residual_ptr, grad_sum, wide_rows, row_mask, columns, WIDTH)
        grad_branch = drop_elements(grad_sum, rows, columns, seed_ptr, site, DROPOUT)
        if DROPOUT > 0:
            store_tile(grad_branch_ptr, grad_branch, wide_rows, row_mask, columns, WIDTH)
        grad_weight += grad_output * standardized
        grad_bias += grad_output
        grad_branch_bias += grad_branch
    partial_sums_ptr += tl.program_id(0) * 3 * WIDTH + columns
    tl.store(partial_sums_ptr, tl.sum(grad_weight, 0), columns < WIDTH)
    tl.store(partial_sums_ptr + WIDTH, tl.sum(grad_bias, 0), columns < WIDTH)
    tl.store(partial_sums_ptr + 2 * WIDTH, tl.sum(grad_branch_bias, 0), columns < WIDTH)


def get_launch_options(width: int, *, backward: bool) -> dict[str, int]:
    """Return blocks that hold complete rows of `width` columns."""
    block_columns = triton.next_power_of_2(width)
    elements = max(TILE_ELEMENTS // 2 if backward else TILE_ELEMENTS, block_columns)
    warp_count = min(elements // (256 if backward else 512), 16)
    return {"BLOCK_ROWS": elements // block_columns, "BLOCK_COLUMNS": block_columns, "num_warps": warp_count}


class AddAndNormalize(torch.autograd.Function):
    """The Triton implementation of `add_and_normalize`."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        branch: Tensor,
        branch_bias: Tensor | None,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        dropout: Dropout | None,
        pre_norm: bool,
        needs_backward: bool,
    ) -> tuple[Tensor, Tensor | None]:
        row_count, width = branch.shape
        branch = branch.contiguous()
        residual = None if residual is None else residual.contiguous()
        output = torch.empty_like(branch)
        summed = torch.empty_like(branch) if pre_norm or needs_backward else None
        options = get_launch_options(width, backward=False)
        launch_kernel(
            normalization_forward_kernel,
            (triton.cdiv(row_count, options["BLOCK_ROWS"]),),
            branch,
            branch_bias,
            residual,
            weight,
            bias,
            output,
            summed,
            row_count,
            epsilon,
            WIDTH=width,
            **get_dropout_arguments(dropout),
            **options,
        )
        ctx.save_for_backward(summed, weight)
        ctx.epsilon = epsilon
        ctx.dropout = dropout
        ctx.pre_norm = pre_norm
        # With an alias as the second output, the backward kernel adds the two gradients. Autograd would add them in a
        # separate pass.
        return output, summed if pre_norm else output.view_as(output)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor, grad_stream: Tensor) -> tuple[Tensor | None, ...]:
        summed, weight = ctx.saved_tensors
        row_count, width = summed.shape
        options = get_launch_options(width, backward=True)
        program_count = min(triton.cdiv(row_count, 4 * options["BLOCK_ROWS"]), MAX_BACKWARD_PROGRAMS)
        grad_residual = torch.empty_like(summed)
        grad_branch = torch.empty_like(summed) if ctx.dropout else grad_residual
        partial_sums = summed.new_empty((program_count, 3, width), dtype=torch.float32)
        launch_kernel(
            normalization_backward_kernel,
            (program_count,),
            grad_output.contiguous(),
            grad_stream.contiguous(),
            summed,
            weight,
            grad_branch,
            grad_residual,
            partial_sums,
            row_count,
            ctx.epsilon,
            PRE_NORM=ctx.pre_norm,
            WIDTH=width,
            **get_dropout_arguments(ctx.dropout),
            **options,
        )
        grad_weight, grad_bias, grad_branch_bias = partial_sums.sum(0)
        gradients = grad_branch, grad_branch_bias, grad_residual, grad_weight, grad_bias, None, None, None, None
        return tuple(grad if needed else None for grad, needed in zip(gradients, ctx.needs_input_grad, strict=True))
