"""`task=report` and traces."""

import base64
import html
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from specpipe.report.trace_spans import build_tree_lines
from support import Oracle, make_pipeline, read_lines, write_lines
from synthetic_runs import read_report_rows, write_run

MARKUP_TEXT = "=1+1 <script>document.title='run'</script><img src=x> ${oc.env:HOME} [red]$x^$ \x1b[2J"

COUNT_CLIPPED_ELEMENTS = """<script>onload = () => document.title = "clipped: " + [0, 1].map(index =>
  [...frames[index].document.querySelectorAll("html, table, th, td")].filter(element =>
    element.scrollWidth > element.clientWidth + 1 || element.getBoundingClientRect().right > frames[index].innerWidth
  ).length)</script>"""


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def markup_sweep(command, tiny_with_eos):
    """Run a sweep whose outputs are constrained to contain HTML, an escape sequence and a formula."""
    forced = {"regex": r"=<b>\x1b\[2J\$\{x\}</b>"}
    lines = [
        {"id": f"{MARKUP_TEXT}{n}", "category": MARKUP_TEXT, "prompt": MARKUP_TEXT[:20], "logits": forced}
        for n in range(2)
    ]
    write_lines("@p.jsonl", lines)
    write_lines("=p.jsonl", lines)
    arguments = "task=bench", "prompts=@p.jsonl,=p.jsonl", "tree.max_nodes=1,4", "max_new_tokens=17", "tree=dynamic"
    return command(
        "-m", *arguments, f"system={MARKUP_TEXT}", f"model.path={tiny_with_eos}", "trace=true", "output_dir=s"
    )


