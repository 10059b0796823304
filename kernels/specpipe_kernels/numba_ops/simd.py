"""Explicit float32 vectors and typed pointers for Numba.

No operation here lets the compiler reorder arithmetic, so a sum is evaluated exactly in source order. Numba has no
16-bit floats: uint16 represents bfloat16 and int16 represents float16.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .target import TARGET

LANES = TARGET.lanes
BFLOAT16, FLOAT16 = types.uint16, types.int16
CACHE_LINE = 64
LOCALITY_NONE, LOCALITY_L2, LOCALITY_L1 = 0, 2, 3  # the locality argument of llvm.prefetch
I1, I16, I32, I64, F32 = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class VectorType(types.Type):
    pass


vector = VectorType("specpipe_vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def define_intrinsic(result_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, arg_types, *values)` callable from kernels.

    `result_type` is a Numba type, or a function from the argument types to one.
    """

    def decorate_emitter(emit: Callable[..., Any]) -> Any:
        def infer_signature(_context: Any, *arg_types: Any) -> Any:
            def lower_call(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                value = emit(builder, arg_types, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if value is None else value

            return_type = result_type if isinstance(result_type, types.Type) else result_type(*arg_types)
            return return_type(types.StarArgTuple.from_types(arg_types)), lower_call

        infer_signature.__name__ = emit.__name__
        return intrinsic(infer_signature)

    return decorate_emitter


def emit_call(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_prefetch(builder: Any, pointer: Any, locality: int, for_write: bool = False) -> None:
    line = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(for_write)), I32(locality), I32(1))


def emit_broadcast(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, WORDS(None))


def emit_fma(builder: Any, x: Any, y: Any, total: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, total)


def _match_shape(value: Any, element: Any) -> Any:
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def _emit_to_float32(builder: Any, element_type: Any, stored: Any) -> Any:
    if element_type == BFLOAT16:
        words = _match_shape(stored, I32)
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), _match_shape(stored, F32))
    if element_type == FLOAT16:
        return builder.fpext(builder.bitcast(stored, _match_shape(stored, ir.HalfType())), _match_shape(stored, F32))
    return stored


def _emit_from_float32(builder: Any, element_type: Any, value: Any) -> Any:
    """Round to the nearest value of `element_type`, ties to even."""
    if element_type == BFLOAT16:
        words = _match_shape(value, I32)
        bits = builder.bitcast(value, words)
        half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, half), words(16)), _match_shape(value, I16))
    if element_type == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, _match_shape(value, ir.HalfType())), _match_shape(value, I16))
    return value


def emit_vector_pointer(builder: Any, base: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), ir.VectorType(base.type.pointee, LANES).as_pointer())


def emit_float_load(builder: Any, element_type: Any, base: Any, index: Any) -> Any:
    return _emit_to_float32(builder, element_type, builder.load(emit_vector_pointer(builder, base, index), align=1))


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), emit_broadcast(builder, builder.trunc(count, I32)))


@define_intrinsic(lambda _address, element: types.CPointer(getattr(element, "instance_type", element)))
def as_pointer(builder: Any, arg_types: Any, address: Any, _element: Any) -> Any:
    """Cast `address` to a pointer to a NumPy type, or to the type of a dtype tag."""
    element = getattr(arg_types[1], "instance_type", arg_types[1])
    return builder.inttoptr(address, (F32 if element == types.float32 else ir.IntType(element.bitwidth)).as_pointer())


@define_intrinsic(types.int64)
def get_address(builder: Any, _arg_types: Any, base: Any) -> Any:
    return builder.ptrtoint(base, I64)


@define_intrinsic(lambda base, _count: base)
def offset_pointer(builder: Any, _arg_types: Any, base: Any, count: Any) -> Any:
    return builder.gep(base, [count])


@define_intrinsic(types.void)
def prefetch(builder: Any, _arg_types: Any, base: Any, index: Any) -> None:
    emit_prefetch(builder, builder.gep(base, [index]), LOCALITY_L1)


@define_intrinsic(types.void)
def prefetch_for_write(builder: Any, _arg_types: Any, base: Any, index: Any) -> None:
    """Prefetch a line for writing: acquiring it from another core's cache is as slow as a memory read."""
    emit_prefetch(builder, builder.gep(base, [index]), LOCALITY_L1, for_write=True)


@define_intrinsic(types.float32)
def load_scalar(builder: Any, arg_types: Any, base: Any, index: Any) -> Any:
    return _emit_to_float32(builder, arg_types[0].dtype, builder.load(builder.gep(base, [index])))


@define_intrinsic(types.void)
def store_scalar(builder: Any, arg_types: Any, base: Any, index: Any, value: Any) -> None:
    builder.store(_emit_from_float32(builder, arg_types[0].dtype, value), builder.gep(base, [index]))


@define_intrinsic(vector)
def load(builder: Any, arg_types: Any, base: Any, index: Any) -> Any:
    return emit_float_load(builder, arg_types[0].dtype, base, index)


