"""The measured time of a target pass on this machine, by row count and context length."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator

from specpipe_kernels.memory import get_cache_directory

from ..cache import Contiguous
from ..core.errors import UserError, convert_validation_errors
from ..core.files import read_json, write_json
from ..core.model_spec import KVCacheSpec, ModelSpec
from ..core.runtime import MemoryBudget, get_device_name
from ..core.schema import Positive, Schema
from ..model.decoder import Decoder
from ..model.weights import Model

log = logging.getLogger(__name__)

# Dense at low counts, where register tile sizes cause steps in the curve.
ROW_COUNTS = (*range(1, 15), 16, 18, 20, 24, 25, 32, 36, 48, 64, 96, 128, 192, 256, 512)
MAX_MEASURED_COST = 3.0  # relative to one row; beyond it the curve is extrapolated linearly
LONG_CONTEXT, CONTEXT_ROWS = 512, 6
SPEED_TOLERANCE = 1.2  # a stored curve is used unchanged while a one-row pass is within this ratio of its first point
REMEASURE_SPEEDUP = 1.75  # it is replaced if that pass is this much faster
MAX_PROBE_PASSES = 8
MIN_PROBED_SECONDS = 2e-3  # a faster pass is mostly call overhead, and its timing mostly noise
REPEAT_COUNT = 3  # on a GPU, the third run of a pass is the first that only replays its graph

_pinned_directory: ContextVar[Path | None] = ContextVar("pinned_directory", default=None)


class CostCurve(Schema):
    format_version: Literal[1] = 1
    rows: list[Positive]
    seconds: list[Annotated[float, Field(gt=0)]]  # of a pass over that many rows with no context
    lane_position_seconds: Annotated[float, Field(ge=0)] = 0.0  # per slot, to read one cached position
    row_position_seconds: Annotated[float, Field(ge=0)] = 0.0  # for one more row to attend to it

    @model_validator(mode="after")
    def _validate_points(self) -> Self:
        if len(self.rows) < 2 or len(self.rows) != len(self.seconds) or any(a >= b for a, b in pairwise(self.rows)):
            raise ValueError("rows should be two or more increasing counts, each with an entry in seconds")
        return self

    @property
    def slope(self) -> float:
        """Seconds per row beyond the last point."""
        middle = (len(self.rows) - 1) // 2
        return max(self.seconds[-1] - self.seconds[middle], 0) / (self.rows[-1] - self.rows[middle])

    def interpolate_seconds(self, max_rows: int) -> NDArray[Any]:
        """Return seconds indexed by row count, from 0 to `max_rows`."""
        rows = np.arange(max_rows + 1)
        return np.asarray(np.interp(rows, self.rows, self.seconds) + self.slope * (rows - self.rows[-1]).clip(0))

    def count_memory_bound_rows(self, factor: float) -> int:
        """Return the largest row count whose time is within `factor` of one row's."""
        seconds = self.interpolate_seconds(self.rows[-1])
        return int(np.flatnonzero(seconds <= factor * seconds[1])[-1])

    def compute_context_seconds(self, row_counts: NDArray[Any], slot_count: int, context_length: int) -> NDArray[Any]:
        """Return the attention time for `context_length` cached positions in total, over all slots."""
        return context_length * (self.lane_position_seconds + self.row_position_seconds * (row_counts / slot_count - 1))


def read_curve(path: Path) -> CostCurve:
    with convert_validation_errors():
        return CostCurve.model_validate(read_json(path))


@contextmanager
def pin_cost_curves(directory: Path) -> Iterator[None]:
    """Keep the first curve of each model and runtime in `directory`, and use it unchanged from then on."""
    token = _pinned_directory.set(directory)
    try:
        yield
    finally:
        _pinned_directory.reset(token)


def get_machine_curve(model: Model) -> CostCurve:
    backend = model.backend
    identity = (
        model.spec,
        backend.name,
        backend.build,
        backend.threads,
        backend.model.dtype,
        model.weight_dtype,
        get_device_name(backend.device),
    )
    name = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"
    if (directory := _pinned_directory.get()) is None:
        return _get_current_curve(model, name)
    from filelock import FileLock  # its import would slow the start of a single run

    directory.mkdir(exist_ok=True)
    with FileLock(directory / f".{name}.lock"):
        if not (directory / name).exists():
            write_json(directory / name, _get_current_curve(model, name).model_dump())
        return read_curve(directory / name)


def _get_current_curve(model: Model, file_name: str) -> CostCurve:
    """Measure the curve once, and rescale it at later starts: with slower memory, more rows are memory-bound."""
    path = get_cache_directory() / "cost" / file_name
    with suppress(UserError):
        if curve := _adapt_curve(read_curve(path), model):
            return curve
    _create_pass_timer(model, 1, 1)(1, 0)  # any compilation comes first, with its own progress messages
    log.info("measuring the cost curve on this machine, once for this model")
    curve = measure_curve(model)
    with suppress(OSError):  # a read-only cache only means measuring again
        write_json(path, curve.model_dump())
    return curve


