"""The page's charts, each as the data URL of an SVG image. A run has the same color in all of them."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from scipy.special import ndtri

from ..core.terminal import escape_control_characters
from ..output.jackknife import SIGNIFICANCE_LEVEL, Interval
from ..output.objectives import Objective
from .load import LoadCurve
from .ranking import Entry, Ranking
from .runs import Run, format_settings
from .tables import MAX_DEPTH, get_stage_milliseconds, truncate_label
from .trace_spans import COLORS

STYLE: Any = {"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9, "text.parse_math": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.prop_cycle": cycler(color=COLORS)}
STYLE |= {"axes.grid": True, "grid.alpha": 0.25, "axes.axisbelow": True, "legend.frameon": False}
MAX_LINES, MAX_CATEGORIES, MAX_BARS, MAX_LABEL_LENGTH, LABEL_WIDTH = len(COLORS), 16, 16, 56, 28
POINT_STYLE: dict[str, Any] = {"marker": "o", "markersize": 4, "linestyle": "none", "elinewidth": 1, "capsize": 2}
LINE_STYLE: dict[str, Any] = POINT_STYLE | {"linestyle": "-"}
MUTED_COLOR, MAX_LATENCY_ERROR_FACTOR = "#6a717c", 4.0
WIDTH_INCHES, HEIGHT_INCHES, LINE_INCHES = 5.2, 3.0, 0.19  # narrow, so that the text is legible on a phone


def render_as_svg[**Data](plot: Callable[Concatenate[Axes, Data], None]) -> Callable[Data, str]:
    @wraps(plot)
    def render_svg(*arguments: Data.args, **keywords: Data.kwargs) -> str:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
            figure, image = Figure(figsize=(WIDTH_INCHES, HEIGHT_INCHES), layout="constrained"), io.BytesIO()
            plot(axes := figure.subplots(), *arguments, **keywords)
            if labels := axes.get_legend_handles_labels()[1]:
                column_count = min(max(60 // (max(map(len, labels)) + 8), 1), len(labels))
                figure.legend(loc="outside lower center", ncols=column_count)
                figure.set_figheight(figure.get_figheight() + LINE_INCHES * math.ceil(len(labels) / column_count))
            figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

    return render_svg


def _truncate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    return truncate_label(escape_control_characters(label), max_length)


def _set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Label a horizontal chart's rows from the top, and size the figure for them."""
    wrapped = [textwrap.fill(_truncate_label(label), LABEL_WIDTH, max_lines=2, placeholder="…") for label in labels]
    axes.set_yticks(range(len(labels)), wrapped)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    line_count = 1 + any("\n" in label for label in wrapped)
    axes.figure.figure.set_figheight(0.8 + len(labels) * (0.06 + LINE_INCHES * line_count))


def _get_error_lengths(values: Sequence[float], intervals: Sequence[Interval | None]) -> list[list[float]]:
    """Return the lengths below and above each value. They are clipped: an interval from two prompts is very wide."""
    pairs = [(value, interval or (value, value)) for value, interval in zip(values, intervals, strict=True)]
    return [
        [max(value - interval[0], 0) for value, interval in pairs],
        [min(max(interval[1] - value, 0), 100 * value) for value, interval in pairs],
    ]


def _limit_range(limits: tuple[float, float], values: Sequence[float]) -> tuple[float, float]:
    return max(limits[0], 0), min(limits[1], 1.5 * max(values))


@render_as_svg
def plot_ranking(axes: Axes, ranking: Ranking) -> None:
    entries = ranking.entries[:MAX_BARS]
    for row, entry in enumerate(entries):
        errors = _get_error_lengths([entry.relative_speed], [entry.relative_interval])
        color = COLORS[0] if entry is ranking.best or entry.is_tied else MUTED_COLOR
        axes.errorbar([entry.relative_speed], [row], xerr=errors, color=color, **POINT_STYLE)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(_limit_range(axes.get_xlim(), [1, *(entry.relative_speed for entry in entries)]))
    axes.set_xlabel("speed relative to the best run")
    _set_row_labels(axes, [f"{entry.run.name}: {entry.run.label}" for entry in entries])


