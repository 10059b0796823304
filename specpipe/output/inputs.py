"""Content digests of the files and the custom code that a job's results depend on."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from ..config.job import Job
from ..config.parts import GRAMMAR_FILES
from ..core.disk_cache import hash_file_cached
from ..drafter import Auto, Drafter, DraftModel, External, Learned, Merged
from ..head.catalog import find_native_file
from ..head.published import WEIGHT_FILES
from ..model.digests import hash_model_files
from ..model.loader.checkpoint import CheckpointFiles
from ..model.loader.random import RANDOM_PREFIX
from .source_files import BUILT_IN_PACKAGES, find_source_files

InputDigests = dict[str, dict[str, str]]  # config key -> file or module name -> digest

SINGLE_FILE = ""  # the name under a key that refers to one file, so that the file may be renamed
FILE_KEYS = ("cost_curve", "corpus", "load_memory")  # of built-in parts
PUBLISHED_HEAD_PATTERNS = ("config.json", *WEIGHT_FILES, "model-*.safetensors", "pytorch_model-*.bin")


class JobInputs:
    """Construct it before `job.plan` is read: the plan can drop the head of `drafter=auto`, depending on the batch."""

    def __init__(self, job: Job) -> None:
        _ = job.target  # resolves drafter.path=auto
        self._job, self._neural_drafters = job, dict(_find_neural_drafters("drafter", job.stages.drafter))

    def compute_digests(self) -> InputDigests:
        job = self._job
        digests = {"model.path": job.model_loader.file_digests}
        digests |= {key: _hash_neural_drafter(drafter) for key, drafter in self._neural_drafters.items()}
        for key in GRAMMAR_FILES:
            if (content := getattr(job.config.logits, key)) is not None:
                digests[f"logits.{key}"] = {SINGLE_FILE: xxh3_128(json.dumps(content).encode()).hexdigest()}
        for group, node in job.composed.items():
            if group in ("task", "drafter", "tree", "verifier", "cache"):
                digests.update(_hash_part_files(group, node))
        for name, node in (job.composed["logits"].get("custom") or {}).items():
            digests.update(_hash_part_files(f"logits.custom.{name}", node))
        return digests


def describe_changed_inputs(recorded: InputDigests, current: InputDigests) -> str:
    """Return an empty string if the keys that both have are unchanged."""
    changes = []
    for key in filter(current.__contains__, recorded):
        old, new = recorded[key], current[key]
        if names := [name for name in old | new if old.get(name) != new.get(name)]:
            changes.append(key if SINGLE_FILE in names else f"{key} ({', '.join(names):.200})")
    return ", ".join(changes)


def _find_neural_drafters(key: str, drafter: Drafter) -> Iterator[tuple[str, Drafter | None]]:
    """Yield each `path` key with the head or draft model that it selected."""
    if isinstance(drafter, Auto):
        yield f"{key}.path", drafter.neural_drafter
    elif isinstance(drafter, External):
        yield f"{key}.path", drafter.sources.get("model")
    elif isinstance(drafter, Merged):
        for name, source in drafter.sources.items():
            yield from _find_neural_drafters(f"{key}.sources.{name}", source)
    elif isinstance(drafter, Learned | DraftModel):
        yield f"{key}.path", drafter


def _hash_neural_drafter(drafter: Drafter | None) -> dict[str, str]:
    if isinstance(drafter, DraftModel):
        return hash_model_files(drafter.model_info)
    if not isinstance(drafter, Learned):
        return {}
    if drafter.path.startswith(RANDOM_PREFIX):
        return {"random weights": drafter.path}
    files = CheckpointFiles(drafter.path, drafter.revision, "drafter")
    if native_path := find_native_file(files):
        return {SINGLE_FILE: hash_file_cached(native_path)}
    files.read_config()  # sets `directory`
    paths = (path for pattern in PUBLISHED_HEAD_PATTERNS for path in files.directory.glob(pattern))
    return {path.name: hash_file_cached(path) for path in paths}


def _hash_part_files(key: str, node: dict[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """Hash a custom part's code and each of its arguments that names a file, or a built-in part's `FILE_KEYS`."""
    target = str(node["_target_"])
    if is_custom := target.partition(".")[0] not in BUILT_IN_PACKAGES:
        yield f"{key}._target_", {name: hash_file_cached(path) for name, path in find_source_files(target).items()}
    state_path = _resolve_file(node.get("save_memory"))  # the run replaces this file
    for name, value in node.items():
        is_file_key = name in FILE_KEYS or (is_custom and name != "_target_")
        if is_file_key and (path := _resolve_file(value)) and path != state_path:
            yield f"{key}.{name}", {SINGLE_FILE: hash_file_cached(path)}
    if isinstance(sources := node.get("sources"), dict) and key.startswith("drafter"):
        for name, source in sources.items():
            yield from _hash_part_files(f"{key}.sources.{name}", source)


def _resolve_file(value: Any) -> Path | None:
    is_file = isinstance(value, str) and "\0" not in value and os.path.isfile(os.path.expanduser(value))
    return Path(value).expanduser().resolve() if is_file else None
