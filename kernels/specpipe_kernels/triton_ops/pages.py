"""Writes keys and values to their pages, and commits scratch rows. A page is [kv_heads, PAGE, HEAD_SIZE]."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from .. import tensors
from ..tensors import Attention, KeyValues, Pages, Rows
from .launch import Kernel, begin_kernel
from .masks import find_own_and_parent_rows
from .norm import compute_inverse_rms

PAGE = tl.constexpr(tensors.PAGE)
BLOCK_ROWS = 16


class HeadWrite(NamedTuple):
    """Where the heads of a QKV projection go: rotated queries to `queries`, keys and values to the KV cache."""

    queries: Tensor
    key_pool: Tensor
    value_pool: Tensor
    table: Tensor
    scratch: Tensor
    positions: Tensor
    slots: Tensor
    mask: Tensor
    rope: Tensor
    rope_starts: Tensor
    query_norm_weight: Tensor
    key_norm_weight: Tensor
    eps: float
    table_width: int
    # Compile-time constants.
    HEADS: tl.constexpr
    KV_HEADS: tl.constexpr
    HEAD_SIZE: tl.constexpr
    ROTATED_PAIRS: tl.constexpr
    WORDS: tl.constexpr
    HAS_NORMS: tl.constexpr

    @staticmethod
    def create(layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, queries: Tensor) -> "HeadWrite":
        norms, size = layer.head_norms, layer.head_size
        sizes = queries.shape[1] // size, pool.keys.shape[1], size, layer.rope.shape[1] // 2, rows.mask.shape[1]
        return HeadWrite(
            *(queries, *pool, *pages, rows.positions, rows.slots, rows.mask, layer.rope, layer.rope_starts),
            *(
                (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (layer.rope, layer.rope, 0.0)
            ),  # a field cannot be None
            pages.table.shape[1],
            *map(tl.constexpr, (*sizes, norms is not None)),
        )


def store_heads(qkv: Tensor, write: HeadWrite) -> None:
    size = write.HEAD_SIZE.value
    store_kernel[qkv.shape[1] // size, cdiv(len(qkv), BLOCK_ROWS)](
        qkv, write, len(qkv), BLOCK_ROWS=BLOCK_ROWS, BLOCK_SIZE=next_power_of_2(size)
    )


@triton.jit
def get_kv_offset(kv_index: tl.tensor, head: tl.tensor, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    return (((kv_index // PAGE).to(tl.int64) * KV_HEADS + head) * PAGE + kv_index % PAGE) * HEAD_SIZE


@triton.jit
def locate_rows(write: HeadWrite, row: tl.tensor, is_row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's index in the KV cache, and in the rope table."""
    position, slot = tl.load(write.positions + row, is_row, 0), tl.load(write.slots + row, is_row, 0)
    node = find_own_and_parent_rows(write.mask, row, is_row, write.WORDS)[0]
    page = tl.load(write.table + slot * write.table_width + position // PAGE)
    kv_index = tl.where(node < 0, page * PAGE + position % PAGE, tl.load(write.scratch + slot) * PAGE + node)
    return kv_index, tl.load(write.rope_starts + slot) + position


@triton.jit
def write_head(
    write: HeadWrite,
    x: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    kv_index: tl.tensor,
    rope_index: tl.tensor,
) -> None:
    """`x` is [rows, head size] of one head; they are numbered queries first, then keys, then values."""
    SIZE: tl.constexpr = write.HEAD_SIZE
    PAIRS: tl.constexpr = write.ROTATED_PAIRS
    i, kv_head = tl.arange(0, x.shape[1])[None, :], head - write.HEADS
    if kv_head < write.KV_HEADS:
        if write.HAS_NORMS:
            weight_ptr = write.query_norm_weight if kv_head < 0 else write.key_norm_weight
            x *= compute_inverse_rms(x * x, write.eps, SIZE) * tl.load(weight_ptr + i, i < SIZE, 0.0)
        if PAIRS > 0:
            is_rotated, angle_ptr = i < 2 * PAIRS, write.rope + rope_index * (2 * PAIRS) + i % PAIRS
            cos, sin = tl.load(angle_ptr, is_rotated, 1.0), tl.load(angle_ptr + PAIRS, is_rotated, 0.0)
            partner = tl.gather(x, tl.broadcast_to((i + PAIRS) % (2 * PAIRS), x.shape), 1)
            x = x * cos + tl.where(i < PAIRS, -partner, partner) * sin
    if kv_head < 0:
        tl.store(write.queries + (row * write.HEADS + head) * SIZE + i, x, is_row & (i < SIZE))
    else:
        pool_ptr = write.key_pool if kv_head < write.KV_HEADS else write.value_pool
        offset = get_kv_offset(kv_index, kv_head % write.KV_HEADS, write.KV_HEADS, SIZE)
        tl.store(pool_ptr + offset + i, x, is_row & (i < SIZE))


@Kernel
def store_kernel(
    qkv_ptr: tl.tensor, write: HeadWrite, row_count: tl.int32, BLOCK_ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    head, row = tl.program_id(0), tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    i, is_row = tl.arange(0, BLOCK_SIZE)[None, :], row < row_count
    kv_index, rope_index = locate_rows(write, row, is_row)
    begin_kernel()
    offsets = (row * (write.HEADS + 2 * write.KV_HEADS) + head) * write.HEAD_SIZE + i
    x = tl.load(qkv_ptr + offsets, is_row & (i < write.HEAD_SIZE), 0.0)
    write_head(write, x, head, row, is_row, kv_index, rope_index)


@Kernel
def commit_kernel(
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    lengths: tl.tensor,
    nodes: tl.tensor,
    counts: tl.tensor,
    layer_stride: tl.int64,
    table_width: tl.int32,
    steps: tl.int32,
    first: tl.int32,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    begin_kernel()
    layer, slot = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, i = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (head < KV_HEADS) & (i < HEAD_SIZE)
    for step in range(first, tl.load(counts + slot)):
        position = tl.load(lengths + slot) - 1 + step
        old = tl.load(scratch + slot) * PAGE + tl.load(nodes + slot * steps + step)
        new = tl.load(table + slot * table_width + position // PAGE) * PAGE + position % PAGE
        source = layer * layer_stride + get_kv_offset(old, head, KV_HEADS, HEAD_SIZE) + i
        target = layer * layer_stride + get_kv_offset(new, head, KV_HEADS, HEAD_SIZE) + i
        tl.store(keys_ptr + target, tl.load(keys_ptr + source, inside), inside)
        tl.store(values_ptr + target, tl.load(values_ptr + source, inside), inside)
