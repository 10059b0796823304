"""Kernels of a recurrent layer. A program handles one block of channels for one slot, BLOCK_ROWS rows at a time.

Within a block of rows it iterates over positions, so a tree takes one step per depth.
"""

import triton.language as tl

from .launch import Kernel, begin_kernel
from .masks import find_own_and_parent_rows


@Kernel
def recurrence_kernel(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.int32,
    KERNEL_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KERNEL_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """If `gates_ptr` is None, convolve with the kernel `weights_ptr`. Otherwise scan, with it as the log decay."""
    begin_kernel()
    slot, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    committed_page, first_scratch_page = tl.load(table + slot), tl.load(scratch + slot)
    for start in range(0, row_count, BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        is_slot_row = tl.load(slots + row, row < row_count, -1) == slot
        position = tl.load(positions + row, is_slot_row, -1)
        last_position = tl.max(position)
        if last_position >= 0:
            node, parent = find_own_and_parent_rows(mask, row, is_slot_row, WORDS)
            previous_state_ptr = (
                states_ptr
                + tl.where(parent < 0, committed_page, first_scratch_page + parent).to(tl.int64) * KERNEL_SIZE * WIDTH
                + channel
            )
            state_ptr = (
                states_ptr
                + tl.where(node < 0, committed_page, first_scratch_page + node).to(tl.int64) * KERNEL_SIZE * WIDTH
                + channel
            )
            index, in_bounds = row * WIDTH + channel, is_slot_row & (channel < WIDTH)
            x, result = tl.load(x_ptr + index, in_bounds, 0.0), tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
            if gates_ptr is None:
                kernel_index = tl.arange(0, BLOCK_KERNEL_SIZE)[:, None, None]
                weights = tl.load(
                    weights_ptr + kernel_index * WIDTH + channel[None],
                    (kernel_index < KERNEL_SIZE) & (channel[None] < WIDTH),
                    0.0,
                )
            else:
                recurrence_gate = tl.sigmoid(tl.load(gates_ptr + row_count * WIDTH + index, in_bounds, 0.0))
                decay = tl.where(
                    position > 0, tl.exp(tl.load(weights_ptr + channel, channel < WIDTH, 0.0) * recurrence_gate), 0.0
                )
                input_gate = tl.sigmoid(tl.load(gates_ptr + index, in_bounds, 0.0))
                gated_input = tl.sqrt(tl.maximum(1 - decay * decay, 0.0)) * input_gate * x
            for current_position in range(tl.min(tl.where(is_slot_row, position, last_position)), last_position + 1):
                is_current = in_bounds & (position == current_position)
                if gates_ptr is None:
                    inputs = tl.load(
                        previous_state_ptr[None] + kernel_index * WIDTH,
                        is_current[None] & (kernel_index < KERNEL_SIZE - 1) & (current_position > 0),
                        0.0,
                    )
                    inputs = tl.where(kernel_index == KERNEL_SIZE - 1, x[None], inputs)
                    tl.debug_barrier()  # a prompt row overwrites the state that it reads
                    tl.store(
                        state_ptr[None] + (kernel_index - 1) * WIDTH,
                        inputs,
                        is_current[None] & (kernel_index > 0) & (kernel_index < KERNEL_SIZE),
                    )
                    value = tl.sum(weights * inputs, 0)
                else:
                    value = (
                        decay
                        * tl.load(
                            previous_state_ptr + (KERNEL_SIZE - 1) * WIDTH, is_current & (current_position > 0), 0.0
                        )
                        + gated_input
                    )
                    tl.debug_barrier()
                    tl.store(state_ptr + (KERNEL_SIZE - 1) * WIDTH, value, is_current)
                result = tl.where(is_current, value, result)
                tl.debug_barrier()  # the next position reads these states
            if gates_ptr is None:
                result += tl.load(bias_ptr + channel, channel < WIDTH, 0.0)
            else:
                result *= tl.load(out_ptr + index, in_bounds, 0.0)
            tl.store(out_ptr + index, result, in_bounds)


@Kernel
def commit_states_kernel(
    states_ptr: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    nodes: tl.tensor,
    counts: tl.tensor,
    layer_stride: tl.int64,
    step_count: tl.int32,
    first_step: tl.int32,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    slot, element = tl.program_id(2), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    layer_ptr, count = states_ptr + tl.program_id(1).to(tl.int64) * layer_stride + element, tl.load(counts + slot)
    if count > first_step:
        last_page = tl.load(scratch + slot) + tl.load(nodes + slot * step_count + count - 1)
        state = tl.load(layer_ptr + last_page.to(tl.int64) * SIZE, element < SIZE)
        tl.store(layer_ptr + tl.load(table + slot).to(tl.int64) * SIZE, state, element < SIZE)
