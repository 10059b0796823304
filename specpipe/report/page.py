"""One self-contained HTML page, with no script and no external resource."""

from collections import Counter
from pathlib import Path

import jinja2

from ..core.request import Result
from ..core.terminal import escape_control_characters
from . import charts, tables, trace_spans
from .load import RATE_KEY, LoadCurve
from .ranking import Report
from .runs import Run
from .summary import Summary

MAX_TRACE_ROUNDS = 300  # rounds per trace whose trees are shown
MAX_RANKING_CHARTS, MAX_SWEEP_CHARTS, MAX_DETAILED_RUNS = 6, 12, 40


def _select_top_runs(report: Report, count: int) -> list[Run]:
    """Return up to `count` runs in the report's order, taking every ranking's first before any second."""
    ranked = [(rank, entry.run) for ranking in report.rankings for rank, entry in enumerate(ranking.entries)]
    indices = sorted(range(len(ranked)), key=lambda index: ranked[index][0])[:count]
    return [ranked[index][1] for index in sorted(indices)]


def _plot_sweeps(report: Report) -> dict[str, str]:
    entries = report.entries
    value_counts = Counter(key for key, _ in {item for entry in entries for item in entry.run.settings.items()})
    keys = dict.fromkeys(key for entry in entries for key in entry.run.settings)
    return {
        key: charts.plot_sweep([entry for entry in entries if key in entry.run.settings], key, report.objective)
        for key in [key for key in keys if value_counts[key] > 1 and key != RATE_KEY][:MAX_SWEEP_CHARTS]
    }


def render_html(
    title: str, report: Report, curves: list[LoadCurve], traces: list[tuple[Run, Result]], summaries: list[Summary]
) -> str:
    plotted, detailed = (_select_top_runs(report, count) for count in (charts.MAX_LINES, MAX_DETAILED_RUNS))
    categories = list(dict.fromkeys(name for run in plotted for name in run.metrics.get("categories", ())))
    compared = [ranking for ranking in report.rankings if len(ranking.entries) > 1][:MAX_RANKING_CHARTS]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=title,
        report=report,
        plotted=plotted,
        detailed=detailed,
        ranking_tables=tables.build_ranking_tables(report),
        ranking_charts=[(ranking.label, charts.plot_ranking(ranking)) for ranking in compared],
        curves=curves,
        load_table=tables.build_load_table(curves),
        load_charts=curves and (charts.plot_latency_curves(curves), charts.plot_load_speedups(curves)),
        category_tables=tables.build_category_tables(detailed),
        speedup_chart=any(run.baseline_speeds for run in plotted)
        and charts.plot_speedups(plotted, categories, report.objective),
        acceptance_table=tables.build_acceptance_table(detailed),
        acceptance_chart=plotted and charts.plot_acceptance(plotted),
        latency_table=tables.build_run_latency_table(report, detailed),
        stage_table=tables.build_stage_table(
            [(tables.identify_run(run), run.metrics) for run in detailed], ["job", "settings"]
        ),
        stage_chart=plotted and charts.plot_stage_times(plotted),
        sweep_charts=_plot_sweeps(report),
        traces=traces,
        colors=trace_spans.assign_colors(round_trace for _, result in traces for round_trace in result.trace or ()),
        trace_spans=trace_spans,
        max_rounds=MAX_TRACE_ROUNDS,
        summaries=summaries,
    )
