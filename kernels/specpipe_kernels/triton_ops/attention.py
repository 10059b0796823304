"""Paged tree attention, split over the context.

Stripes of positions are assigned to SPLITS online softmaxes by absolute position. Each softmax takes its key blocks in
order, and the softmaxes are merged in order. Both kernels share these two updates, so a node gets the bits that
autoregressive decoding or prefill would.

`attend_pages_kernel` does the blocks that lie wholly in the pages, for a tile of rows. `attend_drafts_kernel`
continues row by row with the blocks that hold draft nodes, gathered into position order, and merges. In a pass of many
rows the first kernel merges its prompt rows in registers, and writes no partials for them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from .. import tensors
from ..tensors import Attention, KeyValues, Pages, Rows
from .common import get_block_size, round_up_to_power_of_2
from .launch import Kernel, begin_kernel, is_precompiling
from .masks import count_mask_bits, read_mask
from .pages import PAGE, get_kv_offset
from .rowwise import apply_softcap

STRIPE, SPLITS = tl.constexpr(128), tl.constexpr(16)
EMPTY_MAX = tl.constexpr(-1e30)  # finite, so that a block with no visible key changes nothing
LOG2_E = tl.constexpr(1.4426950408889634)
MIN_DOT_SIZE = 16
KEY_BLOCK_BYTES = 1 << 14  # so that the keys and values in flight fit in shared memory at any head size
MAX_LAUNCH_ROWS = 1024  # bounds the size of the partials
STAGE_COUNT = 2
TARGET_PROGRAM_COUNT = 512
MIN_UNSPLIT_PROGRAM_COUNT = 192  # from here on, tiles alone fill a GPU
MAX_MERGED_FLOATS = 1 << 10  # in one step of a merge


class Partials(NamedTuple):
    """Online softmax states. Each is [rows, heads, splits], and `accumulators` has a head's values after that."""

    row_maxes: Tensor
    row_sums: Tensor
    accumulators: Tensor


