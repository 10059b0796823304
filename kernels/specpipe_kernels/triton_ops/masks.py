"""Reads the packed bitmasks of scratch rows in `Rows.mask`."""

import triton
import triton.language as tl


@triton.jit
def read_mask(mask: tl.tensor, row: tl.tensor, WORDS: tl.constexpr, NODES: tl.constexpr) -> tl.tensor:
    """Unpack the mask of `row` to 0 or 1 per node."""
    node = tl.arange(0, NODES)
    return (tl.load(mask + row * WORDS + node // 32, node < 32 * WORDS, 0) >> (node % 32)) & 1


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    """Return the population count of uint32 `bits`."""
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    bits += bits >> 8
    return ((bits + (bits >> 16)) & 63).to(tl.int32)


@triton.jit
def count_mask_bits(mask: tl.tensor, row: tl.tensor, is_row: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    count = row * 0
    for word in range(WORDS):
        count += _count_bits(tl.load(mask + row * WORDS + word, is_row, 0).to(tl.uint32))
    return count


@triton.jit
def _find_highest_bit(bits: tl.tensor) -> tl.tensor:
    """Return the index of the highest set bit of uint32 `bits`, or -1 if it is 0."""
    for shift in tl.static_range(5):
        bits |= bits >> (1 << shift)
    return _count_bits(bits) - 1


@triton.jit
def find_own_and_parent_rows(
    mask: tl.tensor, row: tl.tensor, is_row: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's own scratch row and its parent's; -1 where there is none."""
    own, parent = row * 0 - 1, row * 0 - 1
    for word in range(WORDS):
        bits = tl.load(mask + row * WORDS + word, is_row, 0).to(tl.uint32)
        highest_bit = _find_highest_bit(bits)
        second_highest_bit = _find_highest_bit(
            bits ^ tl.where(highest_bit < 0, 0, 1 << (highest_bit & 31)).to(tl.uint32)
        )
        parent = tl.where(
            second_highest_bit >= 0, 32 * word + second_highest_bit, tl.where(highest_bit >= 0, own, parent)
        )
        own = tl.where(highest_bit >= 0, 32 * word + highest_bit, own)
    return own, parent
