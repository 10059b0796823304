"""Runs a recorded list of steps on all threads, without returning to Python between them.

A step is split into tasks. Each thread executes its own contiguous range of tasks, which keeps its reads sequential,
and then steals tasks from the other ranges. A step ends when its tasks are complete, not at a barrier of all threads,
so a delayed or missing thread blocks no other.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, prange, typeof, types

from . import background
from .attention import attend_row, store_head
from .linear import embed_row, multiply_panel, select_row, stage_row
from .recurrence import convolve_channels, scan_channels
from .rowwise import normalize_row
from .simd import I32, I64, define_intrinsic, emit_call, offset_pointer
from .target import compile_callback, jit_inline, jit_kernel

EMBED, SELECT, NORMALIZE, STAGE, MULTIPLY, STORE, ATTEND, CONVOLVE, SCAN = range(9)

_INTEGER_FIELDS = (
    "op task_count x out index weights scales bias norm_weight norm_bias staged row_count inputs outputs depth blocks "
    "activation gated accumulate non_temporal panel_count panel_bytes outliers is_int8 table scratch table_width "
    "positions slots mask mask_words states gates keys values key_norm_weight rope rope_starts rotary_dim heads "
    "kv_heads head_size value_size window"
)
_FIELDS = [(name, np.int64) for name in _INTEGER_FIELDS.split()] + [
    (name, np.float64) for name in ("eps", "scale", "softcap")
]
STEP = np.dtype(_FIELDS, align=True)  # tensors appear as their addresses, and None as 0

COUNTER_STRIDE = 16  # int64s: counters on separate cache lines
SPINS_BEFORE_YIELD = 20_000
# A thread claims 1 / CHUNK_DIVISOR of its remaining range at once: each atomic add waits for its pending stores.
CHUNK_DIVISOR = 3


@define_intrinsic(types.int64)
def _fetch_add(builder: Any, _arg_types: Any, counter: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@define_intrinsic(types.int64)
def _load_acquire(builder: Any, _arg_types: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@define_intrinsic(types.int32)
def _yield_core(builder: Any, _arg_types: Any) -> Any:
    return emit_call(builder, "sched_yield", I32)


@define_intrinsic(from_dtype(STEP))
def _get_step(builder: Any, _arg_types: Any, steps: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(steps, ir.ArrayType(ir.IntType(8), STEP.itemsize).as_pointer()), [index])


@define_intrinsic(lambda dtype_pointer: dtype_pointer.dtype)
def _make_dtype_tag(_builder: Any, _arg_types: Any, dtype_pointer: Any) -> Any:
    return dtype_pointer.type.pointee(0)


@define_intrinsic(types.void)
def _call_address(builder: Any, _arg_types: Any, function: Any, *values: Any) -> None:
    """Pointers are passed as their addresses."""
    builder.call(builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer()), values)


@jit_inline
def _run_task(step: Any, task: int, dtype_tag: Any, workspace: Any) -> None:
    if step.op == MULTIPLY:
        multiply_panel(step, task, dtype_tag, workspace)
    elif step.op == STAGE:
        stage_row(step, task, dtype_tag, workspace)
    elif step.op == ATTEND:
        attend_row(step, task, dtype_tag, workspace)
    elif step.op == STORE:
        store_head(step, task, dtype_tag, workspace)
    elif step.op == NORMALIZE:
        normalize_row(step, task)
    elif step.op == CONVOLVE:
        convolve_channels(step, task)
    elif step.op == SCAN:
        scan_channels(step, task)
    elif step.op == EMBED:
        embed_row(step, task, dtype_tag, workspace)
    else:
        select_row(step, task)


def run_worker(
    steps: int, step_count: int, counters: Any, workspace: Any, thread: int, thread_count: int, dtype_pointer: Any
) -> None:
    """Run the steps on one thread. `dtype_pointer` is never read: its element type is that of the dtype tag."""
    dtype_tag = _make_dtype_tag(dtype_pointer)
    for index in range(step_count):
        step = _get_step(steps, index)
        completed_counter = offset_pointer(counters, (index * (thread_count + 1) + thread_count) * COUNTER_STRIDE)
        for owner_offset in range(thread_count):
            owner, completed_count = (thread + owner_offset) % thread_count, 0
            task_counter = offset_pointer(counters, (index * (thread_count + 1) + owner) * COUNTER_STRIDE)
            first, last = owner * step.task_count // thread_count, (owner + 1) * step.task_count // thread_count
            remaining = 0 if owner_offset else last - first
            while True:
                chunk_size = max(remaining // CHUNK_DIVISOR, 1)
                start = first + _fetch_add(task_counter, chunk_size)
                if start >= last:
                    break
                for task in range(start, min(start + chunk_size, last)):
                    _run_task(step, task, dtype_tag, workspace)
                    completed_count += 1
                remaining = 0 if owner_offset else last - start - chunk_size
            if _fetch_add(completed_counter, completed_count) + completed_count == step.task_count:
                break
        spin_count = 0
        while _load_acquire(completed_counter) < step.task_count:
            spin_count += 1
            if spin_count > SPINS_BEFORE_YIELD:  # an unfinished thread may need this core
                _yield_core()


def get_worker_signature(dtype_tag: Any) -> Any:
    """Return the Numba signature of `run_worker`."""
    counters, floats, dtype_pointer = map(types.CPointer, (types.int64, types.float32, typeof(dtype_tag)))
    return types.void(types.int64, types.int64, counters, floats, types.int64, types.int64, dtype_pointer)


@cache
def load_worker(dtype: np.dtype[Any]) -> Any:
    """The worker is called by address: inside the parallel loop, Numba would optimize it four more times."""
    background.wait_for_compilation(dtype)
    worker = compile_callback(run_worker, get_worker_signature(dtype.type(0)))
    background.mark_compiled(dtype)
    return worker


def _launch_workers(worker: int, steps: Any, counters: Any, workspaces: Any) -> None:
    for thread in prange(len(workspaces)):
        workspace = workspaces[thread].ctypes.data
        _call_address(
            worker, steps.ctypes.data, len(steps), counters.ctypes.data, workspace, thread, len(workspaces), 0
        )


_launch_on_threads = jit_kernel(_launch_workers, parallel=True)


def run_program(steps: Any, counters: Any, workspaces: Any, dtype_tag: Any) -> None:
    """`counters` is [steps, threads + 1, COUNTER_STRIDE], zeroed: tasks claimed per range, then tasks completed."""
    _launch_on_threads(load_worker(dtype_tag.dtype).address, steps, counters, workspaces)
