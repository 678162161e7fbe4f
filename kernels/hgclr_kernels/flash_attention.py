"""Attention through PyTorch's FlashAttention-2 operator: the fallback for GPUs on which Triton cannot compile."""

from typing import Any, override

import torch
from torch import Tensor
from torch.nn.functional import pad

from hgclr_kernels.arguments import Dropout, SequenceLayout

HEAD_ALIGNMENT = 8


class _FlashAttention(torch.autograd.Function):
    """Runs the operator's backward pass in its deterministic mode, which only a global setting selects."""

    @staticmethod
    @override
    def forward(
        ctx: Any, operands: Tensor, layout: SequenceLayout, probability: float, options: dict[str, Any]
    ) -> Tensor:
        ctx.operands = operands.detach().requires_grad_()
        bounds = layout.cu_seqlens, layout.cu_seqlens, layout.max_seqlen, layout.max_seqlen
        with torch.enable_grad():  # The public wrapper, varlen_attn, has no dropout.
            ctx.output = torch.ops.aten._flash_attention_forward(
                *ctx.operands.unbind(1), *bounds, probability, is_causal=False, return_debug_mask=False, **options
            )[0]
        return ctx.output.detach()

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        was_enabled = torch.are_deterministic_algorithms_enabled()
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(mode=True)
        try:
            [gradient] = torch.autograd.grad(ctx.output, ctx.operands, grad_output)
        finally:
            torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        del ctx.output, ctx.operands
        return gradient, None, None, None


def compute_attention(
    projections: Tensor, layout: SequenceLayout, cls_queries: Tensor | None, window: int | None, dropout: Dropout | None
) -> Tensor:
    """Compute attention with dropout whose mask comes from torch's generator, and not from `dropout.seed`."""
    row_count, _, head_count, head_size = projections.shape
    first_rows = layout.cu_seqlens[:-1].long()
    if cls_queries is not None:
        # With fewer queries than keys, the operator aligns a window to the end of the sequence. So the other rows get
        # zero queries. Empty sequences come last, and their queries go to a spare row.
        queries = cls_queries.new_zeros((row_count + 1, head_count, head_size)).index_copy(0, first_rows, cls_queries)
        projections = torch.cat([queries[:-1, None], projections], dim=1)
    if head_size % HEAD_ALIGNMENT:
        projections = pad(projections, (0, -head_size % HEAD_ALIGNMENT))
    options = {"scale": head_size**-0.5, "window_size_left": window, "window_size_right": window}
    output = _FlashAttention.apply(projections, layout, dropout.probability if dropout else 0.0, options)
    output = output[..., :head_size].flatten(1)
    return output if cls_queries is None else pad(output, (0, 0, 0, 1)).index_select(0, first_rows)
