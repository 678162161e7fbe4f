"""Counter-based random numbers in PyTorch. `triton_random` computes the same values inside the kernels."""

import torch
from torch import Tensor

from hgclr_kernels.arguments import Dropout

# The multipliers are Chris Wellons's public-domain "lowbias32", and COUNTER_STRIDE is 2^32 over the golden ratio.
# All three are int32.
COUNTER_STRIDE = 0x9E3779B9 - 2**32
MULTIPLIER_1 = 0x7FEB352D
MULTIPLIER_2 = 0x846CA68B - 2**32
UNIFORM_BITS = 23  # With the half step that is added to them, float32 holds no more bits exactly.


def _shift_right(bits: Tensor, distance: int) -> Tensor:
    return (bits >> distance).bitwise_and_(2 ** (32 - distance) - 1)


def _mix_bits(bits: Tensor) -> Tensor:
    bits = _shift_right(bits, 16).bitwise_xor_(bits).mul_(MULTIPLIER_1)
    return _shift_right(bits, 15).bitwise_xor_(bits).mul_(MULTIPLIER_2)


def compute_uniform_noise(seeds: Tensor, column_count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return [len(seeds), column_count] of uniform noise in the open interval (0, 1)."""
    columns = torch.arange(column_count, dtype=torch.int32, device=seeds.device)
    bits = _mix_bits(seeds[:, None] ^ (columns * COUNTER_STRIDE))
    return _shift_right(bits, 32 - UNIFORM_BITS).to(dtype).add_(0.5).mul_(2.0**-UNIFORM_BITS)


def compute_gumbel_noise(seeds: Tensor, column_count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return [len(seeds), column_count] of standard Gumbel noise."""
    return compute_uniform_noise(seeds, column_count, dtype).log_().neg_().log_().neg_()


def hash_rows(dropout: Dropout, first_row: int, row_count: int) -> Tensor:
    """Return an odd int32 hash for each of `row_count` consecutive rows."""
    rows = torch.arange(first_row, first_row + row_count, dtype=torch.int32, device=dropout.seed.device)
    key = _mix_bits(_mix_bits(dropout.seed) + dropout.site)
    bits = _mix_bits(rows ^ key)
    return bits ^ _shift_right(bits, 16) | 1


def compute_keep_mask(row_hashes: Tensor, column_count: int, probability: float) -> Tensor:
    """Return an int32 [*row_hashes.shape, column_count] that is 0 with `probability`, and otherwise 1.

    This is multiply-shift hashing with a multiplier for each row, which takes three operations for each element.
    The columns enter quadratically, because with a linear term alone some pairs of rows are correlated.
    """
    row_hashes = row_hashes[..., None]
    columns = torch.arange(column_count, dtype=torch.int32, device=row_hashes.device)
    bits = (row_hashes ^ (columns * COUNTER_STRIDE * columns + columns)).mul_(row_hashes)
    return bits.ge_(int(probability * 2**32) - 2**31)  # A CPU writes Booleans several times as slowly.