@define_intrinsic(types.void)
def store(builder: Any, arg_types: Any, base: Any, index: Any, value: Any) -> None:
    builder.store(
        _emit_from_float32(builder, arg_types[0].dtype, value), emit_vector_pointer(builder, base, index), align=1
    )


@define_intrinsic(vector)
def load_masked(builder: Any, _arg_types: Any, base: Any, index: Any, end: Any, fill: Any) -> Any:
    """Load float32 values; lanes at or past `end` are not read and hold `fill`."""
    source, count, result = (
        emit_vector_pointer(builder, base, index),
        builder.sub(end, index),
        cgutils.alloca_once(builder, FLOATS),
    )
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full, partial):
        with full:
            builder.store(builder.load(source, align=1), result)
        with partial:
            name = f"llvm.masked.load.v{LANES}f32.p0"
            builder.store(
                emit_call(builder, name, FLOATS, source, I32(4), _emit_lane_mask(builder, count), fill), result
            )
    return builder.load(result)


@define_intrinsic(types.void)
def store_masked(builder: Any, _arg_types: Any, base: Any, index: Any, end: Any, value: Any) -> None:
    target, count = emit_vector_pointer(builder, base, index), builder.sub(end, index)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full, partial):
        with full:
            builder.store(value, target, align=1)
        with partial:
            emit_call(
                builder,
                f"llvm.masked.store.v{LANES}f32.p0",
                ir.VoidType(),
                value,
                target,
                I32(4),
                _emit_lane_mask(builder, count),
            )


@define_intrinsic(vector)
def splat(builder: Any, _arg_types: Any, value: Any) -> Any:
    return emit_broadcast(builder, value if value.type == F32 else builder.fptrunc(value, F32))


@define_intrinsic(vector)
def set_single_lane(builder: Any, _arg_types: Any, value: Any, lane: Any) -> Any:
    """Return a vector with `value` in `lane` and zero in the other lanes."""
    is_selected = builder.icmp_signed(
        "==", WORDS(list(range(LANES))), emit_broadcast(builder, builder.trunc(lane, I32))
    )
    return builder.select(is_selected, emit_broadcast(builder, value), FLOATS(0.0))


@define_intrinsic(vector)
def fma(builder: Any, _arg_types: Any, x: Any, y: Any, total: Any) -> Any:
    return emit_fma(builder, x, y, total)


def _emit_max(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@define_intrinsic(vector)
def maximum(builder: Any, _arg_types: Any, x: Any, y: Any) -> Any:
    return _emit_max(builder, x, y)


@define_intrinsic(types.boolean)
def is_any_above(builder: Any, _arg_types: Any, x: Any, y: Any) -> Any:
    """Return whether x > y in any lane. A NaN counts as above."""
    bits = builder.bitcast(builder.fcmp_unordered(">", x, y), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _emit_reduction(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    distance = LANES
    while distance := distance // 2:
        value = combine(value, builder.shuffle_vector(value, value, WORDS([lane ^ distance for lane in range(LANES)])))
    return builder.extract_element(value, I32(0))


@define_intrinsic(types.float32)
def reduce_sum(builder: Any, _arg_types: Any, value: Any) -> Any:
    return _emit_reduction(builder, value, builder.fadd)


@define_intrinsic(types.float32)
def reduce_max(builder: Any, _arg_types: Any, value: Any) -> Any:
    return _emit_reduction(builder, value, lambda x, y: _emit_max(builder, x, y))


@define_intrinsic(vector)
def exp(builder: Any, _arg_types: Any, x: Any) -> Any:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2, within 3e-7. Exactly 0 below -60, so no product is subnormal."""
    underflows = builder.fcmp_ordered("<", x, FLOATS(-60.0))
    x = builder.select(builder.fcmp_ordered(">", x, FLOATS(80.0)), FLOATS(80.0), x)
    rounding_bias = FLOATS(1.5 * 2**23 + 127)  # adding it leaves n + 127 in the low bits
    shifted = emit_fma(builder, x, FLOATS(1 / math.log(2)), rounding_bias)
    n, ln2_high = builder.fsub(shifted, rounding_bias), 355 / 512
    r = emit_fma(builder, n, FLOATS(ln2_high - math.log(2)), emit_fma(builder, n, FLOATS(-ln2_high), x))
    series = FLOATS(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = emit_fma(builder, series, r, FLOATS(1 / math.factorial(power)))
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    return builder.select(underflows, FLOATS(0.0), builder.fmul(series, scale))


@define_intrinsic(vector)
def sqrt(builder: Any, _arg_types: Any, x: Any) -> Any:
    return emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x)


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _context: lambda x, y: vector if x == y == vector else None)
    lower_builtin(function, vector, vector)(
        lambda _context, builder, _signature, values: getattr(builder, instruction)(*values)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
