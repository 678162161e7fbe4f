"""Selects the device and the dtype of activations."""

import re

import torch

from hgclr_dist.errors import UserError


def select_device(name: str, default_index: int = 0) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        UserError: The name is invalid, or the GPU does not exist.
    """
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
    if not match:
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"device is {name}, but this machine has no GPU that torch can use.")
    index = int(match[1] or default_index)
    if index >= torch.cuda.device_count():
        raise UserError(f"device is cuda:{index}, but this machine's last GPU is cuda:{torch.cuda.device_count() - 1}.")
    return torch.device("cuda", index)


def has_tensor_cores(device: torch.device) -> bool:
    """Return whether the device supports bf16, flash attention and the kernels, as Ampere and later GPUs do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of activations for `auto`, `fp32` or `bf16`."""
    if precision not in ("auto", "fp32", "bf16"):
        raise UserError(f"precision must be auto, fp32 or bf16, got {precision!r}.")
    uses_bf16 = has_tensor_cores(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if uses_bf16 else torch.float32