def _adapt_curve(curve: CostCurve, model: Model) -> CostCurve | None:
    """Return `curve` at the machine's current speed, or None if it was measured under load, which distorts it."""
    stored, row_counts = np.array(curve.seconds), np.array(curve.rows)
    if stored[0] < MIN_PROBED_SECONDS:
        return curve
    time_pass, baseline_seconds = _create_pass_timer(model, curve.rows[-1], 1), math.inf
    for _ in range(MAX_PROBE_PASSES):  # the first passes of a process are slow: page faults, idle threads
        if (baseline_seconds := min(baseline_seconds, time_pass(1, 0))) < SPEED_TOLERANCE * stored[0]:
            break
    if baseline_seconds * REMEASURE_SPEEDUP < stored[0]:
        return None
    if 1 / SPEED_TOLERANCE < (slowdown := baseline_seconds / stored[0]) < SPEED_TOLERANCE:
        return curve
    # Roofline: one row is memory-bound and the last point is compute-bound, and the two speeds drift separately.
    compute_slowdown = min(time_pass(curve.rows[-1], 0) for _ in range(REPEAT_COUNT)) / stored[-1]
    seconds = stored * np.clip(compute_slowdown, min(slowdown, 1), max(slowdown, 1))
    if slowdown > 1:
        seconds = np.maximum(seconds, baseline_seconds)
    else:
        seconds = np.minimum(seconds, np.maximum(stored * slowdown, seconds[-1] * row_counts / row_counts[-1]))
    return curve.model_copy(update={"seconds": seconds.tolist()})


def _create_pass_timer(model: Model, max_rows: int, positions: int) -> Callable[[int, int], float]:
    """Return a function that times a pass by row count and context length, up to `positions`."""
    backend = model.backend
    cache = (
        Contiguous(positions).plan_cache(model.spec, MemoryBudget.from_backend(backend), 1, 1).allocate_cache(backend)
    )
    for tensor in (tensor for group in cache.groups for tensor in group.parts):
        tensor.zero_()  # untouched pages would all map to the zero page, which stays in the CPU cache
    decoder = Decoder(model, cache, max_rows)
    tokens = torch.arange(max_rows, dtype=torch.int32, device=backend.device) % model.spec.vocab_size

    def time_pass(row_count: int, context_length: int) -> float:
        rows = decoder.build_prefill_rows(0, context_length, tokens[:row_count])
        rows.positions.clamp_(max=cache.capacity - 1)
        start = time.perf_counter()
        backend.logits.top_k(decoder.forward(rows).logits, 1).tokens.tolist()
        return time.perf_counter() - start

    return time_pass


def measure_curve(model: Model) -> CostCurve:
    time_pass = _create_pass_timer(
        model, ROW_COUNTS[-1], positions := min(LONG_CONTEXT + CONTEXT_ROWS, model.spec.max_positions)
    )
    baseline_seconds = min(time_pass(1, 0) for _ in range(REPEAT_COUNT))
    counts = []
    for count in ROW_COUNTS:
        counts.append(count)
        if count >= CONTEXT_ROWS and all(
            time_pass(count, 0) > MAX_MEASURED_COST * baseline_seconds for _ in range(REPEAT_COUNT)
        ):
            break
    context = max(positions - CONTEXT_ROWS, 1)
    cases = [(count, 0) for count in counts] + [(1, context), (CONTEXT_ROWS, context)]
    # Whole sweeps are repeated, so that transient load does not distort one part of the curve.
    best: NDArray[Any] = np.min([[time_pass(*case) for case in cases] for _ in range(REPEAT_COUNT)], axis=0)
    seconds = np.minimum.accumulate(best[-3::-1])[::-1]  # more rows never cost less
    one_row_seconds, multi_row_seconds = (best[-2:] - seconds[[0, CONTEXT_ROWS - 1]]).clip(0) / context
    curve = CostCurve(rows=counts, seconds=seconds.tolist(), lane_position_seconds=float(one_row_seconds))
    # This difference can be below the noise, so attention's FLOPs at the matmul rate are a lower bound.
    measured_seconds = float(multi_row_seconds - one_row_seconds) / (CONTEXT_ROWS - 1)
    seconds_per_row = max(measured_seconds, curve.slope * _compute_attention_flop_fraction(model.spec))
    return curve.model_copy(update={"row_position_seconds": seconds_per_row})


def _compute_attention_flop_fraction(spec: ModelSpec) -> float:
    """Return a row's attention FLOPs per context position, as a fraction of its matmul FLOPs."""
    layer_count = sum(isinstance(mixer.state_spec, KVCacheSpec) for mixer in spec.mixers)
    return 2 * layer_count * spec.head_count * spec.head_size / spec.parameter_count
