"""The ranking as CSV, with a row for each run."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from ..core.terminal import escape_control_characters
from ..output.jackknife import Interval
from .ranking import Report
from .runs import Run
from .tables import get_stage_milliseconds, get_verdict

SPEED_COLUMNS = ("decode_tokens_per_second", "prefill_tokens_per_second", "tokens_per_second")
DETAIL_COLUMNS = (
    "tokens_per_round",
    "drafted_per_round",
    "identical",
    "requests",
    "looping_share",
    "lossy",
    "shared_cores",
)


def render_csv(report: Report) -> str:
    """Return CSV with a byte order mark, without which Excel misreads UTF-8."""
    rows = [*_build_ranked_rows(report), *(_build_row(run, {}) for run in report.unranked)]
    settings, longest_first = [key for run in report.runs for key in run.settings], sorted(rows, key=len, reverse=True)
    names = dict.fromkeys(["rank", "job", *settings, *(name for row in longest_first for name in row)])
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_format_cell, names))
    writer.writerows([_format_cell(row.get(name)) for name in names] for row in rows)
    return "\ufeff" + text.getvalue()


def _build_ranked_rows(report: Report) -> Iterator[dict[str, Any]]:
    objective = report.objective
    for ranking in report.rankings:
        has_ties = bool(ranking.tied)
        for rank, entry in enumerate(ranking.entries, 1):
            columns: dict[str, Any] = {"rank": rank, "workload": ranking.label}
            columns |= {"verdict": get_verdict(ranking, entry, has_ties), "objective": objective.name}
            columns |= {"ranked_tokens_per_second" if objective.sign > 0 else "ranked_seconds": entry.value}
            columns |= _build_interval_columns("speed_vs_best", "", entry.relative_speed, entry.relative_interval)
            yield _build_row(entry.run, columns)


def _build_row(run: Run, ranking_columns: dict[str, Any]) -> dict[str, Any]:
    metrics = run.metrics
    row = {"job": run.name, **run.settings, **ranking_columns, **_build_speedup_columns(metrics, "")}
    row |= {name: metrics.get(name) for name in (*SPEED_COLUMNS, *DETAIL_COLUMNS)}
    row |= {"token_agreement": run.agreement.token_fraction} if run.agreement else {}
    row |= {"notes": "; ".join(run.notes), "command": run.command}
    if metrics:
        row |= metrics["load"] or {}
        for name, field in ("ttft", "first_token"), ("tpot", "per_token"), ("latency", "request"):
            row |= {f"{name}_{key}_seconds": seconds for key, seconds in metrics["latency_seconds"][field].items()}
        row |= {f"{stage}_ms": time for stage, time in get_stage_milliseconds(metrics).items()}
        for name, field in ("accepted", "acceptance"), ("conditional_acceptance", "conditional_acceptance"):
            row |= {f"{name}_at_{depth}": rate for depth, rate in enumerate(metrics[f"{field}_by_depth"], 1)}
    for name, category_metrics in metrics.get("categories", {}).items():
        row |= _build_speedup_columns(category_metrics, f" {name}")
    return row


def _build_speedup_columns(metrics: dict[str, Any], suffix: str) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, objective_name in ("speedup", "decode"), ("end_to_end_speedup", "end_to_end"):
        speedup = metrics.get("speedups", {}).get(objective_name, {})
        columns |= _build_interval_columns(name, suffix, speedup.get("value"), speedup.get("interval"))
    return columns


def _build_interval_columns(name: str, suffix: str, value: float | None, interval: Interval | None) -> dict[str, Any]:
    low, high = interval or (None, None)
    return {f"{name}{suffix}": value, f"{name}_low{suffix}": low, f"{name}_high{suffix}": high}


def _format_cell(value: Any) -> Any:
    """Round floats, and quote strings that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return float(f"{value:.6g}") if isinstance(value, float) else value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[0-9.]+", value)
    return "'" * is_formula + escape_control_characters(value)
