"""Optuna's sweeper. Version 0.4.0 wrote stored/optuna2/study.db with Optuna 2.10.1, from the arguments below."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.storages import RDBStorage

from specpipe.task import study as study_module
from support import ROOT

STORED_DATABASE = ROOT / "tests" / "stored" / "optuna2" / "study.db"
STORAGE = "sqlite:///study.db"
SWEEP = "-m", "hydra/sweeper=optuna", "prompt=a, b", "runtime.backend=torch", "tree=dynamic", "output_dir=s"
SEARCH_SPACE = "tree.max_nodes=range(1,4)", "mode=recall,suffix", "logits.temperature=interval(0.5,1.0)"


@pytest.fixture
def run_study(command):
    def run_trials(trial_count, storage=STORAGE, overrides=()):
        settings = f"n_trials={trial_count}", f"storage={storage}", "study_name=nodes"
        return command(*SWEEP, *SEARCH_SPACE, *overrides, *(f"hydra.sweeper.{setting}" for setting in settings))

    return run_trials


def query_rows(path, statement):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        return database.execute(statement).fetchall()


def dump_database(path):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        return list(database.iterdump())


@pytest.mark.slow
def test_study_maximises_speed_and_resumes(run_study):
    assert [run_study(3)[0] for _ in range(2)] == [0, 0]
    speeds = [json.loads(Path(f"s/{job}/metrics.json").read_text())["objectives"]["end_to_end"] for job in range(6)]
    assert yaml.safe_load(Path("s/optimization_results.yaml").read_text())["best_value"] == pytest.approx(max(speeds))
    assert query_rows("study.db", "select count(*) from trials") == [(6,)]
    assert not list(Path().glob("*.backup"))


@pytest.mark.slow
def test_optuna_2_study_is_upgraded_and_resumes(run_study):
    shutil.copy(STORED_DATABASE, "study.db")
    code, _, err = run_study(2)
    assert (code, "the original is in study.db.v2.6.0.a.backup" in err, "Warning" in err) == (0, True, False), err
    assert dump_database("study.db.v2.6.0.a.backup") == dump_database(STORED_DATABASE)
    trials = optuna.load_study(study_name="nodes", storage=STORAGE).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 14
    assert trials[12].value == json.loads(Path("s/0/metrics.json").read_text())["objectives"]["decode"]
    expected_values = query_rows(STORED_DATABASE, "select value from trial_values order by trial_id")
    assert [(trial.value,) for trial in trials[:12]] == expected_values
    expected_params = query_rows(STORED_DATABASE, "select trial_id - 1, param_name, param_value from trial_params")
    assert len(expected_params) == 36
    for number, name, value in expected_params:
        assert trials[number].params[name] == (("recall", "suffix")[int(value)] if name == "mode" else value)


@pytest.mark.slow
def test_a_stored_study_keeps_its_objective(run_study):
    assert (
        run_study(1, overrides=["task=bench", "task.objective=ttft"])[0]
        == run_study(1, overrides=["task=bench"])[0]
        == 0
    )
    study = optuna.load_study(study_name="nodes", storage=STORAGE)
    latencies = [json.loads(Path(f"s/{job}/metrics.json").read_text())["objectives"]["ttft"] for job in range(2)]
    assert ([trial.value for trial in study.trials], study.best_value) == (latencies, min(latencies))
    code, _, err = run_study(1, overrides=["task=bench", "task.objective=decode"])
    assert (code, "has task.objective=ttft" in err) == (1, True)


def test_failed_upgrade_leaves_study_unchanged(run_study, monkeypatch):
    shutil.copy(STORED_DATABASE, "study.db")
    program = "import sys; open(sys.argv[-1].removeprefix('sqlite:///'), 'w'); sys.exit('disk full')"
    monkeypatch.setattr(study_module, "OPTUNA_COMMAND", (*study_module.OPTUNA_COMMAND[:2], program))
    code, _, err = run_study(1)
    assert (code, err) == (1, "error: hydra.sweeper.storage: cannot upgrade the schema of study.db: disk full\n")
    assert dump_database("study.db") == dump_database(STORED_DATABASE)


def test_outdated_server_storage_is_not_modified(run_study, monkeypatch):
    shutil.copy(STORED_DATABASE, "study.db")
    monkeypatch.setattr(study_module, "RDBStorage", lambda _url, **options: RDBStorage(STORAGE, **options))
    code, _, err = run_study(1, "postgresql://user:secret@localhost/studies")
    assert (code, "run `optuna storage upgrade" in err, "secret" in err) == (1, True, False)
    assert dump_database("study.db") == dump_database(STORED_DATABASE)


@pytest.mark.parametrize(
    ("storage", "reason"),
    [("study.db", "Could not parse"), (STORAGE, "not a database"), ("sqlite:///absent/study.db", "unable to open")],
)
def test_invalid_storage_gives_one_line(run_study, storage, reason):
    Path("study.db").write_text("text\n" * 100)
    code, _, err = run_study(1, storage)
    assert (code, err.count("\n"), err.startswith("error: hydra.sweeper.storage"), reason in err) == (1, 1, True, True)
