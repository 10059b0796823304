"""Contention with other processes: detects load on this process's cores, and reserves a GPU."""

import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import psutil
import torch

MIN_SAMPLE_SECONDS = 0.25  # the OS reports CPU time in 10 ms ticks
CONTENTION_CORES, CONTENTION_FRACTION = 0.3, 0.02  # threshold: this many cores plus this fraction of the affinity set


class CpuContentionMonitor:
    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        self._sample_time, self._other_cpu_seconds, self._is_contended = (
            time.monotonic(),
            self._read_other_cpu_seconds(),
            False,
        )

    def _read_other_cpu_seconds(self) -> float:
        cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        return sum(times.user + times.nice + times.system for times in cores) - time.process_time()

    def detect_contention(self) -> bool:
        """Return whether other processes' CPU load exceeded the threshold since the previous sample."""
        if (elapsed := time.monotonic() - self._sample_time) >= MIN_SAMPLE_SECONDS:
            previous_seconds, self._sample_time, self._other_cpu_seconds = (
                self._other_cpu_seconds,
                self._sample_time + elapsed,
                self._read_other_cpu_seconds(),
            )
            self._is_contended = (
                self._other_cpu_seconds - previous_seconds
            ) / elapsed > CONTENTION_CORES + CONTENTION_FRACTION * len(self._cores)
        return self._is_contended


@contextmanager
def reserve_gpu(group: str) -> Iterator[None]:
    """Wait for a visible GPU that no other job of the group holds, and make it the current device."""
    for index in cycle(range(torch.cuda.device_count())):
        name = hashlib.sha256(f"{group} {torch.cuda.get_device_properties(index).uuid}".encode()).hexdigest()[:16]
        with Path(tempfile.gettempdir(), f"specpipe-{name}.lock").open("a") as lock:
            is_free = False
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = True
            if is_free:
                torch.cuda.set_device(index)
                yield
                return
        time.sleep(0.05)
