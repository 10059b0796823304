"""Compiles kernels in a subprocess at the first start: Numba compiles on one thread of a process.

The subprocess compiles the forward pass. Then both processes take further tasks from one queue, a pipe that holds a
byte for each task's index. Results come back through the kernel cache. If the subprocess fails, each kernel is
compiled here at its first use.
"""

import atexit
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from .target import PROGRESS, get_kernel_directory

# The subprocess only compiles, so it skips the interpreter's teardown and its garbage collection.
SUBPROCESS_SCRIPT = """
import gc, os, sys
gc.disable()
sys.path[:] = sys.argv[2:]
from specpipe_kernels.numba_ops import precompile
precompile.compile_in_subprocess(sys.argv[1])
os._exit(0)
"""

CompileTask = Callable[[], object]


class _Compilation(NamedTuple):
    process: subprocess.Popen[bytes]
    queue: BinaryIO
    tasks: Sequence[CompileTask]


_compilations: dict[np.dtype, _Compilation] = {}


def _get_marker_path(dtype: np.dtype) -> Path:
    return get_kernel_directory() / f"forward-{dtype.name}.compiled"


def mark_compiled(dtype: np.dtype) -> None:
    with suppress(OSError):
        _get_marker_path(dtype).touch()


def start_compilation(dtype: np.dtype, make_tasks: Callable[[], Sequence[CompileTask]]) -> None:
    """`dtype` is the kernels' weight type. The subprocess must build the same list as `make_tasks`."""
    with suppress(OSError):
        if dtype in _compilations or _get_marker_path(dtype).exists():
            return
        get_kernel_directory().mkdir(parents=True, exist_ok=True)
        if not os.access(get_kernel_directory(), os.W_OK):
            return
        tasks, (read_descriptor, write_descriptor) = make_tasks(), os.pipe()
        os.write(write_descriptor, bytes(range(len(tasks))))
        os.close(write_descriptor)
        queue = os.fdopen(read_descriptor, "rb", buffering=0)
        command, null = [sys.executable, "-c", SUBPROCESS_SCRIPT, dtype.name, *map(str, sys.path)], subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=queue, stdout=null, stderr=null)
        _compilations[dtype] = _Compilation(process, queue, tasks)


@atexit.register
def _stop_compilations() -> None:
    for process, queue, _ in _compilations.values():
        process.kill()
        process.wait()
        queue.close()


def run_queued_tasks(queue: BinaryIO, tasks: Sequence[CompileTask]) -> None:
    """`queue` must be unbuffered, so that a read takes one index."""
    while index := queue.read(1):
        tasks[index[0]]()


def _is_compiling() -> bool:
    return any(compilation.process.poll() is None for compilation in _compilations.values())


def log_compilation() -> None:
    if _is_compiling():
        PROGRESS.log_topic("linear")


@contextmanager
def reserve_compiler_core() -> Iterator[None]:
    """While a subprocess compiles, torch gets one thread less: the others would spin waiting for a preempted one."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(thread_count - _is_compiling(), 1))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def wait_for_compilation(dtype: np.dtype) -> None:
    if dtype in _compilations:
        process, queue, tasks = _compilations[dtype]
        run_queued_tasks(queue, tasks)
        process.wait()
