import gc
import logging
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Tests run in several processes, whose threads would spin against each other. Those about threads ask for two.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

import pytest
import torch
from hypothesis import settings

ROOT = Path(__file__).parents[1]
os.environ.setdefault("SPECPIPE_CACHE", str(ROOT / ".pytest_cache" / "specpipe"))
os.environ["SPECPIPE_HEADS"] = os.devnull  # none of the user's own
SEARCH_PATH = *(str(ROOT / part) for part in ("", "kernels", "tests")), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, SEARCH_PATH))
USES_INTERPRETER = not torch.cuda.is_available() and find_spec("triton") is not None
if USES_INTERPRETER:
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter  # noqa: F401

TRITON_MODULES = "test_graphs.py", "test_tuning.py"  # all their tests use the triton back end, at least on a GPU
SLOW_MODULES = "test_machines.py", "test_targets.py", "test_training.py"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def uses_triton(item):
    from support import needs_gpu, needs_triton

    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return (
        item.path.name in TRITON_MODULES
        or any(mark in (needs_gpu.mark, needs_triton.mark) for mark in item.iter_markers("skipif"))
        or any(isinstance(value, str) and value == "triton" for value in parameters)
    )


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if uses_triton(item):
            item.add_marker("gpu")
        if item.path.name in SLOW_MODULES:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def require_gpu_marker(request):
    """Fail a test that launches a Triton kernel without the `gpu` marker, so that `-m gpu` stays complete."""

    def reject_launch(*_arguments, **_options):
        pytest.fail("this test launches a Triton kernel, so it needs @needs_triton or @pytest.mark.gpu")

    with pytest.MonkeyPatch.context() as patch:
        if USES_INTERPRETER and not request.node.get_closest_marker("gpu"):
            patch.setattr("triton.runtime.interpreter.GridExecutor.__call__", reject_launch)
        yield


def pytest_collection_finish():
    gc.freeze()  # a sweep collects after every job, and need not look through the libraries each time


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The directory of a random Llama with a byte tokenizer and a chat template."""
    from support import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_with_eos(tmp_path_factory):
    from support import EOS, write_model

    return write_model(tmp_path_factory.mktemp("eos"), eos_token_id=EOS)


@pytest.fixture(scope="session")
def tiny_sentencepiece(tmp_path_factory):
    from support import EOS, write_model

    return write_model(tmp_path_factory.mktemp("sentencepiece"), tokenizer="sentencepiece", eos_token_id=EOS)


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """Gives the directory of a random model of a family, with a context of 1,024 tokens."""
    from support import write_model

    return cache(
        lambda family: write_model(tmp_path_factory.mktemp(family), family=family, max_position_embeddings=1024)
    )


@pytest.fixture(scope="session")
def flat_cost_curve(tmp_path_factory):
    """An override under which `tree=auto` drafts on any machine, however small the model."""
    path = tmp_path_factory.mktemp("curve") / "flat.json"
    path.write_text('{"rows": [1, 64], "seconds": [1.0, 1.1]}')
    return f"tree.cost_curve={path}"


@pytest.fixture
def command(tiny, tmp_path, monkeypatch, capsys):
    """Runs the command line on the tiny model, in a fresh directory. Returns the exit code, stdout and stderr."""
    from specpipe import cli
    from specpipe.config import compose

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")

    def run(*arguments, uses_defaults=True):
        compose._unique_output_dir.cache_clear()
        flags = [argument for argument in arguments if argument.startswith("-")]
        overrides = [argument for argument in arguments if argument not in flags]
        given = {override.partition("=")[0] for override in overrides}
        defaults = [
            f"{key}={value}" for key, value in (("model.path", tiny), ("max_new_tokens", 8)) if key not in given
        ]
        monkeypatch.setattr(sys, "argv", ["specpipe", *flags, *defaults * uses_defaults, *overrides])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        for name in "specpipe", "specpipe_kernels":  # their stream closes with this test
            logging.getLogger(name).handlers.clear()
        return ended.value.code, *capsys.readouterr()

    return run
