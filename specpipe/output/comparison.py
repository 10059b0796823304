"""Compares a run's metrics with those of the autoregressive baseline, with confidence intervals."""

from typing import Any

from ..core.request import Result
from .jackknife import estimate_speeds
from .metrics import summarise_results
from .objectives import OBJECTIVES
from .results import ResultKey


def compare_with_baseline(tested: dict[ResultKey, Result], baseline: dict[ResultKey, Result]) -> dict[str, Any]:
    """Compare the requests that are in both `tested` and `baseline`: overall, and per category."""
    pairs = [(result, baseline[key]) for key, result in tested.items() if key in baseline]
    categories: dict[str, list[tuple[Result, Result]]] = {}
    for pair in pairs:
        if pair[0].category is not None:
            categories.setdefault(pair[0].category, []).append(pair)
    return _compare_pairs(pairs) | {
        "categories": {name: _compare_pairs(members) for name, members in categories.items()}
    }


def _compare_pairs(pairs: list[tuple[Result, Result]]) -> dict[str, Any]:
    runs = [[pair[run_index] for pair in pairs] for run_index in range(2)]
    tested, baseline = map(summarise_results, runs)
    speeds, baseline_speeds = map(estimate_speeds, runs)
    speedups: dict[str, dict[str, Any]] = {name: {"value": None, "interval": None} for name in OBJECTIVES}
    for name in speeds.keys() & baseline_speeds.keys():
        speedup = speeds[name] - baseline_speeds[name]
        speedups[name] = {"value": speedup.value, "interval": speedup.compute_interval()}
    return tested | {
        "speedup": speedups["decode"]["value"],
        "speedup_interval": speedups["decode"]["interval"],
        "end_to_end_speedup": speedups["end_to_end"]["value"],
        "speedups": speedups,
        "identical": sum(result.token_ids == baseline_result.token_ids for result, baseline_result in pairs),
        "shared_cores": tested["shared_cores"] or baseline["shared_cores"],
        "baseline": baseline,
    }
