"""Lossless packed 12-bit storage of bfloat16 weights: a memory-bound pass reads 25% fewer bytes.

Each output's weights are divided by the power of two below their max magnitude. Nearly all then lie between 2^-15 and
2, where the four high exponent bits are 0111 and need not be stored. An *outlier* is a smaller weight, about one in
14,000. The matrix holds PLACEHOLDER at its index, and a separate list holds its value.

Four consecutive words along k are stored in three: each holds a third of the fourth word in its unused bits.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from .simd import F32, I32, I64, LANES, WORDS, as_pointer, define_intrinsic, offset_pointer
from .target import jit_helper, jit_kernel

GROUP_DEPTH, STORED_WORDS = 8, 3  # the values of k in a group, and the words that hold them
COLUMNS = 2 * LANES  # of a panel
GROUP_BYTES = 4 * STORED_WORDS * COLUMNS
PLACEHOLDER = 2.0**-15
MAX_OUTLIER_FRACTION = 1 / 512  # of a matrix's weights; more would cost more time than packing saves
STORED_BITS, IMPLICIT_BITS = 0x87FF87FF, 0x38003800
# (bit mask in the fourth word, left rotation) for each stored word
FOURTH_WORD_PARTS = (0x07800780, 4), (0x00780078, 8), (0x80078007, 12)


class WeightStatistics(NamedTuple):
    max_exponents: Tensor  # [panels, columns]: the largest exponent field of each output
    outlier_starts: Tensor  # [panels + 1]: the number of outliers before each panel

    @property
    def scales(self) -> Tensor:
        return (self.max_exponents.flatten() << 23).view(torch.float32)


def analyze_weights(panels: Tensor, inputs: int) -> WeightStatistics | None:
    """`panels` is [panels, columns, depth], padded past `inputs`. Return None if it has too many outliers."""
    max_exponents, counts = map(torch.from_numpy, _count_outliers(panels.view(torch.int16).numpy(), inputs))
    outlier_starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    return (
        WeightStatistics(max_exponents, outlier_starts)
        if outlier_starts[-1] <= MAX_OUTLIER_FRACTION * panels.numel()
        else None
    )


def pack_weights(panels: Tensor, inputs: int, statistics: WeightStatistics, out: Tensor) -> Tensor:
    """Fill `out`, and return the outlier list: `outlier_starts`, then (index, scaled float32 value) pairs."""
    outliers = torch.cat(
        [statistics.outlier_starts, torch.empty(2 * int(statistics.outlier_starts[-1]), dtype=torch.int32)]
    )
    bits, words = panels.view(torch.int16), out.view(torch.int32).view(len(panels), -1, STORED_WORDS, COLUMNS)
    _pack_panels(
        bits.numpy(), inputs, statistics.max_exponents.numpy(), words.numpy(), outliers[len(panels) + 1 :].numpy()
    )
    return outliers


@jit_helper
def _is_outlier(bits: int, max_exponent: int) -> bool:
    """An output whose weights are all zero has no outliers: its scale is zero."""
    return (max_exponent > 0) & (bits >> 7 & 255 < max(max_exponent - 15, 1))


@jit_kernel
def _count_outliers(panels: Any, inputs: int) -> tuple[Any, Any]:
    max_exponents, counts = np.empty(panels.shape[:2], np.int32), np.zeros(len(panels), np.int64)
    for panel in range(len(panels)):
        for column in range(panels.shape[1]):
            row, max_exponent, count = panels[panel, column], np.int16(0), np.int32(0)
            for k in range(inputs):
                max_exponent = max(max_exponent, np.int16(row[k] & 0x7F80))
            for k in range(inputs):
                count = np.int32(count + _is_outlier(row[k], max_exponent >> 7))
            max_exponents[panel, column] = max_exponent >> 7
            counts[panel] += count
    return max_exponents, counts


@jit_kernel
def _pack_panels(panels: Any, inputs: int, max_exponents: Any, words: Any, outliers: Any) -> None:
    packed_row, bits, outlier_offset = np.empty(panels.shape[2], np.uint16), np.empty(1, np.int32), 0
    pairs, value, values = packed_row.view(np.uint32), bits.view(np.float32), outliers.view(np.float32)
    for panel in range(len(panels)):
        for column in range(panels.shape[1]):
            row, max_exponent, has_outliers = panels[panel, column], max_exponents[panel, column], False
            for k in range(len(row)):
                is_outlier = _is_outlier(row[k], max_exponent)
                packed_row[k], has_outliers = (
                    0 if is_outlier else (row[k] + (127 - max_exponent << 7)) & STORED_BITS,
                    has_outliers | is_outlier,
                )
            for k in range(inputs if has_outliers else 0):
                if _is_outlier(row[k], max_exponent):
                    bits[0] = row[k] << 16
                    outliers[outlier_offset], values[outlier_offset + 1] = (
                        k * COLUMNS + column,
                        value[0] * 2.0 ** (127 - max_exponent),
                    )
                    outlier_offset += 2
            for group in range(words.shape[1]):
                for word in range(STORED_WORDS):
                    part = (pairs[4 * group + 3] & FOURTH_WORD_PARTS[word][0]) << FOURTH_WORD_PARTS[word][1]
                    words[panel, group, word, column] = pairs[4 * group + word] | part | part >> 32


def _emit_word_unpack(builder: Any, word_type: Any, group: Any, word: int, first: int) -> Any:
    """Unpack one of a group's four words, for one column per lane of `word_type`, starting at column `first`."""

    def make_constant(value: int) -> Any:
        return word_type(value - (value >> 31 << 32))

    def load_stored_word(index: int) -> Any:
        word_pointer = builder.gep(builder.bitcast(group, I32.as_pointer()), [I64(COLUMNS * index + first)])
        return builder.load(builder.bitcast(word_pointer, word_type.as_pointer()), align=1)

    if word < STORED_WORDS:
        return builder.or_(
            builder.and_(load_stored_word(word), make_constant(STORED_BITS)), make_constant(IMPLICIT_BITS)
        )
    result = make_constant(IMPLICIT_BITS)
    for index, (bits, rotation) in enumerate(FOURTH_WORD_PARTS):
        stored_word = load_stored_word(index)
        rotated = builder.or_(
            builder.lshr(stored_word, word_type(rotation)), builder.shl(stored_word, word_type(32 - rotation))
        )
        result = builder.or_(result, builder.and_(rotated, make_constant(bits)))
    return result


