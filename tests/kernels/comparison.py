"""Compares a kernel with its reference in float64: on a GPU, or elsewhere under Triton's interpreter."""

import numpy as np
import torch

from hgclr_kernels import Dropout, SequenceLayout, build_tile_table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16 if DEVICE == "cuda" else torch.float16]  # The interpreter gets bf16 wrong.


def build_dropout(probability, seed=-1234, site=3):
    return Dropout(probability, torch.tensor([seed], dtype=torch.int32, device=DEVICE), site) if probability else None


def build_layout(lengths, device=DEVICE):
    lengths = np.array(lengths)
    cu_seqlens = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=device)
    return SequenceLayout(
        lengths, cu_seqlens, torch.from_numpy(build_tile_table(lengths)).to(device), int(lengths.max())
    )


def assert_matches_float64(operator, dtype, activation_shapes, parameter_shapes=()):
    """Check the outputs and all gradients of `operator(*activations, *parameters, fused=...)` on random inputs.

    The kernel may be a few times further from the float64 result than the reference is in the same dtype.
    """
    torch.manual_seed(0)
    activations = [torch.randn(shape, device=DEVICE).to(dtype) for shape in activation_shapes]
    parameters = [torch.randn(shape, device=DEVICE) for shape in parameter_shapes]

    def compute_results(inputs, fused):
        inputs = [tensor.clone().requires_grad_() for tensor in inputs]
        outputs = operator(*inputs, fused=fused)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        grad_outputs = [torch.randn(output.shape, device=DEVICE).to(dtype).to(output.dtype) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs)]

    kernel_results = compute_results(activations + parameters, fused=True)
    reference_results = compute_results(activations + parameters, fused=False)
    exact_results = compute_results([tensor.double() for tensor in activations + parameters], fused=False)
    for index, (kernel, reference, exact) in enumerate(
        zip(kernel_results, reference_results, exact_results, strict=True)
    ):
        assert kernel.dtype == reference.dtype
        rounding = max(2e-5, torch.finfo(dtype).eps) * exact.abs().max()
        tolerance = 4 * (reference - exact).abs().max() + rounding + 1e-6
        assert (kernel - exact).abs().max() <= tolerance, f"result {index}"


def assert_error_within_reference(compute_results, dtype):
    """Check `compute_results(dtype, fused)` on the caller's inputs, allowing four times the reference's error."""
    kernel_results = compute_results(dtype, fused=True)
    reference_results = compute_results(dtype, fused=False)
    exact_results = compute_results(torch.float64, fused=False)
    for kernel, reference, exact in zip(kernel_results, reference_results, exact_results, strict=True):
        tolerance = 4 * (reference - exact).abs().max() + 2e-5 * exact.abs().max() + 1e-7
        assert (kernel - exact).abs().max() <= tolerance
