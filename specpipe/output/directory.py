"""A run's output directory. A run with the same config and inputs resumes in it; any other run is rejected."""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from ..config.experiment import format_experiment
from ..config.job import Job
from ..core.errors import UserError
from ..core.files import read_json, replace_text, write_json
from ..head.stored import FILE_NAME
from ..prompts import Conversation
from . import FORMAT_VERSION, TRACE_FILE_NAME
from .inputs import InputDigests, JobInputs, describe_changed_inputs
from .results import ResultsFile, read_finished_results
from .stored_config import find_changed_keys, get_defaults_version, read_record

SPECULATION_KEYS = ("drafter", "tree", "verifier", "task", "trace")  # the baseline ignores these
RESULT_FILE_NAMES = ("results.jsonl", "baseline.jsonl", TRACE_FILE_NAME)
TRAINING_FILE_NAMES = (FILE_NAME, "training.safetensors")


class OutputDirectory:
    """The caller holds the directory's lock. Nothing is written before `validate_inputs` has passed."""

    def __init__(self, path: Path, job: Job, conversations: list[Conversation]) -> None:
        """Compare the config, without reading weights. A resumed job takes the seed that the directory recorded."""
        self.path, self._job = path, job
        prompts = [conversation.dump_content() for conversation in conversations]
        config = json.loads(json.dumps({key: value for key, value in job.composed.items() if key != "output_dir"}))
        config["prompts_sha256"] = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
        self._stored = stored = read_record(path)
        self._stored_commit = _read_model_commit(path) if stored and "inputs" not in stored else None
        if stored:
            self._validate_config(config, stored.get("inputs", {}))
            job.seed = stored["seed"]
        elif any((path / name).exists() for name in (*RESULT_FILE_NAMES, *TRAINING_FILE_NAMES, "metrics.json")):
            self._reject("results without their config.json")
        self._inputs = JobInputs(job)
        if self._stored_commit not in (None, job.target.checkpoint.revision):
            raise UserError(
                f"output_dir={path} contains results from another commit of {job.target.checkpoint.label}; "
                f"set model.revision={self._stored_commit}, or choose a new directory"
            )
        self.record = {
            "format_version": FORMAT_VERSION,
            "defaults_version": get_defaults_version(stored, job.origin),
            "seed": job.seed,
            "arguments": job.origin.arguments,
            "working_directory": os.getcwd(),
            "requests": sum(
                (entry.sample_count or job.config.n) * (1 + len(entry.later_turns)) for entry in conversations
            ),
            "config": config,
        }

    def validate_inputs(self) -> InputDigests:
        """Compare the content of the job's files and code with the recorded digests, and return the current ones."""
        digests = self.record["inputs"] = self._inputs.compute_digests()
        if self._stored and (recorded := self._stored.get("inputs")):
            self._validate_config(self.record["config"], recorded.keys() & digests.keys())
            if self._has_output():
                if changes := describe_changed_inputs(recorded, digests):
                    raise UserError(
                        f"output_dir={self.path} contains results from before a change to the content of {changes}; "
                        "restore that content, or choose a new directory"
                    )
                self.record["inputs"] = recorded  # a file that has appeared since is an output of custom code
        return digests

    def _validate_config(self, config: dict[str, Any], hashed_keys: Collection[str]) -> None:
        """The location of content that has a digest may differ."""
        assert self._stored is not None
        location_keys = {key for key in hashed_keys if not key.endswith("._target_")} | {"prompts"}
        location_keys |= {key.removesuffix("path") + "revision" for key in location_keys if key.endswith(".path")}
        location_keys |= {"model.revision"} if self._stored_commit else set()
        if keys := find_changed_keys(self._stored, config, self._job.origin, location_keys):
            keys = [key for key in keys if key != "prompts_sha256"] or ["prompts file"]
            self._reject(f"a run with another {', '.join(keys):.200}")

    def _has_output(self) -> bool:
        """A run in which no request has finished has nothing that new results could be mixed with."""
        return any((self.path / name).exists() for name in TRAINING_FILE_NAMES) or any(
            read_finished_results(self.path / name) for name in RESULT_FILE_NAMES
        )

    def _reject(self, content: str) -> NoReturn:
        raise UserError(f"output_dir={self.path} contains {content}; choose a new directory")

    def write_config(self) -> None:
        if "inputs" not in self.record:
            self.validate_inputs()
        job = self._job
        write_json(self.path / "config.json", self.record)
        pinned = {"seed": job.seed, "model": job.composed["model"] | {"revision": job.target.checkpoint.revision}}
        text = format_experiment(job.composed | pinned, job.origin.options, "Repeats the run in this directory.")
        replace_text(self.path / "repeat.yaml", text)

    def open_results(self, name: str) -> ResultsFile:
        self.write_config()
        return ResultsFile(self.path / name)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_json(self.path / "metrics.json", {"format_version": FORMAT_VERSION} | metrics)
        if curve := metrics.get("tree", {}).get("cost_curve"):
            write_json(self.path / "cost_curve.json", curve)


def _read_model_commit(directory: Path) -> str | None:
    """Before format version 4, a hub model's commit in metrics.json is the only record of its content."""
    path = directory / "metrics.json"
    return read_json(path).get("model", {}).get("revision") if path.exists() else None


def get_baseline_key(record: dict[str, Any]) -> str:
    """Return a key that is equal for two config.json records if their baseline runs are the same."""
    config, inputs = (
        {key: value for key, value in record.get(name, {}).items() if key.partition(".")[0] not in SPECULATION_KEYS}
        for name in ("config", "inputs")
    )
    return json.dumps([config, inputs, record.get("seed"), get_request_rate(record)], sort_keys=True)


def get_request_rate(record: dict[str, Any]) -> float | None:
    rate = record.get("config", {}).get("task", {}).get("request_rate")
    return None if rate is None else float(rate)
