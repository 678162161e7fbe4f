"""Selects the implementation of each operator, and verifies it against the reference on the current device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from hgclr_dist.config.schema import SpeedConfig
from hgclr_dist.errors import describe_error
from hgclr_dist.runtime.device import has_tensor_cores
from hgclr_kernels import AttentionBackend, Dropout

# The maximum relative error of a result. It is a few percent for a deep encoder's gradient in bf16, and about 1 for an
# incorrect kernel.
TOLERANCE = 0.25

Results = dict[str, Tensor]
"""Tensors to compare, by the name that messages use."""


@dataclass(frozen=True)
class Backends:
    """The implementation of each group of operators."""

    fused: bool = False
    """Use the kernels for everything outside the encoder's layers."""
    fused_layers: bool = False
    """Use the kernels for the layers' norms, activations and rotary positions."""
    attention: AttentionBackend = "reference"


REFERENCE = Backends()


class ResultsFunction(Protocol):
    """Runs a model on a fixed sample."""

    def __call__(self, backends: Backends, /, *, with_dropout: bool) -> Results:
        """Return the model's results with `backends`."""


class ForwardContext:
    """The state that the operators of one forward pass share.

    Args:
        backends: The operators' implementations.
        dtype: The dtype of activations.
        dropout_seed: [1] int32, on the device. Without it there is no dropout.
        first_site: Dropout masks are numbered from here. Contexts that share a seed need disjoint ranges.
    """

    def __init__(
        self,
        backends: Backends = REFERENCE,
        dtype: torch.dtype = torch.float32,
        dropout_seed: Tensor | None = None,
        first_site: int = 0,
    ) -> None:
        self.backends = backends
        self.dtype = dtype
        self._dropout_seed = dropout_seed
        self._site = first_site

    def draw_dropout(self, probability: float) -> Dropout | None:
        """Return a mask that is independent of those drawn before."""
        if self._dropout_seed is None or not probability:
            return None
        self._site += 1
        return Dropout(probability, self._dropout_seed, self._site)


def _supports_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return has_tensor_cores(device) and dtype == torch.bfloat16


def select_backends(speed: SpeedConfig, device: torch.device, dtype: torch.dtype) -> Backends:
    """Return the fastest backends that `speed` allows for this device and activation dtype."""
    fused = has_tensor_cores(device) if speed.kernels is None else speed.kernels
    attention: AttentionBackend = "reference"
    if speed.flash and fused:
        attention = "triton"
    elif speed.flash and _supports_flash(device, dtype):
        attention = "flash"
    return Backends(fused=fused, fused_layers=fused and speed.compile, attention=attention)


def find_discrepancy(compute_actual: Callable[[], Results], expected: Results) -> str | None:
    """Return why `compute_actual` fails or disagrees with `expected`, or None."""
    try:
        actual = compute_actual()
    except Exception as error:  # Compilers and drivers share no exception type.
        return describe_error(error)
    for name, value in expected.items():
        if not (actual[name] - value).norm() <= TOLERANCE * value.norm() + 1e-6:
            return f"it changes the {name}"
    return None


def verify_backends(
    requested: Backends,
    compute_results: ResultsFunction,
    device: torch.device,
    dtype: torch.dtype,
    notify: Callable[[str], None],
    gather: Callable[[Any], list[Any]] = lambda value: [value],
) -> Backends:
    """Return `requested` without the parts that fail or disagree with the reference.

    Args:
        requested: The backends to check.
        compute_results: Runs the model with the given backends.
        device: The model's device.
        dtype: The dtype of its activations.
        notify: Receives a message for each part that is turned off.
        gather: Collects a value from all workers, so that they turn off the same parts.
    """
    compute_expected = cache(lambda with_dropout: compute_results(REFERENCE, with_dropout=with_dropout))

    def check_backends(backends: Backends) -> str | None:
        with_dropout = backends.attention != "flash"  # The flash operator draws different masks.

        def compute_actual() -> Results:
            if device.type == "cuda" and backends.fused:
                from hgclr_kernels.compilation import precompile_kernels

                precompile_kernels(lambda: compute_results(backends, with_dropout=with_dropout))
            return compute_results(backends, with_dropout=with_dropout)

        discrepancy = find_discrepancy(compute_actual, compute_expected(with_dropout))
        return next(filter(None, gather(discrepancy)), None)

    if requested == REFERENCE or not check_backends(requested):
        return requested

    def try_change(backends: Backends, description: str, **change: Any) -> Backends:
        candidate = replace(backends, **change)
        discrepancy = check_backends(candidate)
        if discrepancy:
            notify(f"Turned off {description}, which failed its check on this machine: {discrepancy}")
        return backends if discrepancy else candidate

    verified = REFERENCE
    if requested.fused:
        verified = try_change(verified, "the Triton kernels outside the encoder's layers", fused=True)
    if requested.fused_layers:
        verified = try_change(verified, "the fused encoder layers", fused_layers=True)
    if requested.attention == "triton":
        verified = try_change(verified, "the Triton attention kernel", attention="triton")
    if requested.attention != "reference" and verified.attention == "reference" and _supports_flash(device, dtype):
        verified = try_change(verified, "flash attention", attention="flash")
    return verified
