"""A resume compares the config and the content of every input with those that the directory recorded."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

from specpipe import UserError
from specpipe.config.origin import Origin
from specpipe.core.request import Result
from specpipe.output import source_files, stored_config
from specpipe.output.directory import OutputDirectory, get_baseline_key
from specpipe.output.source_files import find_source_files
from specpipe.output.stored_config import DefaultChange, find_changed_keys, restore_settings
from specpipe.prompts import read_conversations
from support import make_job, write_untrained_heads

CUSTOM_SOURCE = """
from specpipe.drafter import NoDrafter
from specpipe.tree import Chain
from specpipe.verifier import Match

class MyDrafter(NoDrafter): pass
class MyTree(Chain): pass
class MyVerifier(Match): pass

def process_logits(logits, prompt, output, table=None):
    from .helpers import BIAS
    return logits + BIAS
"""
CUSTOM_OVERRIDES = {
    "drafter": ["drafter=custom", "drafter._target_=user_parts.parts.MyDrafter"],
    "drafter.sources.a": ["drafter=merged", "+drafter.sources.a._target_=user_parts.parts.MyDrafter"],
    "tree": ["tree=chain", "tree._target_=user_parts.parts.MyTree"],
    "verifier": ["verifier._target_=user_parts.parts.MyVerifier"],
    "logits.custom.a": ["+logits.custom.a._target_=user_parts.parts.process_logits"],
}


@pytest.fixture(autouse=True)
def working_directory(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "model")


@pytest.fixture
def user_package(tmp_path, monkeypatch):
    (package := tmp_path / "user_parts").mkdir()
    for name, source in {"__init__": "", "parts": CUSTOM_SOURCE, "helpers": "BIAS = 0\n", "unused": ""}.items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    for name in [name for name in sys.modules if name.startswith("user_parts")]:
        del sys.modules[name]


def run_job(*overrides, model="model", finish_reason="length"):
    """Open the directory `out` as a task does, and store one result."""
    job = make_job(model, "prompt=Hi", *overrides)
    directory = OutputDirectory(Path("out"), job, read_conversations(job.config))
    directory.open_results("results.jsonl").add_result(Result(0, 0, 0, None, 0, 1, finish_reason=finish_reason))
    return directory


def append_newline(path):
    Path(path).write_text(Path(path).read_text() + "\n")


def flip_last_byte(path):
    """Keep the size and the modification time."""
    status, content = os.stat(path), Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def rewrite_metadata(path, comment):
    with safe_open(path, "pt") as file:
        content = save(load_file(path), file.metadata() | {"comment": comment})
    Path(path).write_bytes(content)


def assert_rejected(expected_text, *overrides):
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(UserError) as raised:
        run_job(*overrides)
    assert expected_text in str(raised.value)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_changed_model_file_is_named():
    run_job()
    for name in "model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja":
        original = (path := Path("model", name)).read_bytes()
        (flip_last_byte if path.suffix == ".safetensors" else append_newline)(path)
        assert_rejected(f"model.path ({name})")
        path.write_bytes(original)
    run_job()
    Path("model/generation_config.json").unlink()
    assert_rejected("model.path (generation_config.json)")


def test_moved_inputs_with_same_content_are_accepted():
    Path("a.json").write_text('{"type": "boolean"}')
    Path("a.txt").write_text("corpus")
    run_job("mode=suffix", "logits.json_schema=a.json", "drafter.corpus=a.txt")
    for old, new in ("model", "moved"), ("a.json", "b.json"), ("a.txt", "b.txt"):
        shutil.move(old, new)
    Path("moved/README.md").write_text("unrelated")
    Path("moved/model.safetensors").touch()
    run_job("mode=suffix", "logits.json_schema=b.json", "drafter.corpus=b.txt", model="moved")
    assert "b.txt" in Path("out/repeat.yaml").read_text()


@pytest.mark.parametrize(
    ("key", "name", "old", "new"),
    [
        ("logits.json_schema", "a.json", '{"type": "boolean"}', '{"type": "integer"}'),
        ("logits.grammar", "a.lark", 'start: "a"', 'start: "b"'),
        ("drafter.corpus", "a.txt", "one", "two"),
        ("tree.cost_curve", "a.json", '{"rows": [1, 9], "seconds": [1, 2]}', '{"rows": [1, 9], "seconds": [1, 3]}'),
    ],
)
def test_changed_input_file_is_named(key, name, old, new):
    Path(name).write_text(old)
    run_job("mode=suffix", f"{key}={name}")
    Path(name).write_text(new)
    assert_rejected(f"content of {key};", "mode=suffix", f"{key}={name}")
    Path(name).write_text(old)
    assert_rejected(f"another {key};", "mode=suffix")


def test_changed_head_is_named(monkeypatch):
    heads = write_untrained_heads(Path("model"))
    path = heads / "medusa.safetensors"
    for overrides in ["mode=medusa"], ["mode=auto"], ["drafter=merged", "+drafter@drafter.sources.a=medusa"]:
        key = "drafter.sources.a.path" if len(overrides) > 1 else "drafter.path"
        run_job(*overrides, f"{key}={shutil.copy(path, 'copy.safetensors')}")
        run_job(*overrides, f"{key}={path}")
        flip_last_byte(path)
        assert_rejected(f"content of {key};", *overrides, f"{key}={path}")
        shutil.rmtree("out")
    run_job()
    monkeypatch.setenv("SPECPIPE_HEADS", str(heads))
    assert_rejected("content of drafter.path;")
    run_job("drafter.path=null")


@pytest.mark.parametrize("option", ["mode=external", "drafter=model"])
def test_changed_draft_model_is_named(option):
    shutil.copytree("model", "draft")
    run_job(option, "drafter.path=draft")
    tensors = {name: 2 * tensor for name, tensor in load_file("draft/model.safetensors").items()}
    save_file(tensors, "draft/model.safetensors")
    assert_rejected("drafter.path (model.safetensors)", option, "drafter.path=draft")


@pytest.mark.parametrize("key", CUSTOM_OVERRIDES)
def test_changed_custom_code_is_named(user_package, key):
    run_job(*CUSTOM_OVERRIDES[key])
    append_newline(user_package / "unused.py")
    run_job(*CUSTOM_OVERRIDES[key])
    append_newline(user_package / "helpers.py")
    assert_rejected(f"{key}._target_ (user_parts.helpers)", *CUSTOM_OVERRIDES[key])


def test_file_argument_of_custom_code_is_compared(user_package):
    overrides = *CUSTOM_OVERRIDES["logits.custom.a"], "+logits.custom.a.table=table.txt"
    Path("table.txt").write_text("1")
    run_job(*overrides)
    Path("table.txt").write_text("2")
    assert_rejected("content of logits.custom.a.table;", *overrides)


def test_source_files_exclude_libraries(user_package):
    (user_package / "parts.py").write_text(
        "import json, numpy\ndef f():\n import absent\n from . import helpers\n from .. import x\n"
    )
    assert set(find_source_files("user_parts.parts.f")) == {"user_parts", "user_parts.parts", "user_parts.helpers"}


def test_code_may_change_while_no_request_has_finished(user_package):
    run_job(*CUSTOM_OVERRIDES["drafter"], finish_reason="error")
    append_newline(user_package / "parts.py")
    run_job(*CUSTOM_OVERRIDES["drafter"])
    run_job(*CUSTOM_OVERRIDES["drafter"])
    append_newline(user_package / "parts.py")
    assert_rejected("drafter._target_ (user_parts.parts)", *CUSTOM_OVERRIDES["drafter"])


def test_state_file_is_compared_unless_run_replaces_it():
    path = shutil.copy(Path(__file__).parents[1] / "stored/v1/recall.safetensors", "state.safetensors")
    overrides = "mode=recall", f"drafter.load_memory={path}"
    run_job(*overrides, f"drafter.save_memory={path}")
    rewrite_metadata(path, "first")
    run_job(*overrides, f"drafter.save_memory={path}")
    shutil.rmtree("out")
    run_job(*overrides)
    rewrite_metadata(path, "second")
    assert_rejected("content of drafter.load_memory;", *overrides)


def test_baseline_is_shared_only_between_equal_weights():
    keys = []
    for mode in "recall", "auto", "auto":
        if len(keys) == 2:
            flip_last_byte("model/model.safetensors")
        keys.append(get_baseline_key(run_job(f"mode={mode}", "seed=1").record))
        shutil.rmtree("out")
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("key", "override"),
    [
        ("continue_final_message", "continue_final_message=true"),
        ("chat_template_kwargs", "+chat_template_kwargs.enable_thinking=null"),
        ("logits.min_p", "logits.min_p=0.5"),
        ("drafter.sources.a.offset", "drafter.sources.a.offset=3"),
        ("cache.keep_mb", "cache.keep_mb=1"),
    ],
)
def test_key_added_later_must_have_its_default(key, override):
    overrides = "drafter=merged", "+drafter@drafter.sources.a=suffix", "logits=sample"
    node = record = run_job(*overrides).record
    *parents, name = "config", *key.split(".")
    for parent in parents:
        node = node[parent]
    del node[name]
    Path("out/config.json").write_text(json.dumps(record))
    assert_rejected(f"another {key};", *overrides, override)
    run_job(*overrides)


def test_changed_default_is_restored_only_in_older_directory(monkeypatch):
    monkeypatch.setattr(stored_config, "DEFAULT_CHANGES", [DefaultChange("logits.presence_penalty", 0.5, 0.0, 3)])
    record, requested = run_job("logits.presence_penalty=0.5").record, make_job("model", "prompt=Hi").composed
    assert restore_settings(requested, Path("out"), Origin()) == requested
    assert_rejected("another logits.presence_penalty;")
    Path("out/config.json").write_text(json.dumps(record | {"defaults_version": 3}))
    restored = restore_settings(requested, Path("out"), Origin())
    assert restored["logits"] == requested["logits"] | {"presence_penalty": 0.5}
    assert find_changed_keys(record, restored, Origin(), ["prompts_sha256"]) == []
    assert run_job("logits.presence_penalty=0.5").record["defaults_version"] == 3
    Path("sweep.json").write_text('{"defaults_version": 3}')
    assert restore_settings(requested, Path("new_job"), Origin(sweep_directory=Path())) == restored


def test_directory_without_digests_is_compared_by_recorded_commit():
    record = run_job().record
    del record["inputs"]
    Path("out/config.json").write_text(json.dumps(record))
    Path("out/metrics.json").write_text('{"model": {"revision": "abc"}}')
    assert_rejected("set model.revision=abc", "model.revision=def")
    assert "inputs" in run_job("model.revision=abc").record


def test_installed_package_is_followed_to_defining_module(user_package, monkeypatch):
    monkeypatch.setattr(source_files, "LIBRARY_DIRECTORY_NAMES", {user_package.name})
    (user_package / "exports.py").write_text("from .parts import MyDrafter\n")
    (user_package / "__init__.py").write_text("from .exports import MyDrafter\n")
    overrides = "drafter=custom", "drafter._target_=user_parts.MyDrafter"
    run_job(*overrides)
    append_newline(user_package / "parts.py")
    assert_rejected("drafter._target_ (user_parts.parts)", *overrides)


def test_newer_format_is_rejected():
    record = run_job().record
    Path("out/config.json").write_text(json.dumps(record | {"format_version": 99}))
    assert_rejected("format version 99; upgrade specpipe")
