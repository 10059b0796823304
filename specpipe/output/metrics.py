"""The contents of metrics.json, computed only from results so that a resumed run is counted in full."""

import platform
import resource
import sys
from collections import Counter
from collections.abc import Collection
from importlib import metadata
from itertools import pairwise, zip_longest
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..api.pipeline import Pipeline
from ..config.job import Job
from ..core.request import Result
from ..core.runtime import get_device_name
from .objectives import OBJECTIVES, get_latency_seconds, get_tpot_seconds, get_ttft_seconds

LOOP_NGRAM_SIZE, LOOP_MIN_COUNT = 12, 3
CONTENDED_FRACTION = 0.1  # of decode time; above it, the whole run reports shared_cores
PERCENTILES = 50, 90, 99
LIBRARIES = ("specpipe", "torch", "numba", "triton", "transformers", "hydra-core")


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def format_number(value: float | None, digits: int = 1, unit: str = "") -> str:
    return "n/a" if value is None else f"{value:.{digits}f}{unit}"


def has_repetition_loop(tokens: list[int]) -> bool:
    ngram_counts = Counter(zip(*(tokens[start:] for start in range(LOOP_NGRAM_SIZE)), strict=False))
    return max(ngram_counts.values(), default=0) >= LOOP_MIN_COUNT


def summarise_results(results: Collection[Result]) -> dict[str, Any]:
    started = [result for result in results if result.token_ids]
    generated_count, rounds = sum(len(result.token_ids) for result in started), sum(result.rounds for result in started)
    uncached_count = sum(result.prompt_tokens - result.cached_tokens for result in started)
    stages: dict[str, float] = {}
    for result in started:
        for stage, seconds in result.stage_seconds.items():
            stages[stage] = stages.get(stage, 0.0) + seconds
    prefill_seconds, decode_seconds = sum(result.prefill_seconds for result in started), sum(stages.values())
    drafted, accepted = sum(result.drafted for result in started), sum(result.accepted for result in started)
    contended_seconds = sum(sum(result.stage_seconds.values()) for result in started if result.shared_cores)
    depth_counts = list(map(sum, zip_longest(*(result.accepted_by_depth for result in started), fillvalue=0)))
    return {
        "requests": len(results),
        "generated_tokens": generated_count,
        "cached_tokens": sum(result.cached_tokens for result in started),
        "preemptions": sum(result.preemptions for result in results),
        "rounds": rounds,
        "decode_tokens_per_second": compute_ratio(generated_count - len(started), decode_seconds),
        "prefill_tokens_per_second": compute_ratio(uncached_count, prefill_seconds),
        "tokens_per_second": compute_ratio(generated_count, prefill_seconds + decode_seconds),
        "tokens_per_round": compute_ratio(generated_count - len(started), rounds),
        "drafted_per_round": compute_ratio(drafted, rounds),
        "acceptance_rate": compute_ratio(accepted, drafted),
        "acceptance_by_depth": [count / rounds for count in depth_counts],
        "conditional_acceptance_by_depth": [count / previous for previous, count in pairwise([rounds, *depth_counts])],
        "looping_share": compute_ratio(sum(has_repetition_loop(result.token_ids) for result in started), len(started)),
        "shared_cores": contended_seconds > CONTENDED_FRACTION * decode_seconds,
        "stage_seconds": {"prefill": prefill_seconds} | stages,
        "latency_seconds": _summarise_latencies(started),
        "load": _summarise_load(started),
        "objectives": {name: objective.compute_value(started) for name, objective in OBJECTIVES.items()},
    }


def _summarise_load(results: list[Result]) -> dict[str, float] | None:
    """Each repeat lasts from its first arrival to its last completion."""
    spans: dict[int, tuple[float, float]] = {}
    for result in results:
        if (arrival := result.arrival_seconds) is not None:
            start, end = spans.get(result.repeat, (arrival, arrival))
            spans[result.repeat] = min(start, arrival), max(end, arrival + get_latency_seconds(result))
    if not (duration := sum(end - start for start, end in spans.values())):
        return None
    return {
        "requests_per_second": len(results) / duration,
        "output_tokens_per_second": sum(len(result.token_ids) for result in results) / duration,
        "mean_latency_seconds": fmean(map(get_latency_seconds, results)),
        "mean_queue_seconds": fmean(result.queue_seconds or 0 for result in results),
    }


def _summarise_latencies(results: list[Result]) -> dict[str, Any]:
    return {
        "first_token": _compute_percentiles(list(map(get_ttft_seconds, results))),
        "per_token": _compute_percentiles([tpot for tpot in map(get_tpot_seconds, results) if tpot is not None]),
        "request": _compute_percentiles(list(map(get_latency_seconds, results))),
    }


def _compute_percentiles(values: list[float]) -> dict[str, float | None]:
    percentiles = np.percentile(values, PERCENTILES).tolist() if values else [None] * len(PERCENTILES)
    return {f"p{percent}": value for percent, value in zip(PERCENTILES, percentiles, strict=True)}


def describe_run(job: Job, pipeline: Pipeline) -> dict[str, Any]:
    """Return the effective configuration, with every `auto` resolved."""
    backend, stages = pipeline.model.backend, pipeline.stages
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "model": {"path": job.target.checkpoint.path, "revision": job.target.checkpoint.revision},
        **stages.describe_settings(),
        "backend": backend.name,
        "kernels": backend.build,
        "device": str(backend.device),
        "dtype": str(backend.model.dtype).removeprefix("torch."),
        "threads": backend.threads,
        "max_batch": pipeline.max_batch,
        "context": pipeline.capacity,
        "seed": job.seed,
        "peak_memory_bytes": peak_bytes,
        "peak_device_memory_bytes": torch.cuda.max_memory_allocated() if backend.device.type == "cuda" else None,
        "hardware": {"name": get_device_name(backend.device), "platform": platform.platform()},
        "versions": {"python": platform.python_version()} | {name: _get_version(name) for name in LIBRARIES},
    }


def _get_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
