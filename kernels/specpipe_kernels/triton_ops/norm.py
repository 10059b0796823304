"""An RMS norm split between the kernels on either side of it, so that it needs no launch.

The kernel that produces a row stores it times the norm's weight, and the sums of its squares. The matmul that consumes
the row multiplies its outputs by the inverse RMS. Sums follow one binary tree, whichever kernel and tile compute them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..tensors import Norm
from .common import round_up_to_power_of_2
from .launch import Kernel, begin_kernel

SQUARE_SUM_WIDTH = tl.constexpr(64)  # columns a sum; every tile's width is a multiple of it
BLOCK_COLUMNS = 512


def count_square_sums(width: int) -> int:
    return cdiv(width, SQUARE_SUM_WIDTH.value)


class WeightedRows(NamedTuple):
    norm_weight: Tensor  # [width]
    operand: Tensor  # [rows, width], in the matrix's precision
    square_sums: Tensor  # [rows, width / SQUARE_SUM_WIDTH]

    @staticmethod
    def allocate(x: Tensor, norm: Norm, dtype: torch.dtype) -> "WeightedRows":
        square_sums = x.new_empty(len(x), count_square_sums(x.shape[1]))
        return WeightedRows(norm.weight, torch.empty_like(x, dtype=dtype), square_sums)


def weight_rows(x: Tensor, norm: Norm, dtype: torch.dtype) -> WeightedRows:
    """For rows that no matmul produced."""
    weighted = WeightedRows.allocate(x, norm, dtype)
    weight_rows_kernel[len(x), cdiv(x.shape[1], BLOCK_COLUMNS)](x, weighted, WIDTH=x.shape[1], BLOCK=BLOCK_COLUMNS)
    return weighted


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def sum_pairwise(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, columns] -> [rows, columns / WIDTH]. The order of a wider `tl.sum` would depend on the layout."""
    for _ in tl.static_range(_log2(WIDTH)):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def store_weighted(
    weighted: WeightedRows,
    x: tl.tensor,
    norm_weight: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """`x` is a tile from `first_column` on. `row` and `is_row` are [rows, 1]."""
    SUM_COUNT: tl.constexpr = (WIDTH + SQUARE_SUM_WIDTH - 1) // SQUARE_SUM_WIDTH
    column = first_column + tl.arange(0, x.shape[1])[None, :]
    tl.store(weighted.operand + row * WIDTH + column, x * norm_weight, is_row & (column < WIDTH))
    sums = sum_pairwise(tl.where(column < WIDTH, x * x, 0.0), SQUARE_SUM_WIDTH)
    index = first_column // SQUARE_SUM_WIDTH + tl.arange(0, sums.shape[1])[None, :]
    tl.store(weighted.square_sums + row * SUM_COUNT + index, sums, is_row & (index < SUM_COUNT))


@triton.jit
def load_square_sums(square_sums_ptr: tl.tensor, row: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    SUM_COUNT: tl.constexpr = (WIDTH + SQUARE_SUM_WIDTH - 1) // SQUARE_SUM_WIDTH
    index = tl.arange(0, round_up_to_power_of_2(SUM_COUNT))[None, :]
    return tl.load(square_sums_ptr + row * SUM_COUNT + index, is_row & (index < SUM_COUNT), 0.0)


@triton.jit
def compute_inverse_rms(squares: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, 1], from the squares of WIDTH values or from their partial sums."""
    return tl.rsqrt(sum_pairwise(squares, squares.shape[1]) / WIDTH + eps)


@Kernel
def weight_rows_kernel(x_ptr: tl.tensor, weighted: WeightedRows, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, first_column = tl.full((1, 1), tl.program_id(0), tl.int32), tl.program_id(1) * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :]
    norm_weight = tl.load(weighted.norm_weight + column, column < WIDTH, 0.0)
    begin_kernel()
    x = tl.load(x_ptr + row * WIDTH + column, column < WIDTH, 0.0)
    store_weighted(weighted, x, norm_weight, row, row >= 0, first_column, WIDTH)
