"""Files from earlier releases load without loss. Never rewrite stored/: add a directory for each new version."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specpipe import UserError
from specpipe.config.compose import compose
from specpipe.config.job import Job, ModelLoader
from specpipe.config.origin import Origin
from specpipe.head.stored import read_header
from specpipe.model.info import ModelInfo
from specpipe.output.directory import OutputDirectory
from specpipe.output.metrics import summarise_results
from specpipe.output.results import ResultsFile
from specpipe.output.stored_config import restore_settings
from specpipe.prompts import read_conversations
from specpipe.tree.cost import read_curve
from support import ROOT, make_pipeline, read_lines, write_lines

V1 = ROOT / "tests" / "stored" / "v1"
DRAFTER_OVERRIDES = {
    "recall": ["tree=chain"],
    "suffix": ["tree=chain"],
    "ngram_mod": ["tree=chain", "drafter.n=2"],
    "lookahead": ["drafter.window=2", "drafter.ngram=3", "drafter.guesses=2"],
}


@pytest.mark.parametrize("mode", DRAFTER_OVERRIDES)
def test_stored_drafter_state_loads_without_loss(tiny, mode):
    path = V1 / f"{mode}.safetensors"
    drafter = make_pipeline(
        tiny, f"mode={mode}", *DRAFTER_OVERRIDES[mode], f"drafter.load_memory={path}"
    ).stages.drafter
    torch.testing.assert_close(drafter.export_tensors(), load_file(path), atol=0, rtol=0)


def test_stored_results_and_cost_curve_load_without_loss(tmp_path):
    (line,) = read_lines(V1 / "results.jsonl")
    (result,) = ResultsFile(shutil.copy(V1 / "results.jsonl", tmp_path / "results.jsonl")).results.values()
    assert line.items() <= asdict(result).items()
    assert summarise_results([result])["latency_seconds"]["first_token"]["p50"] == line["prefill_seconds"]
    assert (
        json.loads((V1 / "cost_curve.json").read_text()).items()
        <= read_curve(V1 / "cost_curve.json").model_dump().items()
    )


def test_stored_directory_resumes_with_original_command(tmp_path, tiny):
    def open_directory(*overrides):
        job = Job(restore_settings(compose(["prompt=Hi", "seed=3", *overrides]), tmp_path, Origin()))
        job.model_loader.model_info = ModelInfo(str(tiny))  # the recorded model is on the hub
        return OutputDirectory(tmp_path, job, read_conversations(job.config))

    shutil.copy(V1 / "config.json", tmp_path)
    with pytest.raises(UserError, match=r"another cache\.max_length"):
        open_directory("cache.max_length=99")
    open_directory("cache=contiguous")
    for _ in range(2):
        open_directory().open_results("results.jsonl")
        record = json.loads((tmp_path / "config.json").read_text())
        assert (record["format_version"], record["config"]["drafter"]["_target_"]) == (4, "specpipe.drafter.Recall")


def test_version_1_directory_is_reported(command):
    shutil.copytree(V1, "old")
    code, out, _ = command("task=report", "output_dir=old")
    assert (code, "is the only ranked run" in out) == (0, True)


def restore_directory(version, tiny):
    """Copy a stored directory to `old`, and return the arguments that its runs share."""
    shutil.copytree(V1.with_name(version), "old")
    shutil.copytree(tiny, "tiny")
    shutil.copy("old/p.jsonl", ".")
    return "model.path=tiny", "prompts=p.jsonl", "max_new_tokens=6", "seed=3", "runtime.backend=torch"


def pin_model_digests(monkeypatch):
    """The bytes of the tiny model depend on the versions of torch and transformers."""
    record = json.loads((V1.with_name("v4") / "config.json").read_text())
    monkeypatch.setattr(ModelLoader, "file_digests", record["inputs"]["model.path"])


@pytest.mark.parametrize("version", ["v2", "v3", "v4"])
def test_stored_benchmark_is_reported_and_resumes(command, tiny, version, monkeypatch):
    arguments = restore_directory(version, tiny)
    pin_model_digests(monkeypatch)
    code, out, _ = command("task=report", "output_dir=old")
    speedup = json.loads(Path("old/metrics.json").read_text())["speedup"]
    assert (code, f"{speedup:.2f}x" in out, "2/2" in out) == (0, True, True)
    before = read_lines("old/results.jsonl")
    assert command("task=bench", "tree=chain", *arguments, "output_dir=old")[0] == 0
    assert all(old.items() <= new.items() for old, new in zip(before, read_lines("old/results.jsonl"), strict=True))


def test_version_3_run_resumes_without_checkpoint_defaults(command, tiny):
    arguments = "task=bench", "tree=chain", *restore_directory("v3", tiny)
    command(*arguments, "output_dir=expected")
    expected_ids = read_lines("expected/results.jsonl")[1]["token_ids"]
    generation_config = {
        "repetition_penalty": 9.0,
        "suppress_tokens": expected_ids,
        "bad_words_ids": [expected_ids[:1]],
    }
    Path("tiny/generation_config.json").write_text(json.dumps(generation_config))
    for _ in range(2):  # the first resume upgrades config.json
        write_lines("old/results.jsonl", read_lines("old/results.jsonl")[:1])
        assert command(*arguments, "output_dir=old")[0] == 0
        assert read_lines("old/results.jsonl")[1]["token_ids"] == expected_ids


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_stored_shards_and_checkpoint_reproduce_head(command, tiny, version, monkeypatch):
    arguments, head = restore_directory(version, tiny), Path("old/train/head.safetensors")
    pin_model_digests(monkeypatch)
    monkeypatch.setattr(ModelInfo, "fingerprint", read_header(head).fingerprint)
    stored, metrics = head.rename("stored.safetensors"), head.with_name("metrics.json")
    training_overrides = "task.minutes=null task.tokens=99 task.epochs=1 task.steps=1 task.install=false"
    stored_metrics = json.loads(metrics.read_text())
    assert command("task=train", "mode=medusa", *training_overrides.split(), *arguments, "output_dir=old/train")[0] == 0
    torch.testing.assert_close(load_file(head), load_file(stored))
    assert all(
        json.loads(metrics.read_text())[key] == stored_metrics[key] for key in ("tokens", "updates", "writing_seconds")
    )


def test_stored_head_loads_and_drafts(tiny, monkeypatch):
    path = V1 / "head.safetensors"
    monkeypatch.setattr(ModelInfo, "fingerprint", read_header(path).fingerprint)  # torch's random weights may change
    pipeline = make_pipeline(tiny, "mode=eagle", f"drafter.path={path}", "tree=chain", "tree.max_depth=2")
    assert pipeline.generate("Hi", max_new_tokens=9).drafted > 8