def emit_vector_unpack(builder: Any, group: Any, word: int, half: int) -> Any:
    return _emit_word_unpack(builder, WORDS, group, word, half * LANES)


@define_intrinsic(types.void)
def _unpack_group(builder: Any, _arg_types: Any, column: Any, out: Any) -> None:
    """Write GROUP_DEPTH floats to `out`. `column` is the address of the column's first word in the group."""
    for k in range(GROUP_DEPTH):
        word = _emit_word_unpack(builder, I32, builder.inttoptr(column, I32.as_pointer()), k // 2, 0)
        bits = builder.and_(word, I32(-1 << 16)) if k % 2 else builder.shl(word, I32(16))
        builder.store(builder.bitcast(bits, F32), builder.gep(out, [I64(k)]))


@jit_helper
def get_outliers(step: Any, panel: int) -> tuple[Any, Any, int]:
    """Return pointers to the first outlier index and value of `panel`, both with stride 2, and the count."""
    integers, floats = as_pointer(step.outliers, np.int32), as_pointer(step.outliers, np.float32)
    first = step.panel_count + 1 + 2 * integers[panel]
    return offset_pointer(integers, first), offset_pointer(floats, first + 1), integers[panel + 1] - integers[panel]


@jit_helper
def unpack_column(step: Any, panel: int, column: int, out: Any) -> None:
    """Write one output's weights to `out`, without applying its scale."""
    first = step.weights + panel * step.panel_bytes + 4 * column
    for group in range(step.depth // GROUP_DEPTH):
        _unpack_group(first + group * GROUP_BYTES, offset_pointer(out, group * GROUP_DEPTH))
    indexes, values, count = get_outliers(step, panel)
    for outlier in range(0, 2 * count, 2):
        if indexes[outlier] % COLUMNS == column:
            out[indexes[outlier] // COLUMNS] = values[outlier]
