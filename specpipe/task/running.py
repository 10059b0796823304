"""Runs a job's task, as a single run or in a sweep, which shares the loaded model and continues after a failure."""

import gc
import logging
import math
import re
import shlex
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ..config.job import Job, ModelLoader
from ..config.origin import Origin
from ..config.parts import build_part
from ..core.directory_lock import lock_directory
from ..core.errors import MissingDrafterError, UserError
from ..core.files import read_json, write_json
from ..core.runtime import format_gigabytes, get_free_memory
from ..output import ERROR_FILE_NAME, SWEEP_FILE_NAME
from ..output.objectives import OBJECTIVES
from ..output.stored_config import restore_settings
from ..tree.cost import pin_cost_curves
from .base import Task
from .contention import reserve_gpu

log = logging.getLogger(__name__)

COST_CURVES_DIRECTORY_NAME = "cost_curves"

_model_cache: dict[str, ModelLoader] = {}  # this process's last model, keyed by the settings that it depends on


def run_single_job(composed: dict[str, Any], origin: Origin) -> float | None:
    job = Job(composed, origin=origin)
    return _run_task(build_part("task", job.config.task, Task), job, Path(job.config.output_dir).expanduser())


def _run_task(task: Task, job: Job, directory: Path) -> float | None:
    with lock_directory(directory) if task.locks_output_dir else nullcontext(), convert_out_of_memory(job):
        return task.run(job, directory)


@contextmanager
def convert_out_of_memory(job: Job) -> Iterator[None]:
    """Convert an out-of-memory error to a `UserError`. Another process can take memory after the plan is made."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        allocation = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        device = job.memory_budget.device
        request_detail = f" at a request for {allocation[1]}" if allocation else ""
        plan, weights = (
            job.plan,
            job.model_loader.weight_bytes,
        )
        raise UserError(
            f"{device} ran out of memory{request_detail}, with {format_gigabytes(get_free_memory(device))} free. "
            f"The weights take {format_gigabytes(weights)}, "
            f"and {job.memory_planner.format_usage(plan)}; "
            "lower cache.max_length, runtime.max_batch or tree.max_nodes, or set runtime.weights=int8"
        ) from None


def run_sweep_job(compose_config: Callable[[], dict[str, Any]], origin: Origin, directory: Path) -> float:
    """Return the value for a sweeper. Exceptions go to the error file, since in Hydra they would retain the model."""
    assert origin.sweep_directory is not None
    log.info("job %s: %.300s", directory.name, shlex.join(origin.arguments))
    (directory / ERROR_FILE_NAME).unlink(missing_ok=True)
    objective = OBJECTIVES.get(read_json(origin.sweep_directory / SWEEP_FILE_NAME).get("objective") or "")
    worst_value = math.inf if objective and objective.direction == "minimize" else 0.0
    try:
        composed = restore_settings(compose_config(), directory, origin)
        if objective and "objective" in composed["task"]:
            composed["task"]["objective"] = objective.name
        with pin_cost_curves(origin.sweep_directory / COST_CURVES_DIRECTORY_NAME):
            value = _run_with_shared_model(composed, origin, directory)
        if objective and (path := directory / "metrics.json").exists() and "objectives" in (metrics := read_json(path)):
            value = objective.get_value(metrics)
        return value or worst_value
    except BrokenPipeError:
        raise
    except Exception as error:
        is_expected = isinstance(error, UserError | OSError | MemoryError)
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        details, is_skipped = None if is_expected else traceback.format_exc(), isinstance(error, MissingDrafterError)
        log.error("%s: %s", "skipped" if is_skipped else "error", details or message)
        failure = {"format_version": 1, "arguments": origin.arguments, "error": message, "traceback": details}
        write_json(directory / ERROR_FILE_NAME, failure | {"skipped": is_skipped})
        return worst_value


def _run_with_shared_model(composed: dict[str, Any], origin: Origin, directory: Path) -> float | None:
    assert origin.sweep_directory is not None
    job = Job(composed, read_json(origin.sweep_directory / SWEEP_FILE_NAME)["seed"], origin)
    task, runtime = build_part("task", job.config.task, Task), job.config.runtime
    key = repr((origin.sweep_directory, job.config.model, runtime.model_dump(exclude={"max_batch"})))
    job.model_loader = _model_cache.get(key, job.model_loader)
    unload_model()
    needs_gpu_lock = origin.is_parallel and runtime.may_use_any_gpu
    with reserve_gpu(str(origin.sweep_directory)) if needs_gpu_lock else nullcontext():
        try:
            return _run_task(task, job, directory)
        finally:
            if needs_gpu_lock:  # the next job on this GPU may run in another process
                del job, task
                unload_model()
            else:
                _model_cache[key] = job.model_loader


def unload_model() -> None:
    """Release the cached model and its device memory."""
    _model_cache.clear()
    gc.collect()
    torch.cuda.empty_cache()
