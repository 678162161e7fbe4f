"""What the attention kernels compute, in plain PyTorch. This is also the CPU path."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from hgclr_kernels.arguments import Dropout, SequenceLayout, TreeBias
from hgclr_kernels.hashing import compute_keep_mask, hash_rows

MAX_EXPLICIT_KEYS = 512  # Up to this length, the attention probabilities take less memory than the rest of a layer.


def _should_use_sdpa(keys: Tensor) -> bool:
    """Under oneDNN, torch's fused operator pays a setup cost for each of its small products."""
    uses_onednn = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    return not (keys.is_cpu and uses_onednn and keys.shape[-2] <= MAX_EXPLICIT_KEYS)


def _compute_dense_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, row_hashes: Tensor | None, probability: float
) -> Tensor:
    """The operands are [sequences, heads, rows, head size], and `row_hashes` is [sequences, heads, rows]."""
    if row_hashes is None and _should_use_sdpa(keys):
        return scaled_dot_product_attention(queries, keys, values, bias)
    logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    probabilities = (logits if bias is None else logits.add_(bias)).softmax(-1)
    if row_hashes is None:
        return probabilities @ values
    keep_mask = compute_keep_mask(row_hashes, keys.shape[-2], probability).to(probabilities.dtype)
    return (probabilities * keep_mask) @ values / (1 - probability)


def _build_window_bias(queries: Tensor, key_count: int, window: int | None) -> Tensor | None:
    if window is None or key_count <= window + 1:
        return None
    positions = torch.arange(key_count, device=queries.device)
    is_outside = (positions[: queries.shape[2], None] - positions).abs() > window
    return queries.new_zeros(is_outside.shape).masked_fill_(is_outside, -torch.inf)


def compute_attention(
    projections: Tensor, layout: SequenceLayout, cls_queries: Tensor | None, window: int | None, dropout: Dropout | None
) -> Tensor:
    """Adjacent sequences of equal length form one batch."""
    groups = [(length, len(list(group))) for length, group in itertools.groupby(layout.lengths.tolist())]
    row_counts = [length * sequence_count for length, sequence_count in groups]
    query_counts = row_counts if cls_queries is None else [sequence_count for _, sequence_count in groups]
    head_count, head_size = projections.shape[2:]
    group_queries = None if cls_queries is None else cls_queries.split(query_counts)
    group_hashes = None
    if dropout:
        group_hashes = hash_rows(dropout, 0, sum(query_counts) * head_count).view(-1, head_count).split(query_counts)
    outputs = []
    for index, rows in enumerate(projections.split(row_counts)):
        length, sequence_count = groups[index]
        if not length:
            outputs.append(rows.new_zeros(query_counts[index], head_count * head_size))
            continue
        operands = [operand.transpose(1, 2) for operand in rows.unflatten(0, (sequence_count, length)).unbind(2)]
        queries = operands[0] if group_queries is None else group_queries[index][:, :, None]
        keys, values = operands[-2:]
        row_hashes = None if group_hashes is None else group_hashes[index].view(sequence_count, -1, head_count).mT
        bias = _build_window_bias(queries, length, window)
        output = _compute_dense_attention(
            queries, keys, values, bias, row_hashes, dropout.probability if dropout else 0
        )
        outputs.append(output.transpose(1, 2).reshape(-1, head_count * head_size))
    return torch.cat(outputs)


def _compute_tree_bias(tree: TreeBias, rows: slice) -> Tensor:
    """Return the [rows, labels] block of the bias."""
    is_present = tree.ancestors >= 0
    depths = is_present.sum(0)
    row_ancestors = tree.ancestors[:, rows].where(is_present[:, rows], -2)
    common_counts = (row_ancestors[:, :, None] == tree.ancestors[:, None]).sum(0, dtype=torch.uint8).long()
    distances = (depths[rows, None] + depths).sub_(common_counts, alpha=2)
    # prefix_sums[i, n] is the sum over the first n edges on the path from the virtual root to label i.
    prefix_sums = pad(tree.edge_bias[:, rows].T.cumsum(1), (1, 0))
    edge_sums = (prefix_sums[:, -1:] - 2 * prefix_sums).gather(1, common_counts) + tree.edge_bias.sum(0)
    spatial_bias = tree.spatial_bias.expand(len(distances), -1).gather(1, distances)
    return spatial_bias + edge_sums / distances.clamp(min=1).to(edge_sums.dtype)


def compute_tree_attention(projections: Tensor, tree: TreeBias, dropout: Dropout | None, block_pairs: int) -> Tensor:
    """Compute the bias for `block_pairs` pairs of labels at a time, and recompute it in the backward pass."""
    label_count, _, head_count, _ = projections.shape
    queries, keys, values = projections.permute(1, 2, 0, 3).contiguous()[:, None]

    def compute_block(block_queries: Tensor, first_row: int) -> Tensor:
        row_count = block_queries.shape[2]
        bias = _compute_tree_bias(tree, slice(first_row, first_row + row_count)).to(keys.dtype)
        row_hashes = None
        if dropout:
            row_hashes = hash_rows(dropout, first_row * head_count, row_count * head_count).view(1, -1, head_count).mT
        probability = dropout.probability if dropout else 0
        output = _compute_dense_attention(block_queries, keys, values, bias, row_hashes, probability)
        return output[0].transpose(0, 1).flatten(1)

    block_rows = max(block_pairs // label_count, 1)
    if block_rows >= label_count:
        return compute_block(queries, 0)
    blocks = [
        checkpoint(compute_block, block_queries, index * block_rows, use_reentrant=False, preserve_rng_state=False)
        for index, block_queries in enumerate(queries.split(block_rows, dim=2))
    ]
    return torch.cat(blocks)
