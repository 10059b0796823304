"""Multirun in one process: shared state, isolation between jobs, and failure handling."""

import gc
import json
import shlex
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from specpipe.api.pipeline import Pipeline
from specpipe.config import job as job_module
from specpipe.task import contention
from specpipe.tree.cost import CostCurve
from support import read_lines, write_lines

PROMPTS = [{"prompt": "abcabcabc", "category": "x"}, {"turns": ["One", "Two"], "category": "y"}, {"prompt": "Three"}]
BENCH = "task=bench", "prompts=p.jsonl", "max_new_tokens=70", "tree=chain", "logits.logit_bias={64:4,65:4}"


@pytest.fixture(autouse=True)
def prompts_file(command):
    write_lines("p.jsonl", PROMPTS)


@pytest.fixture
def model_loads(monkeypatch):
    """Record a weak reference to each loaded model, and the number of models alive at each load."""
    models, alive, load = [], [], job_module.load_model

    def record_load(*arguments):
        alive.append(sum(model() is not None for model in models))
        models.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(job_module, "load_model", record_load)
    return SimpleNamespace(models=models, alive=alive)


def read_result_rows(directory, name="results.jsonl"):
    keys = "id", "turn", "token_ids", "rounds", "drafted", "cached_tokens"
    return [[result[key] for key in keys] for result in read_lines(Path(directory, name))]


def read_json(path):
    return json.loads(Path(path).read_text())


def test_jobs_share_only_model_and_baseline_tokens(command, model_loads):
    assert command("-m", *BENCH, "tree.max_nodes=2,3", "output_dir=s")[0] == 0
    assert len(model_loads.models) == 1
    command(*BENCH, "tree.max_nodes=3", "output_dir=alone")
    assert read_result_rows("s/1") == read_result_rows("alone")
    assert read_result_rows("s/1", "baseline.jsonl") == read_result_rows("alone", "baseline.jsonl")
    first, second = (read_lines(f"s/{job}/baseline.jsonl") for job in (0, 1))
    assert [result["timed_rounds"] for result in first] == [None] * 4
    assert [result["timed_rounds"] for result in second] == [17, None, 17, 17]  # None: it has a next turn
    assert not {result["decode_seconds"] for result in first} & {result["decode_seconds"] for result in second}
    assert second[0]["decode_seconds"] == pytest.approx(sum(second[0]["stage_seconds"].values()))
    assert read_json("s/1/metrics.json")["identical"] == 4
    (traced,), timed = read_lines("s/1/trace.jsonl"), read_lines("s/1/results.jsonl")[0]
    assert (timed["trace"], traced["token_ids"][:48]) == (None, timed["token_ids"][:48])
    assert "Each round's tree" in Path("s/report.html").read_text()


@pytest.mark.slow
def test_baseline_tokens_are_not_reused_across_settings_or_on_mismatch(command):
    command("-m", *BENCH, "limit=1", "logits.temperature=0,1", "output_dir=s")
    assert read_lines("s/1/baseline.jsonl")[0]["timed_rounds"] is None
    arguments = "-m", *BENCH, "limit=1", "tree.max_nodes=2,3", "output_dir=t"
    command(*arguments)
    (line,) = read_lines("t/0/baseline.jsonl")
    write_lines("t/0/baseline.jsonl", [line | {"token_ids": [1] * 70}])
    shutil.rmtree("t/1")
    command(*arguments)
    assert read_lines("t/1/baseline.jsonl")[0]["token_ids"] == line["token_ids"]


def test_invalid_job_config_is_recorded_in_error_file(command):
    code, out, err = command("-m", *BENCH, "limit=1", "mode=recall,suffix", "drafter.max_match=0,3", "output_dir=s")
    errors = [read_json(f"s/{job}/error.json")["error"] for job in range(3)]
    assert errors[:2] == ["unknown key drafter.max_match"] * 2
    assert errors[2].startswith("drafter.max_match: should be greater")
    assert (code, err.splitlines()[-1]) == (1, "error: 3 of 4 jobs failed: 0, 1, 2")
    assert "mode=suffix drafter.max_match=3" in out.splitlines()[-1]


def test_crashed_job_releases_model_and_is_retried_on_resume(command, model_loads, monkeypatch):
    arguments = "-m", "prompt=a", "runtime.backend=torch", "runtime.dtype=float64,float32", "output_dir=s"
    step = Pipeline.step

    def step_or_raise(self):
        if self.model.backend.model.dtype == torch.float64:
            raise RuntimeError("no memory")
        step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "step", step_or_raise)
        assert command(*arguments)[0] == 1
    failure = read_json("s/0/error.json")
    assert (failure["error"], "step_or_raise" in failure["traceback"]) == ("RuntimeError: no memory", True)
    assert (model_loads.alive, len(read_result_rows("s/1"))) == ([0, 0], 1)
    gc.collect()
    assert not any(model() for model in model_loads.models)
    assert command(*arguments)[0] == 0
    assert not Path("s/0/error.json").exists()