@render_as_svg
def plot_speedups(axes: Axes, runs: list[Run], categories: list[str], objective: Objective) -> None:
    shown_categories, all_values = categories[:MAX_CATEGORIES], [1.0]
    for run_index, run in enumerate(runs):
        groups = [run.metrics, *(run.metrics.get("categories", {}).get(name, {}) for name in shown_categories)]
        speedups = {row: group.get("speedups", {}).get(objective.name, {}) for row, group in enumerate(groups)}
        speedups = {row: speedup for row, speedup in speedups.items() if speedup.get("value")}
        values, shift = [speedup["value"] for speedup in speedups.values()], 0.7 * ((run_index + 0.5) / len(runs) - 0.5)
        errors = _get_error_lengths(values, [speedup["interval"] for speedup in speedups.values()])
        rows, label = [row + shift for row in speedups], _truncate_label(run.label)
        axes.errorbar(values, rows, xerr=errors, color=COLORS[run_index], label=label, **POINT_STYLE)
        all_values += values
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(_limit_range(axes.get_xlim(), all_values))
    axes.set_xlabel(f"speed-up in {objective.title.removesuffix(' (ms)')}")
    _set_row_labels(axes, ["all", *shown_categories])
    axes.figure.figure.set_figheight(0.8 + (1 + len(shown_categories)) * max(0.44, 0.085 * len(runs)))


@render_as_svg
def plot_acceptance(axes: Axes, runs: list[Run]) -> None:
    """The error bars are Wilson intervals, which treat rounds as independent."""
    for run, color in zip(runs, COLORS, strict=False):
        if rates := run.metrics["conditional_acceptance_by_depth"][:MAX_DEPTH]:
            counts = [run.metrics["rounds"] * fraction for fraction in (1, *run.metrics["acceptance_by_depth"])]
            errors = _get_error_lengths(rates, list(map(_compute_wilson_interval, rates, counts)))
            label = _truncate_label(run.label)
            axes.errorbar(range(1, len(rates) + 1), rates, errors, color=color, label=label, **LINE_STYLE)
    axes.set(xlabel="depth", ylabel="conditional acceptance rate", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _compute_wilson_interval(rate: float, count: float) -> Interval:
    weight = ndtri(1 - SIGNIFICANCE_LEVEL / 2) ** 2 / count
    center, margin = rate + weight / 2, math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return (center - margin) / (1 + weight), (center + margin) / (1 + weight)


@render_as_svg
def plot_stage_times(axes: Axes, runs: list[Run]) -> None:
    times, ends = [get_stage_milliseconds(run.metrics) for run in runs], [0.0] * len(runs)
    for stage in dict.fromkeys(stage for stage_times in times for stage in stage_times):
        widths = [stage_times.get(stage) or 0 for stage_times in times]
        axes.barh(range(len(runs)), widths, left=ends, height=0.6, label=stage)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set(xlabel="ms per round", xlim=(0, 1.03 * max(ends) or 1))
    _set_row_labels(axes, [run.label for run in runs])


@render_as_svg
def plot_latency_curves(axes: Axes, curves: list[LoadCurve]) -> None:
    plotted = curves[:MAX_LINES]
    for curve, color in zip(plotted, COLORS, strict=False):
        throughputs, latencies = zip(*curve.points, strict=True)
        errors = _get_error_lengths(latencies, list(map(_get_latency_interval, curve.runs, latencies)))
        axes.errorbar(throughputs, latencies, errors, color=color, label=_truncate_label(curve.label), **LINE_STYLE)
    for index, points in enumerate(dict.fromkeys(tuple(curve.baseline_points) for curve in plotted)):
        axes.plot(*zip(*points, strict=True), "s--", markersize=4, color="black", label=None if index else "baseline")
    axes.set(xlabel="output tokens/s", ylabel="mean latency from arrival (s)", xlim=(0, None), yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _get_latency_interval(run: Run, latency: float) -> Interval | None:
    """Relative to the run's baseline, which saw the same arrivals."""
    speedup = run.metrics["speedups"]["end_to_end"]
    if not speedup["interval"]:
        return None
    factor = min(speedup["interval"][1] / speedup["value"], MAX_LATENCY_ERROR_FACTOR)
    return latency / factor, latency * factor


@render_as_svg
def plot_load_speedups(axes: Axes, curves: list[LoadCurve]) -> None:
    all_values, rates = [1.0], sorted({run.request_rate or 0 for curve in curves for run in curve.runs})
    for curve, color in zip(curves, COLORS, strict=False):
        speedups = [run.metrics["speedups"]["end_to_end"] for run in curve.runs]
        values = [speedup["value"] for speedup in speedups]
        errors = _get_error_lengths(values, [speedup["interval"] for speedup in speedups])
        label = _truncate_label(curve.label)
        axes.errorbar(
            [run.request_rate or 0 for run in curve.runs], values, errors, color=color, label=label, **LINE_STYLE
        )
        all_values += values
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="requests/s", ylabel="end-to-end speed-up", xscale="log")
    axes.set_ylim(_limit_range(axes.get_ylim(), all_values))
    axes.minorticks_off()
    if len(rates) <= MAX_CATEGORIES:
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])


