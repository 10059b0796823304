"""The `runtime` group: resolves each `auto` for this machine and loads the back end."""

import os
import platform
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from specpipe_kernels import Backend, UnsupportedError, load_backend

from .cgroups import get_cpu_quota, get_memory_headroom
from .disk_cache import count_mapped_bytes
from .errors import UserError
from .runtime_settings import RuntimeSettings

_DEFAULT_THREAD_COUNT = torch.get_num_threads()  # the physical cores, or OMP_NUM_THREADS
PREFILL_CHUNK_SIZES = {"cpu": 192, "cuda": 1024}  # rows per pass: enough to make the matmuls compute-bound


class MemoryBudget(NamedTuple):
    """The device memory that is available for caches and buffers."""

    device: torch.device
    dtype: torch.dtype
    free_bytes: int

    @staticmethod
    def from_backend(backend: Backend) -> "MemoryBudget":
        return MemoryBudget(backend.device, backend.model.dtype, get_free_memory(backend.device))

    @property
    def prefill_chunk_size(self) -> int:
        return PREFILL_CHUNK_SIZES[self.device.type]


class Runtime(RuntimeSettings):
    @property
    def may_use_any_gpu(self) -> bool:
        return self.device in ("auto", "cuda") and self.backend != "numba" and torch.cuda.is_available()

    def resolve_auto_settings(self, stored_dtype: str) -> tuple[torch.device, str, str]:
        """Return the device, the back end's name and the dtype's name."""
        device = self._resolve_device()
        name: str = self.backend
        if name == "auto":
            name = "numba" if device.type == "cpu" else "triton"
        if name == "triton" and not find_spec("triton"):
            raise UserError("runtime.backend=triton needs the triton package; install it, or use runtime.backend=torch")
        return device, name, stored_dtype if self.dtype == "auto" else self.dtype

    def count_threads(self) -> int:
        thread_count = int(min(_DEFAULT_THREAD_COUNT, get_cpu_quota())) if self.threads == "auto" else self.threads
        return min(thread_count, os.cpu_count() or 1)

    def start_compilation(self, stored_dtype: str) -> None:
        """At the first start, a second core compiles the forward pass while this one downloads and packs weights."""
        _, name, dtype = self.resolve_auto_settings(stored_dtype)
        if name == "numba" and self.count_threads() > 1:
            from specpipe_kernels.numba_ops.precompile import start_precompilation

            start_precompilation(getattr(torch, dtype))

    def load_backend(self, stored_dtype: str) -> Backend:
        (device, name, dtype), thread_count = self.resolve_auto_settings(stored_dtype), self.count_threads()
        torch.set_num_threads(thread_count)
        try:
            return load_backend(name, device, getattr(torch, dtype), thread_count)
        except UnsupportedError as error:
            raise UserError(f"runtime.backend={name} with device {device} and dtype {dtype}: {error}") from None

    def _resolve_device(self) -> torch.device:
        if self.device == "auto":
            return torch.device("cuda" if self.may_use_any_gpu else "cpu")
        device = torch.device(self.device)
        if device.type == "cuda":
            if (device.index or 0) >= torch.cuda.device_count():
                raise UserError(f"runtime.device={device}: torch sees {torch.cuda.device_count()} CUDA devices")
            if device.index is not None:
                torch.cuda.set_device(device.index)  # Triton launches on the current device
        return device


def get_free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return max(int(min(psutil.virtual_memory().available, get_memory_headroom())) - count_mapped_bytes(), 0)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def format_gigabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.2f} GB"


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    cpu_info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in cpu_info:
        return platform.processor() or platform.machine()
    return f"{cpu_info['model name']} (family {cpu_info.get('cpu family')}, model {cpu_info.get('model')})"
