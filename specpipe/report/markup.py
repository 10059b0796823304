"""Renders tables as Markdown and LaTeX. Every cell is escaped, so user text is never parsed as markup."""

import re
from collections.abc import Iterable

from ..core.terminal import escape_control_characters
from .tables import Table

# Inline markup, and the parts of a URL or an email address that GitHub would turn into a link.
MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-'"}  # they would extend a preceding \\, or form ligatures
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "–": "--",
    }
)


def _join_lines(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def escape_markdown(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", _join_lines(text))


def escape_latex(text: str) -> str:
    return re.sub(r"(?<=\w)\{([-'])\}(?=\w)", r"\1", _join_lines(text).translate(LATEX_ESCAPES))


def render_markdown(tables: Iterable[Table]) -> str:
    sections: list[str] = []
    for table in tables:
        rows = [list(map(escape_markdown, row)) for row in (table.headings, *table.rows)]
        rows.insert(1, ["---" if is_text else "---:" for is_text in table.is_text])
        body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        sections += filter(None, [f"## {escape_markdown(table.title)}", escape_markdown(table.caption), body])
    return "\n\n".join(sections) + "\n"


def render_latex(tables: Iterable[Table]) -> str:
    """Return one float for each table. A table wider than the line is scaled down."""
    lines = [r"% Requires \usepackage{booktabs,graphicx}"]
    for table in tables:
        heading, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in (table.headings, *table.rows))
        alignments = "".join("l" if is_text else "r" for is_text in table.is_text)
        lines += [
            "",
            r"\begin{table}[ht]",
            r"\centering",
            rf"\caption{{{escape_latex(f'{table.title}. {table.caption}')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"
