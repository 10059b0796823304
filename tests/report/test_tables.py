"""The metrics that papers report, and their tables in Markdown and LaTeX."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from specpipe.output.metrics import summarise_results
from specpipe.report.markup import escape_latex, render_latex, render_markdown
from specpipe.report.runs import read_runs
from specpipe.report.tables import Table, build_acceptance_table, build_category_tables
from synthetic_runs import make_result, write_results

MARKUP_FRAGMENTS = [*"\\`*_{}[]()<>|&~$#!@%^\"'-:.\n a1", "&amp;", "<b>", "http://a.b", "www.a.b", r"\input{x}"]


def test_spec_bench_table_averages_each_questions_speed(tmp_path):
    questions = [("rag", [1], [1]), ("writing", [1, 3], [4, 4]), ("coding", [1], [4])]  # with each turn's seconds
    results, baseline = (
        [
            make_result(request_id, seconds, category=question[0], turn=turn, rounds=5, accepted_by_depth=[4, 1])
            for request_id, question in enumerate(questions)
            for turn, seconds in enumerate(question[side])
        ]
        for side in (1, 2)
    )
    write_results(tmp_path / "s", [], results, baseline)
    runs = read_runs(tmp_path)
    (table,) = build_category_tables(runs)
    assert dict(zip(table.headings[2:], table.rows[0][2:], strict=True)) == {
        "Multi-turn Conversation": f"{(22 / 4 + 11) / (22 / 8 + 11 / 4):.2f}x",
        "Retrieval-aug. Generation": "1.00x",
        "#Mean Accepted Tokens": "2.00",
        "Overall": f"{(11 + 22 / 4 + 11) / (11 + 22 / 8 + 11 / 4):.2f}x",
    }
    assert build_acceptance_table(runs).rows[0][2:] == ["2.00", "80.0%", "25.0%"]


def test_latency_and_throughput_count_from_arrival():
    times = {"first_token_seconds": 1.0, "total_seconds": 3.0}
    results = [
        make_result(0, 2, arrival_seconds=0.0, queue_seconds=0.0, **times),
        make_result(1, 2, arrival_seconds=1.0, queue_seconds=2.0, **times),
    ]
    metrics = summarise_results(results)
    assert metrics["objectives"] == pytest.approx({"end_to_end": 22 / 8, "decode": 20 / 4, "ttft": 2, "tpot": 0.2})
    assert metrics["latency_seconds"]["first_token"]["p90"] == pytest.approx(2.8)
    assert metrics["load"] == pytest.approx(
        {
            "requests_per_second": 2 / 6,
            "output_tokens_per_second": 22 / 6,
            "mean_latency_seconds": 4,
            "mean_queue_seconds": 1,
        }
    )


@given(st.lists(st.sampled_from(MARKUP_FRAGMENTS), min_size=1).map("".join))
def test_markdown_parser_reads_user_text_as_text(text):
    markdown = render_markdown([Table(f"x {text}", ["job", f"x{text}"], [["0", f"x{text}"]])])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    expected = [" ".join(cell.split()) for cell in (f"x {text}", "job", f"x{text}", "0", f"x{text}")]
    assert ["".join(child.content for child in children) for children in cells] == expected


def test_latex_special_characters_are_escaped():
    assert escape_latex("[a_b] 5% & $x$ #1 {y}\n\\input~^ end-to-end --") == (
        r"{[}a\_b{]} 5\% \& \$x\$ \#1 \{y\} \textbackslash{}input\textasciitilde{}\textasciicircum{} end-to-end {-}{-}"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(tmp_path):
    text = "".join(MARKUP_FRAGMENTS) + "é–\x1b"
    tables = render_latex([Table(text, ["job", text], [[fragment, text] for fragment in MARKUP_FRAGMENTS])])
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}" + "\n%s\\end{document}"
    Path(tmp_path, "paper.tex").write_text(document % tables)
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout
