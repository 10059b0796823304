"""The CPU's roofline: memory bandwidth, and multiply-accumulate throughput on operands in the L1 cache."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
import torch

from specpipe.model.weights import Model
from specpipe_kernels.memory import Arena
from specpipe_kernels.numba_ops.model import DTYPE_TAGS
from specpipe_kernels.numba_ops.simd import as_pointer
from specpipe_kernels.numba_ops.tile import BLOCK, PANEL, TILE_ROWS, multiply_weight_tile

STREAMS = 1, 2, 4, 8  # concurrent read streams per thread; the best count depends on the CPU
LINE = 16  # int32 values per cache line
DEPTH, TILES = 2 * BLOCK, 100_000


@numba.njit(parallel=True)
def _read_streams(data, totals):
    """data is [threads, streams, lines * LINE]. One value of a line fetches all of it."""
    for thread in numba.prange(len(data)):
        total = 0
        for offset in range(0, data.shape[2], LINE):
            for stream in range(data.shape[1]):
                total += data[thread, stream, offset]
        totals[thread] = total


@numba.njit(parallel=True)
def _multiply_tiles(memory, kind):
    for thread in numba.prange(len(memory)):
        x, out = (
            as_pointer(memory[thread, 0].ctypes.data, np.float32),
            as_pointer(memory[thread, 1].ctypes.data, np.float32),
        )
        panel = as_pointer(memory[thread, 2].ctypes.data, kind)
        for _ in range(TILES):
            multiply_weight_tile(TILE_ROWS, x, panel, DEPTH, out, panel, 0, False, False)


def _measure_min_seconds(run: Callable[[], None]) -> float:
    return min(timeit.repeat(run, number=1, repeat=3))


class Roofline(NamedTuple):
    """Upper bounds, in tokens per second."""

    decode: float  # autoregressive
    prompt: float


def measure_roofline(model: Model, batch: int, context: int) -> Roofline:
    """A pass takes at least the longer of its memory time (weights and KV cache) and its compute time."""
    spec, threads, dtype = model.spec, model.backend.threads, model.backend.model.dtype
    data, totals = Arena().allocate((threads, 1 << 26), torch.int32).fill_(1).numpy(), np.zeros(threads, np.int64)
    bandwidth = data.nbytes / min(
        _measure_min_seconds(lambda n=n: _read_streams(data.reshape(threads, n, -1), totals)) for n in STREAMS
    )
    memory = Arena().allocate((threads, 3, DEPTH * PANEL), torch.float32).numpy()
    macs_per_second = (
        threads
        * TILES
        * TILE_ROWS
        * DEPTH
        * PANEL
        / _measure_min_seconds(lambda: _multiply_tiles(memory, DTYPE_TAGS[dtype]))
    )

    embedding_size, values_per_position = spec.vocab_size * spec.hidden_size, 2 * spec.layer_count * spec.head_size
    weights = spec.parameter_count - embedding_size * (not spec.tied_embeddings)
    bytes_per_weight = model.lm_head.data.nbytes / (model.lm_head.outputs * model.lm_head.inputs)
    bytes_read = (
        weights * bytes_per_weight + batch * context * values_per_position * spec.kv_head_count * dtype.itemsize
    )
    attention_macs = context * values_per_position * spec.head_count
    step_seconds = max(bytes_read / bandwidth, batch * (weights + attention_macs) / macs_per_second)
    return Roofline(batch / step_seconds, macs_per_second / (weights - embedding_size + attention_macs / 2))
