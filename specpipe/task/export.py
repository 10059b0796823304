"""`task=export`: prints the winner under `output_dir`, or the given config, as commands for an engine."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..config.compose import compose, is_default_output_dir
from ..config.job import Job
from ..config.origin import Origin
from ..config.overrides import list_overrides, resolve_paths
from ..core.errors import UserError
from ..core.files import read_json
from ..output.objectives import ObjectiveName
from ..output.stored_config import DEFAULT_CHANGES, get_defaults_version, read_record
from ..report.engine_flags import build_commands, build_plan
from ..report.ranking import find_winner
from ..report.shell import ShellSyntax, format_comment, quote_argument
from .base import Task
from .tune import FILE_NAME as TUNED_FILE_NAME

RUN_KEYS = ("task", "output_dir", "prompts_sha256", "trace")
WORKLOAD_KEYS = ("prompt", "prompts", "prompt_template", "prediction", "limit", "max_turns", "n", "seed")
EXAMPLE_PROMPT = "Why is the sky blue?"


class _Source(NamedTuple):
    config: dict[str, Any]  # with absolute paths
    metrics: dict[str, Any]  # empty if the config has not been run
    notes: list[str]
    working_directory: Path  # custom code is imported from it


class Export(Task):
    locks_output_dir = False  # it only reads

    def __init__(
        self,
        engine: Literal["specpipe", "vllm", "sglang", "trtllm", "llama.cpp"] = "specpipe",
        objective: ObjectiveName | None = None,
    ) -> None:
        self.engine, self.objective_name = engine, objective

    def run(self, job: Job, output_dir: Path) -> None:
        if is_default_output_dir(job.config.output_dir):
            source = _Source(resolve_paths(job.composed, Path.cwd()), {}, [], Path.cwd())
        elif other := [argument for argument in job.origin.arguments if not argument.lstrip("+").startswith("task")]:
            raise UserError(f"task=export takes its config from output_dir={output_dir}; remove {other[0]:.200}")
        else:
            source = self._read_winner(output_dir)
        config = {key: value for key, value in source.config.items() if key not in RUN_KEYS}
        served = {key: value for key, value in config.items() if key not in (*WORKLOAD_KEYS, "max_new_tokens")}
        served["logits"] = config["logits"] | {"ignore_eos": False}  # a benchmark's way to fix the length
        if self.engine == "specpipe":
            commands = _build_own_commands(config, served, source)
        else:
            description = source.metrics if "tree" in source.metrics else _describe_config(config, source.metrics)
            plan = build_plan(served, description)
            changed_keys = [override.lstrip("+~").partition("=")[0] for override in list_overrides(served, [])]
            commands = build_commands(self.engine, plan, [key for key in changed_keys if key != "mode"])
            source.notes.extend(plan.notes)
        for note in source.notes:
            print(format_comment(note))
        for command in commands:
            print(*map(quote_argument, command))

    def _read_winner(self, directory: Path) -> _Source:
        notes: list[str] = []
        is_tuned = (directory / TUNED_FILE_NAME).exists()
        if not (directory / "config.json").exists():
            winner = find_winner(directory, self.objective_name)
            tied_names = ", ".join(quote_argument(path.name) for path in winner.tied_directories)
            directory = winner.directory
            tie_note = f", in a tie with {tied_names}" if tied_names else ""
            notes.append(f"The best job is {quote_argument(str(directory))}{tie_note}.")
        if not (record := read_record(directory)) or not (is_tuned or (directory / "results.jsonl").exists()):
            raise UserError(f"output_dir={directory} has no results to export")
        metrics = read_json(directory / "metrics.json") if (directory / "metrics.json").exists() else {}
        working_directory = Path(record.get("working_directory") or Path.cwd())
        if is_tuned:  # the other metrics describe the fitted tree, which need not be the recommended one
            config = compose([f"experiment={directory.absolute() / TUNED_FILE_NAME}"])
            metrics = {key: metrics[key] for key in ("model", "drafter") if key in metrics}
        else:
            config = _restore_config(record)
        config = resolve_paths(config, working_directory)
        if revision := metrics.get("model", {}).get("revision"):
            config["model"] = config["model"] | {"revision": revision}
        return _Source(config, resolve_paths(metrics, working_directory), notes, working_directory)


def _restore_config(record: dict[str, Any]) -> dict[str, Any]:
    """Add the drawn seed, and the earlier value of each `logits` key that is newer than the record."""
    version = get_defaults_version(record, Origin())
    earlier_values = {
        change.key.removeprefix("logits."): change.old
        for change in DEFAULT_CHANGES
        if change.key.startswith("logits.") and version <= change.last_version
    }
    config: dict[str, Any] = record["config"]
    return config | {"seed": record["seed"], "logits": earlier_values | config["logits"]}


def _describe_config(config: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    """Unless `metrics` has the drafter, resolve `auto` for the model, as task=describe does."""
    job = Job(compose([]) | config)
    if "drafter" not in metrics:
        job.stages.validate_target(job.target)
    return job.stages.describe_settings() | metrics


def _build_own_commands(config: dict[str, Any], served: dict[str, Any], source: _Source) -> list[list[str]]:
    generating, program = list_overrides(config, []), ["specpipe"]
    if config.get("prompt") is None and config.get("prompts") is None:
        generating.append(f"prompt={EXAMPLE_PROMPT}")
    if any("_target_" in override and "_target_=specpipe." not in override for override in generating):
        directory = quote_argument(str(source.working_directory))
        program.insert(0, ShellSyntax(f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{directory}'))
    pipe = ["echo", "-", ShellSyntax("|")] * (config.get("prompt") == "-")  # prompt=- reads standard input
    source.notes.append("The first command generates, and the second serves with the same sampling defaults.")
    serving = ["task=serve", "logits=greedy"]
    return [[*pipe, *program, *generating], [*program, *serving, *list_overrides(served, serving)]]
