"""Launches kernels, and compiles them in parallel."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
import triton


@cache
def is_hopper() -> bool:
    """Return whether to use the launch options for sm_90, as the interpreter also does."""
    return triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on `grid` with the compiler options that all kernels share."""
    kernel[grid](*arguments, **options, enable_fp_fusion=True)  # Triton 3.10 turns fused multiply-adds off by default.


def precompile_kernels(action: Callable[[], object]) -> None:
    """Compile the kernels that `action` launches on the current GPU. Triton would compile them one by one.

    `action` runs with the launches of uncompiled kernels skipped, so its results are arbitrary.
    """
    pending: dict[str, Any] = {}

    def defer_compilation(*, fn: Any, **details: Any) -> bool:
        pending[details["compile"]["specialization_data"]] = fn.jit_function
        return True

    previous_hook = triton.knobs.runtime.jit_cache_hook
    triton.knobs.runtime.jit_cache_hook = defer_compilation
    try:
        action()
    finally:
        triton.knobs.runtime.jit_cache_hook = previous_hook

    device_index = torch.cuda.current_device()

    def compile_kernel(specialization: str) -> object:
        torch.cuda.set_device(device_index)
        return pending[specialization].preload(specialization).run  # Reading `run` builds the launcher.

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_kernel, pending))
