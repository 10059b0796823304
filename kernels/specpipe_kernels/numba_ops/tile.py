"""The register tile of every matmul: out[rows, PANEL] (+)= x[rows, k] @ panel[k, PANEL].

Each output is one chain of multiply-adds in order of k, for any row count. That makes the back end row-invariant.

x is stored in blocks, [block, TILE_ROWS, BLOCK] 32-bit words, so that every row is at a constant offset. An
*unpaired* panel is [k, PANEL] with any row stride. A *paired* panel is [k / 2, PANEL, 2]. In bfloat16, a word widens
with one shift or mask, or is an operand of the BF16 dot instruction. A *packed 12-bit* panel is a compressed paired
panel. An int8 panel interleaves as many values of k as a word of x holds. There each block is summed exactly, then
scaled and accumulated; its scale and initial sum follow the row's last word.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..tensors import PAGE
from . import integers, packed12, simd
from .simd import BFLOAT16, CACHE_LINE, FLOATS, I32, I64, LANES, WORDS, define_intrinsic
from .target import TARGET, jit_helper, jit_inline

PANEL = 2 * LANES
TILE_ROWS = TARGET.tile_rows
BLOCK = PAGE  # so that one page of attention weights is one block
UNPACKED_OFFSET = TILE_ROWS * BLOCK  # in floats from the start of a tile's accumulators
PACKED12 = types.uint8  # the element type that represents packed 12-bit weights


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def get_kv_pair_size(is_bfloat16: bool) -> int:
    """Return 2 if the BF16 dot instruction is used, so that keys and values are paired panels; otherwise 1."""
    return 1 + (is_bfloat16 and TARGET.bf16_dot)


@define_intrinsic(types.int64)
def get_pair_size(_builder: Any, arg_types: Any, _dtype_tag: Any) -> Any:
    """The equivalent of `get_kv_pair_size` inside a kernel."""
    return I64(get_kv_pair_size(arg_types[0] == BFLOAT16))


def emit_bf16_dot(builder: Any, total: Any, x: Any, weights: Any) -> Any:
    """Return `total` plus the two bfloat16 products in each word."""
    pairs = ir.VectorType(_BFloat(), 2 * LANES)
    return simd.emit_call(
        builder,
        "llvm.x86.avx512bf16.dpbf16ps.512",
        FLOATS,
        total,
        builder.bitcast(x, pairs),
        builder.bitcast(weights, pairs),
    )


def _emit_row_word(builder: Any, x: Any, row: int, word: int) -> Any:
    return simd.emit_broadcast(builder, builder.load(builder.gep(x, [I64(row * BLOCK + word)])))


def _emit_compiler_barrier(builder: Any) -> None:
    """Stop the compiler from keeping earlier loads and stores in registers, which would spill accumulators."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _emit_prefetches(builder: Any, lines: list[Any], non_temporal: Any) -> None:
    def emit_lines(locality: int) -> None:
        for line in lines:
            simd.emit_prefetch(builder, line, locality)

    if not TARGET.non_temporal_prefetch:
        return emit_lines(simd.LOCALITY_L2)
    with builder.if_else(non_temporal) as (if_non_temporal, if_temporal):
        with if_non_temporal:
            emit_lines(simd.LOCALITY_NONE)
        with if_temporal:
            emit_lines(simd.LOCALITY_L2)


def _emit_step(
    builder: Any, element_type: Any, paired: bool, x: Any, panel: Any, accumulators: list[list[Any]]
) -> None:
    def accumulate_rows(word: int, weights: list[Any], combine: Any) -> None:
        for row, totals in enumerate(accumulators):
            value = _emit_row_word(builder, x, row, word)
            for total, weight in zip(totals, weights, strict=True):
                builder.store(combine(builder, builder.load(total), value, weight), total)

    def multiply_add(builder: Any, total: Any, value: Any, weight: Any) -> Any:
        return simd.emit_fma(builder, value, weight, total)

    def load_words() -> list[Any]:
        words = builder.bitcast(panel, I32.as_pointer())
        return [builder.load(simd.emit_vector_pointer(builder, words, I64(half * LANES)), align=1) for half in range(2)]

    if not paired:
        accumulate_rows(
            0,
            [simd.emit_float_load(builder, element_type, panel, I64(half * LANES)) for half in range(2)],
            multiply_add,
        )
    elif element_type == types.int8:
        accumulate_rows(
            0, [integers.emit_weight_load(builder, panel, half) for half in range(2)], integers.emit_integer_dot
        )
    elif TARGET.bf16_dot:
        accumulate_rows(0, load_words(), emit_bf16_dot)
    else:
        accumulate_rows(
            0, [builder.bitcast(builder.shl(words, WORDS(16)), FLOATS) for words in load_words()], multiply_add
        )
        _emit_compiler_barrier(builder)
        accumulate_rows(
            1, [builder.bitcast(builder.and_(words, WORDS(-1 << 16)), FLOATS) for words in load_words()], multiply_add
        )


