"""Ranks the runs that did the same work, and finds the best one and those that are tied with it.

Jobs run one after another on a machine whose speed drifts. A benchmark's interleaved baseline is its control: among
jobs with the same baseline, a job's speed is its speed-up times the mean speed of those baselines.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from ..core.errors import UserError
from ..output.jackknife import Estimate, Interval
from ..output.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, Objective, ObjectiveName
from .runs import Run, format_settings, read_runs

# Errors that affect a whole job, so that its prompts do not reveal them. All are standard deviations of a log speed.
JOB_DEVIATION = 0.01  # of a speed-up, on a machine in a constant state
DRIFT_SENSITIVITY = 0.15  # of a speed-up, per unit of drift in the baseline: drift does not slow all code equally
PRIOR_DRIFT, PRIOR_DRIFT_WEIGHT = 0.1, 4  # between jobs without a common control; the weight is in observations


@dataclass
class Entry:
    run: Run
    value: float  # of the objective, corrected for drift
    interval: Interval | None  # of `value`, over the prompts
    relative_speed: float = 1.0  # against the ranking's best run
    relative_interval: Interval | None = None
    is_tied: bool = False  # with the best run


@dataclass
class Ranking:
    label: str  # the settings that distinguish its workload from the report's others
    entries: list[Entry]  # fastest first
    best: Entry  # the fastest; a lossy run only if all are lossy

    @property
    def tied(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_tied]


@dataclass
class Report:
    objective: Objective
    rankings: list[Ranking] = field(default_factory=list)
    unranked: list[Run] = field(default_factory=list)  # skipped, failed or incomplete

    @property
    def entries(self) -> list[Entry]:
        return [entry for ranking in self.rankings for entry in ranking.entries]

    @property
    def runs(self) -> list[Run]:
        return [entry.run for entry in self.entries] + self.unranked


@dataclass(frozen=True)
class Winner:
    directory: Path  # of the job with the best estimate
    tied_directories: list[Path]  # of the jobs that the measurements do not separate from it, best first


def find_winner(directory: Path, objective_name: ObjectiveName | None = None) -> Winner:
    """Return the best job under `directory`. Raise a `UserError` unless exactly one workload has a ranking."""
    rankings = rank_runs(read_runs(directory), objective_name).rankings
    if not rankings:
        raise UserError(f"no run under output_dir={directory} has finished with a timing")
    if len(rankings) > 1:
        choices = "; ".join(f"{directory / ranking.best.run.name} for {ranking.label}" for ranking in rankings)
        raise UserError(
            f"output_dir={directory} contains {len(rankings)} workloads; set output_dir to the best job of one: "
            f"{choices:.600}"
        )
    return Winner(directory / rankings[0].best.run.name, [directory / entry.run.name for entry in rankings[0].tied])


def rank_runs(runs: list[Run], objective_name: ObjectiveName | None = None) -> Report:
    """The default objective is the runs' own, if they agree."""
    recorded_names = {run.objective_name for run in runs if run.objective_name}
    name = objective_name or (recorded_names.pop() if len(recorded_names) == 1 else DEFAULT_OBJECTIVE)
    report, workloads = Report(OBJECTIVES[name]), defaultdict[str, list[Run]](list)
    for run in runs:
        is_ranked = name in run.speeds and not (run.error or run.missing_count)
        (workloads[run.workload_key] if is_ranked else report.unranked).append(run)
    drift = DriftModel(name, [run for members in workloads.values() for run in members])
    for members, label in zip(workloads.values(), _label_workloads(list(workloads.values())), strict=True):
        report.rankings.append(_rank_workload(label, members, report.objective, drift))
    return report


class DriftModel:
    """Separates the runs' speeds from the machine's, using the baselines that have the same control key."""

    def __init__(self, objective_name: str, runs: list[Run]) -> None:
        self._name, log_speeds = objective_name, defaultdict(list)
        for run in filter(self._has_control, runs):
            log_speeds[run.control_key].append(run.baseline_speeds[objective_name].log_value)
        self._means = {key: fmean(values) for key, values in log_speeds.items()}
        residuals = [value - self._means[key] for key, values in log_speeds.items() for value in values]
        self._drift_variance = (PRIOR_DRIFT_WEIGHT * PRIOR_DRIFT**2 + sum(residual**2 for residual in residuals)) / (
            PRIOR_DRIFT_WEIGHT + len(residuals) - len(log_speeds)
        )

    def _has_control(self, run: Run) -> bool:
        return self._name in run.baseline_speeds

    def _get_drift(self, run: Run) -> float:
        if not self._has_control(run):
            return 0.0
        return run.baseline_speeds[self._name].log_value - self._means[run.control_key]

    def _get_speedup(self, run: Run) -> Estimate:
        return run.speeds[self._name] - run.baseline_speeds[self._name]

    def estimate_speed(self, run: Run) -> Estimate:
        speed = run.speeds[self._name]
        error_source = self._get_speedup(run) if self._has_control(run) else speed
        return replace(error_source, log_value=speed.log_value - self._get_drift(run))

    def compare_runs(self, run: Run, other: Run) -> tuple[Estimate, float]:
        """Return the ratio of the runs' speeds, and the variance that their prompts do not reveal."""
        drift_difference = self._get_drift(run) - self._get_drift(other)
        if self._has_control(run) and self._has_control(other) and run.control_key == other.control_key:
            variance = 2 * JOB_DEVIATION**2 + (DRIFT_SENSITIVITY * drift_difference) ** 2
            return self._get_speedup(run) - self._get_speedup(other), variance
        ratio = run.speeds[self._name] - other.speeds[self._name]
        ratio = replace(ratio, log_value=ratio.log_value - drift_difference)
        return ratio, 2 * self._drift_variance  # drift is slow, so a mean over adjacent jobs does not reduce it


def _rank_workload(label: str, runs: list[Run], objective: Objective, drift: DriftModel) -> Ranking:
    entries = []
    for run in runs:
        speed = drift.estimate_speed(run)
        bounds = sorted(bound**objective.sign for bound in speed.compute_interval() or ())
        entries.append(Entry(run, speed.value**objective.sign, (bounds[0], bounds[1]) if bounds else None))
    entries.sort(key=lambda entry: -objective.sign * entry.value)
    best = min(entries, key=lambda entry: entry.run.is_lossy)
    comparison_count = math.comb(len(entries), 2)  # the best run is selected from the data, so any pair can occur
    for entry in entries:
        if entry is not best:
            ratio, job_variance = drift.compare_runs(entry.run, best.run)
            interval = ratio.compute_interval(job_variance, comparison_count)
            entry.relative_speed, entry.relative_interval = ratio.value, interval
            entry.is_tied = entry.run.is_lossy == best.run.is_lossy and (interval is None or interval[1] >= 1)
    return Ranking(label, entries, best)


def _label_workloads(workloads: list[list[Run]]) -> list[str]:
    """Return the settings that are constant within each workload and differ between them."""
    constants = [
        {key: value for key, value in runs[0].settings.items() if all(run.settings.get(key) == value for run in runs)}
        for runs in workloads
    ]
    if len(workloads) < 2:
        return [""] * len(workloads)
    shared = set.intersection(*(set(settings.items()) for settings in constants))
    return [
        format_settings({key: value for key, value in settings.items() if (key, value) not in shared})
        or f"the workload of job {runs[0].name}"
        for settings, runs in zip(constants, workloads, strict=True)
    ]