def test_interrupted_sweep_resumes_with_same_seed(command, monkeypatch):
    arguments = (
        "-m",
        "prompts=p.jsonl",
        "logits=sample",
        "mode=none,suffix,recall",
        "runtime.max_batch=1",
        "output_dir=s",
    )
    step = Pipeline.step

    def step_or_interrupt(self):
        path = Path("s/1/results.jsonl")
        if path.exists() and path.read_text().count("\n") == 2:
            monkeypatch.setattr(Pipeline, "step", step)
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(Pipeline, "step", step_or_interrupt)
    assert command(*arguments)[0] == 130
    finished, kept = Path("s/0/results.jsonl").read_text(), Path("s/1/results.jsonl").read_text().splitlines(True)[:2]
    Path("s/1/results.jsonl").write_text("".join(kept) + '{"id": 1, "tur')
    code, _, err = command(*arguments)
    assert (code, Path("s/0/results.jsonl").read_text()) == (0, finished)
    assert Path("s/1/results.jsonl").read_text().startswith("".join(kept))
    assert (
        [row[:3] for row in read_result_rows("s/0")]
        == [row[:3] for row in read_result_rows("s/1")]
        == [row[:3] for row in read_result_rows("s/2")]
    )
    assert err.count("4/4") >= 3  # the report compares each job with mode=none


def test_different_sweep_does_not_overwrite_directory(command):
    command("-m", "prompt=a", "mode=none,recall", "output_dir=s")
    before = [Path(f"s/{job}/results.jsonl").read_text() for job in (0, 1)]
    code, _, err = command("-m", "prompt=b", "mode=none,recall", "output_dir=s")
    assert (code, "contains a run with another prompt" in err) == (1, True)
    assert [Path(f"s/{job}/results.jsonl").read_text() for job in (0, 1)] == before
    assert "contains a single run" in command("-m", "prompt=a", "output_dir=s/0")[2]


def test_best_job_of_user_experiment_reruns_as_single_run(command):
    Path("elsewhere").mkdir()
    Path("elsewhere/q.txt").write_text("Hello\n")
    Path("elsewhere/my sweep.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /task: bench\nprompts: q.txt\nsystem: ${x}\n"
        "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      mode: recall,suffix\n      drafter.offset: 2\n"
    )
    _, out, _ = command("experiment=elsewhere/my sweep.yaml", "stop=a,b", "output_dir=s")
    program, *best_arguments = shlex.split(out.splitlines()[-1])
    assert (program, command(*best_arguments, "output_dir=again")[0]) == ("specpipe", 0)
    assert read_json("again/config.json")["config"] == read_json("s/1/config.json")["config"]


def test_repeat_yaml_reproduces_run(command, monkeypatch):
    text = "It's ${oc.env:HOME}, 1e3: é\n"
    arguments = "experiment=merged", "drafter.sources.suffix.offset=2", "logits=sample", "tree=choices"
    assert command(*arguments, "tree.choices=[[0],[0,0]]", f"system={text}", "prompts=p.jsonl", "output_dir=a")[0] == 0
    monkeypatch.chdir("a")
    assert command("experiment=repeat.yaml", "output_dir=../b")[0] == 0
    assert read_result_rows("../b") == read_result_rows("../a")
    first, second = (read_json(f"../{name}/config.json")["config"] for name in "ab")
    assert second | {"seed": None, "prompts": "p.jsonl"} == first
    assert first["system"] == text


@pytest.mark.slow
def test_cpu_contention_sets_shared_cores(command, monkeypatch):
    monkeypatch.setattr(contention, "CONTENTION_FRACTION", 0)
    slow_overrides = "drafter=custom", "drafter._target_=support.SlowDrafter", "tree=chain", "max_new_tokens=4"
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            out = command("-m", "task=bench", "prompt=a", *slow_overrides, "output_dir=s")[1]
        finally:
            busy.kill()
    assert read_json("s/0/metrics.json")["shared_cores"]
    assert "shared cores" in out
    monkeypatch.setattr(contention.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=1, nice=0, system=1)])
    command("task=bench", "prompt=a", *slow_overrides, "output_dir=alone")
    assert not read_json("alone/metrics.json")["shared_cores"]


def test_parallel_jobs_reserve_distinct_gpus_or_wait(monkeypatch, tmp_path):
    selected_devices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)

    def reserve_third_gpu():
        with contention.reserve_gpu(str(tmp_path)):
            pass

    waiting = threading.Thread(target=reserve_third_gpu)
    with contention.reserve_gpu(str(tmp_path)):
        with contention.reserve_gpu(str(tmp_path)):
            waiting.start()
            waiting.join(0.2)
            assert selected_devices == [0, 1]
        waiting.join()
    assert selected_devices == [0, 1, 1]


def test_a_sweep_has_one_cost_curve_also_when_it_is_resumed(command, monkeypatch):
    curves = (CostCurve(rows=[1, 64], seconds=[1.0, 1.0 + index / 100]) for index in range(1, 99))
    monkeypatch.setattr("specpipe.tree.cost._get_current_curve", lambda *_: next(curves))
    for modes in "recall,suffix", "recall,suffix,lookahead":
        assert command("-m", "prompt=a", f"mode={modes}", "output_dir=s")[0] == 0
    used_curves = [json.loads(Path(f"s/{job}/metrics.json").read_text())["tree"]["cost_curve"] for job in range(3)]
    assert [curve["seconds"] for curve in used_curves] == [[1.0, 1.01]] * 3


def test_a_mode_without_a_head_is_skipped_in_a_sweep(command):
    code, out, _ = command("-m", "task=bench", "prompt=a", "mode=none,medusa,external", "output_dir=s")
    assert (code, out.count("skipped"), "no medusa head is known" in " ".join(out.split())) == (0, 2, True)
    assert command("-m", "prompt=a", "mode=medusa,eagle")[0] == command("prompt=a", "mode=medusa")[0] == 1
