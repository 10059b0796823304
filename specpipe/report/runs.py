"""Reads the runs under a directory."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..core.files import read_json
from ..core.request import Result
from ..output import ERROR_FILE_NAME, TRACE_FILE_NAME
from ..output.comparison import compare_with_baseline
from ..output.directory import get_baseline_key, get_request_rate
from ..output.jackknife import Estimate, estimate_speeds
from ..output.metrics import summarise_results
from ..output.results import ResultKey, read_results
from .agreement import DTYPES_BY_PRECISION, Agreement, Outputs, Precision, compute_agreement
from .spec_bench import compute_subtask_speedups
from .workloads import get_control_key, get_workload_key

LOOPING_NOTE_FRACTION = 0.1  # of outputs; at or above it, the run gets a note
MIN_REPLAY_TOKENS = 16  # shorter answers can be equal by chance
FIRST_VERSION_WITH_PASSES = 4


@dataclass
class Run:
    name: str  # its directory, relative to the report's
    arguments: list[str] | None  # directories before version 3 have none
    settings: dict[str, str]  # after `read_runs`: only those in which runs differ
    metrics: dict[str, Any] = field(default_factory=dict)  # as in metrics.json; empty if it has no results
    traces: list[Result] = field(default_factory=list)
    speeds: dict[str, Estimate] = field(default_factory=dict)  # by objective
    baseline_speeds: dict[str, Estimate] = field(default_factory=dict)
    subtask_speedups: dict[str | None, float] = field(default_factory=dict)
    objective_name: str | None = None
    request_rate: float | None = None
    workload_key: str = ""
    control_key: str = ""
    baseline_key: str = ""
    output_hashes: dict[ResultKey, int] = field(default_factory=dict)  # a hash of each request's tokens
    replayed_keys: set[ResultKey] = field(default_factory=set)  # of the results that `metrics` exclude
    precision: Precision | None = None
    model_outputs: Outputs = field(default_factory=dict)  # the baseline's, or those of a lossless run
    agreement: Agreement | None = None  # with the workload's most precise run, if this one differs in precision
    missing_count: int = 0  # requests without a result
    error: str | None = None
    is_skipped: bool = False  # `error` is then the reason

    @property
    def label(self) -> str:
        return format_settings(self.settings) or self.metrics.get("mode", self.name)

    @property
    def command(self) -> str | None:
        return None if self.arguments is None else shlex.join(["specpipe", *self.arguments])

    @property
    def is_lossy(self) -> bool:
        return bool(self.metrics.get("lossy"))

    @property
    def identical_summary(self) -> str:
        return f"{self.metrics['identical']}/{self.metrics['requests']}" if "identical" in self.metrics else "n/a"

    @property
    def notes(self) -> list[str]:
        metrics, looping_fraction = self.metrics, self.metrics.get("looping_share") or 0
        notes = {
            f"{'skipped' if self.is_skipped else 'failed'}: {self.error}": self.error,
            f"{self.missing_count} requests missing": self.missing_count,
            "lossy": self.is_lossy,
            "outputs differ": metrics.get("identical", 0) < metrics.get("requests", 0) * ("identical" in metrics),
            str(self.agreement): self.agreement,
            f"{len(self.replayed_keys)} repeated answers excluded": self.replayed_keys,
            "shared cores": metrics.get("shared_cores"),
            f"{looping_fraction:.0%} loop": looping_fraction >= LOOPING_NOTE_FRACTION,
        }
        return [note for note, applies in notes.items() if applies]


def format_settings(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def read_runs(directory: Path) -> list[Run]:
    """Return the runs in the order of their job numbers."""
    paths = {path.parent for name in ("results.jsonl", ERROR_FILE_NAME) for path in directory.rglob(name)}
    sorted_paths = sorted(paths, key=lambda path: [part.zfill(9) for part in path.parts])
    runs = [run for path in sorted_paths for run in _read_directory(path, str(path.relative_to(directory)))]
    if not runs:
        raise UserError(f"no results are under {directory}; give output_dir= the directory of a run or a sweep")
    _keep_differing_settings(runs)
    _count_identical_outputs(runs)
    _compare_precisions(runs)
    return runs


def _read_directory(path: Path, name: str) -> Iterator[Run]:
    """Yield the run in `path`, and a second one for a job that was rejected because `path` contains another run."""
    run = None
    try:
        if (path / "results.jsonl").exists():
            yield (run := _read_run(path, name))
        failure = read_json(path / ERROR_FILE_NAME) if (path / ERROR_FILE_NAME).exists() else None
    except UserError as error:
        failure = {"arguments": [], "error": str(error)}
    if failure and run and failure["arguments"] == run.arguments:
        run.error = failure["error"]
    elif failure:
        arguments, is_skipped = failure["arguments"], bool(failure.get("skipped"))
        yield Run(name, arguments, _parse_arguments(arguments), error=failure["error"], is_skipped=is_skipped)


def _read_run(path: Path, name: str) -> Run:
    """Recompute the metrics from the results, since a killed run has no metrics.json or a stale one."""
    record, results = read_json(path / "config.json"), read_results(path / "results.jsonl")
    metrics = read_json(path / "metrics.json") if (path / "metrics.json").exists() else {}
    config, arguments = record.get("config", {}), record.get("arguments")
    run = Run(name, arguments, dict(_flatten_config(config)) if arguments is None else _parse_arguments(arguments))
    baseline = read_results(path / "baseline.jsonl") if (path / "baseline.jsonl").exists() else None
    candidates = (*read_results(path / TRACE_FILE_NAME).values(), *results.values())
    run.traces = [result for result in candidates if result.trace and not result.repeat]
    if failed := next((result for result in results.values() if result.finish_reason == "error"), None):
        run.error = f"id {failed.id!r}: {failed.finish_detail}"
    if baseline is not None:
        results = {key: result for key, result in results.items() if key in baseline}
    run.missing_count = max(record.get("requests", 0) - len(results), 0)
    run.output_hashes = {key: hash(tuple(result.token_ids)) for key, result in results.items()}
    version = record.get("defaults_version") or record.get("format_version", 1)
    if baseline is None or version < FIRST_VERSION_WITH_PASSES:
        results = _exclude_replays(results)
        run.replayed_keys = run.output_hashes.keys() - results.keys()
    run.metrics = metrics | {"lossy": any(result.lossy for result in results.values())}
    run.speeds = estimate_speeds(results.values())
    if baseline is None:
        run.metrics |= summarise_results(results.values())
    else:
        run.metrics |= compare_with_baseline(results, baseline)
        run.baseline_speeds = estimate_speeds([baseline[key] for key in results])
        run.subtask_speedups = compute_subtask_speedups([(result, baseline[key]) for key, result in results.items()])
    run.objective_name, run.request_rate = config.get("task", {}).get("objective"), get_request_rate(record)
    run.workload_key, run.baseline_key = get_workload_key(record), get_baseline_key(record)
    run.control_key = get_control_key(record, metrics.get("hardware", {}).get("name"))
    runtime, is_sampled = config.get("runtime", {}), bool(config.get("logits", {}).get("temperature"))
    if (dtype := metrics.get("dtype") or runtime.get("dtype")) in DTYPES_BY_PRECISION:  # a running job has only auto
        run.precision = Precision(runtime.get("weights", "native"), dtype)
    run.model_outputs = {
        (result.id, result.sample, result.seed * is_sampled): np.array(result.token_ids, np.int32)
        for result in (baseline or results).values()
        if result.token_ids and not (result.turn or result.lossy)
    }
    return run


def _exclude_replays(results: dict[ResultKey, Result]) -> dict[ResultKey, Result]:
    """Where the drafter's state was not reset, keep only the first of equal answers to prompts of equal length."""
    first_keys: dict[tuple[int, ...], ResultKey] = {}
    return {
        key: result
        for key, result in results.items()
        if len(result.token_ids) < MIN_REPLAY_TOKENS
        or first_keys.setdefault((result.repeat, result.prompt_tokens, *result.token_ids), key) == key
    }