def attend(layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, out: Tensor) -> None:
    kv_heads, heads, itemsize = pool.keys.shape[1], out.shape[1] // layer.head_size, pool.keys.itemsize
    block_size, group, (slot_count, columns) = (
        get_block_size(layer.head_size, MIN_DOT_SIZE),
        heads // kv_heads,
        pages.table.shape,
    )
    block_queries = get_block_size(group, 64 if itemsize == 2 else MIN_DOT_SIZE)
    split_count, tile_rows = min(cdiv(columns * tensors.PAGE, STRIPE.value), SPLITS.value), block_queries // group
    constants = {
        "WINDOW": layer.window,
        "CAP": layer.softcap,
        "GROUP": group,
        "KV_HEADS": kv_heads,
        "HEAD_SIZE": layer.head_size,
        "WORDS": rows.mask.shape[1],
        "BLOCK_SIZE": block_size,
        "BLOCK_QUERIES": block_queries,
        "BLOCK_KEYS": min(max(KEY_BLOCK_BYTES // itemsize // block_size, MIN_DOT_SIZE), tensors.PAGE),
        "num_warps": 4 if block_size <= 128 else 8,
    }
    cell_count = min(len(out), MAX_LAUNCH_ROWS) * heads * split_count
    partials = Partials(*(out.new_empty(cell_count * width, dtype=torch.float32) for width in (1, 1, block_size)))
    for start in range(0, len(out), MAX_LAUNCH_ROWS):
        queries, *indexes = (part[start : start + MAX_LAUNCH_ROWS] for part in (out, *rows[1:]))
        arguments = queries, *pool, partials, *pages, *indexes, layer.scale, columns, split_count
        tile_count, max_run_count = cdiv(len(queries), tile_rows), min(slot_count, len(queries), tile_rows)
        worker_count = max(TARGET_PROGRAM_COUNT // (tile_count * kv_heads), 1)
        # A second accumulator of 256 values a row would spill.
        can_merge = block_size <= 128 and tile_count * kv_heads >= MIN_UNSPLIT_PROGRAM_COUNT
        for merges in {False, block_size <= 128} if is_precompiling.get() else {can_merge}:
            grid = kv_heads, min(worker_count, max_run_count * (1 if merges else split_count)), tile_count
            attend_pages_kernel[grid](*arguments, len(queries), **constants, MERGES=merges, num_stages=STAGE_COUNT)
        attend_drafts_kernel[len(queries), kv_heads](
            *arguments,
            int(can_merge),
            **constants,
            NODES=get_block_size(32 * rows.mask.shape[1]),
            BLOCK_MEMBERS=min(get_block_size(group, 1), max(MAX_MERGED_FLOATS // block_size, 1)),
            num_stages=1,
        )


@triton.jit
def _count_blocks_before(key_block: tl.tensor, split: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """How many of the blocks before `key_block` belong to `split`."""
    STRIPE_BLOCKS: tl.constexpr = STRIPE // BLOCK_KEYS
    in_last_cycle = tl.maximum(key_block % (STRIPE_BLOCKS * SPLITS) - split * STRIPE_BLOCKS, 0)
    return key_block // (STRIPE_BLOCKS * SPLITS) * STRIPE_BLOCKS + tl.minimum(in_last_cycle, STRIPE_BLOCKS)


@triton.jit
def _locate_block(count: tl.tensor, split: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """The first position of the block of `split` that has `count` others before it."""
    return split * STRIPE + count * BLOCK_KEYS + count // (STRIPE // BLOCK_KEYS) * (SPLITS - 1) * STRIPE


@triton.jit
def _load_ranges(
    positions: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    WINDOW: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The positions [first, end) that each row reads before its first block with a draft node; its count of those."""
    length, marked_count = tl.load(positions + row, is_row, -1) + 1, count_mask_bits(mask, row, is_row, WORDS)
    end = tl.where(marked_count > 0, (length - marked_count) // BLOCK_KEYS * BLOCK_KEYS, length)
    return tl.maximum(length - WINDOW, 0) * (WINDOW > 0), end, marked_count


@triton.jit
def _has_blocks(first: tl.tensor, end: tl.tensor, split: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """Whether any position in [first, end) belongs to `split`."""
    before = _count_blocks_before(first // BLOCK_KEYS, split, BLOCK_KEYS)
    return before < _count_blocks_before(tl.where(first < end, tl.cdiv(end, BLOCK_KEYS), 0), split, BLOCK_KEYS)


@triton.jit
def _create_softmax(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), EMPTY_MAX, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)


@triton.jit
def _update_softmax(
    state: Partials,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scale: tl.float32,
    CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scores are in base 2."""
    row_max, row_sum, accumulator = state
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    scores = apply_softcap(scores * scale, CAP) * LOG2_E if CAP > 0 else scores * (scale * LOG2_E)
    scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    # The low bits of 1 + w are w as an integer, whose sum is the same in any order.
    block_sum = tl.sum((weights + 1).to(tl.int32, bitcast=True) - 0x3F800000, 1).to(tl.float32) * 2.0**-23
    accumulator = tl.dot(weights.to(values.dtype), values, accumulator * decay[:, None], input_precision="ieee")
    return new_max, row_sum * decay + block_sum, accumulator


@triton.jit
def _merge_softmaxes(earlier: Partials, later: Partials) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty `later` changes no bit."""
    row_max = tl.maximum(earlier[0], later[0])
    earlier_scale, later_scale = tl.exp2(earlier[0] - row_max), tl.exp2(later[0] - row_max)
    accumulator = earlier[2] * earlier_scale[:, None] + later[2] * later_scale[:, None]
    return row_max, earlier[1] * earlier_scale + later[1] * later_scale, accumulator


@triton.jit
def _load_softmax(
    partials: Partials, cell: tl.tensor, is_stored: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.load(partials.row_maxes + cell, is_stored, EMPTY_MAX),
        tl.load(partials.row_sums + cell, is_stored, 0.0),
        tl.load(partials.accumulators + cell[:, None] * SIZE + tl.arange(0, SIZE)[None, :], is_stored[:, None], 0.0),
    )


@triton.jit
def _store_softmax(partials: Partials, cell: tl.tensor, state: Partials, is_stored: tl.tensor) -> None:
    SIZE: tl.constexpr = state[2].shape[1]
    tl.store(partials.row_maxes + cell, state[0], is_stored)
    tl.store(partials.row_sums + cell, state[1], is_stored)
    tl.store(partials.accumulators + cell[:, None] * SIZE + tl.arange(0, SIZE)[None, :], state[2], is_stored[:, None])


@triton.jit
def _store_output(
    out_ptr: tl.tensor, query_index: tl.tensor, state: Partials, is_stored: tl.tensor, HEAD_SIZE: tl.constexpr
) -> None:
    i = tl.arange(0, state[2].shape[1])[None, :]
    output = state[2] * (1 / tl.where(is_stored, state[1], 1.0))[:, None]
    tl.store(out_ptr + query_index[:, None] * HEAD_SIZE + i, output, is_stored[:, None] & (i < HEAD_SIZE))


@Kernel
def attend_pages_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    partials: Partials,
    table: tl.tensor,
    scratch: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    scale: tl.float32,
    table_width: tl.int32,
    split_count: tl.int32,
    row_count: tl.int32,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MERGES: tl.constexpr,
) -> None:
    """A tile holds one key head's queries in consecutive rows; a run is the consecutive rows of one slot in it.

    The tile's workers divide its runs and then, unless they merge, each run's splits.
    """
    TILE_ROWS: tl.constexpr = BLOCK_QUERIES // GROUP
    head, worker, worker_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_row = (tl.num_programs(2) - 1 - tl.program_id(2)) * TILE_ROWS  # the longest contexts start first
    tile_row = tl.arange(0, round_up_to_power_of_2(TILE_ROWS))
    is_tile_row = (tile_row < TILE_ROWS) & (first_row + tile_row < row_count)
    firsts, ends, marked_counts = _load_ranges(
        positions, mask, first_row + tile_row, is_tile_row, WINDOW, WORDS, BLOCK_KEYS
    )
    owners = tl.load(slots + first_row + tile_row, is_tile_row, -1)
    starts_run = owners != tl.load(slots + first_row + tile_row - 1, is_tile_row & (tile_row > 0), -1)
    runs = tl.cumsum(starts_run.to(tl.int32), 0) - 1
    draft_bits = tl.sum((marked_counts > 0).to(tl.int64) << tile_row, 0)  # a bit for each draft row of the tile
    run_count = tl.max(runs, 0) + 1
    split_workers = 1 if MERGES else tl.maximum(worker_count // run_count, 1)

    # Hoisting the outer loops' addresses would keep them in registers during the inner loop.
    for run in tl.range(worker // split_workers, run_count, tl.cdiv(worker_count, split_workers), disable_licm=True):
        in_run = is_tile_row & (runs == run)
        high = tl.max(tl.where(in_run & (firsts < ends), ends, 0), 0)
        low = tl.min(tl.where(in_run & (firsts < ends), firsts, high), 0) if WINDOW > 0 else 0
        run_start = first_row + tl.min(tl.where(in_run, tile_row, TILE_ROWS), 0)
        run_stop = run_start + tl.sum(in_run.to(tl.int32), 0)
        table_row = table + tl.load(slots + run_start) * table_width
        query, i = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_SIZE)[None, :]
        row = first_row + query // GROUP
        is_row, query_index = (run_start <= row) & (row < run_stop), (row * KV_HEADS + head) * GROUP + query % GROUP
        first, end, _ = _load_ranges(positions, mask, row, is_row, WINDOW, WORDS, BLOCK_KEYS)
        is_draft = (draft_bits >> (query // GROUP)) & 1 == 1
        begin_kernel()
        queries = tl.load(queries_ptr + query_index[:, None] * HEAD_SIZE + i, is_row[:, None] & (i < HEAD_SIZE), 0.0)
        queries, merged = queries.to(keys_ptr.dtype.element_ty), _create_softmax(BLOCK_QUERIES, BLOCK_SIZE)
        used_split_count = tl.minimum(tl.cdiv(high, STRIPE), SPLITS)
        for split in tl.range(worker % split_workers, used_split_count, split_workers, disable_licm=True):
            state = _create_softmax(BLOCK_QUERIES, BLOCK_SIZE)
            first_count = _count_blocks_before(low // BLOCK_KEYS, split, BLOCK_KEYS)
            end_count = _count_blocks_before(tl.cdiv(high, BLOCK_KEYS), split, BLOCK_KEYS)
            # Each page is looked up one step early: Triton 3.9 does not pipeline a load that depends on a load.
            page = tl.load(
                table_row + _locate_block(first_count, split, BLOCK_KEYS) // PAGE, first_count < end_count, 0
            )
            for step in range(end_count - first_count):  # from any other start than 0, Triton 3.9 loads scalars
                count = first_count + step
                start = _locate_block(count, split, BLOCK_KEYS)
                at, offsets = start + tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_KEYS)[:, None] * HEAD_SIZE + i
                block_offset = get_kv_offset(page * PAGE + start % PAGE, head, KV_HEADS, HEAD_SIZE)
                is_read = ((low <= at) & (at < high) if WINDOW > 0 else at < high)[:, None] & (i < HEAD_SIZE)
                keys = tl.load(keys_ptr + block_offset + offsets, is_read, 0.0)
                values = tl.load(values_ptr + block_offset + offsets, is_read, 0.0)
                page = tl.load(
                    table_row + _locate_block(count + 1, split, BLOCK_KEYS) // PAGE, count + 1 < end_count, 0
                )
                visible = at[None, :] < end[:, None]
                if WINDOW > 0:
                    visible &= first[:, None] <= at[None, :]
                state = _update_softmax(state, queries, keys, values, visible, scale, CAP)
            if MERGES:
                merged = _merge_softmaxes(merged, state)
            if not MERGES or draft_bits != 0:
                is_partial = is_row & is_draft if MERGES else is_row
                _store_softmax(partials, query_index * split_count + split, state, is_partial)
        if MERGES:
            _store_output(queries_ptr, query_index, merged, is_row & ~is_draft, HEAD_SIZE)


@Kernel
def attend_drafts_kernel(
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    partials: Partials,
    table: tl.tensor,
    scratch: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    scale: tl.float32,
    table_width: tl.int32,
    split_count: tl.int32,
    skips_prompt_rows: tl.int32,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    query, i = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_SIZE)[None, :]
    position, slot, marked = tl.load(positions + row), tl.load(slots + row), read_mask(mask, row, WORDS, NODES)
    first, paged_length = tl.maximum(position + 1 - WINDOW, 0) * (WINDOW > 0), position + 1 - tl.sum(marked, 0)
    first_query, is_query = (row * KV_HEADS + head) * GROUP, query < GROUP
    begin_kernel()

    if paged_length <= position:
        offsets = (first_query + query[:, None]) * HEAD_SIZE + i
        queries = tl.load(out_ptr + offsets, is_query[:, None] & (i < HEAD_SIZE), 0.0).to(keys_ptr.dtype.element_ty)
        marked_so_far = tl.cumsum(marked, 0)
        for start in range(tl.maximum(paged_length, first) // BLOCK_KEYS * BLOCK_KEYS, position + 1, BLOCK_KEYS):
            split, at = tl.cast(start, tl.int32) // STRIPE % SPLITS, start + tl.arange(0, BLOCK_KEYS)
            # The n-th marked node, from 0, comes after every node with at most n marks up to it.
            nodes = tl.sum((marked_so_far[None, :] <= (at - paged_length)[:, None]).to(tl.int32), 1)
            page = tl.load(table + slot * table_width + start // PAGE, start < paged_length, 0)
            kv_indexes = tl.where(at < paged_length, page * PAGE + at % PAGE, tl.load(scratch + slot) * PAGE + nodes)
            kv_offsets = get_kv_offset(kv_indexes, head, KV_HEADS, HEAD_SIZE)[:, None] + i
            visible = (first <= at) & (at <= position)
            is_read = visible[:, None] & (i < HEAD_SIZE)
            keys, values = tl.load(keys_ptr + kv_offsets, is_read, 0.0), tl.load(values_ptr + kv_offsets, is_read, 0.0)
            cell = (first_query + query) * split_count + split
            is_stored = query < tl.where(_has_blocks(first, start, split, BLOCK_KEYS), GROUP, 0)
            state = _load_softmax(partials, cell, is_stored, BLOCK_SIZE)
            state = _update_softmax(state, queries, keys, values, visible[None, :], scale, CAP)
            tl.debug_barrier()
            _store_softmax(partials, cell, state, is_query)
            tl.debug_barrier()
    elif skips_prompt_rows:
        return

    for first_member in range(0, GROUP, BLOCK_MEMBERS):
        member = first_member + tl.arange(0, BLOCK_MEMBERS)
        merged = _create_softmax(BLOCK_MEMBERS, BLOCK_SIZE)
        for each_split in tl.static_range(SPLITS):
            is_used = member < tl.where(_has_blocks(first, position + 1, each_split, BLOCK_KEYS), GROUP, 0)
            cells = (first_query + member) * split_count + each_split
            merged = _merge_softmaxes(merged, _load_softmax(partials, cells, is_used, BLOCK_SIZE))
        _store_output(out_ptr, first_query + member, merged, member < GROUP, HEAD_SIZE)
