"""The functions of `hashing`, for use inside kernels."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from hgclr_kernels import hashing
from hgclr_kernels.arguments import Dropout

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
COUNTER_STRIDE = tl.constexpr(hashing.COUNTER_STRIDE)
MULTIPLIER_1 = tl.constexpr(hashing.MULTIPLIER_1)
MULTIPLIER_2 = tl.constexpr(hashing.MULTIPLIER_2 + 2**32)
UNIFORM_SHIFT = tl.constexpr(32 - hashing.UNIFORM_BITS)
UNIFORM_STEP = tl.constexpr(2.0**-hashing.UNIFORM_BITS)


def get_dropout_arguments(dropout: Dropout | None) -> dict[str, Tensor | float | None]:
    """Return the keyword arguments that describe `dropout` to a kernel."""
    if dropout is None:
        return {"seed_ptr": None, "site": 0, "DROPOUT": 0.0}
    return {"seed_ptr": dropout.seed, "site": dropout.site, "DROPOUT": dropout.probability}


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * MULTIPLIER_1
    return (bits ^ (bits >> 15)) * MULTIPLIER_2


@triton.jit
def _compute_log(values: tl.tensor) -> tl.tensor:
    # The interpreter has no libdevice, and on a GPU tl.log is a polynomial of about twenty instructions.
    return tl.log(values) if IS_INTERPRETED else libdevice.fast_logf(values)


@triton.jit
def compute_gumbel_noise(seeds: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return a [seeds, columns] tile of standard Gumbel noise."""
    bits = _mix_bits(seeds[:, None] ^ (columns * COUNTER_STRIDE)[None, :])
    uniform = ((bits >> UNIFORM_SHIFT).to(tl.float32) + 0.5) * UNIFORM_STEP
    # The hardware logarithm has an absolute error, so arguments near 1 use the series of -log(1 - x).
    gap = 1 - uniform
    series = gap * (1 + gap * (0.5 + gap * (1 / 3 + gap * 0.25)))
    return -_compute_log(tl.where(gap < 0.0625, series, -_compute_log(uniform)))


@triton.jit
def hash_rows(rows: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor) -> tl.tensor:
    """Return an odd int32 hash for each of `rows`."""
    key = _mix_bits(_mix_bits(tl.load(seed_ptr)).to(tl.int32, bitcast=True) + site)
    bits = _mix_bits(rows ^ key.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 16) | 1).to(tl.int32, bitcast=True)


@triton.jit
def compute_keep_mask(row_hashes: tl.tensor, columns: tl.tensor, DROPOUT: tl.constexpr) -> tl.tensor:
    """Return which elements dropout keeps. `row_hashes` and `columns` broadcast against each other."""
    bits = (row_hashes ^ (columns * COUNTER_STRIDE * columns + columns)) * row_hashes
    return bits >= int(DROPOUT * 4294967296) - 2147483648


@triton.jit
def drop_elements(
    values: tl.tensor, rows: tl.tensor, columns: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor, DROPOUT: tl.constexpr
) -> tl.tensor:
    """Apply dropout to a [rows, columns] tile."""
    if DROPOUT > 0:
        keep_mask = compute_keep_mask(hash_rows(rows, seed_ptr, site)[:, None], columns[None, :], DROPOUT)
        values = tl.where(keep_mask, values * (1 / (1 - DROPOUT)), 0.0)
    return values