def _parse_arguments(arguments: list[str]) -> dict[str, str]:
    return {key.lstrip("+"): value for key, _, value in (argument.partition("=") for argument in arguments)}


def _flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield dotted keys and values. A group's `_target_` class name is shown as its option."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        elif key == "_target_":
            yield prefix[:-1], str(value).rpartition(".")[2].lower()
        elif key != "prompts_sha256":
            yield prefix + key, str(value)


def _keep_differing_settings(runs: list[Run]) -> None:
    """Compare runs that record arguments with each other, and older runs by the config keys that they share."""
    for has_arguments in True, False:
        group = [run for run in runs if (run.arguments is not None) == has_arguments]
        values: dict[str, list[str]] = {}
        for key, value in (item for run in group for item in run.settings.items()):
            values.setdefault(key, []).append(value)
        differing = {
            key
            for key, run_values in values.items()
            if len(set(run_values)) > 1 or (has_arguments and len(run_values) < len(group))
        }
        for run in group:
            run.settings = {key: value for key, value in run.settings.items() if key in differing}


def _count_identical_outputs(runs: list[Run]) -> None:
    """Compare the outputs of runs without a baseline with those of a sibling with `mode=none`."""
    baseline_outputs = {
        run.baseline_key: run.output_hashes
        for run in runs
        if run.metrics.get("mode") == "none" and not run.missing_count
    }
    for run in runs:
        if "baseline" not in run.metrics and run.baseline_key in baseline_outputs:
            matches = run.output_hashes.items() & baseline_outputs[run.baseline_key].items()
            run.metrics["identical"] = sum(key not in run.replayed_keys for key, _ in matches)


def _compare_precisions(runs: list[Run]) -> None:
    candidates = [(run, run.precision) for run in runs if run.precision and run.model_outputs]
    references: dict[str, tuple[Run, Precision]] = {}
    for run, precision in sorted(candidates, key=lambda pair: (pair[1].sort_key, pair[0].missing_count)):
        reference, reference_precision = references.setdefault(run.workload_key, (run, precision))
        if precision != reference_precision:
            run.agreement = compute_agreement(run.model_outputs, reference.model_outputs, reference_precision)
