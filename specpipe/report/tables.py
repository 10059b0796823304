"""The report's tables as plain text, for the terminal, the page, Markdown and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..output.jackknife import Interval
from ..output.metrics import PERCENTILES, compute_ratio, format_number
from ..output.objectives import Objective
from .load import LoadCurve
from .ranking import Entry, Ranking, Report
from .runs import Run
from .spec_bench import SUBTASKS

MAX_DEPTH, MAX_LABEL_LENGTH = 8, 120
MAX_CATEGORY_COUNT, CATEGORY_TABLE_WIDTH = 32, 70  # the width is in characters
MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH = 7, 16


@dataclass
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    text_column_count: int = 2  # they come first, and the others hold numbers
    caption: str = ""
    notes: Sequence[str] = ()  # a last column of text
    optional_columns: tuple[int, ...] = ()  # omitted in a narrow terminal

    def __post_init__(self) -> None:
        self.is_text = [index < self.text_column_count for index in range(len(self.headings))]
        if any(self.notes):
            self.optional_columns += (len(self.headings),)
            self.headings, self.is_text = [*self.headings, "notes"], [*self.is_text, True]
            self.rows = [[*row, note] for row, note in zip(self.rows, self.notes, strict=True)]


def format_ratio(value: float | None, interval: Interval | None) -> str:
    bounds = [f"{bound:.2f}" if bound < 1000 else "inf" for bound in interval or ()]
    return format_number(value, 2, "x") + (f" ({'–'.join(bounds)})" if bounds else "")


def format_speedup(metrics: dict[str, Any], objective_name: str = "decode") -> str:
    speedup = metrics.get("speedups", {}).get(objective_name)
    return format_ratio(speedup["value"], speedup["interval"]) if speedup else "n/a"


def format_milliseconds(seconds: float | None) -> str:
    return format_number(None if seconds is None else 1e3 * seconds)


def get_stage_milliseconds(metrics: dict[str, Any]) -> dict[str, float | None]:
    """Return the milliseconds per round of each decode stage."""
    stages = metrics["stage_seconds"].items()
    return {stage: compute_ratio(1e3 * seconds, metrics["rounds"]) for stage, seconds in stages if stage != "prefill"}


def get_verdict(ranking: Ranking, entry: Entry, has_ties: bool) -> str:
    if entry is ranking.best:
        return "tie" if has_ties else "winner"
    if entry.run.is_lossy and not ranking.best.run.is_lossy:
        return "excluded"
    return "tie" if entry.is_tied else "slower"


def truncate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    label = " ".join(label.split())
    return label if len(label) <= max_length else label[: max_length - 1] + "…"


def identify_run(run: Run) -> list[str]:
    return [run.name, truncate_label(run.label)]


def build_ranking_tables(report: Report) -> list[Table]:
    tables = [_build_ranking_table(ranking, report.objective) for ranking in report.rankings]
    if report.unranked:
        notes = ["; ".join(run.notes) or f"no {report.objective.title}" for run in report.unranked]
        tables.append(Table("Not ranked", ["job", "settings"], list(map(identify_run, report.unranked)), notes=notes))
    return tables


def _build_ranking_table(ranking: Ranking, objective: Objective) -> Table:
    headings = ["job", "settings", "verdict", objective.title, "speed vs best (95%)", "speed-up (95%)"]
    headings += ["decode speed-up" if objective.name == "end_to_end" else "end-to-end speed-up"]
    other_name, has_ties = "speedup" if objective.name == "end_to_end" else "end_to_end_speedup", bool(ranking.tied)
    rows = [
        [
            *identify_run(entry.run),
            get_verdict(ranking, entry, has_ties),
            format_number(objective.convert_for_display(entry.value)),
            format_ratio(entry.relative_speed, entry.relative_interval),
            format_speedup(entry.run.metrics, objective.name),
            format_number(entry.run.metrics.get(other_name), 2, "x"),
            format_number(entry.run.metrics["tokens_per_round"], 2),
            entry.run.identical_summary,
        ]
        for entry in ranking.entries
    ]
    return Table(
        f"Ranking for {ranking.label}" if ranking.label else "Ranking",
        [*headings, "acceptance length", "identical"],
        rows,
        text_column_count=3,
        optional_columns=(6, 8),
        notes=["; ".join(entry.run.notes) for entry in ranking.entries],
    )


def build_category_tables(runs: list[Run]) -> list[Table]:
    runs = [run for run in runs if run.subtask_speedups]
    names = dict.fromkeys(name for run in runs for name in run.subtask_speedups if name is not None)
    ordered_names = [name for name in dict.fromkeys([*SUBTASKS.values(), *names]) if name in names]
    caption = "As in Spec-Bench: the mean of each question's end-to-end tokens/s, divided by the baseline's."
    if len(names) > MAX_CATEGORY_COUNT:
        caption += f" These are the first {MAX_CATEGORY_COUNT} of {len(names)} categories."
    return [
        Table(
            "Speed-up by category",
            ["job", "settings", *group, "#Mean Accepted Tokens", "Overall"],
            [
                [
                    *identify_run(run),
                    *(format_number(run.subtask_speedups.get(name), 2, "x") for name in group),
                    format_number(run.metrics["tokens_per_round"], 2),
                    format_number(run.subtask_speedups[None], 2, "x"),
                ]
                for run in runs
            ],
            caption=caption,
        )
        for group in (_split_columns(ordered_names[:MAX_CATEGORY_COUNT]) if runs else ())
    ]


def _split_columns(headings: list[str]) -> list[list[str]]:
    """Return at least one group. Each fits CATEGORY_TABLE_WIDTH when its headings wrap between words."""
    groups: list[list[str]] = [[]]
    group_width = 0
    for heading in headings:
        width = min(max([MIN_COLUMN_WIDTH, *map(len, heading.split())]), MAX_COLUMN_WIDTH)
        if group_width + width > CATEGORY_TABLE_WIDTH:
            groups.append([])
            group_width = 0
        groups[-1].append(heading)
        group_width += width
    return groups


def build_acceptance_table(runs: list[Run]) -> Table:
    rates = [run.metrics["conditional_acceptance_by_depth"][:MAX_DEPTH] for run in runs]
    depth_count = max(map(len, rates), default=0)
    return Table(
        "Acceptance length and conditional acceptance rate by depth",
        ["job", "settings", "acceptance length", *(f"depth {depth + 1}" for depth in range(depth_count))],
        [
            [
                *identify_run(run),
                format_number(run.metrics["tokens_per_round"], 2),
                *(f"{rate:.1%}" for rate in run_rates),
                *(f"{0:.1%}" if depth == len(run_rates) else "n/a" for depth in range(len(run_rates), depth_count)),
            ]
            for run, run_rates in zip(runs, rates, strict=True)
        ],
        caption="Acceptance length includes the bonus token. A rate is the fraction of rounds that accept a draft "
        "token at that depth, among those that accepted one at the previous depth.",
    )


def build_latency_table(rows: list[tuple[list[str], dict[str, Any]]], headings: list[str]) -> Table:
    """Each row has its text cells and its metrics."""
    fields = {"TTFT": "first_token", "TPOT": "per_token"}
    columns = [(name, f"p{percent}") for name in fields for percent in PERCENTILES]
    return Table(
        "TTFT and TPOT percentiles (ms)",
        [*headings, *map(" ".join, columns)],
        [
            [*cells, *(format_milliseconds(metrics["latency_seconds"][fields[name]][key]) for name, key in columns)]
            for cells, metrics in rows
        ],
        len(headings),
    )


def build_run_latency_table(report: Report, runs: list[Run]) -> Table:
    """Add a row for the baseline of each ranking's best run."""
    best_names, rows = {ranking.best.run.name for ranking in report.rankings}, []
    for run in runs:
        rows.append((identify_run(run), run.metrics))
        if run.name in best_names and "baseline" in run.metrics:
            rows.append(([run.name, "its baseline"], run.metrics["baseline"]))
    return build_latency_table(rows, ["job", "settings"])


