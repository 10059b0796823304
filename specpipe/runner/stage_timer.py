"""Divides a round's wall-clock time among its stages, without making the host wait for the device."""

import math
import time
from collections import Counter
from itertools import pairwise

import torch
from torch import Tensor

from specpipe_kernels import Backend

DEVICE_STAGES = "draft", "score", "verify", "learn", "commit"


class StageEvents:
    """Timestamps that the device writes. They travel with a round's results, so a replay cannot overwrite them."""

    def __init__(self, backend: Backend) -> None:
        self._ops = backend.model
        self.timestamps = torch.zeros(1 + len(DEVICE_STAGES), dtype=torch.int64, device=backend.device)

    def record_start(self) -> None:
        self._ops.record_time(self.timestamps, 0)

    def record_end(self, stage: str) -> None:
        self._ops.record_time(self.timestamps, 1 + DEVICE_STAGES.index(stage))


class StageTimer:
    def __init__(self) -> None:
        self.restart_timer()

    def restart_timer(self) -> None:
        """A round that was enqueued behind another starts when that one has been collected."""
        self._start = self._resumed = time.perf_counter()
        self._suspended = math.inf
        self._seconds: Counter[str] = Counter()

    def include_time_since(self, start: float) -> None:
        """For the scheduling that preceded the launch."""
        self._start = start

    def add_host_time(self, stage: str, start: float) -> None:
        self._seconds.update({stage: time.perf_counter() - start})

    def add_device_times(self, timestamps: Tensor) -> None:
        durations = ((end - start) / 1e9 for start, end in pairwise(timestamps.tolist()))
        self._seconds.update(dict(zip(DEVICE_STAGES, durations, strict=True)))

    def suspend_timer(self) -> None:
        """The engine returns to its caller while the device works."""
        self._suspended = time.perf_counter()

    def resume_timer(self) -> None:
        self._resumed = time.perf_counter()

    def stop_timer(self) -> dict[str, float]:
        """The stages add up to the time since the start, less the time for which the caller left the device idle."""
        staged = sum(self._seconds.values())
        idle = max(self._resumed - max(self._suspended, self._start + staged), 0.0)
        return {**self._seconds, "emit": max(time.perf_counter() - self._start - idle - staged, 0.0)}
