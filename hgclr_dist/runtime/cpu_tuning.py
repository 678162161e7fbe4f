"""Process-wide settings that speed up training and inference on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

# Each mallopt option has a value for retaining freed memory, and the value that glibc reaches by itself.
MALLOC_OPTIONS = {
    -1: (-1, 2**26),  # M_TRIM_THRESHOLD
    -2: (2**26, 2**17),  # M_TOP_PAD
    -3: (2**25, 2**25),  # M_MMAP_THRESHOLD
    -4: (0, 2**16),  # M_MMAP_MAX
}
_nesting_depth = 0  # Evaluation applies the tuning inside training.


@contextmanager
def apply_cpu_tuning(device: torch.device) -> Iterator[None]:
    """Tune matrix products and the allocator, if `device` is a CPU."""
    if device.type != "cpu":
        yield
        return
    with enable_onednn_matmul(), _retain_freed_memory() if _has_glibc() else nullcontext():
        yield


@contextmanager
def enable_onednn_matmul() -> Iterator[None]:
    """Use AVX-512 for float32 matrix products on AMD processors, where torch's default library does not.

    torch sends such products to oneDNN only if it may round them to bf16. oneDNN rounds only on processors with matrix
    units, and a probe confirms that it computes in float32 here.
    """
    with _allow_bf16_matmul() if _is_onednn_faster_and_exact() else nullcontext():
        yield


@contextmanager
def _allow_bf16_matmul() -> Iterator[None]:
    backend: Any = torch.backends.mkldnn
    original_precision = backend.matmul.fp32_precision
    backend.matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        backend.matmul.fp32_precision = original_precision


@cache
def _is_onednn_faster_and_exact() -> bool:
    capabilities = torch.cpu.get_capabilities()
    if not (str(capabilities.get("cpu_name")).startswith("AMD") and capabilities.get("avx512_bf16")):
        return False
    probe = torch.full((256, 256), 1 + 2.0**-20, dtype=torch.float32, device="cpu")
    with _allow_bf16_matmul(), torch.autocast("cpu", enabled=False):
        return torch.equal(probe @ torch.eye(256, dtype=torch.float32, device="cpu"), probe)


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Keep freed memory for the next batch. By default glibc unmaps large blocks, and their page faults are slow."""
    global _nesting_depth
    libc = ctypes.CDLL(None)
    _nesting_depth += 1
    for option, (tuned_value, _) in MALLOC_OPTIONS.items():
        libc.mallopt(option, tuned_value)
    try:
        yield
    finally:
        _nesting_depth -= 1
        if not _nesting_depth:
            for option, (_, default_value) in MALLOC_OPTIONS.items():
                libc.mallopt(option, default_value)
