"""The processor that kernels are generated for, and the decorators that compile them."""

import hashlib
import logging
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.core import event
from numba.core.ccallback import CFunc
from numba.core.codegen import get_host_cpu_features

from ..memory import get_cache_directory
from .kernel_cache import make_cache_factory
from .linking import LinkOnlyCompiler


class Target(NamedTuple):
    name: str
    lanes: int  # float32 values in a vector; two of Arm's registers make one
    tile_rows: int  # rows whose accumulators fit in registers, at two vectors per row
    bf16_dot: bool = False
    converts_float16: bool = True
    int16_dot: str = ""  # the intrinsic that multiplies int16 values and adds each pair, if there is one
    byte_dot: str = ""  # the intrinsic that accumulates four int8 products into a 32-bit word
    packs_12_bit: bool = False  # whether bfloat16 weights are stored as packed 12-bit
    non_temporal_prefetch: bool = False  # whether it is as fast as a normal prefetch and bypasses the L3 cache


def select_target(machine: str, features: str) -> Target:
    flags = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if machine.lower() in ("aarch64", "arm64"):
        return Target("neon", 8, 6, byte_dot="llvm.aarch64.neon.sdot.v4i32.v16i8" * ("dotprod" in flags))
    if "avx512f" in flags:
        pair_dot = "llvm.x86.avx512.pmaddw.d.512" * ("avx512bw" in flags)
        byte_dot, bf16 = "llvm.x86.avx512.vpdpbusd.512" * ("avx512vnni" in flags), "avx512bf16" in flags
        name, is_amd = "avx512_bf16" if bf16 else "avx512", "sse4a" in flags
        return Target(
            name, 16, 12, bf16, int16_dot=pair_dot, byte_dot=byte_dot, packs_12_bit=True, non_temporal_prefetch=is_amd
        )
    if "avx2" in flags:
        byte_dot = "llvm.x86.avx512.vpdpbusd.256" * ("avxvnni" in flags)
        return Target("avx2", 8, 6, False, "f16c" in flags, "llvm.x86.avx2.pmadd.wd", byte_dot)
    return Target("generic", 4, 6, converts_float16=False)


_config: Any = numba.config
CPU_FEATURES: str = get_host_cpu_features() if _config.CPU_FEATURES is None else _config.CPU_FEATURES
TARGET = select_target(platform.machine(), CPU_FEATURES)

# Numba checks only a kernel's own file for changes, so the directory is named after all the sources.
_paths = (path for path in sorted(Path(__file__).parents[1].rglob("*.py")) if path.parent.name != "triton_ops")
_sources = b"".join(path.read_bytes() for path in _paths)
BUILD = f"{TARGET.name}-{hashlib.sha256(_sources).hexdigest()[:12]}"
DIRECTORY = Path(_config.CACHE_DIR or get_cache_directory() / "kernels")


class _ProgressLogger(event.Listener):
    """Logs each topic's compilation once. Numba sends no event for a kernel that it loads from the disk cache."""

    topics = {
        "linear": "the forward pass",
        "logits": "token sampling",
        "tree": "draft trees",
        "recall": "the recall drafter",
        "calibration": "draft calibration",
    }

    def on_start(self, compile_event: Any) -> None:
        package, _, module = compile_event.data["dispatcher"].py_func.__module__.rpartition(".")
        if package == __package__:
            self.log_topic(module)

    def log_topic(self, module: str) -> None:
        if module in self.topics:
            logging.getLogger(__name__).info("compiling %s, once for this processor", self.topics.pop(module))

    def on_end(self, _compile_event: Any) -> None:
        pass


PROGRESS = _ProgressLogger()
event.register("numba:compile", PROGRESS)


def get_kernel_directory() -> Path:
    toolchain = repr((numba.__version__, sys.implementation.cache_tag, _config.CPU_NAME, CPU_FEATURES))
    return DIRECTORY / f"{BUILD}-{hashlib.sha256(toolchain.encode()).hexdigest()[:8]}"


_make_cache = make_cache_factory(get_kernel_directory)


def jit_kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile a function that Python calls, and cache the result on disk."""
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", parallel=parallel, no_cfunc_wrapper=True)(function)
    dispatcher._cache = _make_cache(function)
    return dispatcher


def compile_callback(function: Callable[..., Any], signature: Any) -> Any:
    """Like `jit_kernel`, for a function that is called by address."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = _make_cache(function)
    compiled.compile()
    return compiled


def jit_helper(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call. It must not allocate: reference counting is disabled."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", pipeline_class=LinkOnlyCompiler, **options)(function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Inline a helper with a large call tree: Numba optimizes a function again in each transitive caller."""
    return jit_helper(function, inline="always")
