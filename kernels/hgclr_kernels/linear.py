"""Linear layers with float32 parameters and half-precision activations, as one GEMM for several weights."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor

from hgclr_kernels.tiles import multiply_to_float32


def cast_parameters(groups: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """Return each group concatenated along its first dimension, in `dtype`. One kernel copies all groups."""
    results = []
    destinations: list[Tensor] = []
    for group in groups:
        sizes = [len(parameter) for parameter in group]
        results.append(group[0].new_empty((sum(sizes), *group[0].shape[1:]), dtype=dtype))
        destinations += results[-1].split(sizes)
    torch._foreach_copy_(destinations, [parameter for group in groups for parameter in group])
    return results


class ApplyLinear(torch.autograd.Function):
    """The weights' gradient leaves the GEMM in float32, so it needs neither rounding nor a cast."""

    @staticmethod
    @override
    def forward(ctx: Any, inputs: Tensor, weight_count: int, *parameters: Tensor) -> Tensor:
        weights = parameters[:weight_count]
        biases = parameters[weight_count:]
        weight, *bias = cast_parameters([weights, biases] if biases else [weights], inputs.dtype)
        ctx.save_for_backward(inputs, weight)
        ctx.output_sizes = [len(parameter) for parameter in weights]
        ctx.has_bias = bool(biases)
        return torch.nn.functional.linear(inputs, weight, *bias)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad_biases = grad_output.sum(0, dtype=torch.float32).split(ctx.output_sizes) if ctx.has_bias else ()
        grad_weights = multiply_to_float32(grad_output.T, inputs).split(ctx.output_sizes)
        return grad_output @ weight, None, *grad_weights, *grad_biases
