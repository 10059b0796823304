"""The `specpipe` command."""

import atexit
import gc
import io
import os
import sys
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig, OmegaConf

from . import __version__
from .config.arguments import escape_arguments, reject_bare_words, restore_arguments
from .config.compose import convert_hydra_errors, resolve_config
from .config.keys import CONF, GROUPS
from .config.origin import Origin
from .config.settings import validate_settings
from .core.terminal import exit_on_errors, log_to_stderr
from .output.stored_config import restore_settings
from .prompts.conversation import validate_prompt_source

# The tasks that need prompts, and whether each has default ones.
PROMPTED_TASKS = {"specpipe.task.Generate": False, "specpipe.task.Bench": True, "specpipe.task.Tune": True}


def main() -> None:
    working_directory, command_line = os.getcwd(), sys.argv[1:]
    _initialize_process(working_directory)
    atexit.register(gc.freeze)  # the interpreter's last collections would visit every object of torch and Numba
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra re-raises, so that convert_hydra_errors formats the message

    # A config is trusted like a script (docs/configuration.md), so `hydra.callbacks` may name any user class.
    @hydra.main(config_path=str(CONF), config_name="config", execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS)
    def run_hydra_job(config: DictConfig) -> float | None:
        return _run_job(config, working_directory, command_line)

    with exit_on_errors(), convert_hydra_errors():
        if "--version" in command_line:
            print(f"specpipe {__version__}")
        else:
            reject_bare_words(command_line)
            sys.argv[1:] = escape_arguments(command_line, allows_sweep=True)
            run_hydra_job()
    sys.exit(0)


def _initialize_process(working_directory: str) -> None:
    """Set up logging, stdout, garbage collection and the working directory; also in a launcher's workers."""
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable character must not end the run
    gc.set_threshold(200_000)  # importing torch and transformers would start dozens of useless collections
    os.chdir(working_directory)
    if working_directory not in sys.path:
        sys.path.append(working_directory)  # for a _target_ in the user's directory; last, so that it shadows nothing


def _validate_run(composed: dict[str, Any]) -> None:
    settings = validate_settings(composed)
    if (target := str(settings.task.get("_target_"))) in PROMPTED_TASKS:
        validate_prompt_source(settings, has_default=PROMPTED_TASKS[target])


def _run_job(config: DictConfig, working_directory: str, command_line: list[str]) -> float | None:
    _initialize_process(working_directory)
    settings = HydraConfig.get()
    overrides = cast(list[str], OmegaConf.to_container(cast(Any, settings.overrides.task)))  # not interpolated
    arguments, options = restore_arguments(overrides, command_line), settings.runtime.choices
    arguments += ["hydra.mode=RUN"] * bool(settings.sweeper.get("params"))  # disables the experiment's sweep
    origin = Origin(arguments, {group: options.get(group) for group in GROUPS})
    if settings.mode != RunMode.MULTIRUN:
        with exit_on_errors():  # exit before Hydra prints its own error lines
            composed = resolve_config(config)
            composed = restore_settings(composed, Path(str(composed.get("output_dir"))).expanduser(), origin)
            _validate_run(composed)
            from .task.running import run_single_job  # imports torch, which --help and config errors avoid

            return run_single_job(composed, origin)
    from .task.running import run_sweep_job

    origin = origin._replace(sweep_directory=Path(settings.sweep.dir), is_parallel=options["hydra/launcher"] != "basic")
    return run_sweep_job(lambda: resolve_config(config), origin, Path(settings.sweep.dir, str(settings.sweep.subdir)))
