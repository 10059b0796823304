"""Reads a row's packed mask of scratch rows."""

from typing import Any

import numpy as np
from numba import types

from .simd import I1, as_pointer, define_intrinsic
from .target import jit_helper


@define_intrinsic(types.int64)
def _count_trailing_zeros(builder: Any, _arg_types: Any, bits: Any) -> Any:
    return builder.cttz(bits, I1(0))


@jit_helper
def _load_mask_word(step: Any, row: int, word: int) -> int:
    return as_pointer(step.mask, np.int32)[row * step.mask_words + word] & 0xFFFFFFFF


@jit_helper
def find_next_set_bit(step: Any, row: int, after: int) -> int:
    """Return the first scratch row above `after` that `row` attends to. One must exist."""
    word, bit = divmod(after + 1, 32)
    bits = _load_mask_word(step, row, word) >> bit << bit
    while not bits:
        word += 1
        bits = _load_mask_word(step, row, word)
    return 32 * word + _count_trailing_zeros(bits)


@jit_helper
def read_mask(step: Any, row: int) -> tuple[int, int, int]:
    """Return the count of scratch rows that `row` attends to, its parent's index and its own (-1 if absent)."""
    count, parent, own_node = 0, -1, -1
    for word in range(step.mask_words):
        bits = _load_mask_word(step, row, word)
        while bits:
            count, parent, own_node = count + 1, own_node, 32 * word + _count_trailing_zeros(bits)
            bits &= bits - 1
    return count, parent, own_node
