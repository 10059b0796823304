"""Tasks of a linear layer: stage one input row, or multiply all rows by one weight panel."""

from typing import Any

import numpy as np
from numba import types

from . import packed12
from .integers import ACTIVATION_DTYPE, VALUES_PER_WORD, quantize_block
from .rowwise import apply_activation, apply_softcap, compute_norm_statistics, load_normalized, write_output
from .simd import (
    BFLOAT16,
    I1,
    LANES,
    as_pointer,
    define_intrinsic,
    fma,
    get_address,
    load,
    load_masked,
    load_scalar,
    offset_pointer,
    prefetch,
    prefetch_for_write,
    set_single_lane,
    splat,
    store,
    store_masked,
)
from .target import jit_helper, jit_inline
from .tile import (
    BLOCK,
    PANEL,
    TILE_ROWS,
    UNPACKED_OFFSET,
    get_block_index,
    get_pair_size,
    get_tile_start,
    multiply_weight_tile,
)

PREFETCH_BYTES = 320 * LANES  # prefetch distance of a single tile: about one memory latency at full bandwidth
PACKED12_PREFETCH_BYTES = 192 * LANES  # added for packed 12-bit weights, whose lines are requested in bursts
MEMORY_BOUND_ROWS = 6  # max rows of a memory-bound tile; with more, it cannot recover the time of a late line


@define_intrinsic(types.boolean)
def _is_paired(_builder: Any, arg_types: Any, _dtype_tag: Any) -> Any:
    return I1(arg_types[0] == BFLOAT16)


@jit_helper
def embed_row(step: Any, row: int, dtype_tag: Any, values: Any) -> None:
    token = max(as_pointer(step.index, np.int32)[row], 0)
    (panel, column), scale = divmod(token, PANEL), np.float32(1)
    if step.outliers:
        packed12.unpack_column(step, panel, column, values)
        scale = as_pointer(step.scales, np.float32)[token]
    else:
        weights = as_pointer(step.weights + panel * step.panel_bytes, dtype_tag)
        for k in range(step.inputs):
            index = k // 2 * 2 * PANEL + 2 * column + k % 2 if _is_paired(dtype_tag) else k * PANEL + column
            values[k] = load_scalar(weights, index)
    out = offset_pointer(as_pointer(step.out, np.float32), row * step.outputs)
    for k in range(step.inputs):
        out[k] = values[k] * scale * np.float32(step.scale) + (out[k] if step.accumulate else np.float32(0))


@jit_helper
def select_row(step: Any, row: int) -> None:
    source = offset_pointer(as_pointer(step.x, np.float32), as_pointer(step.index, np.int32)[row] * step.inputs)
    out = offset_pointer(as_pointer(step.out, np.float32), row * step.outputs)
    for k in range(0, step.inputs, LANES):
        store_masked(out, k, step.inputs, load_masked(source, k, step.inputs, splat(0.0)))


