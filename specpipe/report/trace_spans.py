"""Converts a trace to text spans, each with a style key, for the terminal and the HTML page."""

from collections.abc import Iterable
from itertools import cycle

from rich.cells import cell_len

from ..core.request import TracedRound
from ..core.terminal import escape_control_characters
from ..core.trace import TARGET

Span = tuple[str, str]  # (text, style key): the key is a source name, or one of:
FRAME, REJECTED = " frame", " rejected"  # no drafter's name starts with a space
COLORS = ("#1f77b4", "#d9730d", "#2a9444", "#9467bd", "#d62728", "#0e9aa7", "#c2569c", "#8c564b", "#7f7f7f")


def assign_colors(rounds: Iterable[TracedRound]) -> dict[str, str]:
    """Return a color for each draft source."""
    sources = sorted({source for round_trace in rounds for source in round_trace["sources"]} - {TARGET})
    return dict(zip(sources, cycle(COLORS)))


def build_text_spans(rounds: list[TracedRound]) -> list[Span]:
    return [
        (escape_control_characters(text), source)
        for round_trace in rounds
        for text, source in zip(round_trace["text"], round_trace["sources"], strict=True)
    ]


def build_tree_lines(round_trace: TracedRound) -> list[list[Span]]:
    """The root is on the left. The accepted path is the first line, and ends in the target's own token."""
    path, children = round_trace["path"], dict[int, list[int]]()
    style_keys = {0: FRAME} | dict(zip(path[1:], round_trace["sources"], strict=False))
    for node in sorted(range(1, len(round_trace["nodes"])), key=lambda node: node not in style_keys):
        children.setdefault(round_trace["parents"][node], []).append(node)

    def render_subtree(node: int) -> list[list[Span]]:
        label, probability = (
            _show_whitespace(round_trace["nodes"][node]),
            f" {round_trace['chances'][node]:.0%}" * bool(node),
        )
        branches = list(map(render_subtree, children.get(node, ())))
        if node == path[-1] and round_trace["sources"][-1:] == [TARGET]:
            branches.insert(0, [[(_show_whitespace(round_trace["text"][-1]) or "∎", TARGET)]])
        node_spans = [(label, style_keys.get(node, REJECTED)), (probability, FRAME)]
        lines, indent = [], " " * cell_len(label + probability)
        for branch_number, branch in enumerate(branches, 1):
            is_last = branch_number == len(branches)
            fork = [*node_spans, (" ─ " if is_last else " ┬ ", FRAME)]
            lines.append(
                (fork if branch_number == 1 else [(indent + (" └ " if is_last else " ├ "), FRAME)]) + branch[0]
            )
            lines += [[(indent + ("   " if is_last else " │ "), FRAME), *line] for line in branch[1:]]
        return lines or [node_spans]

    return render_subtree(0)


def _show_whitespace(text: str) -> str:
    return escape_control_characters(text).translate(str.maketrans(" \n\t", "·↵→"))
