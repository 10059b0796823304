"""Writes a directory's report as CSV, HTML, Markdown and LaTeX, and to the terminal."""

import logging
from pathlib import Path
from typing import TextIO

from ..core.errors import UserError
from ..core.files import replace_text
from ..core.request import Result
from ..core.terminal import escape_control_characters
from ..output.objectives import ObjectiveName
from .load import build_load_curves
from .markup import render_latex, render_markdown
from .ranking import rank_runs
from .runs import Run, read_runs
from .spreadsheet import render_csv
from .summary import summarise_ranking
from .tables import build_load_table, build_paper_tables, build_ranking_tables
from .terminal import print_tables, print_trace

log = logging.getLogger(__name__)

MAX_TRACES = 12  # on the HTML page
NO_RANKING_TEXT = "No run has finished with a timing, so there is no winner."


def write_report(
    directory: Path, stream: TextIO, trace_id: str | None = None, objective_name: ObjectiveName | None = None
) -> None:
    from .page import render_html  # matplotlib is slow to import

    report = rank_runs(read_runs(directory), objective_name)
    traces, curves = _select_traces(report.runs, trace_id), build_load_curves([entry.run for entry in report.entries])
    summaries = [summarise_ranking(ranking, report.objective) for ranking in report.rankings]
    paper_tables = build_paper_tables(report, curves)
    replace_text(directory / "report.csv", render_csv(report))
    replace_text(directory / "report.md", render_markdown(paper_tables))
    replace_text(directory / "report.tex", render_latex(paper_tables))
    replace_text(directory / "report.html", render_html(directory.absolute().name, report, curves, traces, summaries))
    if trace_id is not None:
        print(escape_control_characters(f"job {traces[0][0].name}: {traces[0][0].label}"), file=stream)
        print_trace(traces[0][1], stream)
    log.info("wrote %s, and report.csv, report.md and report.tex beside it", directory / "report.html")
    print_tables([*build_ranking_tables(report), *([build_load_table(curves)] if curves else [])], stream)
    lines = [curve.describe_break_even() for curve in curves]
    lines += [line for summary in summaries for line in (summary.text, summary.command)] or [NO_RANKING_TEXT]
    print(*map(escape_control_characters, lines), sep="\n", file=stream)


def _select_traces(ranked: list[Run], trace_id: str | None) -> list[tuple[Run, Result]]:
    """Return up to MAX_TRACES traces, round-robin over the runs."""
    found = [
        (index, run, result)
        for run in ranked
        for index, result in enumerate(result for result in run.traces if trace_id in (None, str(result.id)))
    ]
    if trace_id is not None and not found:
        raise UserError(f"task.trace={trace_id}: no run has a trace of that id; make one with trace=true")
    return [entry[1:] for entry in sorted(found, key=lambda entry: entry[0])[:MAX_TRACES]]
