"""Integer matmul with int8 weights.

An input row is quantized too, with one scale per block: to int8 where an instruction sums four byte products, and to
int16 elsewhere. A few outliers would make the scale too coarse for the other values. So both the row and the weights
are first rotated, HADAMARD_SIZE values at a time, by a Hadamard matrix, which spreads the outliers over those values
and preserves the product.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from torch import Tensor

from ..tensors import quantize_to_int8
from . import simd
from .simd import (
    FLOATS,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    define_intrinsic,
    fma,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
)
from .target import TARGET, jit_helper

HADAMARD_SIZE = 64
# Without the sign flips, the rotation would concentrate a constant row in one value.
HADAMARD_SIGNS = [(-1.0) ** (k & k >> 3).bit_count() for k in range(HADAMARD_SIZE)]
VALUES_PER_WORD, ACTIVATION_DTYPE = (4, np.int8) if TARGET.byte_dot else (2, np.int16)
MAX_QUANTIZED = float(np.iinfo(ACTIVATION_DTYPE).max)
WEIGHT_ZERO_POINT = 128 * ("vpdpbusd" in TARGET.byte_dot)  # vpdpbusd reads the weights as unsigned
ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the low mantissa bits
I8 = ir.IntType(8)


def quantize_rotated(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `weight` and apply `quantize_to_int8`. The inputs are padded to a multiple of HADAMARD_SIZE."""
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (HADAMARD_SIZE.bit_length() - 1))
    rotation, padding = (
        torch.tensor(HADAMARD_SIGNS)[:, None] * hadamard / HADAMARD_SIZE,
        (0, -weight.shape[1] % HADAMARD_SIZE),
    )
    values, scales = quantize_to_int8(
        weight, lambda rows: (F.pad(rows, padding).unflatten(1, (-1, HADAMARD_SIZE)) @ rotation).flatten(1)
    )
    return values.bitwise_xor_(-WEIGHT_ZERO_POINT), scales


@define_intrinsic(types.void)
def _rotate_block(builder: Any, _arg_types: Any, values: Any, first: Any) -> None:
    pointers = [
        simd.emit_vector_pointer(builder, values, builder.add(first, I64(k))) for k in range(0, HADAMARD_SIZE, LANES)
    ]
    parts = [
        builder.fmul(builder.load(vector_pointer, align=1), FLOATS(HADAMARD_SIGNS[index * LANES : (index + 1) * LANES]))
        for index, vector_pointer in enumerate(pointers)
    ]
    for distance in (1 << bit for bit in range(HADAMARD_SIZE.bit_length() - 1)):
        permutation = WORDS([lane ^ distance % LANES for lane in range(LANES)])
        parts = [
            simd.emit_fma(
                builder,
                part,
                FLOATS([-1.0 if index * LANES + lane & distance else 1.0 for lane in range(LANES)]),
                builder.shuffle_vector(parts[index ^ distance // LANES], part, permutation),
            )
            for index, part in enumerate(parts)
        ]
    for part, vector_pointer in zip(parts, pointers, strict=True):
        builder.store(part, vector_pointer, align=1)


@define_intrinsic(types.void)
def _store_low_bits(builder: Any, _arg_types: Any, base: Any, index: Any, value: Any) -> None:
    vector_pointer = simd.emit_vector_pointer(builder, base, index)
    builder.store(builder.trunc(builder.bitcast(value, WORDS), vector_pointer.type.pointee), vector_pointer, align=1)


@jit_helper
def quantize_block(values: Any, count: int, out: Any) -> tuple[float, int]:
    """Rotate `values` in place and quantize them into `out`.

    Return the scale, which is NaN if any value is, and the initial accumulator value that cancels WEIGHT_ZERO_POINT.
    """
    for k in range(0, count, HADAMARD_SIZE):
        _rotate_block(values, k)
    zero = lane_maxima = nan_flags = total = splat(0.0)
    for k in range(0, count, LANES):
        value = load(values, k)
        lane_maxima, nan_flags = maximum(maximum(value, zero - value), lane_maxima), fma(value, zero, nan_flags)
    scale = np.float32(reduce_max(lane_maxima) / MAX_QUANTIZED + reduce_sum(nan_flags) + 1e-36)
    inverse_scale = splat(1 / scale)
    for k in range(0, count, LANES):
        rounded = fma(load(values, k), inverse_scale, splat(ROUNDING_BIAS))
        _store_low_bits(out, k, rounded)
        total = total + (rounded - splat(ROUNDING_BIAS))
    return float(scale), -WEIGHT_ZERO_POINT * int(reduce_sum(total))


def emit_weight_load(builder: Any, panel: Any, half: int) -> Any:
    """Load one 32-bit word of weights per lane."""
    stored_type = ir.VectorType(I8, VALUES_PER_WORD * LANES)
    weights = builder.load(builder.gep(builder.bitcast(panel, stored_type.as_pointer()), [I64(half)]), align=1)
    return builder.bitcast(weights if TARGET.byte_dot else builder.sext(weights, ir.VectorType(I16, 2 * LANES)), WORDS)


def emit_integer_dot(builder: Any, total: Any, x: Any, weights: Any) -> Any:
    """Return `total` plus the dot product within each 32-bit word."""
    if WEIGHT_ZERO_POINT:
        return simd.emit_call(builder, TARGET.byte_dot, WORDS, total, weights, builder.bitcast(x, WORDS))
    if TARGET.byte_dot:
        return _emit_split_dot(builder, total, builder.bitcast(x, WORDS), weights)
    x, weights = (builder.bitcast(part, ir.VectorType(I16, 2 * LANES)) for part in (x, weights))
    if TARGET.int16_dot:
        return builder.add(total, simd.emit_call(builder, TARGET.int16_dot, WORDS, x, weights))
    for indexes in (WORDS(list(range(first, 2 * LANES, 2))) for first in range(2)):
        total = builder.add(
            total,
            builder.mul(*(builder.sext(builder.shuffle_vector(part, part, indexes), WORDS) for part in (x, weights))),
        )
    return total


def _emit_split_dot(builder: Any, *values: Any) -> Any:
    """Emit one dot instruction per half vector, which is the size of an Arm register."""
    half_type, halves = ir.VectorType(I32, 4), []
    for first in 0, 4:
        total, *factors = (
            builder.shuffle_vector(part, part, half_type(list(range(first, first + 4)))) for part in values
        )
        as_bytes = (builder.bitcast(factor, ir.VectorType(I8, 16)) for factor in factors)
        halves.append(simd.emit_call(builder, TARGET.byte_dot, half_type, total, *as_bytes))
    return builder.shuffle_vector(*halves, WORDS(list(range(LANES))))
