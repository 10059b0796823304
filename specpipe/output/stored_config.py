"""Restores the settings of an older output directory, and compares a stored config with a requested one.

A key that a directory lacks takes its current default. So a new key needs an entry in `DEFAULT_CHANGES` only if its
default differs from the earlier behavior. A changed default always needs one, and a new FORMAT_VERSION.
"""

import inspect
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from ..config.compose import compose
from ..config.keys import CONF, GROUPS
from ..config.origin import Origin
from ..config.settings import PART_GROUPS
from ..core.errors import UserError
from ..core.files import read_json
from . import FORMAT_VERSION, SWEEP_FILE_NAME

Config = dict[str, Any]

# These may differ on resume.
RESUME_IGNORED_KEYS = ("output_dir", "trace", "task.workers", "task.address", "task.objective", "task.repeats")
_MISSING: Any = object()


class DefaultChange(NamedTuple):
    key: str  # group.name
    old: Any  # the earlier default, or the value that gives the behavior from before the key existed
    new: Any
    last_version: int  # the last format version with the old behavior


DEFAULT_CHANGES = (
    DefaultChange("logits.temperature", 0.0, None, 3),
    DefaultChange("logits.top_k", 0, None, 3),
    DefaultChange("logits.top_p", 1.0, None, 3),
    DefaultChange("logits.min_p", 0.0, None, 3),
    DefaultChange("logits.repetition_penalty", 1.0, None, 3),
    DefaultChange("logits.penalize_prompt", False, None, 3),
    DefaultChange("logits.suppress_tokens", [], None, 3),
    DefaultChange("logits.min_new_tokens", 0, None, 3),
    DefaultChange("logits.ignore_model_keys", True, False, 3),
    DefaultChange("drafter.weights", "native", "int8", 1),
)


def read_record(directory: Path) -> Config | None:
    """Return the content of config.json, or None if the directory has none."""
    if not (path := directory / "config.json").exists():
        return None
    record = read_json(path)
    version = record.get("format_version")
    if not (isinstance(version, int) and "seed" in record and isinstance(record.get("config"), dict)):
        raise UserError(f"output_dir={directory} contains an unrelated config.json; choose a new directory")
    if version > FORMAT_VERSION:
        raise UserError(f"output_dir={directory} has format version {version}; upgrade specpipe to resume it")
    return record


def get_defaults_version(record: Config | None, origin: Origin) -> int:
    """Return the format version whose defaults apply: that of the directory's first run, or else of its sweep's."""
    if record:
        return int(record.get("defaults_version") or record["format_version"])
    if origin.sweep_directory:
        return int(read_json(origin.sweep_directory / SWEEP_FILE_NAME)["defaults_version"])
    return FORMAT_VERSION


def restore_settings(composed: Config, directory: Path, origin: Origin) -> Config:
    """Return `composed` with each default that has changed since `directory` was created set to its earlier value."""
    try:
        record = read_record(directory)
    except (UserError, OSError):  # only a task that writes to the directory reports this
        return composed
    version, recorded = get_defaults_version(record, origin), record["config"] if record else {}
    if version == FORMAT_VERSION or not all(isinstance(composed.get(group), dict) for group in GROUPS):
        return composed
    restored = deepcopy(composed)
    if version == 1 and _is_version_1_auto_drafter(recorded.get("drafter", {}), restored["drafter"]):
        restored["drafter"] = {key: restored["drafter"].get(key) for key in recorded["drafter"]}
        restored["drafter"]["_target_"] = recorded["drafter"]["_target_"]
    for key, old, new, last_version in DEFAULT_CHANGES:
        group, _, name = key.partition(".")
        has_old_value = recorded.get(group, {}).get(name, old) == old
        if version <= last_version and has_old_value and restored[group].get(name, _MISSING) == new:
            restored[group][name] = deepcopy(old)
    return restored


def _is_version_1_auto_drafter(recorded: Config, requested: Config) -> bool:
    """In version 1, `mode=auto` was recall alone."""
    targets = recorded.get("_target_"), requested.get("_target_")
    return targets == ("specpipe.drafter.Recall", "specpipe.drafter.Auto") and requested.get("path") == "auto"


def find_changed_keys(record: Config, requested: Config, origin: Origin, ignored_keys: Collection[str]) -> list[str]:
    """Return the keys whose values in `requested` would give other results than those of config.json's `record`."""
    recorded, version = record["config"], get_defaults_version(record, origin)
    if version == 1:  # it had one cache policy, and the policy does not change the output
        recorded = recorded | {"cache": requested["cache"] | {"max_length": recorded["cache"].get("max_length")}}
    old_values = {change.key: change.old for change in DEFAULT_CHANGES if version <= change.last_version}
    differences = [
        difference
        for difference in _iter_differences(recorded, requested)
        if difference.key not in (*RESUME_IGNORED_KEYS, *ignored_keys)
    ]
    has_new_keys = any(difference.recorded is _MISSING for difference in differences)
    defaults = _compose_defaults(origin.options) if has_new_keys else {}
    changed_keys = []
    for key, old, new, target in differences:
        if old is _MISSING:
            old = old_values[key] if key in old_values else _get_default(defaults, key, target)
            if old is not _MISSING and old == new:
                continue
        changed_keys.append(key.removesuffix("._target_"))
    return changed_keys


class _Difference(NamedTuple):
    key: str
    recorded: Any
    requested: Any
    target: str  # the `_target_` that takes the key, if any


def _iter_differences(recorded: Config, requested: Config, prefix: str = "") -> Iterator[_Difference]:
    has_other_target = recorded.get("_target_") != requested.get("_target_")
    for name in ["_target_"] if has_other_target else recorded | requested:
        old, new = recorded.get(name, _MISSING), requested.get(name, _MISSING)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _iter_differences(old, new, f"{prefix}{name}.")
        elif old != new or (name == "tools" and json.dumps(old) != json.dumps(new)):  # a prompt has their key order
            yield _Difference(prefix + name, old, new, str(requested.get("_target_", "")))


def _compose_defaults(options: Mapping[str, str | None]) -> Config:
    """Only a part's option determines which keys exist. In other groups, an option overrides the defaults."""
    paths = ((group, CONF / group / f"{options.get(group)}.yaml") for group in PART_GROUPS)
    return compose(f"{group}={path.stem}" for group, path in paths if path.exists() and path.stem != "custom")


def _get_default(defaults: Config, key: str, target: str) -> Any:
    """A source of a merged drafter is not in `defaults`, so its constructor gives the value."""
    *parents, name = key.split(".")
    with suppress(KeyError, TypeError, AttributeError):
        for parent in parents:
            defaults = defaults[parent]
        if defaults.get("_target_", "") == target:
            return defaults[name]
    if target.startswith("specpipe.") and (parameter := inspect.signature(resolve_name(target)).parameters.get(name)):
        return parameter.default
    return _MISSING
