"""Kernel launches: specialisation, parallel compilation and programmatic dependent launch (PDL).

With PDL a kernel may start while its predecessor still runs. Two rules keep that safe:

- A program calls `wait_for_predecessor` before it writes anything, or reads what the predecessor may write.
- `release_successor` comes after that wait. So when a kernel starts, every kernel but its predecessor has completed.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import triton
import triton.language as tl

is_precompiling = ContextVar("is_precompiling", default=False)
MAX_COMPILE_THREADS = 16
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Kernel:
    """Compiled once for all integers, and for any alignment of its tensors, unless their names end in `_ptr`.

    Those are the large ones, whose alignment lets Triton load them in vectors. No product is fused with a sum: the
    compiler's choice could differ between two kernels that have to give the same bits.
    """

    use_pdl = False

    def __init__(self, function: Callable[..., None]) -> None:
        arguments = inspect.signature(function).parameters.values()
        free = [it.name for it in arguments if it.annotation in (tl.int32, tl.tensor) and not it.name.endswith("_ptr")]
        self._function = triton.jit(function, do_not_specialize=free)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        options = {"warmup": is_precompiling.get(), "launch_pdl": self.use_pdl, "enable_fp_fusion": False}
        return partial(self._function.run, grid=grid, **options)


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """Launches in this context do not run. Their kernels compile on a thread pool, and are ready when it exits."""
    thread_count = min(len(os.sched_getaffinity(0)), MAX_COMPILE_THREADS)
    token = is_precompiling.set(True)
    try:
        with ThreadPoolExecutor(thread_count) as executor, triton.AsyncCompileMode(executor):
            yield
    finally:
        is_precompiling.reset(token)


@triton.constexpr_function
def targets_sm90() -> bool:
    """Whether the kernel is compiled for compute capability 9.0 or later."""
    return not IS_INTERPRETED.value and tl.target_info.cuda_capability_geq(9)


@triton.jit
def wait_for_predecessor() -> None:
    if targets_sm90():
        tl.extra.cuda.gdc_wait()


@triton.jit
def release_successor() -> None:
    if targets_sm90():
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointers: tl.tensor, BYTE_COUNT: tl.constexpr) -> None:
    """It may precede the wait. `pointers` and BYTE_COUNT are multiples of 16 bytes."""
    if targets_sm90():
        sizes = tl.full(pointers.shape, BYTE_COUNT, tl.int32)
        instructions: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instructions, "=r,l,r", [pointers, sizes], tl.int32, is_pure=False, pack=1)


@triton.jit
def begin_kernel() -> None:
    """The first statement of a short kernel, which has no work to overlap with its predecessor."""
    wait_for_predecessor()
    release_successor()


@Kernel
def timestamp_kernel(timestamps: tl.tensor, index: tl.int32) -> None:
    begin_kernel()
    tl.store(timestamps + index, tl.extra.cuda.globaltimer())
