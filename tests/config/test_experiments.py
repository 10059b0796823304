"""The `hydra` section of a user's experiment file."""

import sys
from pathlib import Path

import pytest

from support import read_lines

FAST_OVERRIDES = "prompt=a", "runtime.backend=torch", "tree=chain", "max_new_tokens=2"
SWEEP = "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      mode: none,suffix\n"


def write_experiment(text, name="mine.yaml"):
    Path(name).write_text(f"# @package _global_\n{text}")
    return f"experiment={name}"


def list_runs():
    return sorted(str(path.parent) for path in Path().rglob("results.jsonl"))


@pytest.mark.parametrize(
    ("text", "arguments", "expected_runs"),
    [
        (SWEEP + "output_dir: s", [], ["s/0", "s/1"]),
        (SWEEP + "output_dir: s", ["-m"], ["s/0", "s/1"]),
        (SWEEP + "output_dir: s", ["mode=recall", "seed=1,2,3", "output_dir=t"], ["t/0", "t/1", "t/2"]),
        (SWEEP + "output_dir: s", ["hydra.mode=RUN"], ["s"]),
        (SWEEP + "output_dir: s${max_new_tokens}", [], ["s2/0", "s2/1"]),
        (SWEEP + "  sweep:\n    dir: d", [], ["d/0", "d/1"]),
        (SWEEP, ["hydra.sweep.dir=d"], ["d/0", "d/1"]),
        (SWEEP + "      seed: 4\noutput_dir: s${seed}\nseed: 3", [], ["s3/0", "s3/1"]),
        ("hydra:\n  mode: RUN\noutput_dir: s", [], ["s"]),
        ("hydra:\n  mode: RUN\noutput_dir: s", ["-m"], ["s/0"]),
        ("defaults:\n  - tree_size\n  - _self_\noutput_dir: s\nlimit: 1", ["tree.max_nodes=1,2"], ["s/0", "s/1"]),
    ],
)
def test_mode_and_sweep_directory_select_the_runs(command, text, arguments, expected_runs):
    code, _, err = command(write_experiment(text), *FAST_OVERRIDES, *arguments)
    assert (code, list_runs()) == (0, expected_runs), err


def test_experiment_selects_optuna(command):
    text = f"defaults:\n  - override /hydra/sweeper: optuna\n{SWEEP}    n_trials: 3\noutput_dir: s"
    code, _, err = command(write_experiment(text), *FAST_OVERRIDES)
    assert (code, list_runs()) == (0, ["s/0", "s/1", "s/2"]), err


def test_sweep_over_experiments_rejects_nested_sweeps(command):
    for seed in 1, 2:
        write_experiment(f"seed: {seed}", f"{seed}.yaml")
    assert command("-m", "experiment=1.yaml,2.yaml", *FAST_OVERRIDES, "output_dir=s")[0] == 0
    assert [read_lines(f"s/{job}/results.jsonl")[0]["seed"] for job in (0, 1)] == [1, 2]
    code, _, err = command("-m", write_experiment(SWEEP) + ",1.yaml", *FAST_OVERRIDES, "output_dir=t")
    assert (code, err.count("\n"), "a swept option sets hydra.sweeper" in err) == (1, 1, True)


def test_user_callback_runs(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("user_callback.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Notify(Callback):\n"
        "    def on_job_end(self, **_):\n"
        "        print('job ended')\n"
    )
    experiment = write_experiment(SWEEP + "  callbacks:\n    notify:\n      _target_: user_callback.Notify")
    code, out, _ = command(experiment, *FAST_OVERRIDES)
    assert (code, out.count("job ended")) == (0, 2)
