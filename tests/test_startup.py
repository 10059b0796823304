"""Imports, compilation and network access at start-up. benchmarks/startup.py has the timings."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from typing import get_type_hints

import numpy as np
import pytest
from hydra.utils import get_object

from specpipe import UserError
from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.config.keys import CONF
from specpipe.config.parts import build_part
from specpipe.config.settings import PART_GROUPS, validate_settings
from specpipe.config.signatures import read_constructor_schema
from specpipe.task import Task
from specpipe_kernels.numba_ops import target
from support import read_lines, require_hub, write_untrained_heads

# Runs the command, or specpipe.load, and prints what it did as the last line of stdout.
OBSERVED_RUN = """
import json, sys
import specpipe
from specpipe.cli import main
connections = []
sys.addaudithook(lambda event, _: connections.append(event) if event in ("socket.connect", "socket.getaddrinfo") else 0)
try:
    specpipe.load(*sys.argv[2:]).generate("Hi") if sys.argv[1] == "--python" else main()
except specpipe.UserError as error:
    sys.exit(f"error: {error}")
finally:
    imported = [name for name in ("torch", "transformers") if name in sys.modules]
    print("\\n" + json.dumps({"imported": imported, "connections": connections}))
"""


def observe_run(directory, *arguments, **environment):
    command = [sys.executable, "-c", OBSERVED_RUN, *arguments]
    process = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    return process.returncode, process.stderr, json.loads(process.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("--help", ""),
        ("max_tokens=1", "unknown key max_tokens"),
        ("mode=eagel", "mode=eagel does not exist"),
        ("+drafter.width=1", "unknown key drafter.width"),
        ("max_new_tokens=many", "max_new_tokens: should be a valid integer"),
        ("runtime.weights=int3", "runtime.weights: should be 'native' or 'int8'"),
        ("logits.top_p=2", "logits.top_p: should be less than or equal to 1"),
        ("tree.max_nodes=-1", "tree.max_nodes: should be greater than or equal to 0"),
        ("seed=1", "no prompt: set"),
        ("task=bench prompts=absent.jsonl", "cannot read absent.jsonl"),
        ("--python cache.reuse=3", "cache.reuse: should be a valid boolean"),
    ],
)
def test_help_and_config_errors_do_not_import_torch(tmp_path, arguments, expected_error):
    code, errors, observed = observe_run(tmp_path, *arguments.split())
    assert (code, observed["imported"]) == (int(bool(expected_error)), [])
    assert expected_error in errors


OPTIONS = [(group, path.stem) for group in PART_GROUPS for path in sorted((CONF / group).glob("*.yaml"))]


def get_error(function, *arguments):
    try:
        function(*arguments)
    except UserError as error:
        return str(error)
    return None


def build_parts(composed):
    build_part("task", Job(composed).config.task, Task)


@pytest.mark.parametrize(("group", "option"), [entry for entry in OPTIONS if entry[1] not in ("custom", "merged")])
def test_early_validation_matches_constructor_errors(group, option):
    composed = compose([f"{group}={option}", *["mode=lookahead"] * (option == "lookahead" and group == "tree")])
    assert get_error(validate_settings, composed) is None
    constructor = get_object(composed[group]["_target_"]).__init__
    parameters = inspect.signature(constructor).parameters
    keys = (
        get_type_hints(constructor).keys() - {"return", "training_config"}
        if constructor is not object.__init__
        else set()
    )
    takes_any_key = "training_config" in parameters
    for key in sorted(keys | ({"absent"} if not takes_any_key else set())):
        for value in {"a": {}}, -1000, 1.5:
            changed = composed | {group: composed[group] | {key: value}}
            expected = get_error(build_parts, changed)
            assert get_error(validate_settings, changed) == expected, (key, value)


def test_early_validation_reaches_the_sources_of_a_merged_drafter():
    composed = compose(["drafter=merged", "+drafter@drafter.sources.a=suffix", "drafter.sources.a.max_match=0"])
    assert get_error(validate_settings, composed) == get_error(build_parts, composed)
    assert "drafter.sources.a.max_match" in get_error(validate_settings, composed)


@pytest.mark.parametrize(
    "name", ["support.Oracle", "specpipe.tree.Absent", "specpipe./.tree.Auto", "", "specpipe.load"]
)
def test_other_targets_are_left_to_the_constructor(name):
    assert read_constructor_schema(name) is None


@pytest.mark.slow
def test_a_warm_start_imports_no_transformers_and_opens_no_connection(tmp_path):
    model = f"model.path={require_hub('HuggingFaceTB/SmolLM2-135M-Instruct')}", "max_new_tokens=8"
    assert observe_run(tmp_path, *model, "prompt=Hi", "output_dir=first")[0] == 0
    for arguments in (
        (*model, "prompt=Hi", "output_dir=second"),
        ("-m", *model, "prompt=Why?", "logits.regex=[a-z ]+", "seed=1,2"),
        ("--python", *model),
    ):
        code, errors, observed = observe_run(tmp_path, *arguments)
        assert (code, observed["imported"], observed["connections"]) == (0, ["torch"], [])
        assert "packing" not in errors
    first, second = (read_lines(tmp_path / name / "results.jsonl")[0] for name in ("first", "second"))
    assert first["token_ids"] == second["token_ids"]


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="one core compiles in one process")
def test_the_first_start_compiles_each_kernel_once_in_two_processes(tiny, tmp_path):
    head = write_untrained_heads(shutil.copytree(tiny, tmp_path / "model")) / "eagle.safetensors"
    arguments = f"model.path={tiny}", f"drafter.path={head}", "prompt=Hi", "max_new_tokens=16", "runtime.threads=2"
    code, errors, _ = observe_run(tmp_path, *arguments, "runtime.device=cpu", SPECPIPE_CACHE=str(tmp_path / "c"))
    assert code == 0
    assert errors.startswith("compiling the forward pass")
    assert not list(tmp_path.glob("c/kernels/*/*.2.nbc"))  # a second signature: a precompiled one went unused
    code, errors, _ = observe_run(tmp_path, *arguments, "runtime.device=cpu", SPECPIPE_CACHE=str(tmp_path / "c"))
    assert code == 0
    assert "compiling" not in errors


def add_one(values):
    return values[0] + 1


@pytest.mark.parametrize("state", ["intact", "truncated index", "truncated data", "not a directory"])
def test_kernel_runs_with_intact_corrupt_or_unwritable_cache(tmp_path, monkeypatch, state):
    monkeypatch.setattr(target, "DIRECTORY", directory := tmp_path / "kernels")
    if state == "not a directory":
        directory.write_text("")
    assert target.jit_kernel(add_one)(np.ones(1)) == 2
    for path in directory.glob({"truncated index": "*/*.nbi", "truncated data": "*/*.nbc"}.get(state, "none")):
        path.write_bytes(path.read_bytes()[:50])
    kernels = [target.jit_kernel(add_one) for _ in range(2)]
    assert [kernel(np.ones(1)) for kernel in kernels] == [2, 2]
    expected_hits = {"intact": [True, True], "not a directory": [False, False]}.get(state, [False, True])
    assert [bool(kernel.stats.cache_hits) for kernel in kernels] == expected_hits
