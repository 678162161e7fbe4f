"""What each operator computes, in plain PyTorch. These functions are also the CPU path."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear

from hgclr_kernels.arguments import Dropout
from hgclr_kernels.hashing import compute_gumbel_noise, compute_keep_mask, hash_rows

# Stands for minus infinity, so that an empty set of labels gives zeros and not NaNs.
MASK_VALUE = -1e30
MIN_BLOCKED_LABELS = 512
BLOCK_SCORES = 2**20


def _promote(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def apply_dropout(values: Tensor, dropout: Dropout | None) -> Tensor:
    """Zero the elements that the hash of their position selects, and rescale the others."""
    if dropout is None:
        return values
    keep_mask = compute_keep_mask(hash_rows(dropout, 0, len(values)), values.shape[1], dropout.probability)
    return values * keep_mask.to(values.dtype).mul_(1 / (1 - dropout.probability))


def apply_linear(inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """Return the outputs of the linear layers, concatenated along the columns."""
    if len(weights) == 1:
        return linear(inputs, weights[0].to(inputs.dtype), biases[0].to(inputs.dtype) if biases else None)
    # With gradients, the operations must not depend on the row count: ZeRO needs every worker to deliver the
    # parameters' gradients in the same order.
    if torch.is_grad_enabled() or len(inputs) >= inputs.shape[1]:
        return apply_linear(inputs, [torch.cat(list(weights))], [torch.cat(list(biases))] if biases else [])
    # With few rows, the outputs are cheaper to concatenate than the weights.
    outputs = [apply_linear(inputs, [weight], biases[index : index + 1]) for index, weight in enumerate(weights)]
    return torch.cat(outputs, dim=1)


def _add_bias(values: Tensor, bias: Tensor | None) -> Tensor:
    return values if bias is None else values + bias.to(values.dtype)


def add_and_normalize(
    branch: Tensor,
    branch_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    dropout: Dropout | None,
    *,
    pre_norm: bool,
) -> tuple[Tensor, Tensor]:
    """Return `layer_norm(residual + dropout(branch + branch_bias))`, and the residual stream."""
    summed = apply_dropout(_add_bias(branch, branch_bias), dropout)
    if residual is not None:
        summed = summed + residual
    output = layer_norm(_promote(summed), weight.shape, weight, bias, epsilon).to(branch.dtype)
    return output, summed if pre_norm else output


def apply_gelu(inputs: Tensor, bias: Tensor | None, *, gated: bool) -> Tensor:
    """Return GELU or GeGLU of `inputs + bias`."""
    inputs = _add_bias(inputs, bias)
    if not gated:
        return gelu(inputs)
    inputs, gates = inputs.chunk(2, dim=1)
    return gelu(inputs) * gates


def apply_rotary(projections: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of columns (i, i + head size / 2) of the queries and keys."""
    rotated, values = projections.split([2, 1], dim=1)
    low, high = rotated.chunk(2, dim=3)
    cos = cos[:, None, None]
    sin = sin[:, None, None]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3)
    return torch.cat([rotated.to(values.dtype), values], dim=1)


def select_tokens(
    embeddings: Tensor,
    keys: Tensor,
    targets: Tensor,
    document_indices: Tensor,
    seeds: Tensor,
    threshold_logit: float,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Return each token's straight-through weight, and the log-odds of its document's labels."""
    scores = _promote(embeddings @ keys.T)
    logits = (scores + compute_gumbel_noise(seeds, len(keys), scores.dtype)) / temperature
    is_target = targets[document_indices]
    target_lse = logits.where(is_target, MASK_VALUE).logsumexp(1)
    log_odds = target_lse - logits.masked_fill(is_target, MASK_VALUE).logsumexp(1)
    probabilities = log_odds.sigmoid()
    return (log_odds > threshold_logit) * (1 + (probabilities - probabilities.detach())), log_odds.detach()


class SelectTokensInBlocks(torch.autograd.Function):
    """`select_tokens` for many labels on a CPU. It stores no scores, and differentiates only active tokens."""

    @staticmethod
    @override
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        embeddings, keys, targets, document_indices, seeds, *ctx.scalars = arguments
        block_size = max(BLOCK_SCORES // len(keys), 1)
        blocks = [
            select_tokens(embeddings[rows], keys, targets, document_indices[rows], seeds[rows], *ctx.scalars)
            for rows in torch.arange(len(embeddings)).split(block_size)
        ]
        weights, log_odds = map(torch.cat, zip(*blocks, strict=True))
        ctx.save_for_backward(embeddings, keys, targets, document_indices, seeds, weights)
        ctx.mark_non_differentiable(log_odds)
        return weights, log_odds

    @staticmethod
    @override
    def backward(ctx: Any, grad_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        embeddings, keys, targets, document_indices, seeds, weights = ctx.saved_tensors
        grad_embeddings = torch.zeros_like(embeddings)
        grad_keys = _promote(torch.zeros_like(keys))
        keys = keys.detach().requires_grad_()
        for rows in (grad_weights * weights).nonzero().squeeze(1).split(max(BLOCK_SCORES // len(keys), 1)):
            block_embeddings = embeddings[rows].requires_grad_()
            with torch.enable_grad():
                block_weights, _ = select_tokens(
                    block_embeddings, keys, targets, document_indices[rows], seeds[rows], *ctx.scalars
                )
            grad_embeddings[rows], block_grad_keys = torch.autograd.grad(
                block_weights, [block_embeddings, keys], grad_weights[rows]
            )
            grad_keys += block_grad_keys
        return grad_embeddings, grad_keys.to(keys.dtype), None, None, None, None, None


def compute_nt_xent(rows: Tensor, columns: Tensor, offset: int, temperature: float) -> Tensor:
    """Return each row's cross-entropy of its positive among all other columns."""
    logits = _promote(rows @ columns.T) / temperature
    own_columns = torch.arange(offset, offset + len(rows), device=rows.device)[:, None]
    other_logits = logits.masked_fill(own_columns == torch.arange(len(columns), device=rows.device), MASK_VALUE)
    return other_logits.logsumexp(1) - logits.gather(1, own_columns ^ 1).squeeze(1)
