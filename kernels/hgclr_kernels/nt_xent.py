"""NT-Xent of some rows against all columns: one GEMM for the similarities, and one kernel for each direction."""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.compilation import launch_kernel
from hgclr_kernels.tiles import MASK_VALUE, multiply_to_float32

BLOCK_COLUMNS = 4096


@triton.jit
def _load_logits(
    similarity_ptr: tl.tensor, columns: tl.tensor, column_count: tl.tensor, own_column: tl.tensor,
    inverse_temperature: tl.tensor,
) -> tl.tensor:  # fmt: skip
    logits = tl.load(similarity_ptr + columns, columns < column_count, 0.0) * inverse_temperature
    return tl.where((columns < column_count) & (columns != own_column), logits, MASK_VALUE)


@triton.jit(do_not_specialize=["offset"])
def nt_xent_forward_kernel(
    similarity_ptr: tl.tensor, loss_ptr: tl.tensor, lse_ptr: tl.tensor,
    column_count: tl.tensor, offset: tl.tensor, inverse_temperature: tl.tensor, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row's loss and log-sum-exp. The row's own column is excluded, and its neighbor is the positive."""
    row = tl.program_id(0)
    own_column = offset + row
    similarity_ptr += row.to(tl.int64) * column_count
    running_max = tl.full((), MASK_VALUE, tl.float32)
    running_sum = tl.zeros((), tl.float32)
    for start in range(0, column_count, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        logits = _load_logits(similarity_ptr, columns, column_count, own_column, inverse_temperature)
        new_max = tl.maximum(running_max, tl.max(logits))
        running_sum = running_sum * tl.exp(running_max - new_max) + tl.sum(tl.exp(logits - new_max))
        running_max = new_max
    lse = running_max + tl.log(running_sum)
    tl.store(lse_ptr + row, lse)
    tl.store(loss_ptr + row, lse - tl.load(similarity_ptr + (own_column ^ 1)) * inverse_temperature)


@triton.jit(do_not_specialize=["offset", "grad_stride"])
def nt_xent_backward_kernel(
    similarity_ptr: tl.tensor, lse_ptr: tl.tensor, grad_loss_ptr: tl.tensor, grad_similarity_ptr: tl.tensor,
    grad_stride: tl.tensor, column_count: tl.tensor, offset: tl.tensor, inverse_temperature: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of `BLOCK_COLUMNS` similarities of one row."""
    row = tl.program_id(0)
    own_column = offset + row
    row_start = row.to(tl.int64) * column_count
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    logits = _load_logits(similarity_ptr + row_start, columns, column_count, own_column, inverse_temperature)
    probabilities = tl.exp(logits - tl.load(lse_ptr + row))
    grad_logits = tl.where(columns == (own_column ^ 1), probabilities - 1, probabilities)
    gradient = grad_logits * (tl.load(grad_loss_ptr + row * grad_stride) * inverse_temperature)
    gradient = gradient.to(grad_similarity_ptr.dtype.element_ty)
    tl.store(grad_similarity_ptr + row_start + columns, gradient, columns < column_count)


class ComputeNtXent(torch.autograd.Function):
    """The Triton implementation of `compute_nt_xent`."""

    @staticmethod
    @override
    def forward(ctx: Any, rows: Tensor, columns: Tensor, offset: int, temperature: float) -> Tensor:
        similarity = multiply_to_float32(rows, columns.T)
        loss = similarity.new_empty(len(rows))
        lse = similarity.new_empty(len(rows))
        ctx.scalars = len(columns), offset, 1 / temperature, BLOCK_COLUMNS
        launch_kernel(nt_xent_forward_kernel, (len(rows),), similarity, loss, lse, *ctx.scalars, num_warps=8)
        ctx.save_for_backward(rows, columns, similarity, lse)
        return loss

    @staticmethod
    @override
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, columns, similarity, lse = ctx.saved_tensors
        grad_similarity = torch.empty_like(similarity, dtype=rows.dtype)
        launch_kernel(
            nt_xent_backward_kernel,
            (len(rows), triton.cdiv(len(columns), BLOCK_COLUMNS)),
            similarity,
            lse,
            grad_loss,
            grad_similarity,
            grad_loss.stride(0),
            *ctx.scalars,
            num_warps=8,
        )
        return grad_similarity @ columns, grad_similarity.T @ rows, None, None