def _emit_packed12_step(builder: Any, x: Any, group: Any, unpacked: Any, accumulators: list[list[Any]]) -> None:
    """The unpacked group is written to memory, so that unpacking needs few registers."""
    pairs = range(packed12.GROUP_DEPTH // 2)
    for pair, half in product(pairs, range(2)):
        words = builder.bitcast(packed12.emit_vector_unpack(builder, group, pair, half), FLOATS)
        builder.store(words, simd.emit_vector_pointer(builder, unpacked, I64(pair * PANEL + half * LANES)), align=1)
    for pair in pairs:
        _emit_compiler_barrier(builder)
        x_pointer, weights = (
            builder.gep(x, [I64(2 * pair // get_kv_pair_size(True))]),
            builder.gep(unpacked, [I64(pair * PANEL)]),
        )
        _emit_step(builder, BFLOAT16, True, x_pointer, weights, accumulators)


def _emit_tile(builder: Any, element_type: Any, paired: bool, row_count: int, *values: Any) -> None:
    (
        x,
        panel,
        panel_stride,
        depth,
        out,
        out_stride,
        accumulate,
        prefetch_at,
        prefetch_stride,
        non_temporal,
        keep_unpacked,
    ) = values
    is_integer = element_type == types.int8
    step_depth = {types.int8: integers.VALUES_PER_WORD, PACKED12: packed12.GROUP_DEPTH}.get(element_type, 1 + paired)
    step_words = 1 if is_integer else step_depth // get_kv_pair_size(paired)
    step_elements = 4 * packed12.STORED_WORDS if element_type == PACKED12 else step_depth  # of a column
    zero = WORDS(0) if is_integer else FLOATS(0.0)
    step_lines = max(1, step_elements * PANEL * element_type.bitwidth // 8 // CACHE_LINE)
    step_count, block_steps = builder.udiv(depth, I64(step_depth)), I64(BLOCK // step_words)
    prefetch_at = builder.bitcast(prefetch_at, ir.IntType(8).as_pointer())
    line_stride = builder.udiv(
        builder.mul(prefetch_stride, I64(step_elements * element_type.bitwidth // 8)), I64(step_lines)
    )

    out_pointers = [
        [
            simd.emit_vector_pointer(builder, out, builder.add(builder.mul(out_stride, I64(row)), I64(half * LANES)))
            for half in range(2)
        ]
        for row in range(row_count)
    ]
    accumulators = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(row_count)]
    pairs = [pair for row in zip(accumulators, out_pointers, strict=True) for pair in zip(*row, strict=True)]
    if is_integer:
        for _, location in pairs:
            builder.store(FLOATS(0.0), location, align=1)
    else:
        with builder.if_then(accumulate):
            for total, location in pairs:
                builder.store(builder.load(location, align=1), total)
    with cgutils.for_range_slice(builder, I64(0), step_count, block_steps) as (first, block):
        remaining = builder.sub(step_count, first)
        if is_integer:
            word = builder.add(step_count, builder.mul(block, I64(2)))
            scale_pointer = builder.gep(
                x, [builder.add(word, builder.mul(builder.udiv(word, I64(BLOCK)), I64((TILE_ROWS - 1) * BLOCK)))]
            )
            for index, (total, _) in enumerate(pairs):
                builder.store(builder.bitcast(_emit_row_word(builder, scale_pointer, index // 2, 1), WORDS), total)
        with cgutils.for_range(
            builder, builder.select(builder.icmp_signed("<", remaining, block_steps), remaining, block_steps)
        ) as loop:
            step = builder.add(first, loop.index)
            lines = (builder.add(builder.mul(step, I64(step_lines)), I64(line)) for line in range(step_lines))
            _emit_prefetches(
                builder, [builder.gep(prefetch_at, [builder.mul(line, line_stride)]) for line in lines], non_temporal
            )
            x_pointer = builder.gep(
                x, [builder.add(builder.mul(block, I64(TILE_ROWS * BLOCK)), builder.mul(loop.index, I64(step_words)))]
            )
            weights = builder.gep(panel, [builder.mul(step, builder.mul(panel_stride, I64(step_elements)))])
            if element_type == PACKED12:
                location = builder.add(
                    I64(UNPACKED_OFFSET),
                    builder.select(keep_unpacked, builder.mul(step, I64(step_depth * LANES)), I64(0)),
                )
                _emit_packed12_step(builder, x_pointer, weights, builder.gep(out, [location]), accumulators)
            else:
                _emit_step(builder, element_type, paired, x_pointer, weights, accumulators)
        if is_integer:
            _emit_compiler_barrier(builder)
        for index, (total, location) in enumerate(pairs if is_integer else ()):
            factors = builder.sitofp(builder.load(total), FLOATS), _emit_row_word(builder, scale_pointer, index // 2, 0)
            builder.store(simd.emit_fma(builder, *factors, builder.load(location, align=1)), location, align=1)
    for total, location in () if is_integer else pairs:
        builder.store(builder.load(total), location, align=1)


def _emit_row_count_switch(builder: Any, element_type: Any, paired: bool, row_count: Any, *values: Any) -> None:
    exit_block = builder.append_basic_block()
    switch = builder.switch(row_count, exit_block)
    for count in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        _emit_tile(builder, element_type, paired, count, *values)
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


@define_intrinsic(types.void)
def _multiply_weight_tile(
    builder: Any, arg_types: Any, row_count: Any, x: Any, panel: Any, depth: Any, out: Any, *prefetch_args: Any
) -> None:
    element_type = arg_types[2].dtype
    paired = element_type in (BFLOAT16, PACKED12, types.int8)
    _emit_row_count_switch(
        builder,
        element_type,
        paired,
        row_count,
        x,
        panel,
        I64(PANEL),
        depth,
        out,
        I64(PANEL),
        simd.I1(0),
        *prefetch_args,
    )


@define_intrinsic(types.void)
def _multiply_kv_tile(builder: Any, arg_types: Any, *values: Any) -> None:
    _emit_row_count_switch(
        builder,
        arg_types[2].dtype,
        get_kv_pair_size(arg_types[2].dtype == BFLOAT16) == 2,
        *values,
        simd.I1(0),
        simd.I1(0),
    )


@define_intrinsic(simd.vector)
def accumulate_pair(builder: Any, arg_types: Any, _dtype_tag: Any, total: Any, *factors: Any) -> Any:
    """Return total + x0 * y0 + x1 * y1, with the rounding of two steps of `multiply_kv_tile`."""
    x0, y0, x1, y1 = factors
    if get_kv_pair_size(arg_types[0] == BFLOAT16) == 1:
        return simd.emit_fma(builder, x1, y1, simd.emit_fma(builder, x0, y0, total))
    words = (
        builder.or_(builder.lshr(builder.bitcast(low, WORDS), WORDS(16)), builder.bitcast(high, WORDS))
        for low, high in ((x0, x1), (y0, y1))
    )
    return emit_bf16_dot(builder, total, *words)


@jit_inline
def multiply_weight_tile(
    row_count: int,
    x: Any,
    panel: Any,
    depth: int,
    out: Any,
    prefetch_at: Any,
    prefetch_stride: int,
    non_temporal: bool,
    keep_unpacked: bool,
) -> None:
    """Multiply `x` by a weight panel, and prefetch the size of `prefetch_stride` columns from `prefetch_at`.

    With `non_temporal`, the prefetched lines are evicted soon after their use. With `keep_unpacked`, a packed 12-bit
    panel is left as a paired panel at UNPACKED_OFFSET in `out`; otherwise only one step's weights are written there.
    """
    _multiply_weight_tile(row_count, x, panel, depth, out, prefetch_at, prefetch_stride, non_temporal, keep_unpacked)


@jit_helper
def multiply_kv_tile(
    row_count: int,
    x: Any,
    panel: Any,
    panel_stride: int,
    depth: int,
    out: Any,
    out_stride: int,
    accumulate: bool,
    prefetch_at: Any,
) -> None:
    """Multiply `x` by a panel of keys or values, and prefetch as many bytes from `prefetch_at`."""
    _multiply_kv_tile(row_count, x, panel, panel_stride, depth, out, out_stride, accumulate, prefetch_at, PANEL)


@jit_helper
def get_block_index(row: int, word: int) -> int:
    return word // BLOCK * (TILE_ROWS * BLOCK) + row * BLOCK + word % BLOCK


@jit_helper
def get_tile_start(tile: int, row_count: int) -> int:
    """Split rows evenly over the min tile count: a nearly empty tile would stall on accumulator latency."""
    return tile * row_count // -(-row_count // TILE_ROWS)
