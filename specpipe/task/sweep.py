"""The Hydra callback that prepares a sweep's directory and writes its report, for any sweeper and launcher."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import GrammarParseError

from ..config.compose import convert_hydra_errors
from ..config.limits import validate_config_size, validate_job_count
from ..config.literals import register_literal
from ..core.directory_lock import lock_directory
from ..core.errors import UserError
from ..core.files import read_json, write_json
from ..core.request import draw_seed
from ..core.terminal import exit_on_errors
from ..output import ERROR_FILE_NAME, FORMAT_VERSION, SWEEP_FILE_NAME
from ..output.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, Objective

OmegaConf.register_resolver("specpipe_sum", lambda *terms: sum(map(int, terms)), replace=True)

_sweep_lock = ExitStack()  # not an attribute of the callback, which launchers pickle


def _write_sweep_file(path: Path, objective_name: str | None) -> None:
    """A resumed sweep keeps its seed and its defaults. Only runs of format version 3 wrote no `defaults_version`."""
    stored = {"defaults_version": 3} | read_json(path) if path.exists() else {}
    initial = {"format_version": 1, "defaults_version": FORMAT_VERSION, "seed": draw_seed()}
    write_json(path, initial | stored | {"objective": objective_name})


def _resolve_objective(config: DictConfig) -> Objective:
    """Return what Optuna optimizes: a stored study's own objective, or else `task.objective`."""
    name, sweeper = config.task.get("objective", DEFAULT_OBJECTIVE), config.hydra.sweeper
    if not isinstance(name, str) or name not in OBJECTIVES:
        raise UserError(f"task.objective: should be one of {', '.join(OBJECTIVES)}, got {name!r:.80}")
    if sweeper.get("storage"):
        from .study import resolve_study_objective, upgrade_storage  # Optuna is optional

        upgrade_storage(str(sweeper.storage))
        if sweeper.get("study_name"):
            is_given = any(
                override.lstrip("+").startswith("task.objective=") for override in config.hydra.overrides.task
            )
            name = resolve_study_objective(str(sweeper.storage), str(sweeper.study_name), name, is_given)
    return OBJECTIVES[name]


def _validate_directory_name(directory: Path) -> None:
    """Hydra assigns each job's directory to a config node, which parses it."""
    try:
        OmegaConf.create([str(directory)])
    except GrammarParseError:
        raise UserError(
            f"output_dir={directory}: a sweep's path cannot contain an unclosed or invalid ${{...}}"
        ) from None


class Sweep(Callback):
    """Hydra converts a callback's exceptions to warnings, so the hooks exit on an error instead."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_errors(), convert_hydra_errors(), read_write(config.hydra), ExitStack() as stack:
            validate_config_size(config)
            validate_job_count(
                config.hydra.sweeper, cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))
            )
            directory = self._directory = Path(config.hydra.sweep.dir).expanduser().absolute()
            _validate_directory_name(directory)
            stack.enter_context(lock_directory(directory))
            if (directory / "config.json").exists():
                raise UserError(f"output_dir={directory} contains a single run; choose a new directory for the sweep")
            objective = _resolve_objective(config) if "direction" in config.hydra.sweeper else None
            _write_sweep_file(directory / SWEEP_FILE_NAME, objective.name if objective else None)
            config.hydra.sweep.dir, self._first_job_number = register_literal(str(directory)), 0
            # Each job composes its config again, possibly in another process and working directory.
            config.hydra.overrides.hydra.append(f"hydra.sweep.dir={register_literal(str(directory))}")
            if objective:  # Optuna: a resumed study numbers its jobs from 0 again
                self._first_job_number = max(self._list_job_numbers(), default=-1) + 1
                config.hydra.sweeper.direction = objective.direction  # must match in every job
                config.hydra.overrides.hydra.append(f"hydra.sweeper.direction={objective.direction}")
                config.hydra.overrides.hydra.append(
                    f"hydra.sweep.subdir='${{specpipe_sum:{self._first_job_number},${{hydra.job.num}}}}'"
                )
            _sweep_lock.push(stack.pop_all())

    def _list_job_numbers(self) -> list[int]:
        return [int(path.name) for path in self._directory.iterdir() if path.name.isdecimal()]

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with _sweep_lock:
            if not sys.exception():  # Hydra calls this from a `finally` block; exiting would replace that exception
                self._report_jobs()

    def _report_jobs(self) -> None:
        from ..report.writer import write_report  # these import torch
        from .running import unload_model

        with exit_on_errors():
            unload_model()
            if any(self._directory.glob("*/results.jsonl")):
                stdout_has_text = not any(self._directory.glob("*/baseline.jsonl"))
                write_report(self._directory, sys.stderr if stdout_has_text else sys.stdout)
            job_numbers = sorted(number for number in self._list_job_numbers() if number >= self._first_job_number)
            paths = {number: self._directory / str(number) / ERROR_FILE_NAME for number in job_numbers}
            is_skipped = {number: read_json(path).get("skipped") for number, path in paths.items() if path.exists()}
            if failed := [number for number in is_skipped if not is_skipped[number]]:
                raise UserError(f"{len(failed)} of {len(job_numbers)} jobs failed: {', '.join(map(str, failed)):.200}")
            if job_numbers and len(is_skipped) == len(job_numbers):
                raise UserError("every job was skipped")
