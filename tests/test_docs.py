"""Every command and program that the docs show works. test_machines.py runs those of docs/machines.md."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import specpipe
from specpipe.config import compose as composing
from specpipe.config.compose import compose
from specpipe.config.keys import CONF
from specpipe.drafter import external
from support import (
    EOS,
    ROOT,
    documented,
    make_job,
    read_lines,
    require_hub,
    write_lines,
    write_model,
    write_untrained_heads,
)

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
SEPARATELY_TESTED_PAGES = "docs/machines.md", "docs/extending.md", "docs/serving.md"
STUB_SERVER = """#!{python}
import http.server, json, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        timings = dict(prompt_ms=1, predicted_ms=1, prompt_n=1, predicted_n=2)
        self.wfile.write(json.dumps(dict(content="", timings=timings)).encode())
    do_POST = do_GET
http.server.HTTPServer.request_queue_size = 32
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def stub_model(tmp_path_factory):
    """For the default model: with a long context, and an untrained head of each kind."""
    directory = tmp_path_factory.mktemp("stub_model")
    write_model(directory, eos_token_id=EOS, max_position_embeddings=8192, vocab_size=400)
    write_untrained_heads(directory)
    return directory


@pytest.fixture
def run_documented(command, stub_model, monkeypatch):
    """Runs a command as it is shown, shortened, on the stub model, in a directory with the files that pages name."""
    monkeypatch.setenv("SPECPIPE_HEADS", str(stub_model / "heads"))
    monkeypatch.setitem(external.DEFAULT_DRAFT_MODELS, str(stub_model).lower(), str(stub_model))
    load = specpipe.load
    monkeypatch.setattr(specpipe, "load", lambda *given: load(f"model.path={stub_model}", *given, "max_new_tokens=4"))
    for name in "questions.jsonl", "spec_bench_60.jsonl":
        write_lines(name, [{"prompt": "Why?"}])
    Path("person.json").write_text('{"type": "object"}')

    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # tests/server sends the requests

    def run(arguments):
        short = [f"model.path={stub_model}", "max_new_tokens=4", "limit=1"]
        if any(argument.startswith(("task=train", "experiment=head_")) for argument in arguments):
            short += "task.tokens=100", "task.epochs=0.5", "task.install=false"
        short += ["hydra.sweeper.n_trials=2"] * ("hydra/sweeper=optuna" in arguments)
        short += ["task.port=0"] * ("task=serve" in arguments)
        is_stored_export = "task=export" in arguments and "output_dir=sweep" in arguments
        code, _, err = command(*arguments, *short * (not is_stored_export), uses_defaults=not is_stored_export)
        assert code == 0, (arguments, err)

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if documented(page) and page not in SEPARATELY_TESTED_PAGES])
@pytest.mark.slow
def test_the_commands_of_a_page(run_documented, page):
    for content in re.findall(r"```yaml\n(# @package.*?)```", (ROOT / page).read_text(), re.DOTALL):
        Path("mine.yaml").write_text(content)
    for arguments in documented(page):
        run_documented(arguments)


