"""Prints benchmarks, rankings and traces to the terminal. User text is never parsed as markup."""

from collections.abc import Iterable
from typing import Any, TextIO

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from ..core.request import Result
from ..core.terminal import escape_control_characters
from ..core.trace import TARGET
from ..output.metrics import format_number
from .tables import Table, build_latency_table, build_stage_table, format_milliseconds, format_speedup
from .trace_spans import FRAME, REJECTED, Span, assign_colors, build_text_spans, build_tree_lines

PIPED_WIDTH, MIN_FULL_WIDTH, MAX_UNBROKEN_LENGTH = 200, 160, 10


def _create_console(stream: TextIO) -> Console:
    width = None if stream.isatty() else PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def print_tables(tables: Iterable[Table], stream: TextIO) -> None:
    """In a narrow terminal, cells wrap, optional columns are omitted and notes follow the table."""
    console = _create_console(stream)
    is_narrow = console.width < MIN_FULL_WIDTH
    for table in tables:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        omitted = table.optional_columns if is_narrow else ()
        columns = [index for index in range(len(table.headings)) if index not in omitted]
        for index in columns:
            heading, is_text = table.headings[index], table.is_text[index]
            word_length = max(len(word) for row in (table.headings, *table.rows) for word in ("", *row[index].split()))
            width = word_length if is_narrow and (not is_text or word_length <= MAX_UNBROKEN_LENGTH) else None
            grid.add_column(heading, justify="left" if is_text else "right", overflow="fold", width=width)
        for row in table.rows:
            grid.add_row(*(escape_control_characters(row[index]) for index in columns))
        console.print(escape_control_characters(table.title), style="bold")
        console.print(grid)
        for row, note in zip(table.rows, table.notes if is_narrow else (), strict=False):
            if note:
                console.print(escape_control_characters(f"job {row[0]}: {note}"))
        console.print()


def print_benchmark(metrics: dict[str, Any], stream: TextIO) -> None:
    headings = ["category", "baseline decode tokens/s", "decode tokens/s", "decode speed-up (95%)"]
    headings += ["end-to-end speed-up (95%)", "acceptance length", "identical"]
    rows = [
        [
            name,
            format_number(row["baseline"]["objectives"]["decode"]),
            format_number(row["objectives"]["decode"]),
            format_speedup(row, "decode"),
            format_speedup(row, "end_to_end"),
            format_number(row["tokens_per_round"], 2),
            f"{row['identical']}/{row['requests']}",
        ]
        for name, row in [*metrics["categories"].items(), ("all", metrics)]
    ]
    title = f"{metrics['mode']} with tree {metrics['tree']['name']}, on {metrics['backend']} in {metrics['dtype']}"
    pipelines = [([metrics["mode"]], metrics), (["baseline"], metrics["baseline"])]
    details = [build_table(pipelines, ["pipeline"]) for build_table in (build_latency_table, build_stage_table)]
    print_tables([Table(title, headings, rows, text_column_count=1), *details], stream)
    console = _create_console(stream)
    for (name,), row in pipelines:
        if load := row["load"]:
            latency, queue_time = (format_milliseconds(load[f"mean_{key}_seconds"]) for key in ("latency", "queue"))
            throughput = format_number(load["output_tokens_per_second"])
            console.print(f"{name}: {throughput} output tokens/s; mean latency {latency} ms, {queue_time} in the queue")
    console.print(f"Looping outputs, which favor table drafters: {metrics['looping_share'] or 0:.0%}")
    if metrics["lossy"]:
        console.print(f"verifier={metrics['verifier']} is lossy: its output does not follow the model's distribution.")
    if metrics["shared_cores"]:
        console.print("Other processes shared these cores, which disturbs the timings.")
    if (metrics["speedups"][metrics["objective"]]["value"] or 1) < 1 and metrics["mode"] != "none":
        console.print("Speculation was slower than the baseline in this run.")


def print_trace(result: Result, stream: TextIO) -> None:
    """Print `result.trace`, if there is one."""
    if not result.trace:
        return
    console, sources = _create_console(stream), assign_colors(result.trace)
    styles = sources | {TARGET: "bold", FRAME: "dim", REJECTED: "dim strike"}

    def print_spans(*spans: Span) -> None:
        console.print(Text.assemble(*((text, styles[style_key]) for text, style_key in spans)), soft_wrap=True)

    legend = ((escape_control_characters(f" {source}"), source) for source in (TARGET, *sources))
    print_spans(
        (
            escape_control_characters(f"\nid {result.id}, turn {result.turn}, sample {result.sample}; tokens from:"),
            FRAME,
        ),
        *legend,
    )
    print_spans(*build_text_spans(result.trace), ("\n", FRAME))
    for round_index, round_trace in enumerate(result.trace):
        for row, line in enumerate(build_tree_lines(round_trace)):
            print_spans((f"{'' if row else round_index:>4}  ", FRAME), *line)
