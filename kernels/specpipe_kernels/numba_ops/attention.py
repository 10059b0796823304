"""Attention tasks, and the commit of scratch rows to the KV cache.

A page of one head holds keys as [PAGE / PANEL, head_size / pair, PANEL, pair] and values as [PAGE / pair, value_size,
pair], so both are panels for the register tile. `pair` is 2 for the BF16 dot instruction, and otherwise 1. A query's
scores are arranged in position order before the softmax, and values are accumulated in position order, an even
position with the next, wherever they are stored. So a draft node's output is bitwise equal to that token's output in
autoregressive decoding or in prefill.
"""

from typing import Any

import numpy as np
from numba import types

from ..tensors import PAGE
from .masks import find_next_set_bit, read_mask
from .rowwise import apply_softcap, compute_norm_statistics
from .simd import (
    BFLOAT16,
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    as_pointer,
    define_intrinsic,
    emit_broadcast,
    emit_float_load,
    emit_vector_pointer,
    exp,
    get_address,
    load,
    load_masked,
    load_scalar,
    maximum,
    offset_pointer,
    prefetch,
    prefetch_for_write,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_masked,
    store_scalar,
    vector,
)
from .target import jit_helper, jit_inline, jit_kernel
from .tile import (
    BLOCK,
    PANEL,
    TILE_ROWS,
    accumulate_pair,
    get_block_index,
    get_kv_pair_size,
    get_pair_size,
    get_tile_start,
    multiply_kv_tile,
)

PREFETCH_ROWS = 2  # prefetch distance from the row that is being stored
MAX_PARTITION_ROWS = 4 * TILE_ROWS  # max rows whose queries are tiled together: every task scans them


def get_workspace_size(position_count: int, scratch_rows: int, value_size: int) -> int:
    """Return the number of float32 values that `_attend_tile` needs."""
    return TILE_ROWS * (2 * value_size + position_count + 2 * scratch_rows + 6 * BLOCK)


@define_intrinsic(
    lambda floats, dtype_tag: types.CPointer(dtype_tag) if get_kv_pair_size(dtype_tag == BFLOAT16) == 2 else floats
)
def _as_operands(builder: Any, arg_types: Any, floats: Any, _dtype_tag: Any) -> Any:
    """Cast `floats` to a pointer to the operand type of the key and value matmuls."""
    return (
        builder.bitcast(floats, _dtype_tag.type.as_pointer())
        if get_kv_pair_size(arg_types[1] == BFLOAT16) == 2
        else floats
    )


@define_intrinsic(vector)
def _load_value(builder: Any, arg_types: Any, values: Any, kv_index: Any, index: Any) -> Any:
    """`values` points to the start of the pair that contains `kv_index`."""
    if get_kv_pair_size(arg_types[0].dtype == BFLOAT16) == 1:
        return emit_float_load(builder, arg_types[0].dtype, values, index)
    words = builder.load(emit_vector_pointer(builder, builder.bitcast(values, I32.as_pointer()), index), align=1)
    shift = emit_broadcast(builder, builder.trunc(builder.shl(builder.and_(kv_index, I64(1)), I64(4)), I32))
    return builder.bitcast(builder.shl(builder.lshr(words, shift), WORDS(16)), FLOATS)


@jit_helper
def _apply_rope(step: Any, row: int, head: int, norm_weight: int, out: Any) -> None:
    """Write one head of a qkv row to `out`: normalized if `norm_weight` is nonzero, then rotated by RoPE."""
    size, half, zero = step.head_size, step.rotary_dim // 2, splat(0.0)
    x = offset_pointer(as_pointer(step.x, np.float32), row * step.inputs + head * size)
    scale = compute_norm_statistics(x, size, step.eps, False)[1] if norm_weight else zero
    for i in range(0, size, LANES):
        value = load_masked(x, i, size, zero)
        store(
            out,
            i,
            value * scale * load_masked(as_pointer(norm_weight, np.float32), i, size, zero) if norm_weight else value,
        )
    first_entry = as_pointer(step.rope_starts, np.int32)[as_pointer(step.slots, np.int32)[row]]
    cosines = offset_pointer(
        as_pointer(step.rope, np.float32), (first_entry + as_pointer(step.positions, np.int32)[row]) * 2 * half
    )
    for i in range(0, half, LANES):
        cos, sin = load_masked(cosines, i, half, zero), load_masked(offset_pointer(cosines, half), i, half, zero)
        first, second = load(out, i), load(out, half + i)
        store_masked(out, i, half, first * cos - second * sin)
        store_masked(offset_pointer(out, half), i, half, second * cos + first * sin)


