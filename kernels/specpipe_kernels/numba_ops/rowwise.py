"""Arithmetic within one row: activations, soft caps and norms."""

import math
from typing import Any

import numpy as np

from ..tensors import Activation
from .simd import LANES, as_pointer, exp, fma, load_masked, offset_pointer, reduce_sum, splat, store_masked
from .target import jit_helper

SILU, GELU_SLOPE = int(Activation.SILU), 2 * math.sqrt(2 / math.pi)


@jit_helper
def multiply_by_sigmoid(x: Any, logit: Any) -> Any:
    return x / (splat(1.0) + exp(splat(0.0) - logit))


@jit_helper
def apply_activation(x: Any, activation: int) -> Any:
    return multiply_by_sigmoid(x, x if activation == SILU else splat(GELU_SLOPE) * fma(splat(0.044715) * x * x, x, x))


@jit_helper
def apply_softcap(x: Any, softcap: float) -> Any:
    """Return softcap * tanh(x / softcap)."""
    return multiply_by_sigmoid(splat(2 * softcap), x * splat(2 / softcap)) - splat(softcap)


@jit_helper
def compute_norm_statistics(x: Any, size: int, eps: float, subtract_mean: bool) -> tuple[Any, Any]:
    """Return the mean of `x` (0 unless `subtract_mean`) and the reciprocal RMS of `x` minus that mean."""
    mean = total = squares = splat(0.0)
    if subtract_mean:
        for k in range(0, size, LANES):
            total = total + load_masked(x, k, size, mean)
        mean = splat(reduce_sum(total) / size)
    for k in range(0, size, LANES):
        value = load_masked(x, k, size, mean) - mean
        squares = fma(value, value, squares)
    return mean, splat(1.0 / np.sqrt(reduce_sum(squares) / size + eps))


@jit_helper
def load_normalized(step: Any, x: Any, k: int, mean: Any, scale: Any) -> Any:
    """Return the vector of `x` at `k` with the step's norm applied; lanes past the row's end are zero."""
    zero, size = splat(0.0), step.inputs
    value = (
        (load_masked(x, k, size, mean) - mean)
        * scale
        * load_masked(as_pointer(step.norm_weight, np.float32), k, size, zero)
    )
    return value + load_masked(as_pointer(step.norm_bias, np.float32), k, size, zero) if step.norm_bias else value


@jit_helper
def write_output(out: Any, k: int, size: int, value: Any, accumulate: bool) -> None:
    store_masked(out, k, size, value + load_masked(out, k, size, splat(0.0)) if accumulate else value)


@jit_helper
def normalize_row(step: Any, row: int) -> None:
    x = offset_pointer(as_pointer(step.x, np.float32), row * step.inputs)
    out = offset_pointer(as_pointer(step.out, np.float32), row * step.outputs)
    mean, scale = compute_norm_statistics(x, step.inputs, step.eps, step.norm_bias != 0)
    for k in range(0, step.inputs, LANES):
        write_output(out, k, step.inputs, load_normalized(step, x, k, mean, scale), step.accumulate != 0)
