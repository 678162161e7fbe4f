"""The public operators. `fused` selects the Triton implementation, and otherwise the reference runs.

Parameters are float32, and each result has the dtype of the activations.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from hgclr_kernels import reference, reference_attention
from hgclr_kernels.arguments import Dropout, SequenceLayout, TreeBias

AttentionBackend = Literal["triton", "flash", "reference"]


def gather_rows(table: Tensor, indices: Tensor, dtype: torch.dtype | None = None, *, fused: bool) -> Tensor:
    """Return `table[indices]` for a [rows, width] table, converted to `dtype` if one is given."""
    dtype = dtype or table.dtype
    if not fused:
        return table.index_select(0, indices).to(dtype)
    from hgclr_kernels.indexing import GatherRows

    return GatherRows.apply(table, indices, dtype)


def sum_rows(values: Tensor, indices: Tensor, row_count: int, *, fused: bool) -> Tensor:
    """Return [row_count, width], in which row i is the sum of the rows of `values` whose index is i."""
    if not fused:
        return values.new_zeros(row_count, values.shape[1]).index_add(0, indices, values)
    from hgclr_kernels.indexing import SumRows

    return SumRows.apply(values, indices, row_count)


def apply_dropout(values: Tensor, dropout: Dropout | None, *, fused: bool) -> Tensor:
    """Apply dropout to [rows, width] values."""
    if not fused or dropout is None:
        return reference.apply_dropout(values, dropout)
    from hgclr_kernels.dropout import ApplyDropout

    return ApplyDropout.apply(values, dropout)


def apply_linear(inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), *, fused: bool) -> Tensor:
    """Return the outputs of one or more linear layers, concatenated along the columns.

    Args:
        inputs: [rows, width].
        weights: One [outputs, width] matrix for each layer.
        biases: One [outputs] vector for each layer, or none at all.
        fused: Whether to cast all parameters in one kernel and compute the weights' gradient in float32.
    """
    if not fused:
        return reference.apply_linear(inputs, weights, biases)
    from hgclr_kernels.linear import ApplyLinear

    return ApplyLinear.apply(inputs, len(weights), *weights, *biases)


def add_and_normalize(
    branch: Tensor,
    residual: Tensor | None,
    norm: torch.nn.LayerNorm,
    *,
    branch_bias: Tensor | None = None,
    dropout: Dropout | None = None,
    pre_norm: bool = False,
    fused: bool,
) -> tuple[Tensor, Tensor]:
    """Compute `norm(residual + dropout(branch + branch_bias))` for [rows, width] tensors.

    Returns:
        The normalized sum, and the residual stream for the next addition. With `pre_norm` the stream is the sum
        itself, and otherwise it equals the first result.
    """
    arguments = branch, branch_bias, residual, norm.weight, norm.bias, norm.eps, dropout
    if not fused:
        return reference.add_and_normalize(*arguments, pre_norm=pre_norm)
    from hgclr_kernels.normalization import AddAndNormalize

    return AddAndNormalize.apply(*arguments, pre_norm, torch.is_grad_enabled())


def apply_gelu(inputs: Tensor, bias: Tensor | None, *, gated: bool = False, fused: bool) -> Tensor:
    """Return the exact GELU of `inputs + bias`. With `gated`, the second half of the columns multiplies the first."""
    if not fused:
        return reference.apply_gelu(inputs, bias, gated=gated)
    from hgclr_kernels.activation import ApplyGelu

    return ApplyGelu.apply(inputs, bias, gated)


def apply_rotary(projections: Tensor, cos: Tensor, sin: Tensor, *, fused: bool) -> Tensor:
    """Rotate the queries and keys in [rows, 3, heads, head size]. `cos` and `sin` are [rows, head size / 2]."""
    if not fused:
        return reference.apply_rotary(projections, cos, sin)
    from hgclr_kernels.rotary import ApplyRotary

    return ApplyRotary.apply(projections, cos, sin)


def compute_attention(
    projections: Tensor,
    layout: SequenceLayout,
    *,
    cls_queries: Tensor | None = None,
    window: int | None = None,
    dropout: Dropout | None = None,
    backend: AttentionBackend,
) -> Tensor:
    """Compute scaled dot-product attention within each sequence.

    Args:
        projections: [rows, 3, heads, head size] queries, keys and values. With `cls_queries`, [rows, 2, ...] keys and
            values.
        layout: The sequences' boundaries.
        cls_queries: [sequences, heads, head size], to compute the output of each sequence's first token only.
        window: The largest distance between a query and its keys.
        dropout: For the attention probabilities.
        backend: `flash` is PyTorch's FlashAttention-2, which needs a GPU and half precision.

    Returns:
        [rows, heads * head size], or one row for each sequence with `cls_queries`. An empty sequence gives zeros.
    """
    if backend == "reference":
        return reference_attention.compute_attention(projections, layout, cls_queries, window, dropout)
    if backend == "flash":
        from hgclr_kernels import flash_attention

        return flash_attention.compute_attention(projections, layout, cls_queries, window, dropout)
    from hgclr_kernels.attention import ComputeAttention

    return ComputeAttention.apply(projections, cls_queries, layout.tiles, window, dropout, None, None, None)


def compute_tree_attention(
    projections: Tensor, tree: TreeBias, *, dropout: Dropout | None = None, block_pairs: int = 2**19, fused: bool
) -> Tensor:
    """Compute attention between all labels with a bias from their taxonomy, without a table of all pairs.

    Args:
        projections: [labels, 3, heads, head size] queries, keys and values.
        tree: The bias, which all heads share.
        dropout: For the attention probabilities.
        block_pairs: The number of pairs that the reference computes at once.
        fused: Whether to use the kernels.
    """
    if not fused:
        return reference_attention.compute_tree_attention(projections, tree, dropout, block_pairs)
    from hgclr_kernels.attention import ComputeAttention

    return ComputeAttention.apply(projections, None, None, None, dropout, *tree)


def select_tokens(
    embeddings: Tensor,
    keys: Tensor,
    targets: Tensor,
    document_indices: Tensor,
    seeds: Tensor,
    threshold: float,
    temperature: float = 1.0,
    *,
    fused: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Select the tokens whose Gumbel-softmax over the labels gives the target labels a probability P > `threshold`.

    Args:
        embeddings: [tokens, width] word embeddings.
        keys: [labels, width], already scaled: a score is `embeddings @ keys.T`.
        targets: [documents, labels], true for each document's labels.
        document_indices: [tokens] int32, each token's row of `targets`.
        seeds: [tokens] int32. The noise is a pure function of a token's seed and the label's index.
        threshold: In [0, 1). At 0 every token is kept.
        temperature: Of the Gumbel-softmax.
        fused: Whether to use the kernels. The default is to use them on CUDA.

    Returns:
        Each token's weight, which is 1 with P's gradient where it is kept and 0 with no gradient elsewhere;
        and the log-odds of P, with no gradient, which still ranks tokens where P has rounded to 0 or 1.
    """
    threshold_logit = math.log(threshold / (1 - threshold)) if threshold else -math.inf
    arguments = embeddings, keys, targets, document_indices, seeds, threshold_logit, temperature
    if not (embeddings.is_cuda if fused is None else fused):
        is_blocked = embeddings.is_cpu and len(keys) >= reference.MIN_BLOCKED_LABELS
        return (reference.SelectTokensInBlocks.apply if is_blocked else reference.select_tokens)(*arguments)
    from hgclr_kernels.token_selection import SelectTokens

    return SelectTokens.apply(*arguments)


def compute_nt_xent(
    rows: Tensor, columns: Tensor, offset: int, temperature: float, *, fused: bool | None = None
) -> Tensor:
    """Return NT-Xent for each of `rows` against all of `columns`.

    Args:
        rows: [rows, width] unit vectors, equal to `columns[offset : offset + len(rows)]`.
        columns: [columns, width] unit vectors, in which 2i and 2i + 1 are the two views of one document.
        offset: The index of the first row in `columns`.
        temperature: Divides the cosines.
        fused: Whether to use the kernels. The default is to use them on CUDA.
    """
    if not (rows.is_cuda if fused is None else fused):
        return reference.compute_nt_xent(rows, columns, offset, temperature)
    from hgclr_kernels.nt_xent import ComputeNtXent

    return ComputeNtXent.apply(rows, columns, offset, temperature)
