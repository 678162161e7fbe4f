"""Token-label scores, Gumbel noise, softmax, the sum over target labels and the threshold, one tile at a time.

The forward pass keeps the softmax as two running log-sum-exps, over the target labels and over the other labels. Their
difference is the log-odds of the target probability. The backward pass recomputes the scores of only those tokens that
have a gradient, which are about a tenth.
"""

from typing import Any, override

import torch
import triton
import triton.language as tl
from torch import Tensor

from hgclr_kernels.compilation import is_hopper, launch_kernel
from hgclr_kernels.tiles import MASK_VALUE, load_tile, multiply_tiles, store_tile
from hgclr_kernels.triton_random import compute_gumbel_noise

COMPACTION_BLOCK = 4096
MIN_KEY_PROGRAMS = 264  # With few labels, the sum over tokens is split to fill the GPU.
SCORE_ALIGNMENT = 16  # The row stride of the scores' gradient is a multiple of this, so that its loads are vectorized.


@triton.jit
def _compute_logits(
    embeddings_ptr: tl.tensor, keys_ptr: tl.tensor, targets_ptr: tl.tensor,
    tokens: tl.tensor, token_mask: tl.tensor, documents: tl.tensor, seeds: tl.tensor, labels: tl.tensor,
    inverse_temperature: tl.tensor, LABEL_COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return a [tokens, labels] tile of the softmax's inputs, and a mask of the target labels in it."""
    label_mask = labels < LABEL_COUNT
    scores = tl.zeros((tokens.shape[0], labels.shape[0]), tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        columns = start + tl.arange(0, BLOCK_WIDTH)
        embeddings = load_tile(embeddings_ptr, tokens, token_mask, columns, WIDTH)
        keys = load_tile(keys_ptr, labels, label_mask, columns, WIDTH)
        scores = multiply_tiles(embeddings, tl.trans(keys), scores)
    logits = (scores + compute_gumbel_noise(seeds, labels)) * inverse_temperature
    is_target = tl.load(targets_ptr + documents[:, None] * LABEL_COUNT + labels[None, :], label_mask[None, :], 0)
    return tl.where(label_mask[None, :], logits, 2 * MASK_VALUE), is_target != 0


@triton.jit(do_not_specialize=["token_count"])
def token_selection_forward_kernel(
    embeddings_ptr: tl.tensor, keys_ptr: tl.tensor, targets_ptr: tl.tensor,
    documents_ptr: tl.tensor, seeds_ptr: tl.tensor,
    weights_ptr: tl.tensor, log_odds_ptr: tl.tensor, lse_ptr: tl.tensor,
    token_count: tl.tensor, threshold_logit: tl.tensor, inverse_temperature: tl.tensor,
    LABEL_COUNT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_LABELS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write the weights of `BLOCK_TOKENS` tokens, from running log-sum-exps over the target and the other labels."""
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    token_mask = tokens < token_count
    documents = tl.load(documents_ptr + tokens, token_mask, 0)
    seeds = tl.load(seeds_ptr + tokens, token_mask, 0)
    # Each sum starts with one term of exp(MASK_VALUE), which the first real term rescales to zero.
    target_max = tl.full((BLOCK_TOKENS,), MASK_VALUE, tl.float32)
    other_max = tl.full((BLOCK_TOKENS,), MASK_VALUE, tl.float32)
    target_sum = tl.full((BLOCK_TOKENS,), 1.0, tl.float32)
    other_sum = tl.full((BLOCK_TOKENS,), 1.0, tl.float32)
    for start in range(0, LABEL_COUNT, BLOCK_LABELS):
        labels = start + tl.arange(0, BLOCK_LABELS)
        logits, is_target = _compute_logits(
            embeddings_ptr,
            keys_ptr,
            targets_ptr,
            tokens,
            token_mask,
            documents,
            seeds,
            labels,
            inverse_temperature,
            LABEL_COUNT,
            WIDTH,
            BLOCK_WIDTH,
        )
        new_target_max = tl.maximum(target_max, tl.max(tl.where(is_target, logits, MASK_VALUE), 1))
        new_other_max = tl.maximum(other_max, tl.max(tl.where(is_target, MASK_VALUE, logits), 1))
        terms = tl.exp(logits - tl.where(is_target, new_target_max[:, None], new_other_max[:, None]))
        target_sum = target_sum * tl.exp(target_max - new_target_max) + tl.sum(tl.where(is_target, terms, 0.0), 1)
        other_sum = other_sum * tl.exp(other_max - new_other_max) + tl.sum(tl.where(is_target, 0.0, terms), 1)
        target_max = new_target_max
        other_max = new_other_max
    target_lse = target_max + tl.log(target_sum)
    other_lse = other_max + tl.log(other_sum)
    log_odds = target_lse - other_lse
    tl.store(lse_ptr + 2 * tokens, target_lse, token_mask)
    tl.store(lse_ptr + 2 * tokens + 1, other_lse, token_mask)
    tl.store(log_odds_ptr + tokens, log_odds, token_mask)
    tl.store(weights_ptr + tokens, (log_odds > threshold_logit).to(tl.float32), token_mask)


@triton.jit
def _find_active_tokens(
    grad_weights_ptr: tl.tensor, weights_ptr: tl.tensor, tokens: tl.tensor, token_count: tl.tensor
) -> tl.tensor:
    gradient = tl.load(grad_weights_ptr + tokens, tokens < token_count, 0.0)
    return (gradient * tl.load(weights_ptr + tokens, tokens < token_count, 0.0) != 0).to(tl.int32)


@triton.jit(do_not_specialize=["token_count"])
def token_compaction_kernel(
    grad_weights_ptr: tl.tensor, weights_ptr: tl.tensor, order_ptr: tl.tensor, active_count_ptr: tl.tensor,
    token_count: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write a permutation of the tokens that starts with the active ones: those that are kept and have a gradient."""
    start = tl.program_id(0) * BLOCK
    earlier_counts = tl.zeros((BLOCK,), tl.int32)
    for earlier in range(0, start, BLOCK):
        earlier_counts += _find_active_tokens(grad_weights_ptr, weights_ptr, earlier + tl.arange(0, BLOCK), token_count)
    tokens = start + tl.arange(0, BLOCK)
    is_active = _find_active_tokens(grad_weights_ptr, weights_ptr, tokens, token_count)
    counts = tl.sum(earlier_counts) + tl.cumsum(is_active)
    ranks = tl.where(is_active != 0, counts - 1, token_count - 1 - (tokens - counts))
    tl.store(order_ptr + ranks, tokens, tokens < token_count)
    tl.store(active_count_ptr, tl.max(counts), start + BLOCK >= token_count)


@triton.jit
def token_selection_backward_scores_kernel(
    embeddings_ptr: tl.tensor, keys_ptr: tl.tensor, targets_ptr: tl.tensor,
    documents_ptr: tl.tensor, seeds_ptr: tl.tensor,
    lse_ptr: tl.tensor, grad_weights_ptr: tl.tensor, order_ptr: tl.tensor, active_count_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor, inverse_temperature: tl.tensor,
    LABEL_COUNT: tl.constexpr, WIDTH: tl.constexpr, SCORE_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_LABELS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of the active tokens' scores, in the order of `order`."""
    active_count = tl.load(active_count_ptr)
    if tl.program_id(1) * BLOCK_TOKENS < active_count:
        ranks = tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
        is_active = ranks < active_count
        tokens = tl.load(order_ptr + ranks, is_active, 0)
        labels = tl.program_id(0) * BLOCK_LABELS + tl.arange(0, BLOCK_LABELS)
        logits, is_target = _compute_logits(
            embeddings_ptr,
            keys_ptr,
            targets_ptr,
            tokens,
            is_active,
            tl.load(documents_ptr + tokens),
            tl.load(seeds_ptr + tokens),
            labels,
            inverse_temperature,
            LABEL_COUNT,
            WIDTH,
            BLOCK_WIDTH,
        )
        target_lse = tl.load(lse_ptr + 2 * tokens, is_active, -MASK_VALUE)
        other_lse = tl.load(lse_ptr + 2 * tokens + 1, is_active, -MASK_VALUE)
        smaller_odds = tl.exp(-tl.abs(target_lse - other_lse))
        sigmoid_slope = smaller_odds / ((1 + smaller_odds) * (1 + smaller_odds))
        grad_log_odds = tl.load(grad_weights_ptr + tokens) * sigmoid_slope * inverse_temperature
        probabilities = tl.exp(logits - tl.where(is_target, target_lse[:, None], other_lse[:, None]))
        grad_scores = tl.where(is_target, probabilities, -probabilities) * grad_log_odds[:, None]
        store_tile(grad_scores_ptr, grad_scores, ranks.to(tl.int64), is_active, labels, SCORE_STRIDE)


@triton.jit(do_not_specialize=["token_count"])
def token_selection_backward_embeddings_kernel(
    grad_scores_ptr: tl.tensor, keys_ptr: tl.tensor, order_ptr: tl.tensor, active_count_ptr: tl.tensor,
    grad_embeddings_ptr: tl.tensor, token_count: tl.tensor,
    LABEL_COUNT: tl.constexpr, WIDTH: tl.constexpr, SCORE_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_INNER: tl.constexpr,
) -> None:  # fmt: skip
    """grad_embeddings[order] = grad_scores @ keys, and zero for inactive tokens."""
    active_count = tl.load(active_count_ptr)
    ranks = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    tokens = tl.load(order_ptr + ranks, ranks < token_count, 0)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    if tl.program_id(1) * BLOCK_ROWS < active_count:
        for start in range(0, LABEL_COUNT, BLOCK_INNER):
            labels = start + tl.arange(0, BLOCK_INNER)
            grad_scores = load_tile(grad_scores_ptr, ranks.to(tl.int64), ranks < active_count, labels, SCORE_STRIDE)
            keys = load_tile(keys_ptr, labels, labels < LABEL_COUNT, columns, WIDTH)
            total = multiply_tiles(grad_scores, keys, total)
    store_tile(grad_embeddings_ptr, total, tokens, ranks < token_count, columns, WIDTH)


@triton.jit
def token_selection_backward_keys_kernel(
    grad_scores_ptr: tl.tensor, embeddings_ptr: tl.tensor, order_ptr: tl.tensor, active_count_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor, LABEL_COUNT: tl.constexpr, WIDTH: tl.constexpr, SCORE_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_INNER: tl.constexpr,
) -> None:  # fmt: skip
    """grad_keys = grad_scores.T @ embeddings[order], as one partial sum for each program along axis 2."""
    active_count = tl.load(active_count_ptr)
    labels = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(tl.program_id(2) * BLOCK_INNER, active_count, tl.num_programs(2) * BLOCK_INNER):
        ranks = start + tl.arange(0, BLOCK_INNER)
        is_active = ranks < active_count
        grad_scores = load_tile(grad_scores_ptr, ranks.to(tl.int64), is_active, labels, SCORE_STRIDE)
        embeddings = load_tile(embeddings_ptr, tl.load(order_ptr + ranks, is_active, 0), is_active, columns, WIDTH)
        total = multiply_tiles(tl.trans(grad_scores), embeddings, total)
    partial_sums_ptr += tl.program_id(2) * LABEL_COUNT * WIDTH
    store_tile(partial_sums_ptr, total, labels, labels < LABEL_COUNT, columns, WIDTH)


def get_score_options(dtype: torch.dtype) -> dict[str, int]:
    """Return the launch options of the kernels that compute token-label scores."""
    if dtype == torch.float32:
        return {"BLOCK_TOKENS": 32, "BLOCK_LABELS": 32, "BLOCK_WIDTH": 32, "num_warps": 4, "num_stages": 2}
    block_labels = 64 if is_hopper() else 32
    return {"BLOCK_TOKENS": 128, "BLOCK_LABELS": block_labels, "BLOCK_WIDTH": 64, "num_warps": 8, "num_stages": 3}


def get_product_options(dtype: torch.dtype) -> dict[str, int]:
    """Return the launch options of the kernels that multiply the scores' gradient."""
    if dtype == torch.float32:
        return {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 64, "BLOCK_INNER": 32, "num_warps": 4, "num_stages": 2}
    return {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 128, "BLOCK_INNER": 64, "num_warps": 4, "num_stages": 3}


class SelectTokens(torch.autograd.Function):
    """The Triton implementation of `select_tokens`."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        embeddings: Tensor,
        keys: Tensor,
        targets: Tensor,
        document_indices: Tensor,
        seeds: Tensor,
        threshold_logit: float,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        if max(embeddings.numel(), keys.numel(), targets.numel()) >= 2**31:
            raise ValueError("embeddings, keys and targets must each have fewer than 2^31 elements.")
        inputs = [tensor.contiguous() for tensor in (embeddings, keys, targets, document_indices, seeds)]
        token_count = len(embeddings)
        weights = embeddings.new_empty(token_count, dtype=torch.float32)
        log_odds = torch.empty_like(weights)
        lse = weights.new_empty((token_count, 2))
        options = get_score_options(embeddings.dtype)
        launch_kernel(
            token_selection_forward_kernel,
            (triton.cdiv(token_count, options["BLOCK_TOKENS"]),),
            *inputs,
            weights,
            log_odds,
            lse,
            token_count,
            threshold_logit,
            1 / temperature,
            *keys.shape,
            **options,
        )
        ctx.save_for_backward(*inputs, weights, lse)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(log_odds)
        ctx.set_materialize_grads(False)
        return weights, log_odds

    @staticmethod
    @override
    def backward(ctx: Any, grad_weights: Tensor, _: None) -> tuple[Tensor | None, ...]:
        *inputs, weights, lse = ctx.saved_tensors
        embeddings, keys = inputs[:2]
        token_count = len(embeddings)
        label_count, width = keys.shape
        grad_weights = grad_weights.contiguous()

        order = embeddings.new_empty(token_count, dtype=torch.int32)
        active_count = order.new_empty(1)
        launch_kernel(
            token_compaction_kernel,
            (triton.cdiv(token_count, COMPACTION_BLOCK),),
            grad_weights,
            weights,
            order,
            active_count,
            token_count,
            COMPACTION_BLOCK,
            num_warps=16,
        )

        score_stride = triton.cdiv(label_count, SCORE_ALIGNMENT) * SCORE_ALIGNMENT
        sizes = label_count, width, score_stride
        grad_scores = embeddings.new_empty((token_count, score_stride))
        options = get_score_options(embeddings.dtype)
        launch_kernel(
            token_selection_backward_scores_kernel,
            (triton.cdiv(label_count, options["BLOCK_LABELS"]), triton.cdiv(token_count, options["BLOCK_TOKENS"])),
            *inputs,
            lse,
            grad_weights,
            order,
            active_count,
            grad_scores,
            1 / ctx.temperature,
            *sizes,
            **options,
        )

        options = get_product_options(embeddings.dtype)
        column_blocks = triton.cdiv(width, options["BLOCK_COLUMNS"])
        grad_embeddings = torch.empty_like(embeddings)
        launch_kernel(
            token_selection_backward_embeddings_kernel,
            (column_blocks, triton.cdiv(token_count, options["BLOCK_ROWS"])),
            grad_scores,
            keys,
            order,
            active_count,
            grad_embeddings,
            token_count,
            *sizes,
            **options,
        )

        label_blocks = triton.cdiv(label_count, options["BLOCK_ROWS"])
        split_count = triton.cdiv(MIN_KEY_PROGRAMS, column_blocks * label_blocks)
        split_count = min(split_count, triton.cdiv(token_count, 8 * options["BLOCK_INNER"]))
        partial_sums = weights.new_empty((split_count, label_count, width))
        launch_kernel(
            token_selection_backward_keys_kernel,
            (column_blocks, label_blocks, split_count),
            grad_scores,
            embeddings,
            order,
            active_count,
            partial_sums,
            *sizes,
            **options,
        )
        return grad_embeddings, partial_sums.sum(0).to(keys.dtype), None, None, None, None, None
