"""Loads, stores and products of the tiles of row-major matrices."""

import torch
import triton
import triton.language as tl

from hgclr_kernels import reference

MASK_VALUE = tl.constexpr(reference.MASK_VALUE)
LOG2_E = tl.constexpr(1.4426950408889634)


def multiply_to_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` without rounding the float32 accumulator to the operands' dtype."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


@triton.jit
def _locate_tile(
    rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offsets = rows[:, None] * (WIDTH if STRIDE is None else STRIDE) + columns[None, :]
    mask = row_mask[:, None]
    if tl.constexpr(WIDTH) % columns.shape[0] != 0:
        mask = mask & (columns < WIDTH)[None, :]
    return offsets, mask


@triton.jit
def load_tile(
    matrix_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """Return `matrix[rows, columns]`, with zeros outside `row_mask` and `WIDTH`. `STRIDE` defaults to `WIDTH`.

    The offsets have the dtype of `rows`, which must be int64 where the matrix can have 2^31 elements.
    """
    offsets, mask = _locate_tile(rows, row_mask, columns, WIDTH, STRIDE)
    return tl.load(matrix_ptr + offsets, mask, 0.0)


@triton.jit
def store_tile(
    matrix_ptr: tl.tensor, values: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr = None,
) -> None:  # fmt: skip
    """Write `values` to `matrix[rows, columns]`, with the masks and the stride of `load_tile`."""
    offsets, mask = _locate_tile(rows, row_mask, columns, WIDTH, STRIDE)
    tl.store(matrix_ptr + offsets, values.to(matrix_ptr.dtype.element_ty), mask)


@triton.jit
def load_vector(vector_ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return `vector[None, columns]`."""
    return tl.load(vector_ptr + columns, columns < WIDTH, 0.0)[None, :]


@triton.jit
def multiply_tiles(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    """Return `accumulator + left @ right` in float32, with `left` rounded to the dtype of `right`."""
    return tl.dot(left.to(right.dtype), right, accumulator, input_precision="tf32x3")