def test_the_help_has_every_group_and_only_examples_that_the_docs_have(command):
    code, out, _ = command("--help")
    examples = re.findall(r"^  specpipe .*$", out, re.MULTILINE)
    shown = "".join((ROOT / page).read_text() for page in PAGES)
    assert (code, len(examples) > 5) == (0, True)
    assert [example for example in examples if f"\n{example.strip()}\n" not in shown] == []
    assert all(f"\n{group.name}: " in out for group in CONF.iterdir() if group.is_dir())


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_programs_of_a_page(run_documented, page, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(program, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("name", ["temperature", "batch_size", "long_documents"])
@pytest.mark.slow
def test_the_sweeps_that_no_page_runs(run_documented, name):
    key, values = re.search(r"params:\n +(\S+): (.*)", (CONF / "experiment" / f"{name}.yaml").read_text()).groups()
    assert all(compose([f"experiment={name}", f"{key}={value}"]) for value in values.split(","))
    run_documented([f"experiment={name}", f"{key}={values.rpartition(',')[2]}", "output_dir=out"])
    assert Path("out/report.html").exists()


@pytest.mark.slow
def test_the_benchmark_scripts(run_documented, stub_model, monkeypatch, capsys):
    Path("stub_server").write_text(STUB_SERVER.format(python=sys.executable))
    Path("stub_server").chmod(0o755)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(composing, "compose", lambda given: compose([f"model.path={stub_model}", *given]))
    for script, *arguments in documented("docs/benchmarks.md", "python"):
        count = 48 if "--batch" in arguments else 1
        for name in "spec_bench_60.jsonl", "spec_bench_240.jsonl":
            write_lines(name, [{"turns": ["Why?"]}] * count)
        Path("GPL-3.txt").write_text("A licence. " * 60)
        if "compare" in script or "matrix" in script:
            arguments += "--model", str(stub_model), "--server", "./stub_server", "--max-new-tokens", "4"
        arguments += ["--output", "timings.jsonl"] * ("compare" in script)
        arguments += ["--contexts", "300"] * ("matrix" in script)
        if "gguf" in script:
            arguments[0] = require_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        if "gguf" in script:
            assert Path(arguments[1]).stat().st_size > 1e8
            Path(arguments[1]).unlink()
        elif "matrix" in script:
            assert len(re.findall(r"^\| (100|300) \|", capsys.readouterr().out, re.MULTILINE)) == 5
        elif "quality" in script:
            assert 0 < float(re.search(r"divergence (\S+),", capsys.readouterr().out)[1]) < 0.1
        elif "acceptance" in script:
            assert capsys.readouterr().out.count("tokens per round") == len(arguments) - 1
        else:
            # Every row counts, since compare.py's first compares an engine with itself.
            identical_counts = re.findall(r"\b(\d+)/(\d+)\b", capsys.readouterr().out)
            assert len(identical_counts) > 1
            assert all(int(identical) == int(total) > 0 for identical, total in identical_counts), identical_counts
        if "compare" in script:
            assert {line["prompt"] for line in read_lines("timings.jsonl")} == set(range(16 if count > 1 else 1))


@pytest.mark.slow
def test_a_replay_counts_the_rounds_of_a_real_run(run_documented, stub_model):
    script = runpy.run_path(str(ROOT / "benchmarks" / "acceptance.py"))
    settings = *script["SETTINGS"], "prompts=questions.jsonl", "logits.ignore_eos=true", "tree=dynamic"
    texts = script["record_samples"](make_job(stub_model, *settings, "mode=none"))
    replayed, real = (make_job(stub_model, *settings, "mode=eagle", "tree.max_nodes=24") for _ in range(2))
    result = real.build_pipeline().generate("Why?")
    assert script["replay_samples"](replayed, texts)["rounds"] == result.rounds < len(result.token_ids) - 1


def test_the_documented_plug_ins(command, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    monkeypatch.setattr(sys, "path", list(sys.path))
    drafter, verifier, processor = (
        line.split() for line in re.findall(r'^specpipe prompt="[^"]*" (.*)$', page, re.MULTILINE)
    )

    def run(name, *overrides):
        assert (
            command(
                "prompt=a", "max_new_tokens=120", "logits.logit_bias={64:3,65:3}", f"output_dir={name}", *overrides
            )[0]
            == 0
        )
        return read_lines(f"{name}/results.jsonl")[0]

    plain, drafted = run("plain", "mode=none"), run("drafted", *drafter, "tree=chain")
    assert drafted["token_ids"] == plain["token_ids"]
    assert drafted["accepted"] > 0
    lenient = run("lenient", *verifier, "tree=dynamic", "seed=0")
    assert lenient["lossy"]
    assert lenient["accepted"] > 0
    tokens = run("processed", *processor)["token_ids"]
    assert all(token not in tokens[max(end - 3, 0) : end] for end, token in enumerate(tokens))
    assert any(token in plain["token_ids"][max(end - 3, 0) : end] for end, token in enumerate(plain["token_ids"]))
