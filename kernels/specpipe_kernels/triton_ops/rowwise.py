"""Row-wise kernels: activations, softcaps, norms and gathers."""

import math

import triton
import triton.language as tl

from ..tensors import Activation
from .launch import Kernel, begin_kernel

SILU, GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))
GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        x = x * tl.sigmoid(x)
    elif ACTIVATION == GELU:
        x = x * tl.sigmoid((x + 0.044715 * x * x * x) * GELU_SLOPE)
    return x


@triton.jit
def apply_softcap(x: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Return SOFTCAP * tanh(x / SOFTCAP), or x if SOFTCAP is 0."""
    if SOFTCAP > 0:
        x = (2 * tl.sigmoid(2 * x / SOFTCAP) - 1) * SOFTCAP
    return x


@triton.jit
def store_output(out_ptr: tl.tensor, value: tl.tensor, in_bounds: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        value += tl.load(out_ptr, in_bounds, 0.0)
    tl.store(out_ptr, value, in_bounds)


@Kernel
def normalize_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.float32,
    SIZE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * SIZE + column, column < SIZE, 0.0)
    if bias_ptr is not None:
        x = tl.where(column < SIZE, x - tl.sum(x, 0) / SIZE, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps) * tl.load(weight_ptr + column, column < SIZE, 0.0)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + column, column < SIZE, 0.0)
    store_output(out_ptr + row * OUT_STRIDE + column, x, column < SIZE, ACCUMULATE)


@Kernel
def gather_kernel(
    table_ptr: tl.tensor,
    index: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.maximum(tl.load(index + row), 0).to(tl.int64)
    values = tl.load(table_ptr + source * WIDTH + column, column < WIDTH)
    store_output(out_ptr + row * OUT_STRIDE + column, values.to(tl.float32) * scale, column < WIDTH, ACCUMULATE)
