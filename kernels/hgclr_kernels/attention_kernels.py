"""The kernels of variable-length attention. Each program handles one head of one entry in the tile table.

The backward pass has one kernel for the queries and one for the keys and values, so that every gradient element has one
writer. That costs two more products than accumulating the queries' gradient atomically, and it is deterministic.

With `CLS_ONLY` the queries are a matrix of their own with one row for each sequence. Otherwise each row of one matrix
holds a token's queries, keys and values.
"""

import triton
import triton.language as tl

from hgclr_kernels import arguments
from hgclr_kernels.tiles import LOG2_E, MASK_VALUE, load_tile, multiply_tiles, store_tile
from hgclr_kernels.tree_bias import accumulate_tree_gradient, compute_tree_bias
from hgclr_kernels.triton_random import compute_keep_mask, hash_rows

TILE_ROWS = tl.constexpr(arguments.TILE_ROWS)


@triton.jit
def _load_tile_entry(
    tiles_ptr: tl.tensor, query_row_count: tl.tensor,
    HEAD_COUNT: tl.constexpr, CLS_ONLY: tl.constexpr, BLOCK_OUTER: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the head, the block's offset in its sequence, and the first row and count of the queries and the keys.

    Without a tile table, all rows are one sequence.
    """
    head = tl.program_id(0) % HEAD_COUNT
    tile = tl.program_id(0) // HEAD_COUNT
    if tiles_ptr is None:
        key_start = tl.zeros((), tl.int32)
        key_count = query_row_count
        offset = tile * TILE_ROWS
    else:
        key_start = tl.load(tiles_ptr + 4 * tile)
        key_count = tl.load(tiles_ptr + 4 * tile + 1)
        offset = tl.load(tiles_ptr + 4 * tile + 2)
    query_start = tl.load(tiles_ptr + 4 * tile + 3) if CLS_ONLY else key_start
    query_count = tl.minimum(key_count, 1) if CLS_ONLY else key_count
    return head, offset + tl.program_id(1) * BLOCK_OUTER, query_start, query_count, key_start, key_count


@triton.jit
def _get_window_range(
    offset: tl.tensor, count: tl.tensor, WINDOW: tl.constexpr, BLOCK_OUTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of positions that the tile at `offset` attends to, or that attend to it."""
    start = 0 if WINDOW is None else tl.maximum(offset - WINDOW, 0)
    stop = count if WINDOW is None else tl.minimum(offset + BLOCK_OUTER + WINDOW, count)
    return start, stop


@triton.jit
def _compute_logits(
    outer_vectors: tl.tensor, inner_vectors: tl.tensor, outer: tl.tensor, inner: tl.tensor, key_count: tl.tensor,
    ancestors_ptr: tl.tensor, edge_bias_ptr: tl.tensor, spatial_bias_ptr: tl.tensor, depth: tl.tensor,
    HEAD_SIZE: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return an [outer, inner] tile of logits before their scaling by 1 / sqrt(HEAD_SIZE), and the labels' distances.

    Either axis may be the queries, because the window and the bias are symmetric.
    """
    logits = multiply_tiles(outer_vectors, tl.trans(inner_vectors))
    distances = 0.0
    if ancestors_ptr is not None:
        bias, distances = compute_tree_bias(
            logits, ancestors_ptr, edge_bias_ptr, spatial_bias_ptr, outer, inner, key_count, depth
        )
        logits += bias * HEAD_SIZE**0.5
    if WINDOW is not None:
        logits = tl.where(tl.abs(outer[:, None] - inner[None, :]) <= WINDOW, logits, float("-inf"))
    return logits, distances


@triton.jit(do_not_specialize=["depth", "query_row_count", "site"])
def attention_forward_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, output_ptr: tl.tensor, lse_ptr: tl.tensor, tiles_ptr: tl.tensor,
    ancestors_ptr: tl.tensor, edge_bias_ptr: tl.tensor, spatial_bias_ptr: tl.tensor, depth: tl.tensor,
    query_row_count: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor, DROPOUT: tl.constexpr,
    HEAD_COUNT: tl.constexpr, HEAD_SIZE: tl.constexpr, QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    CLS_ONLY: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_OUTER: tl.constexpr, BLOCK_INNER: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the output of one head for a tile of queries, and their base-2 log-sum-exp for the backward pass."""
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_SIZE
    SCALE: tl.constexpr = HEAD_SIZE**-0.5 * LOG2_E
    head, offset, query_start, query_count, key_start, key_count = _load_tile_entry(
        tiles_ptr, query_row_count, HEAD_COUNT, CLS_ONLY, BLOCK_OUTER
    )
    if offset < query_count:
        query_ptr += query_start.to(tl.int64) * QUERY_STRIDE + head * HEAD_SIZE
        key_ptr += key_start.to(tl.int64) * KEY_STRIDE + head * HEAD_SIZE
        output_ptr += query_start.to(tl.int64) * WIDTH + head * HEAD_SIZE
        columns = tl.arange(0, BLOCK_COLUMNS)
        outer = offset + tl.arange(0, BLOCK_OUTER)
        outer_mask = outer < query_count
        statistic_indices = head * query_row_count + query_start + outer
        queries = load_tile(query_ptr, outer, outer_mask, columns, HEAD_SIZE, QUERY_STRIDE)
        if DROPOUT > 0:
            row_hashes = hash_rows((query_start + outer) * HEAD_COUNT + head, seed_ptr, site)
        running_max = tl.full((BLOCK_OUTER,), MASK_VALUE, tl.float32)
        running_sum = tl.zeros((BLOCK_OUTER,), tl.float32)
        total = tl.zeros((BLOCK_OUTER, BLOCK_COLUMNS), tl.float32)
        start, stop = _get_window_range(offset, key_count, WINDOW, BLOCK_OUTER)
        for inner_start in range(start, stop, BLOCK_INNER):
            inner = inner_start + tl.arange(0, BLOCK_INNER)
            inner_mask = inner < key_count
            keys = load_tile(key_ptr, inner, inner_mask, columns, HEAD_SIZE, KEY_STRIDE)
            values = load_tile(key_ptr + WIDTH, inner, inner_mask, columns, HEAD_SIZE, KEY_STRIDE)
            logits, _ = _compute_logits(
                queries,
                keys,
                outer,
                inner,
                key_count,
                ancestors_ptr,
                edge_bias_ptr,
                spatial_bias_ptr,
                depth,
                HEAD_SIZE,
                WINDOW,
            )
            logits = tl.where(inner_mask[None, :], logits, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(logits, 1) * SCALE)
            terms = tl.exp2(logits * SCALE - new_max[:, None])
            correction = tl.exp2(running_max - new_max)
            running_sum = running_sum * correction + tl.sum(terms, 1)
            running_max = new_max
            if DROPOUT > 0:
                terms = tl.where(compute_keep_mask(row_hashes[:, None], inner[None, :], DROPOUT), terms, 0.0)
            total = multiply_tiles(terms, values, total * correction[:, None])
        running_sum = tl.where(outer_mask, running_sum, 1.0)
        total *= (1 / (running_sum * (1 - DROPOUT)))[:, None]
        store_tile(output_ptr, total, outer, outer_mask, columns, HEAD_SIZE, WIDTH)
        tl.store(lse_ptr + statistic_indices, running_max + tl.log2(running_sum), outer_mask)


@triton.jit(do_not_specialize=["depth", "query_row_count", "site"])
def attention_backward_query_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, output_ptr: tl.tensor, grad_output_ptr: tl.tensor,
    lse_ptr: tl.tensor, delta_ptr: tl.tensor, grad_query_ptr: tl.tensor, grad_tree_ptr: tl.tensor, tiles_ptr: tl.tensor,
    ancestors_ptr: tl.tensor, edge_bias_ptr: tl.tensor, spatial_bias_ptr: tl.tensor, depth: tl.tensor,
    query_row_count: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor, DROPOUT: tl.constexpr,
    HEAD_COUNT: tl.constexpr, HEAD_SIZE: tl.constexpr, QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    CLS_ONLY: tl.constexpr, WINDOW: tl.constexpr, TREE_SLOTS: tl.constexpr,
    BLOCK_OUTER: tl.constexpr, BLOCK_INNER: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of a tile of queries, and for the key kernel `delta`: each output times its gradient."""
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_SIZE
    SCALE: tl.constexpr = HEAD_SIZE**-0.5 * LOG2_E
    head, offset, query_start, query_count, key_start, key_count = _load_tile_entry(
        tiles_ptr, query_row_count, HEAD_COUNT, CLS_ONLY, BLOCK_OUTER
    )
    if offset < query_count:
        query_offset = query_start.to(tl.int64) * QUERY_STRIDE + head * HEAD_SIZE
        output_offset = query_start.to(tl.int64) * WIDTH + head * HEAD_SIZE
        key_ptr += key_start.to(tl.int64) * KEY_STRIDE + head * HEAD_SIZE
        columns = tl.arange(0, BLOCK_COLUMNS)
        outer = offset + tl.arange(0, BLOCK_OUTER)
        outer_mask = outer < query_count
        statistic_indices = head * query_row_count + query_start + outer
        queries = load_tile(query_ptr + query_offset, outer, outer_mask, columns, HEAD_SIZE, QUERY_STRIDE)
        output = load_tile(output_ptr + output_offset, outer, outer_mask, columns, HEAD_SIZE, WIDTH)
        grad_output = load_tile(grad_output_ptr + output_offset, outer, outer_mask, columns, HEAD_SIZE, WIDTH)
        # Both kernels work with (1 - DROPOUT) times the logits' gradient, and rescale once after their loops.
        delta = tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1) * (1 - DROPOUT)
        tl.store(delta_ptr + statistic_indices, delta, outer_mask)
        lse = tl.load(lse_ptr + statistic_indices, outer_mask, float("inf"))
        if DROPOUT > 0:
            row_hashes = hash_rows((query_start + outer) * HEAD_COUNT + head, seed_ptr, site)
        total = tl.zeros((BLOCK_OUTER, BLOCK_COLUMNS), tl.float32)
        grad_tree = tl.zeros((BLOCK_OUTER, TREE_SLOTS), tl.float32)
        start, stop = _get_window_range(offset, key_count, WINDOW, BLOCK_OUTER)
        for inner_start in range(start, stop, BLOCK_INNER):
            inner = inner_start + tl.arange(0, BLOCK_INNER)
            inner_mask = inner < key_count
            keys = load_tile(key_ptr, inner, inner_mask, columns, HEAD_SIZE, KEY_STRIDE)
            values = load_tile(key_ptr + WIDTH, inner, inner_mask, columns, HEAD_SIZE, KEY_STRIDE)
            logits, distances = _compute_logits(
                queries,
                keys,
                outer,
                inner,
                key_count,
                ancestors_ptr,
                edge_bias_ptr,
                spatial_bias_ptr,
                depth,
                HEAD_SIZE,
                WINDOW,
            )
            grad_probabilities = multiply_tiles(grad_output, tl.trans(values))
            probabilities = tl.exp2(tl.where(inner_mask[None, :], logits * SCALE - lse[:, None], float("-inf")))
            if DROPOUT > 0:
                keep_mask = compute_keep_mask(row_hashes[:, None], inner[None, :], DROPOUT)
                grad_probabilities = tl.where(keep_mask, grad_probabilities, 0.0)
            grad_logits = probabilities * (grad_probabilities - delta[:, None])
            total = multiply_tiles(grad_logits, keys, total)
            if ancestors_ptr is not None:
                grad_tree = accumulate_tree_gradient(
                    grad_tree, grad_logits, distances, ancestors_ptr, outer, inner, key_count, depth, SPATIAL=True
                )
        total *= HEAD_SIZE**-0.5 / (1 - DROPOUT)
        store_tile(grad_query_ptr + query_offset, total, outer, outer_mask, columns, HEAD_SIZE, QUERY_STRIDE)
        if ancestors_ptr is not None:
            slots = tl.arange(0, TREE_SLOTS)
            store_tile(grad_tree_ptr, grad_tree / (1 - DROPOUT), statistic_indices, outer_mask, slots, TREE_SLOTS)


@triton.jit(do_not_specialize=["depth", "query_row_count", "site"])
def attention_backward_key_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, grad_output_ptr: tl.tensor,
    lse_ptr: tl.tensor, delta_ptr: tl.tensor, grad_key_ptr: tl.tensor, grad_tree_ptr: tl.tensor, tiles_ptr: tl.tensor,
    ancestors_ptr: tl.tensor, edge_bias_ptr: tl.tensor, spatial_bias_ptr: tl.tensor, depth: tl.tensor,
    query_row_count: tl.tensor, seed_ptr: tl.tensor, site: tl.tensor, DROPOUT: tl.constexpr,
    HEAD_COUNT: tl.constexpr, HEAD_SIZE: tl.constexpr, QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    CLS_ONLY: tl.constexpr, WINDOW: tl.constexpr, TREE_SLOTS: tl.constexpr,
    BLOCK_OUTER: tl.constexpr, BLOCK_INNER: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of a tile of keys and of its values."""
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_SIZE
    SCALE: tl.constexpr = HEAD_SIZE**-0.5 * LOG2_E
    head, offset, query_start, query_count, key_start, key_count = _load_tile_entry(
        tiles_ptr, query_row_count, HEAD_COUNT, CLS_ONLY, BLOCK_OUTER
    )
    if offset < key_count:
        key_offset = key_start.to(tl.int64) * KEY_STRIDE + head * HEAD_SIZE
        query_ptr += query_start.to(tl.int64) * QUERY_STRIDE + head * HEAD_SIZE
        grad_output_ptr += query_start.to(tl.int64) * WIDTH + head * HEAD_SIZE
        first_statistic = head * query_row_count + query_start
        columns = tl.arange(0, BLOCK_COLUMNS)
        outer = offset + tl.arange(0, BLOCK_OUTER)
        outer_mask = outer < key_count
        keys = load_tile(key_ptr + key_offset, outer, outer_mask, columns, HEAD_SIZE, KEY_STRIDE)
        values = load_tile(key_ptr + key_offset + WIDTH, outer, outer_mask, columns, HEAD_SIZE, KEY_STRIDE)
        grad_keys = tl.zeros((BLOCK_OUTER, BLOCK_COLUMNS), tl.float32)
        grad_values = tl.zeros((BLOCK_OUTER, BLOCK_COLUMNS), tl.float32)
        grad_tree = tl.zeros((BLOCK_OUTER, TREE_SLOTS), tl.float32)
        start, stop = _get_window_range(offset, query_count, WINDOW, BLOCK_OUTER)
        for inner_start in range(start, stop, BLOCK_INNER):
            inner = inner_start + tl.arange(0, BLOCK_INNER)
            inner_mask = inner < query_count
            queries = load_tile(query_ptr, inner, inner_mask, columns, HEAD_SIZE, QUERY_STRIDE)
            grad_output = load_tile(grad_output_ptr, inner, inner_mask, columns, HEAD_SIZE, WIDTH)
            lse = tl.load(lse_ptr + first_statistic + inner, inner_mask, float("inf"))
            delta = tl.load(delta_ptr + first_statistic + inner, inner_mask, 0.0)
            logits, distances = _compute_logits(
                keys,
                queries,
                outer,
                inner,
                key_count,
                ancestors_ptr,
                edge_bias_ptr,
                spatial_bias_ptr,
                depth,
                HEAD_SIZE,
                WINDOW,
            )
            grad_probabilities = multiply_tiles(values, tl.trans(grad_output))
            probabilities = tl.exp2(logits * SCALE - lse[None, :])
            if DROPOUT > 0:
                row_hashes = hash_rows((query_start + inner) * HEAD_COUNT + head, seed_ptr, site)
                kept = tl.where(compute_keep_mask(row_hashes[None, :], outer[:, None], DROPOUT), probabilities, 0.0)
                grad_logits = kept * grad_probabilities - probabilities * delta[None, :]
            else:
                kept = probabilities
                grad_logits = probabilities * (grad_probabilities - delta[None, :])
            grad_values = multiply_tiles(kept, grad_output, grad_values)
            grad_keys = multiply_tiles(grad_logits, queries, grad_keys)
            if ancestors_ptr is not None:
                grad_tree = accumulate_tree_gradient(
                    grad_tree, grad_logits, distances, ancestors_ptr, outer, inner, key_count, depth, SPATIAL=False
                )
        grad_keys *= HEAD_SIZE**-0.5 / (1 - DROPOUT)
        grad_values *= 1 / (1 - DROPOUT)
        store_tile(grad_key_ptr + key_offset, grad_keys, outer, outer_mask, columns, HEAD_SIZE, KEY_STRIDE)
        store_tile(grad_key_ptr + key_offset + WIDTH, grad_values, outer, outer_mask, columns, HEAD_SIZE, KEY_STRIDE)
        if ancestors_ptr is not None:
            slots = tl.arange(0, TREE_SLOTS)
            store_tile(grad_tree_ptr, grad_tree / (1 - DROPOUT), first_statistic + outer, outer_mask, slots, TREE_SLOTS)
