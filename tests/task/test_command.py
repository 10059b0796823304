import io
import json
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from specpipe.core.terminal import escape_control_characters
from support import ROOT, read_lines, write_lines

PROMPT_RECORDS = [
    {"question_id": 7, "category": "[b]chat", "turns": ["One", "Two"]},
    {"id": "m", "messages": [{"role": "user", "content": "Three"}], "max_new_tokens": 3},
    {"token_ids": [1, 2, 3], "seed": 5, "logits": {"temperature": 1}},
]


def read_token_ids(directory, name="results.jsonl"):
    return {(r["id"], r["turn"], r["sample"]): r["token_ids"] for r in read_lines(Path(directory, name))}


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def test_generate_writes_only_text_to_stdout(command):
    code, out, err = command("prompt=Hello, ${world}!", "mode=none")
    (directory,) = Path("outputs").iterdir()
    (result,) = read_lines(directory / "results.jsonl")
    assert (code, out) == (0, result["text"] + "\n")
    assert err.splitlines()[-1].startswith("8 tokens at ")
    assert result["prompt_tokens"] == len("<user>Hello, ${world}!<assistant>")
    metrics = read_metrics(directory)
    assert (metrics["tokens_per_round"], metrics["acceptance_rate"], metrics["format_version"]) == (1, None, 4)
    assert metrics["decode_tokens_per_second"] == pytest.approx(7 / result["decode_seconds"])
    assert (metrics["mode"], metrics["dtype"], metrics["max_batch"]) == ("none", "float32", 1)
    assert {path.name for path in directory.iterdir()} == {
        "config.json",
        "repeat.yaml",
        "results.jsonl",
        "metrics.json",
    }


