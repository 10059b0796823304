"""Tasks of a recurrent layer. Each processes a range of channels for all rows in order, so parents come first."""

from typing import Any

import numpy as np

from .masks import read_mask
from .rowwise import multiply_by_sigmoid
from .simd import LANES, as_pointer, exp, fma, load_masked, maximum, offset_pointer, splat, sqrt, store_masked
from .target import jit_helper

TASK_CHANNELS = 256


@jit_helper
def _get_state_pointers(step: Any, row: int) -> tuple[Any, Any, int]:
    """Return the input state of `row`, its output state, and the input's valid channel count (0 at position 0)."""
    slot, (_, parent, own_node) = as_pointer(step.slots, np.int32)[row], read_mask(step, row)
    committed, scratch = as_pointer(step.table, np.int32)[slot], as_pointer(step.scratch, np.int32)[slot]
    states, size = as_pointer(step.states, np.float32), step.depth * step.inputs
    return (
        offset_pointer(states, (committed if parent < 0 else scratch + parent) * size),
        offset_pointer(states, (committed if own_node < 0 else scratch + own_node) * size),
        step.inputs if as_pointer(step.positions, np.int32)[row] else 0,
    )


@jit_helper
def _load_channels(address: int, row: int, width: int, k: int) -> Any:
    return load_masked(offset_pointer(as_pointer(address, np.float32), row * width), k, width, splat(0.0))


@jit_helper
def convolve_channels(step: Any, task: int) -> None:
    width, kernel_size, zero = step.inputs, step.depth, splat(0.0)
    for row in range(step.row_count):
        previous_state, next_state, valid_width = _get_state_pointers(step, row)
        for k in range(task * TASK_CHANNELS, min((task + 1) * TASK_CHANNELS, width), LANES):
            total, current_input = _load_channels(step.bias, 0, width, k), _load_channels(step.x, row, width, k)
            for kernel_index in range(kernel_size):
                value = (
                    load_masked(offset_pointer(previous_state, kernel_index * width), k, valid_width, zero)
                    if kernel_index < kernel_size - 1
                    else current_input
                )
                total = fma(_load_channels(step.weights, kernel_index, width, k), value, total)
                if kernel_index:
                    store_masked(offset_pointer(next_state, (kernel_index - 1) * width), k, width, value)
            store_masked(offset_pointer(as_pointer(step.out, np.float32), row * width), k, width, total)


@jit_helper
def scan_channels(step: Any, task: int) -> None:
    width, h_start, zero = step.inputs, (step.depth - 1) * step.inputs, splat(0.0)
    for row in range(step.row_count):
        previous_state, next_state, valid_width = _get_state_pointers(step, row)
        for k in range(task * TASK_CHANNELS, min((task + 1) * TASK_CHANNELS, width), LANES):
            log_decay = multiply_by_sigmoid(
                _load_channels(step.weights, 0, width, k), _load_channels(step.gates, step.row_count + row, width, k)
            )
            decay = exp(log_decay) if valid_width else zero
            gated_input = multiply_by_sigmoid(
                _load_channels(step.x, row, width, k), _load_channels(step.gates, row, width, k)
            )
            gated_input = gated_input * sqrt(maximum(splat(1.0) - decay * decay, zero))
            h = fma(decay, load_masked(offset_pointer(previous_state, h_start), k, valid_width, zero), gated_input)
            store_masked(offset_pointer(next_state, h_start), k, width, h)
            out = offset_pointer(as_pointer(step.out, np.float32), row * width)
            store_masked(out, k, width, h * load_masked(out, k, width, zero))
