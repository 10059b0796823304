"""Prepares a stored Optuna study: upgrades the schema of an earlier Optuna, and keeps the study's objective."""

import logging
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from ..core.errors import UserError
from ..core.files import replace_atomically
from ..output.objectives import OBJECTIVES

log = logging.getLogger(__name__)

OPTUNA_COMMAND = sys.executable, "-c", "import optuna.cli; raise SystemExit(optuna.cli.main())"
OBJECTIVE_ATTRIBUTE = "specpipe_objective"


def resolve_study_objective(url: str, study_name: str, requested_name: str, is_given: bool) -> str:
    """Return the study's objective. A new study records `requested_name`; one from before objectives has `decode`."""
    storage = RDBStorage(url)
    try:
        if study_name not in optuna.get_all_study_names(storage):
            direction = OBJECTIVES[requested_name].direction
            study = optuna.create_study(
                storage=storage, study_name=study_name, direction=direction, load_if_exists=True
            )
            study.set_user_attr(OBJECTIVE_ATTRIBUTE, requested_name)
        name = optuna.load_study(study_name=study_name, storage=storage).user_attrs.get(OBJECTIVE_ATTRIBUTE, "decode")
    finally:
        storage.engine.dispose()
    if name != requested_name:
        if is_given:
            raise UserError(
                f"the study {study_name} has task.objective={name}; "
                f"for task.objective={requested_name}, choose another hydra.sweeper.study_name"
            )
        log.info("the study %s keeps its task.objective=%s", study_name, name)
    return str(name)


def upgrade_storage(url: str) -> None:
    """Upgrade an SQLite file and keep a backup. A server's database may have other clients, so it is only checked."""
    try:
        parsed_url = make_url(url)
        if parsed_url.get_backend_name() != "sqlite":
            if version := _get_outdated_version(url):
                raise UserError(
                    f"hydra.sweeper.storage={parsed_url} has schema {version} of an earlier Optuna; "
                    "back it up and run `optuna storage upgrade --storage URL`"
                )
        elif _get_outdated_version(url):
            path = Path(parsed_url.database or "")
            with FileLock(f"{path}.lock"):
                if version := _get_outdated_version(url):  # a concurrent sweep may have upgraded it
                    _upgrade_file(path, path.with_name(f"{path.name}.{version}.backup"))
    except (SQLAlchemyError, StorageInternalError, sqlite3.Error, ImportError) as error:
        raise UserError(f"hydra.sweeper.storage: {str(error.__cause__ or error).splitlines()[0]}") from None


def _get_outdated_version(url: str) -> str | None:
    storage = RDBStorage(url, skip_compatibility_check=True)
    try:
        version = storage.get_current_version()
        return version if version != storage.get_head_version() else None
    finally:
        storage.engine.dispose()


def _upgrade_file(path: Path, backup_path: Path) -> None:
    """Migrations are not transactional, so they run on a copy, which replaces the content in one transaction."""
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "study.db")
        _copy_database(path, copy_path)
        # In a subprocess, because Alembic reconfigures logging and the migrations emit deprecation warnings.
        command = *OPTUNA_COMMAND, "storage", "upgrade", "--storage", str(URL.create("sqlite", database=str(copy_path)))
        process = subprocess.run(command, capture_output=True, text=True, cwd=directory)
        if process.returncode or _get_outdated_version(command[-1]):
            reason = process.stderr.strip().rpartition("\n")[2]
            raise UserError(f"hydra.sweeper.storage: cannot upgrade the schema of {path}: {reason}")
        with replace_atomically(backup_path) as temporary_path:
            _copy_database(path, temporary_path)
        _copy_database(copy_path, path)
    log.info("upgraded the Optuna schema of %s; the original is in %s", path, backup_path)


def _copy_database(source_path: Path, target_path: Path) -> None:
    with closing(sqlite3.connect(source_path)) as source, closing(sqlite3.connect(target_path)) as target:
        source.backup(target)
