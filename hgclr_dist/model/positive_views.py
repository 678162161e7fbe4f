"""Positive views: the subset of each document's tokens that the encoder reads a second time.

A full view has a row for every token, and zeroes the dropped ones as in the paper. A compact view omits them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.runtime.ragged import Lengths, compute_offsets, compute_position_ids, pad_to
from hgclr_kernels import gather_rows
from hgclr_kernels.hashing import compute_gumbel_noise

POSITION_STRIDE = 0x2C1B3C6D  # It is odd, so no two positions of a document get the same seed.


class PositiveView(NamedTuple):
    """The positive views of a batch's documents, concatenated."""

    token_indices: Tensor
    """[view tokens]: the index of each token among the documents' tokens."""
    weights: Tensor
    """[view tokens]: 1 for a kept token and 0 for a zeroed one. The token selector's gradient flows through it."""


class ViewArrays[Array](NamedTuple):
    """The inputs for selecting a view. The last four are empty unless the view keeps a fixed fraction of the tokens."""

    targets: Array
    """[documents, labels]."""
    document_indices: Array
    """[tokens]."""
    token_seeds: Array
    """[tokens]."""
    is_cls: Array
    """[tokens]."""
    padded_indices: Array
    """[documents, max length]: the indices of each document's tokens, padded with that of its last token."""
    score_offsets: Array
    """[documents, max length]: infinity for the CLS token, which is always kept, and minus infinity for padding."""
    is_dropped_rank: Array
    """[documents, max kept tokens]: whether the document drops the token with this rank."""
    slot_indices: Array
    """[view tokens]: each token's index in the flattened `is_dropped_rank`."""


def compute_token_seeds(document_seeds: Tensor, document_indices: Tensor, position_ids: Tensor) -> Tensor:
    """Return an int32 seed for each token, which depends only on its document's seed and its position."""
    return document_seeds.index_select(0, document_indices) + position_ids.to(torch.int32) * POSITION_STRIDE


def is_compact(method: MethodConfig) -> bool:
    """Return whether the positive view omits the tokens that it drops."""
    return method.view == "compact" and method.positives in ("guided", "random")


def _count_kept_tokens(lengths: Lengths, method: MethodConfig) -> Lengths:
    return np.ceil(lengths * method.keep_share).astype(np.int64)


def compute_view_lengths(lengths: Lengths, method: MethodConfig) -> Lengths:
    """Return the length of each document's positive view, or an empty array for a flat model."""
    if method.positives == "none":
        return lengths[:0]
    return _count_kept_tokens(lengths, method) if is_compact(method) else lengths


def build_view_arrays(
    batch: Batch, method: MethodConfig, token_capacity: int | None = None, max_length: int | None = None
) -> ViewArrays[NDArray[Any]]:
    """Build the inputs for selecting a view, on the host.

    Args:
        batch: The documents.
        method: The kind of view, and the fraction of tokens that it keeps.
        token_capacity: For static shapes, an upper bound on the batch's token count.
        max_length: For static shapes, an upper bound on a document's length.
    """
    lengths = batch.lengths
    token_count = token_capacity or int(lengths.sum())
    document_indices = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    position_ids = compute_position_ids(lengths)
    token_seeds = compute_token_seeds(*map(torch.from_numpy, (batch.seeds, document_indices, position_ids))).numpy()

    ranked_lengths = lengths if is_compact(method) or method.positives == "random" else lengths[:0]
    columns = np.arange(max_length or lengths.max())
    padded_indices = compute_offsets(ranked_lengths)[:, None] + np.minimum(columns, ranked_lengths[:, None] - 1)
    score_offsets = np.where(columns < ranked_lengths[:, None], np.float32(0), np.float32(-np.inf))
    score_offsets[:, 0] = np.inf
    kept_counts = _count_kept_tokens(ranked_lengths, method)
    is_dropped_rank = np.arange(math.ceil(len(columns) * method.keep_share)) >= kept_counts[:, None]
    slot_indices = np.flatnonzero(~is_dropped_rank)
    if token_capacity and len(ranked_lengths):
        # Filler slots cycle through the real ones, because a frequent index slows the gather's backward pass.
        slot_indices = np.resize(slot_indices, math.ceil(token_capacity * method.keep_share) + len(lengths))
    return ViewArrays(
        targets=batch.host_targets,
        document_indices=pad_to(document_indices, token_count, np.int32),
        token_seeds=pad_to(token_seeds, token_count, np.int32),
        is_cls=pad_to(position_ids == 0, token_count, np.bool_),
        padded_indices=padded_indices.astype(np.int32),
        score_offsets=score_offsets,
        is_dropped_rank=is_dropped_rank,
        slot_indices=slot_indices,
    )


def build_full_view(weights: Tensor) -> PositiveView:
    """Return a view of all tokens, with [tokens] `weights`."""
    return PositiveView(torch.arange(len(weights), dtype=torch.int32, device=weights.device), weights)


def build_top_k_view(weights: Tensor, scores: Tensor, arrays: ViewArrays[Tensor], *, fused: bool) -> PositiveView:
    """Return a compact view of each document's highest-scoring tokens. `weights` and `scores` are [tokens]."""
    token_indices = _find_top_tokens(scores, arrays)
    return PositiveView(token_indices, gather_rows(weights[:, None], token_indices, fused=fused).squeeze(1))


def build_random_view(arrays: ViewArrays[Tensor], method: MethodConfig) -> PositiveView:
    """Return a view that keeps a random `method.keep_share` of each document's tokens."""
    scores = compute_gumbel_noise(arrays.token_seeds, 1).squeeze(1)
    token_indices = _find_top_tokens(scores, arrays)
    if method.view == "compact":
        return PositiveView(token_indices, scores.new_ones(len(token_indices)))
    return build_full_view(torch.zeros_like(scores).index_fill(0, token_indices.long(), 1))


def _find_top_tokens(scores: Tensor, arrays: ViewArrays[Tensor]) -> Tensor:
    """Return the indices of each document's CLS token and highest-scoring tokens, in their original order."""
    padded_scores = scores[arrays.padded_indices] + arrays.score_offsets
    ranking = padded_scores.argsort(dim=1, descending=True, stable=True)
    top_indices = arrays.padded_indices.gather(1, ranking[:, : arrays.is_dropped_rank.shape[1]])
    top_indices = top_indices.masked_fill(arrays.is_dropped_rank, len(scores)).sort(dim=1).values
    return top_indices.flatten().index_select(0, arrays.slot_indices)