def test_user_text_is_escaped_in_terminal_csv_and_html(markup_sweep):
    code, out, err = markup_sweep
    assert (code, "\x1b" in out + err) == (0, False)
    assert "[red]$x^$ \\x1b[2J" in out
    assert {row["prompts"] for row in read_report_rows("s")} == {"'@p.jsonl", "'=p.jsonl"}
    assert not any(cell.startswith(tuple("=+@")) for row in read_report_rows("s") for cell in (*row, *row.values()))
    page = ParsedPage(Path("s/report.html").read_text())
    assert not page.tags & {"script", "b", "link", "a"}
    assert "=<b>\\x1b[2J${x}</b>" in page.text
    assert "${oc.env:HOME}" in page.text
    assert len(page.images) == 6
    charts = [ElementTree.fromstring(base64.b64decode(image.partition(";base64,")[2])) for image in page.images]
    assert "=1+1 <script>" in "".join(charts[3].itertext())
    assert "tree.max_nodes" in "".join(charts[2].itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_browser_renders_page_without_scripts_blocked_resources_or_clipping(markup_sweep, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [
        f"--user-data-dir={tmp_path / 'profile'}",
        "--enable-logging=stderr",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]

    def load_page(path):
        arguments = "chromium", *flags, "--dump-dom", path.as_uri()
        return subprocess.run(arguments, capture_output=True, text=True, timeout=120)

    browser = load_page(page := tmp_path / "s" / "report.html")
    assert "<title>specpipe: s</title>" in browser.stdout
    assert browser.stdout.count('<img src="data:') == browser.stdout.count("<img") == 6
    assert "CONSOLE" not in browser.stderr
    frames = (f'<iframe width={width} srcdoc="{html.escape(page.read_text())}"></iframe>' for width in (1300, 360))
    Path("frames.html").write_text('<meta charset="utf-8">' + "".join(frames) + COUNT_CLIPPED_ELEMENTS)
    assert "<title>clipped: 0,0</title>" in load_page(tmp_path / "frames.html").stdout


def test_report_requires_results_and_tolerates_corrupt_run(command):
    assert "no results are under" in command("task=report")[2]
    write_run("s/0", ["mode=a"], 1, 2)
    write_run("s/1", ["mode=b"], 1, 2)
    Path("s/1/results.jsonl").write_text("nonsense\n")
    code, out, _ = command("task=report", "output_dir=s")
    assert (code, "line 1: not a result" in out, out.splitlines()[-1]) == (0, True, "specpipe mode=a")
    assert "no run has a trace" in command("task=report", "output_dir=s", "task.trace=4")[2]


def test_trace_matches_expected_sources_paths_and_probabilities(tiny):
    baseline = make_pipeline(tiny, "mode=none").generate("Hi", max_new_tokens=8)
    drafter = Oracle(baseline.token_ids, mistakes=[2], rank=1)
    pipeline = make_pipeline(tiny, "tree=choices", "tree.choices=[[0],[1],[1,0],[1,1]]", drafter=drafter)
    result = pipeline.generate("Hi", max_new_tokens=8, trace=True)
    source_initials = ["".join(source[0] for source in round_trace["sources"]) for round_trace in result.trace]
    assert source_initials == ["t", "ot", "oot", "ot"]
    assert [round_trace["path"] for round_trace in result.trace] == [[0], [0, 2], [0, 2, 4], [0, 2]]
    assert result.trace[2]["parents"] == [-1, 0, 0, 2, 2]
    assert result.trace[2]["chances"] == [1, 0.6, 0.24, 0.144, 0.058]
    assert baseline.text.startswith("".join(text for round_trace in result.trace for text in round_trace["text"]))
    assert baseline.trace is None


def test_tree_rendering_puts_accepted_path_first():
    round_trace = {
        "nodes": ["a", " b", "c", "d", "\n"],
        "parents": [-1, 0, 0, 1, 2],
        "chances": [1, 0.5, 0.3, 0.2, 0.1],
    }
    lines = build_tree_lines(round_trace | {"path": [0, 2], "text": ["c", "e"], "sources": ["recall", "target"]})
    assert ["".join(text for text, _ in line) for line in lines] == [
        "a ┬ c 30% ┬ e",
        "  │       └ ↵ 10%",
        "  └ ·b 50% ─ d 20%",
    ]
    assert [span for span in lines[0] if span[0] in "ce" and span[0]] == [("c", "recall"), ("e", "target")]


def test_trace_records_token_sources_and_report_prints_it(command, tiny_with_eos):
    forced = {"regex": "[a-z]{12}!!!!", "logit_bias": {"64": 50}}  # the letter a
    write_lines("p.jsonl", [{"id": 4, "prompt": "Hi", "prediction": "a" * 12, "logits": forced}])
    arguments = "experiment=merged", "tree=chain", "prompts=p.jsonl", "max_new_tokens=16", "output_dir=out"
    code, out, err = command(*arguments, "trace=true", f"model.path={tiny_with_eos}")
    (result,) = read_lines("out/results.jsonl")
    assert (code, out) == (0, "a" * 12 + "!!!!\n")
    assert {"target", "supplied", "grammar"} <= {
        source for round_trace in result["trace"] for source in round_trace["sources"]
    }
    tree_rows = re.findall(r"^ +\d+  .*$", err, re.MULTILINE)
    assert len(tree_rows) == 1 + result["rounds"]
    assert "\n".join(tree_rows) in command("task=report", "output_dir=out", "task.trace=4")[1]


@pytest.mark.parametrize("mode", ["lookahead", "token_recycling"])
def test_tracing_preserves_batch_output_and_counts_every_token(tiny, flat_cost_curve, mode):
    runs = []
    for trace in False, True:
        pipeline = make_pipeline(
            tiny, f"mode={mode}", "runtime.max_batch=2", "logits.logit_bias={64:4,65:4}", flat_cost_curve
        )
        runs.append(pipeline.generate_all(["a", "b", "c"], max_new_tokens=30, trace=trace))
    for baseline, result in zip(*runs, strict=True):
        assert (result.token_ids, result.drafted) == (baseline.token_ids, baseline.drafted)
        assert sum(len(round_trace["nodes"]) - 1 for round_trace in result.trace) == result.drafted
        assert sum(round_trace["sources"].count(mode) for round_trace in result.trace) == result.accepted
        assert all(build_tree_lines(round_trace) for round_trace in result.trace)