def test_prompt_is_read_from_stdin(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfPiped\r\n")))
    assert command("prompt=-")[1] == command("prompt=Piped")[1]


def test_prompts_file_supports_turns_samples_and_request_settings(command):
    write_lines("p.jsonl", PROMPT_RECORDS)
    code, out, _ = command("prompts=p.jsonl", "output_dir=a", "n=2", "logits=sample", "seed=1", "runtime.max_batch=1")
    results = read_lines("a/results.jsonl")
    assert (code, out) == (0, "".join(result["text"] + "\n" for result in results))
    assert [len(result["token_ids"]) for result in results] == [8, 8, 8, 8, 3, 3, 8, 8]
    assert len({result["seed"] for result in results}) == 8
    assert results[6]["seed"] == 5
    first = results[0]
    assert results[1]["prompt_tokens"] == len(f"<user>One<assistant>{first['text']}<user>Two<assistant>".encode())
    assert command("prompt=One", "logits=sample", f"seed={first['seed']}")[1] == first["text"] + "\n"
    command("prompts=p.jsonl", "output_dir=b", "n=2", "logits=sample", "seed=1")
    assert read_token_ids("b") == read_token_ids("a")


def test_prompts_file_tolerates_bom_crlf_blank_lines_and_key_case(command):
    clean = write_lines(Path("clean.jsonl"), PROMPT_RECORDS).read_text()
    Path("my, é.jsonl").write_bytes(("\ufeff\n" + clean.replace("turns", "Turns")).replace("\n", "\r\n\r\n").encode())
    command("prompts=clean.jsonl", "output_dir=a")
    command("prompts=my, é.jsonl", "output_dir=b")
    assert read_token_ids("b") == read_token_ids("a")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b'{"prompt": ', "not JSON"),
        (b'["a"]', "should be an object"),
        (b'{"title": "a"}', "needs exactly one of"),
        (b'{"prompt": 5}', "prompt: should be a valid string"),
        (b'{"turns": []}', "turns"),
        (b'{"prompt": "a", "id": 0}', "also on line 1"),
        (b'{"prompt": "a", "logits": {"heat": 1}}', "unknown key logits.heat"),
        (b'{"messages": [{"role": "user"}]}', "needs content"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "%s"}' % (b"a" * 300), "no room in the context of 256"),
    ],
)
def test_invalid_prompts_file_is_rejected_with_line_number(command, line, expected_message):
    Path("p.jsonl").write_bytes(b'{"prompt": "fine"}\n' + line)
    code, out, err = command("prompts=p.jsonl")
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert "p.jsonl, line 2" in err
    assert expected_message in err
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["prompt=a", "model.path=./no/such/directory"], "model.path=./no/such/directory"),
        (["prompt=a", "model.path=."], "config.json"),
        (["prompts=absent.jsonl"], "cannot read absent.jsonl"),
        (["prompt=a", "prompts=b"], "not both"),
        ([], "no prompt: set"),
        (["prompt=a", "tree.nodes=3"], "unknown key tree.nodes"),
        (["prompt=a", "runtime.device=cuda:99"], "runtime.device=cuda:99"),
        (["prompt=a", "runtime.dtype=float64"], "only the torch back end"),
        (["prompt=a", "output_dir=/dev/null/out"], "/dev/null/out"),
    ],
)
def test_invalid_input_gives_one_line_error(command, arguments, expected_message):
    code, out, err = command(*arguments)
    assert (code, out) == (1, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert "Error executing" not in err
    assert expected_message in err


def test_context_overflow_in_later_turn_fails_only_that_conversation(command):
    write_lines("p.jsonl", [{"turns": ["a", "b" * 250, "c"]}, {"prompt": "d"}])
    code, _, err = command("prompts=p.jsonl", "output_dir=out")
    assert [result["finish_reason"] for result in read_lines("out/results.jsonl")] == ["length", "error", "length"]
    assert code == 1
    assert "id 0, turn 1" in err


def test_run_resumes_after_truncated_line_and_rejects_changed_config(command):
    write_lines("p.jsonl", PROMPT_RECORDS)
    arguments = "prompts=p.jsonl", "output_dir=out", "logits=sample"
    command(*arguments)
    expected_tokens, path = read_token_ids("out"), Path("out/results.jsonl")
    first, second, *_ = path.read_text().splitlines(keepends=True)
    path.write_text(first + second[:40])
    assert command(*arguments)[0] == 0
    assert read_token_ids("out") == expected_tokens
    assert path.read_text().startswith(first)
    assert read_metrics("out")["requests"] == 4
    assert "another tree.max_nodes" in command(*arguments, "tree.max_nodes=3")[2]
    write_lines("p.jsonl", PROMPT_RECORDS[:2])
    assert "another prompts file" in command(*arguments)[2]
    assert read_token_ids("out") == expected_tokens


def test_run_stored_without_drafter_weights_key_resumes(command, tiny):
    arguments = "prompt=a", "mode=external", f"drafter.path={tiny}", "output_dir=out"
    command(*arguments)
    record = json.loads(Path("out/config.json").read_text())
    del record["config"]["drafter"]["weights"]
    Path("out/config.json").write_text(json.dumps(record))
    assert "another drafter.weights" in command(*arguments, "drafter.weights=int8")[2]
    assert command(*arguments)[0] == 0


def test_bench_compares_with_baseline(command):
    write_lines("p.jsonl", PROMPT_RECORDS)
    code, out, _ = command("task=bench", "prompts=p.jsonl", "output_dir=out", "logits=sample", "tree=dynamic")
    metrics = read_metrics("out")
    assert (code, metrics["identical"], metrics["baseline"]["tokens_per_round"]) == (0, 4, 1)
    assert metrics["speedup"] == pytest.approx(
        metrics["decode_tokens_per_second"] / metrics["baseline"]["decode_tokens_per_second"]
    )
    assert metrics["categories"]["[b]chat"]["requests"] == 2
    assert all(part in out for part in ("[b]chat", "4/4", "verify"))
    assert read_token_ids("out") == read_token_ids("out", "baseline.jsonl")


def test_bench_has_default_prompts_and_reusable_cost_curve(command):
    assert command("task=bench", "limit=2", "output_dir=a", "max_new_tokens=60")[0] == 0
    assert list(read_metrics("a")["categories"]) == ["writing", "question"]
    command("task=bench", "limit=2", "output_dir=b", "max_new_tokens=60", "tree.cost_curve=a/cost_curve.json")
    assert read_metrics("a")["drafted_per_round"] == read_metrics("b")["drafted_per_round"]


def test_bench_reports_slowdown(command):
    slow_overrides = "drafter=custom", "drafter._target_=support.SlowDrafter", "tree=chain"
    assert "slower than the baseline" in command("task=bench", "prompt=a", *slow_overrides)[1]


def test_sweep_shares_seed_and_continues_after_failed_job(command):
    code, _, err = command(
        "-m", "prompt=a, b", "logits=sample", "mode=none,recall", "tree.max_nodes=-1,4", "output_dir=s"
    )
    assert code == 1
    assert err.count("error: tree.max_nodes") == 2
    assert read_token_ids("s/1") == read_token_ids("s/3")
    assert [read_metrics(f"s/{job}")["mode"] for job in (1, 3)] == ["none", "recall"]


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2J\r\x9b\tb\n") == "a\\x1b[2J\\x0d\\x9b\tb\n"


@pytest.mark.slow
def test_sigint_keeps_finished_results(tiny, tmp_path):
    prompts, results = write_lines(tmp_path / "p.jsonl", [{"prompt": "a"}] * 5000), tmp_path / "results.jsonl"
    arguments = [sys.executable, ROOT / "run.py", f"model.path={tiny}", f"prompts={prompts}", f"output_dir={tmp_path}"]
    with subprocess.Popen(
        [*arguments, "mode=none"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores SIGINT
    ) as run:
        while run.poll() is None and not (results.exists() and results.read_text().count("\n") >= 3):
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        err = run.communicate()[1]
    finished = [result for result in read_lines(results) if result["finish_reason"] == "length"]
    assert run.returncode == 130
    assert "Traceback" not in err
    assert 3 <= len(finished) == read_metrics(tmp_path)["requests"] < 5000


def test_progress_does_not_interleave_with_output_on_terminal(command, monkeypatch):
    lines = [{"prompt": "a", "max_new_tokens": 30}, {"prompt": "b", "max_new_tokens": 6}]
    write_lines("two.jsonl", [line | {"logits": {"logit_bias": {64: 100}}} for line in lines])
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with redirect_stdout(terminal), redirect_stderr(terminal):
        assert command("prompts=two.jsonl", "mode=none")[0] == 0
    printed_lines = terminal.getvalue().splitlines()
    assert [line for line in printed_lines if line.startswith("a")] == ["a" * 30, "a" * 6]
    assert sum(line.startswith("[") for line in printed_lines) == 2


def test_missing_device_error_has_no_prompt_location(command):
    assert command("prompt=a", "runtime.device=cuda:99")[2].startswith("error: runtime.device=cuda:99")