@jit_helper
def _get_tile_address(step: Any, block: int, tile: int) -> int:
    return step.staged + 4 * (block * -(-step.row_count // TILE_ROWS) + tile) * TILE_ROWS * BLOCK * -(
        -step.depth // BLOCK
    )


@jit_helper
def _load_input(step: Any, x: Any, k: int, mean: Any, scale: Any) -> Any:
    return load_normalized(step, x, k, mean, scale) if step.norm_weight else load_masked(x, k, step.inputs, splat(0.0))


@jit_helper
def _stage_quantized_row(step: Any, x: Any, mean: Any, scale: Any, staged: int, tile_row: int, values: Any) -> None:
    for block in range(-(-step.depth // (VALUES_PER_WORD * BLOCK))):
        first = block * VALUES_PER_WORD * BLOCK
        count = min(VALUES_PER_WORD * BLOCK, step.depth - first)
        for k in range(0, count, LANES):
            store(values, k, _load_input(step, x, first + k, mean, scale))
        block_scale, initial_sum = quantize_block(
            values, count, as_pointer(staged + 4 * get_block_index(tile_row, block * BLOCK), ACTIVATION_DTYPE)
        )
        index = get_block_index(tile_row, step.depth // VALUES_PER_WORD + 2 * block)
        as_pointer(staged, np.float32)[index], as_pointer(staged, np.int32)[index + 1] = block_scale, initial_sum


@jit_helper
def stage_row(step: Any, task: int, dtype_tag: Any, workspace: Any) -> None:
    """Copy a row's slice for one matrix block into the tile layout, normalized if `step.norm_weight` is set."""
    row, x = task // step.blocks, offset_pointer(as_pointer(step.x, np.float32), task * step.inputs)
    mean = scale = splat(0.0)
    if step.norm_weight:
        mean, scale = compute_norm_statistics(x, step.inputs, step.eps, step.norm_bias != 0)
    tile = ((row + 1) * -(-step.row_count // TILE_ROWS) - 1) // step.row_count
    staged, tile_row = _get_tile_address(step, task % step.blocks, tile), row - get_tile_start(tile, step.row_count)
    if step.is_int8:
        return _stage_quantized_row(step, x, mean, scale, staged, tile_row, workspace)
    for k in range(0, step.depth, LANES):
        value = _load_input(step, x, k, mean, scale)
        if get_pair_size(dtype_tag) == 2:
            store(as_pointer(staged, dtype_tag), 2 * get_block_index(tile_row, k // 2), value)
        else:
            store(as_pointer(staged, np.float32), get_block_index(tile_row, k), value)


@jit_inline
def multiply_panel(step: Any, panel: int, dtype_tag: Any, workspace: Any) -> None:
    """The first tile unpacks a packed 12-bit panel as it multiplies, and the other tiles reuse the result."""
    panel_address = step.weights + panel * step.panel_bytes
    for vector in step.scales, step.bias:
        for half in range(2 if vector else 0):
            prefetch(as_pointer(vector, np.float32), panel * PANEL + half * LANES)
    if step.outliers:
        prefetch(packed12.get_outliers(step, panel)[0], 0)
    for tile in range(-(-step.row_count // TILE_ROWS)):
        if step.is_int8:
            _multiply_tile(step, panel, tile, as_pointer(panel_address, np.int8), PANEL, workspace)
        elif not (_is_paired(dtype_tag) and step.outliers):
            _multiply_tile(step, panel, tile, as_pointer(panel_address, dtype_tag), PANEL, workspace)
        elif not tile:
            _multiply_tile(step, panel, tile, as_pointer(panel_address, np.uint8), PANEL, workspace)
        else:
            unpacked = as_pointer(get_address(offset_pointer(workspace, UNPACKED_OFFSET)), dtype_tag)
            _multiply_tile(step, panel, tile, unpacked, PANEL * 3 // 4, workspace)


@jit_helper
def _get_prefetch_pointer(step: Any, panel: int, tile: int, tile_count: int) -> Any:
    """Several tiles each prefetch a part of the next panel, so that memory reads overlap all of their compute."""
    panel_bytes, distance = (
        step.panel_bytes,
        PREFETCH_BYTES * max(step.row_count, MEMORY_BOUND_ROWS) ** 2 // MEMORY_BOUND_ROWS**2,
    )
    distance += PACKED12_PREFETCH_BYTES if step.outliers else 0
    return as_pointer(
        step.weights
        + panel * panel_bytes
        + (panel_bytes + tile * panel_bytes // tile_count if tile_count > 1 else distance),
        np.uint8,
    )


@jit_helper
def _multiply_tile(step: Any, panel: int, tile: int, weights: Any, stride: int, accumulator: Any) -> None:
    """The stored panel has the size of `stride` columns of `weights`."""
    (block, block_panel), half_count = divmod(panel, step.task_count // step.blocks), 2 - step.gated
    column, first, tile_count = (
        block_panel * half_count * LANES,
        get_tile_start(tile, step.row_count),
        -(-step.row_count // TILE_ROWS),
    )
    row_count, x = (
        get_tile_start(tile + 1, step.row_count) - first,
        as_pointer(_get_tile_address(step, block, tile), np.float32),
    )
    for row in range(first, first + row_count):
        for half in range(half_count):
            prefetch_for_write(_get_output_row(step, row, block), column + half * LANES)
    prefetch_at = _get_prefetch_pointer(step, panel, tile, tile_count)
    multiply_weight_tile(
        row_count,
        x,
        weights,
        step.depth,
        accumulator,
        prefetch_at,
        -(-stride // tile_count),
        step.non_temporal != 0,
        tile_count > 1,
    )
    if step.outliers:
        _add_outliers(step, panel, x, row_count, accumulator)
    for row in range(row_count):
        low, high = load(accumulator, row * PANEL), load(accumulator, row * PANEL + LANES)
        if step.scales:
            low = low * load(as_pointer(step.scales, np.float32), panel * PANEL)
            high = high * load(as_pointer(step.scales, np.float32), panel * PANEL + LANES)
        if step.bias:
            low = low + load(as_pointer(step.bias, np.float32), panel * PANEL)
            high = high + load(as_pointer(step.bias, np.float32), panel * PANEL + LANES)
        _apply_epilogue(step, _get_output_row(step, first + row, block), column, low, high)


@jit_helper
def _add_outliers(step: Any, panel: int, x: Any, row_count: int, accumulator: Any) -> None:
    indexes, values, count = packed12.get_outliers(step, panel)
    for outlier in range(0, 2 * count, 2):
        k, column = divmod(indexes[outlier], PANEL)
        correction = set_single_lane(values[outlier] - np.float32(packed12.PLACEHOLDER), column % LANES)
        for row in range(row_count):
            if get_pair_size(np.uint16(0)) == 2:
                value = load_scalar(as_pointer(get_address(x), np.uint16), 2 * get_block_index(row, k // 2) + k % 2)
            else:
                value = x[get_block_index(row, k)]
            offset = row * PANEL + column // LANES * LANES
            store(accumulator, offset, fma(splat(value), correction, load(accumulator, offset)))


@jit_helper
def _get_output_row(step: Any, row: int, block: int) -> Any:
    return offset_pointer(as_pointer(step.out, np.float32), (row * step.blocks + block) * step.outputs)


@jit_helper
def _apply_epilogue(step: Any, out: Any, column: int, low: Any, high: Any) -> None:
    """A gated panel holds LANES gate columns, then their up columns."""
    for half in range(2 - step.gated):
        value = high if half else low
        if step.activation:
            value = apply_activation(value, step.activation)
        if step.gated:
            value = value * high
        if step.softcap:
            value = apply_softcap(value, step.softcap)
        write_output(out, column + half * LANES, step.outputs, value, step.accumulate != 0)
