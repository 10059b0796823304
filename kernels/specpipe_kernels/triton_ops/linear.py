"""The matrix product, with its epilogue: norm scale, bias, activation, gate, residual, rope and KV cache write.

k is cut into splits that depend on the matrix alone. Each is summed in order and the splits are added in order, by one
program or by several. So every tiling gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..tensors import Matrix
from .launch import Kernel, prefetch_to_l2, release_successor, wait_for_predecessor
from .norm import WeightedRows, compute_inverse_rms, load_square_sums, store_weighted
from .pages import HeadWrite, locate_rows, store_heads, write_head
from .rowwise import apply_activation, apply_softcap

MAX_BLOCK_INPUTS = 128
MIN_SPLIT_OUTPUTS = 1 << 14  # outputs times splits: 256 programs of 64 outputs, about two for each multiprocessor
MIN_SPLIT_LENGTH = 512
ROW_PREFETCH_BYTES = 512  # of each split of a weight row: about 8 MB, or 3 microseconds of memory time
SEMAPHORE_COUNT = 1 << 14


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    use_split_k: bool  # whether each split has a program of its own


class Fusion(NamedTuple):
    """Work of neighbouring ops that the epilogue does."""

    accumulate: bool = False  # whether the result is added to `out`
    square_sums: Tensor | None = None  # if `x` is `WeightedRows.operand`, the rest of its norm
    eps: float = 0.0
    weighted_out: WeightedRows | None = None  # the result, for a later matrix's norm
    head_write: HeadWrite | None = None  # with it, `out` is only a workspace


def count_splits(output_count: int, input_count: int) -> int:
    needed = next_power_of_2(cdiv(MIN_SPLIT_OUTPUTS, output_count))
    return max(min(needed, input_count // MIN_SPLIT_LENGTH), 1)


def multiply(x: Tensor, matrix: Matrix, out: Tensor, fusion: Fusion, tiling: Tiling, semaphores: Tensor) -> None:
    """`x` has the weights' precision. `semaphores` is SEMAPHORE_COUNT zeros, and is left so."""
    epilogue, split_count, write = matrix.epilogue, count_splits(len(matrix.data), matrix.inputs), fusion.head_write
    tile_count = cdiv(len(x), tiling.rows) * cdiv(len(matrix.data) // epilogue.blocks, tiling.outputs)
    grid = tile_count, split_count if tiling.use_split_k else 1, epilogue.blocks
    partials = None
    if grid[1] > 1:
        partials = x.new_empty(
            epilogue.blocks * tile_count * split_count, tiling.rows, tiling.outputs, dtype=torch.float32
        )
    fused_write = write if write and write.HEAD_SIZE.value == tiling.outputs and tiling.rows <= 64 else None
    split_length, prefetch_bytes = cdiv(matrix.inputs, split_count * MAX_BLOCK_INPUTS) * MAX_BLOCK_INPUTS, 0
    if Kernel.use_pdl and tiling.use_split_k and split_count * split_length == matrix.inputs:
        prefetch_bytes = min(ROW_PREFETCH_BYTES, split_length * matrix.data.itemsize)
    linear_kernel[grid](
        *(x, matrix.data, matrix.scales, matrix.bias, out, partials, semaphores),
        *(fusion.square_sums, fusion.eps, fusion.weighted_out, fused_write, len(x)),
        INPUTS=matrix.inputs,
        OUTPUTS=matrix.outputs,
        ACTIVATION=int(epilogue.activation),
        GATED=int(epilogue.gated),
        CAP=epilogue.softcap,
        DIAGONAL_BLOCKS=epilogue.blocks,
        ADDS=fusion.accumulate,
        SPLITS=split_count,
        SPLIT_LENGTH=split_length,
        BLOCK_ROWS=tiling.rows,
        BLOCK_OUTPUTS=tiling.outputs,
        BLOCK_INPUTS=tiling.inputs,
        PREFETCH_BYTES=prefetch_bytes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if write and not fused_write:
        store_heads(out, write)


@triton.jit
def _sum_split(
    weights_ptr: tl.tensor,
    x_ptr: tl.tensor,
    is_row: tl.tensor,
    split: tl.tensor,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_LENGTH: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[rows, outputs], from [outputs, 1] and [rows, 1] pointers."""
    total = tl.zeros((weights_ptr.shape[0], x_ptr.shape[0]), tl.float32)
    for step in range(SPLIT_LENGTH // BLOCK_INPUTS):
        k = split * SPLIT_LENGTH + step * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
        if SPLITS * SPLIT_LENGTH == INPUTS:
            weights, x = tl.load(weights_ptr + k), tl.load(x_ptr + k, is_row, 0.0)
        else:
            weights, x = tl.load(weights_ptr + k, k < INPUTS, 0), tl.load(x_ptr + k, is_row & (k < INPUTS), 0.0)
        total = tl.dot(weights.to(x.dtype), tl.trans(x), total, input_precision="ieee")
    return tl.trans(total)


@Kernel
def linear_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    semaphores_ptr: tl.tensor,
    square_sums_ptr: tl.tensor,
    eps: tl.float32,
    weighted_out: WeightedRows,
    head_write: HeadWrite,
    row_count: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CAP: tl.constexpr,
    DIAGONAL_BLOCKS: tl.constexpr,
    ADDS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_LENGTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
) -> None:
    """Tiles that share weights are neighbours. In a tile, each gate lies beside its up column."""
    WIDTH: tl.constexpr = OUTPUTS * (1 + GATED)
    RESULTS: tl.constexpr = BLOCK_OUTPUTS // (1 + GATED)
    tile, diagonal, row_tile_count = tl.program_id(0), tl.program_id(2), tl.cdiv(row_count, BLOCK_ROWS)
    row, panel = tile % row_tile_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], tile // row_tile_count
    column = tl.minimum(panel * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), WIDTH - 1)
    weight_row = diagonal * WIDTH + column % (1 + GATED) * OUTPUTS + column // (1 + GATED)
    block_row, is_row = row.to(tl.int64) * DIAGONAL_BLOCKS + diagonal, row < row_count
    output = panel * RESULTS + tl.arange(0, RESULTS)[None, :]
    weights_ptr += weight_row.to(tl.int64)[:, None] * INPUTS
    x_ptr += block_row * INPUTS
    if head_write is not None:
        kv_index, rope_index = locate_rows(head_write, row, is_row)
    if PREFETCH_BYTES > 0:  # the weights do not depend on the predecessor
        prefetch_to_l2(weights_ptr + tl.program_id(1) * SPLIT_LENGTH, PREFETCH_BYTES)
    wait_for_predecessor()

    total = _sum_split(weights_ptr, x_ptr, is_row, tl.program_id(1), INPUTS, SPLITS, SPLIT_LENGTH, BLOCK_INPUTS)
    if partials_ptr is None and SPLITS > 1:
        for split in range(1, SPLITS):
            total += _sum_split(weights_ptr, x_ptr, is_row, split, INPUTS, SPLITS, SPLIT_LENGTH, BLOCK_INPUTS)
    release_successor()
    if partials_ptr is not None:
        SIZE: tl.constexpr = BLOCK_ROWS * BLOCK_OUTPUTS
        tile += diagonal * tl.num_programs(0)
        cells = tl.arange(0, BLOCK_ROWS)[:, None] * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
        parts_ptr = partials_ptr + tile * SPLITS * SIZE + cells
        tl.store(parts_ptr + tl.program_id(1) * SIZE, total, is_row)
        tl.debug_barrier()
        if tl.atomic_add(semaphores_ptr + tile, 1, sem="acq_rel") < SPLITS - 1:
            return  # the last program to arrive adds the splits
        tl.store(semaphores_ptr + tile, 0)
        total = tl.load(parts_ptr, is_row, 0.0, cache_modifier=".cg")
        for each_split in tl.static_range(1, SPLITS):
            total += tl.load(parts_ptr + each_split * SIZE, is_row, 0.0, cache_modifier=".cg")

    if scales_ptr is not None:
        total *= tl.load(scales_ptr + weight_row)[None, :]
    if square_sums_ptr is not None:
        total *= compute_inverse_rms(load_square_sums(square_sums_ptr, row, is_row, INPUTS), eps, INPUTS)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + weight_row)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_ROWS, RESULTS, 2)))
        result = apply_softcap(apply_activation(gate, ACTIVATION) * up, CAP)
    else:
        result = apply_softcap(apply_activation(total, ACTIVATION), CAP)
    if head_write is not None:
        write_head(head_write, result, panel, row, is_row, kv_index, rope_index)
    else:
        out_ptr += block_row * OUTPUTS + output
        if ADDS:
            result += tl.load(out_ptr, is_row & (output < OUTPUTS), 0.0)
        tl.store(out_ptr, result, is_row & (output < OUTPUTS))
        if weighted_out is not None:
            norm_weight = tl.load(weighted_out.norm_weight + output, output < OUTPUTS, 0.0)
            store_weighted(weighted_out, result, norm_weight, row, is_row, panel * RESULTS, OUTPUTS)
