"""A feature whose extra is not installed gives one line with the reason."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from specpipe.config import extras

RAY_REQUESTS = [
    (["task.workers=2"], "task.workers=2"),
    (["-m", "hydra/launcher=ray"], "hydra/launcher=ray"),
    (["experiment=./ray.yaml"], "hydra/launcher=ray"),
]


@pytest.fixture
def remove_extras(monkeypatch):
    Plugins.instance()  # plugins register their options on import
    monkeypatch.setitem(sys.modules, "ray", None)
    for name in extras.PLUGIN_EXTRAS:
        _, group, option = name.split("/")
        monkeypatch.delitem(ConfigStore.instance().repo["hydra"][group], f"{option}.yaml", raising=False)


@pytest.mark.parametrize(("arguments", "setting"), RAY_REQUESTS)
@pytest.mark.parametrize(("minor", "reason"), [(14, "a package that is not"), (15, "Ray, which has no build for")])
def test_missing_ray_is_explained(command, remove_extras, monkeypatch, arguments, setting, minor, reason):
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, minor, 0)))
    Path("ray.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /hydra/launcher: ray\nhydra:\n  mode: MULTIRUN\n"
    )
    code, _, err = command("prompt=a", *arguments)
    assert (code, err.count("\n"), "[ray]" in err) == (1, 1, True)
    assert err.startswith(f"error: {setting} needs {reason}")
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("setting", "extra"),
    [
        ("hydra/launcher=joblib", "launchers"),
        ("hydra/launcher=submitit_slurm", "launchers"),
        ("hydra/sweeper=optuna", "optuna"),
    ],
)
def test_missing_plugin_names_its_extra(command, remove_extras, setting, extra):
    code, _, err = command("-m", "prompt=a", setting)
    assert (code, err.startswith(f"error: {setting} needs"), err.endswith(f"extra [{extra}]\n")) == (1, True, True)