@render_as_svg
def plot_sweep(axes: Axes, entries: list[Entry], key: str, objective: Objective) -> None:
    """Plot one line per combination of the other keys or, if there are more than MAX_LINES, one through the best."""
    by_job = sorted(entries, key=lambda entry: entry.run.name.zfill(9))
    values = list(dict.fromkeys(entry.run.settings[key] for entry in by_job))
    positions: dict[str, float] = {value: position for position, value in enumerate(values)}
    is_numeric = False
    with suppress(ValueError):
        positions, is_numeric = {value: float(value) for value in values}, True

    def get_position(entry: Entry) -> float:
        return positions[entry.run.settings[key]]

    lines: dict[str, list[Entry]] = {}
    for entry in entries:
        other_settings = {other: value for other, value in entry.run.settings.items() if other != key}
        lines.setdefault(format_settings(other_settings), []).append(entry)
    heights = [objective.convert_for_display(entry.value) for entry in entries]
    if len(lines) > MAX_LINES:
        axes.plot(list(map(get_position, entries)), heights, ".", color=MUTED_COLOR, label="every run")
        best_last = sorted(entries, key=lambda entry: objective.sign * entry.value)
        lines = {"the best": list({get_position(entry): entry for entry in best_last}.values())}
    for index, (label, line) in enumerate(lines.items()):
        line.sort(key=get_position)
        errors = _get_error_lengths([entry.value for entry in line], [entry.interval for entry in line])
        shift = 0 if is_numeric else 0.4 * ((index + 0.5) / len(lines) - 0.5)
        axes.errorbar(
            [get_position(entry) + shift for entry in line],
            [objective.convert_for_display(entry.value) for entry in line],
            [list(map(objective.convert_for_display, lengths)) for lengths in errors],
            label=_truncate_label(label),
            **(LINE_STYLE if is_numeric else POINT_STYLE),
        )
    if is_numeric and 0 < 16 * min(positions.values()) <= max(positions.values()):
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(values) <= MAX_CATEGORIES:
        is_rotated = not is_numeric and len(values) * max(map(len, values)) > 56
        labels = [_truncate_label(value, LABEL_WIDTH) for value in values]
        axes.set_xticks(
            list(positions.values()), labels, rotation=40 * is_rotated, ha="right" if is_rotated else "center"
        )
    elif not is_numeric:
        axes.set_xticks([])
    axes.margins(x=0.05 if is_numeric else 0.5 / len(values))
    axes.set(xlabel=_truncate_label(key), ylabel=objective.title, ylim=_limit_range(axes.get_ylim(), heights))