@jit_helper
def _get_key_pointer(step: Any, dtype_tag: Any, kv_index: int, head: int) -> Any:
    """Return a pointer to the column of `kv_index` in its key panel."""
    panel = (kv_index // PAGE * step.kv_heads + head) * (PAGE // PANEL) + kv_index % PAGE // PANEL
    return offset_pointer(
        as_pointer(step.keys, dtype_tag), panel * PANEL * step.depth + kv_index % PANEL * get_pair_size(dtype_tag)
    )


@jit_helper
def _get_value_pointer(step: Any, dtype_tag: Any, kv_index: int, head: int) -> Any:
    """Return a pointer to the start of the value pair that contains `kv_index`."""
    row = (kv_index // PAGE * step.kv_heads + head) * PAGE + kv_index % PAGE // get_pair_size(
        dtype_tag
    ) * get_pair_size(dtype_tag)
    return offset_pointer(as_pointer(step.values, dtype_tag), row * step.value_size)


@jit_helper
def _get_head_pointer(step: Any, row: int, head: int) -> Any:
    """Return a pointer into `step.out`, which holds the query and then its attention output."""
    return offset_pointer(as_pointer(step.out, np.float32), (row * step.heads + head) * step.head_size)


@jit_helper
def _get_kv_index(step: Any, slot: int, position: int) -> int:
    return as_pointer(step.table, np.int32)[slot * step.table_width + position // PAGE] * PAGE + position % PAGE


@jit_helper
def _get_row_kv_index(step: Any, row: int) -> int:
    slot, own_node = as_pointer(step.slots, np.int32)[row], read_mask(step, row)[2]
    if own_node >= 0:
        return as_pointer(step.scratch, np.int32)[slot] * PAGE + own_node
    return _get_kv_index(step, slot, as_pointer(step.positions, np.int32)[row])


@jit_helper
def _prefetch_row(step: Any, row: int, head: int, dtype_tag: Any) -> None:
    """Prefetch the lines that `store_head` reads and writes: most are in other cores' caches."""
    group, size, kv_index = step.heads // step.kv_heads, step.head_size, _get_row_kv_index(step, row)
    x = offset_pointer(as_pointer(step.x, np.float32), row * step.inputs)
    for i in range(0, group * size, LANES):
        prefetch(x, head * group * size + i)
        prefetch_for_write(_get_head_pointer(step, row, head * group), i)
    for i in range(0, size, LANES):
        prefetch(x, (step.heads + head) * size + i)
        prefetch(x, (step.heads + step.kv_heads + head) * size + i)
        prefetch_for_write(_get_value_pointer(step, dtype_tag, kv_index, head), i * get_pair_size(dtype_tag))
    for i in range(0, 0 if row else size, get_pair_size(dtype_tag)):
        prefetch_for_write(_get_key_pointer(step, dtype_tag, kv_index, head), i * PANEL)


@jit_helper
def store_head(step: Any, head: int, dtype_tag: Any, rotated: Any) -> None:
    """Store the keys and values of one KV head, and its group of queries, for all rows."""
    group, size, pair = step.heads // step.kv_heads, step.head_size, get_pair_size(dtype_tag)
    for row in range(-PREFETCH_ROWS, step.row_count):
        if row + PREFETCH_ROWS < step.row_count:
            _prefetch_row(step, row + PREFETCH_ROWS, head, dtype_tag)
        if row < 0:
            continue
        for query_head in range(head * group, (head + 1) * group):
            _apply_rope(step, row, query_head, step.norm_weight, rotated)
            for i in range(0, size, LANES):
                store_masked(_get_head_pointer(step, row, query_head), i, size, load(rotated, i))
        kv_index = _get_row_kv_index(step, row)
        _apply_rope(step, row, step.heads + head, step.key_norm_weight, rotated)
        keys, values = (
            _get_key_pointer(step, dtype_tag, kv_index, head),
            offset_pointer(_get_value_pointer(step, dtype_tag, kv_index, head), kv_index % pair),
        )
        first = row * step.inputs + (step.heads + step.kv_heads + head) * step.head_size
        rounded = as_pointer(get_address(rotated), dtype_tag)  # rounding is faster on whole vectors
        for i in range(0, size, LANES):
            store(rounded, i, load(rotated, i))
        for i in range(size):
            keys[i // pair * pair * PANEL + i % pair] = rounded[i]
        for i in range(0, size, LANES):
            store(rounded, i, load_masked(offset_pointer(as_pointer(step.x, np.float32), first), i, size, splat(0.0)))
        for i in range(size):
            values[i * pair] = rounded[i]


@jit_inline
def attend_row(step: Any, task: int, dtype_tag: Any, workspace: Any) -> None:
    """Attend with one KV head for the query tiles that start in one row.

    A query's index is row * group + its index in the group. A tile holds the queries of only one slot, because it
    makes one pass over that slot's keys and values.
    """
    group, slots, row = step.heads // step.kv_heads, as_pointer(step.slots, np.int32), task % step.row_count
    first, last = row, row + 1
    while first % MAX_PARTITION_ROWS and slots[first - 1] == slots[row]:
        first -= 1
    while last % MAX_PARTITION_ROWS and last < step.row_count and slots[last] == slots[row]:
        last += 1
    query_count, query_offset = (last - first) * group, (row - first) * group
    tile_count = -(-query_count // TILE_ROWS)
    for tile in range(
        -(-query_offset * tile_count // query_count), -(-(query_offset + group) * tile_count // query_count)
    ):
        start = get_tile_start(tile, query_count)
        _attend_tile(
            step,
            task // step.row_count,
            first * group + start,
            get_tile_start(tile + 1, query_count) - start,
            dtype_tag,
            workspace,
        )


@jit_helper
def _get_weight_index(query: int, position: int, dtype_tag: Any) -> int:
    """Return an index into `_as_operands`: a page's weights start at the address of its scores."""
    return get_pair_size(dtype_tag) * get_block_index(query, position // PAGE * PAGE) + position % PAGE


@jit_helper
def _apply_softmax(scores: Any, query: int, first: int, length: int, softcap: float, dtype_tag: Any) -> float:
    """Replace `scores` by unnormalized weights, which are 0 before `first`, and return their sum."""
    for position in range(0, length if softcap else 0, LANES):
        store(
            scores,
            get_block_index(query, position),
            apply_softcap(load(scores, get_block_index(query, position)), softcap),
        )
    for position in range(first):
        scores[get_block_index(query, position)] = -np.inf
    for position in range(length, length + -length % LANES):
        scores[get_block_index(query, position)] = -np.inf
    lane_maxima = splat(-np.inf)
    for position in range(0, length, LANES):
        lane_maxima = maximum(load(scores, get_block_index(query, position)), lane_maxima)
    row_max, total = splat(reduce_max(lane_maxima)), splat(0.0)
    for position in range(0, length, LANES):
        weights = exp(load(scores, get_block_index(query, position)) - row_max)
        store(_as_operands(scores, dtype_tag), _get_weight_index(query, position, dtype_tag), weights)
        total = total + weights
    return reduce_sum(total)


@jit_helper
def _attend_tile(step: Any, head: int, first: int, query_count: int, dtype_tag: Any, workspace: Any) -> None:
    group, size, width, scratch_rows = (
        step.heads // step.kv_heads,
        step.head_size,
        step.value_size,
        32 * step.mask_words,
    )
    slot, positions = as_pointer(step.slots, np.int32)[first // group], as_pointer(step.positions, np.int32)
    scratch = as_pointer(step.scratch, np.int32)[slot] * PAGE
    denominators, tail_weights, pair = (
        workspace,
        offset_pointer(workspace, TILE_ROWS),
        get_pair_size(dtype_tag),
    )  # [query]
    accumulator = offset_pointer(denominators, BLOCK)  # [query, width]
    queries = offset_pointer(accumulator, TILE_ROWS * width)  # in blocks
    draft_scores = offset_pointer(queries, TILE_ROWS * (width + BLOCK))  # [query, scratch row]
    scores = offset_pointer(draft_scores, TILE_ROWS * scratch_rows)  # in blocks, by position from `base`
    weights = _as_operands(scores, dtype_tag)

    for query in range(first, first + query_count):
        for i in range(0, size, LANES):
            prefetch_for_write(_get_head_pointer(step, query // group, head * group + query % group), i)
    paged_length = draft_length = 0  # maxima over the tile's queries
    base, scale = positions[first // group], np.float32(step.scale)
    for query in range(query_count):
        row = (first + query) // group
        rotated = _get_head_pointer(step, row, head * group + (first + query) % group)
        for i in range(0, size, LANES):
            value = load_masked(rotated, i, size, splat(0.0)) * splat(scale)
            store(_as_operands(queries, dtype_tag), pair * get_block_index(query, i // pair), value)
        mask_count, _, own_node = read_mask(step, row)
        paged_length, draft_length = max(paged_length, positions[row] + 1 - mask_count), max(draft_length, own_node + 1)
        base = min(base, positions[row] + 1 - max(step.window, mask_count))
    base = max(base, 0) // PAGE * PAGE  # start of the first page that any query attends to

    for position in range(base, paged_length, PANEL):
        keys = _get_key_pointer(step, dtype_tag, _get_kv_index(step, slot, position), head)
        if position + PAGE < paged_length:
            prefetch_at = _get_key_pointer(step, dtype_tag, _get_kv_index(step, slot, position + PAGE), head)
        else:
            prefetch_at = offset_pointer(
                _get_value_pointer(step, dtype_tag, _get_kv_index(step, slot, base), head), position % PAGE * width
            )
        panel_scores = offset_pointer(scores, get_block_index(0, position - base))
        multiply_kv_tile(query_count, queries, keys, PANEL, step.depth, panel_scores, BLOCK, False, prefetch_at)
    for node in range(0, draft_length, PANEL):
        keys = _get_key_pointer(step, dtype_tag, scratch + node, head)
        multiply_kv_tile(
            query_count, queries, keys, PANEL, step.depth, offset_pointer(draft_scores, node), scratch_rows, False, keys
        )

    for query in range(query_count):
        row, node_scores = (first + query) // group, offset_pointer(draft_scores, query * scratch_rows)
        mask_count, node, length = read_mask(step, row)[0], -1, positions[row] + 1 - base
        start = length - mask_count
        for position in range(start, length):
            node = find_next_set_bit(step, row, node)
            scores[get_block_index(query, position)] = node_scores[node]
        denominators[query] = _apply_softmax(scores, query, length - step.window, length, step.softcap, dtype_tag)
        # The *tail* is accumulated separately: the mask's nodes, after any unpaired committed position.
        tail_weights[query] = load_scalar(weights, _get_weight_index(query, start - 1, dtype_tag)) if start % 2 else 0
        for i in range(mask_count):
            node_scores[i] = load_scalar(weights, _get_weight_index(query, start + i, dtype_tag))
        for position in range(start - start % 2, paged_length - base):
            store_scalar(weights, _get_weight_index(query, position, dtype_tag), np.float32(0))

    for i in range(0, query_count * width, LANES):
        store(accumulator, i, splat(0.0))
    for position in range(base, paged_length - 1, PAGE):
        page_weights, depth = (
            offset_pointer(scores, get_block_index(0, position - base)),
            min(PAGE, (paged_length - position) // 2 * 2),
        )
        values = _get_value_pointer(step, dtype_tag, _get_kv_index(step, slot, position), head)
        next_values = _get_value_pointer(
            step, dtype_tag, _get_kv_index(step, slot, min(position + PAGE, paged_length - 1) // PAGE * PAGE), head
        )
        for i in range(0, width, PANEL):
            panel, prefetch_at = offset_pointer(values, pair * i), offset_pointer(next_values, i * PAGE)
            multiply_kv_tile(
                query_count, page_weights, panel, width, depth, offset_pointer(accumulator, i), width, True, prefetch_at
            )

    for query in range(query_count):
        row, accumulator_row = (first + query) // group, offset_pointer(accumulator, query * width)
        _add_tail(
            step,
            head,
            row,
            tail_weights[query],
            offset_pointer(draft_scores, query * scratch_rows),
            accumulator_row,
            dtype_tag,
        )
        out, inverse = (
            _get_head_pointer(step, row, head * group + (first + query) % group),
            splat(1 / denominators[query]),
        )
        for i in range(0, size, LANES):
            store_masked(out, i, size, load(accumulator_row, i) * inverse)


@jit_helper
def _add_tail(
    step: Any, head: int, row: int, weight: Any, node_weights: Any, accumulator_row: Any, dtype_tag: Any
) -> None:
    """Accumulate a query's tail. `weight` is that of the unpaired committed position, if there is one."""
    slot, mask_count, zero = as_pointer(step.slots, np.int32)[row], read_mask(step, row)[0], splat(0.0)
    committed, scratch = (
        as_pointer(step.positions, np.int32)[row] + 1 - mask_count,
        as_pointer(step.scratch, np.int32)[slot],
    )
    unpaired, node = _get_kv_index(step, slot, committed - 1) if committed % 2 else -1, -1
    for node_index in range(mask_count):
        node = find_next_set_bit(step, row, node)
        kv_index = scratch * PAGE + node
        if unpaired < 0:
            unpaired, weight = kv_index, node_weights[node_index]
            continue
        first_values, second_values = (
            _get_value_pointer(step, dtype_tag, unpaired, head),
            _get_value_pointer(step, dtype_tag, kv_index, head),
        )
        for i in range(0, step.value_size, LANES):
            first, second = _load_value(first_values, unpaired, i), _load_value(second_values, kv_index, i)
            store(
                accumulator_row,
                i,
                accumulate_pair(
                    dtype_tag, load(accumulator_row, i), splat(weight), first, splat(node_weights[node_index]), second
                ),
            )
        unpaired = -1
    for i in range(0, step.value_size if unpaired >= 0 else 0, LANES):
        last = _load_value(_get_value_pointer(step, dtype_tag, unpaired, head), unpaired, i)
        store(accumulator_row, i, accumulate_pair(dtype_tag, load(accumulator_row, i), splat(weight), last, zero, zero))


@jit_kernel
def commit_scratch_rows(keys: Any, values: Any, pages: Any, lengths: Any, path: Any, first_step: int) -> None:
    """Copy the scratch rows of `path` to their positions. One element of `keys` holds a whole pair."""
    pair = values.shape[5]
    for layer in range(keys.shape[0]):
        for slot in range(len(lengths)):
            for head in range(keys.shape[2]):
                for step in range(first_step, path.counts[slot]):
                    node, position = path.nodes[slot, step], lengths[slot] - 1 + step
                    source, target = pages.scratch[slot] + node // PAGE, pages.table[slot, position // PAGE]
                    source_keys = keys[layer, source, head, node % PAGE // PANEL]
                    target_keys = keys[layer, target, head, position % PAGE // PANEL]
                    for i in range(keys.shape[4]):
                        target_keys[i, position % PANEL] = source_keys[i, node % PANEL]
                    source_values = values[layer, source, head, node % PAGE // pair, :, node % pair]
                    target_values = values[layer, target, head, position % PAGE // pair, :, position % pair]
                    for i in range(len(source_values)):
                        target_values[i] = source_values[i]