def build_load_table(curves: list[LoadCurve]) -> Table:
    headings = ["job", "method", "request rate", "output tokens/s", "mean latency (ms)", "mean queue time (ms)"]
    return Table(
        "Latency against throughput",
        [*headings, "baseline's latency (ms)", "speed-up (95%)"],
        [
            [
                run.name,
                truncate_label(curve.label),
                f"{run.request_rate:g}",
                format_number(run.metrics["load"]["output_tokens_per_second"]),
                format_milliseconds(run.metrics["load"]["mean_latency_seconds"]),
                format_milliseconds(run.metrics["load"]["mean_queue_seconds"]),
                format_milliseconds(run.metrics["baseline"]["load"]["mean_latency_seconds"]),
                format_speedup(run.metrics, "end_to_end"),
            ]
            for curve in curves
            for run in curve.runs
        ],
        caption="Latency counts from a request's arrival, so it includes queueing.",
        optional_columns=(5,),
    )


def build_stage_table(rows: list[tuple[list[str], dict[str, Any]]], headings: list[str]) -> Table:
    """Each row has its text cells and its metrics."""
    times = [get_stage_milliseconds(metrics) for _, metrics in rows]
    stages = list(dict.fromkeys(stage for stage_times in times for stage in stage_times))
    return Table(
        "Time per round (ms)",
        [*headings, *stages],
        [
            [*cells, *(format_number(stage_times.get(stage), 2) for stage in stages)]
            for (cells, _), stage_times in zip(rows, times, strict=True)
        ],
        len(headings),
    )


def build_paper_tables(report: Report, curves: list[LoadCurve]) -> list[Table]:
    runs = [entry.run for entry in report.entries]
    tables = [*build_category_tables(runs), build_acceptance_table(runs), build_run_latency_table(report, runs)]
    return [table for table in (*build_ranking_tables(report), build_load_table(curves), *tables) if table.rows]
