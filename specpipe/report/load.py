"""Groups the runs with a request rate into one latency curve for each method."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from statistics import geometric_mean
from typing import NamedTuple

from .runs import Run, format_settings

RATE_KEY = "task.request_rate"


class LoadPoint(NamedTuple):
    tokens_per_second: float
    latency_seconds: float


@dataclass
class LoadCurve:
    label: str
    runs: list[Run]  # by increasing request rate
    baseline_points: list[LoadPoint]  # for each run, the mean over the baselines with its control key

    @property
    def points(self) -> list[LoadPoint]:
        """Corrected for drift: each is its baseline point, times the run's ratio to its own baseline."""
        return [
            LoadPoint(*(mean * tested / own for mean, tested, own in zip(point, *_get_points(run), strict=True)))
            for run, point in zip(self.runs, self.baseline_points, strict=True)
        ]

    def describe_break_even(self) -> str:
        """Say at which rates the end-to-end speed-up differs significantly from 1."""
        clauses = []
        for comparison, runs in groupby(self.runs, _describe_speedup):
            rates = [f"{run.request_rate:g}" for run in runs]
            clauses.append(f"{comparison} at {' to '.join(dict.fromkeys([rates[0], rates[-1]]))} requests/s")
        return f"{self.label}: {'; '.join(clauses)}."


def _describe_speedup(run: Run) -> str:
    low, high = run.metrics["speedups"]["end_to_end"]["interval"] or (1, 1)
    return "faster than the baseline" if low > 1 else "slower than the baseline" if high < 1 else "no significant gain"


def _get_points(run: Run) -> list[LoadPoint]:
    """Return the run's measured point, then its baseline's."""
    loads = run.metrics["load"], run.metrics["baseline"]["load"]
    return [LoadPoint(load["output_tokens_per_second"], load["mean_latency_seconds"]) for load in loads]


def build_load_curves(runs: list[Run]) -> list[LoadCurve]:
    methods, baseline_points = defaultdict(list), defaultdict(list)
    for run in sorted((run for run in runs if run.metrics.get("load")), key=lambda run: run.request_rate or 0):
        settings = {key: value for key, value in run.settings.items() if key != RATE_KEY}
        methods[format_settings(settings) or run.metrics.get("mode", "")].append(run)
        baseline_points[run.control_key].append(_get_points(run)[1])
    means = {key: LoadPoint(*map(geometric_mean, zip(*points, strict=True))) for key, points in baseline_points.items()}
    return [
        LoadCurve(label, members, [means[run.control_key] for run in members]) for label, members in methods.items()
    ]
