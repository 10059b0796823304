"""Registers a user's experiment file with Hydra, and serializes a composed config as one."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf

from ..core.errors import UserError
from .experiment_file import HEADER, read_experiment
from .keys import CONF, INPUT_KEYS, TEMPLATE_KWARGS_KEY, TEXT_KEYS, force_option_key
from .literals import escape_interpolations

_FILE_OPTION_PREFIX = "file-"


def register_experiment(name: str) -> str:
    """Register the file `name` as an option of the `experiment` group, and return the option's name."""
    if not name.lower().endswith((".yaml", ".yml")) and "/" not in name:
        if not re.fullmatch(r"[\w.-]+|glob\(.*|.*\)", name):
            raise UserError(f"experiment={name:.200} is not a name; write a path with ./ before it")
        return name
    node = OmegaConf.create(read_experiment(name))
    if OmegaConf.is_dict(sweep_params := OmegaConf.select(node, "hydra.sweeper.params")):
        node.hydra.sweeper.params = {force_option_key(str(key)): values for key, values in sweep_params.items()}
    option = _FILE_OPTION_PREFIX + os.fsencode(name).hex()
    ConfigStore.instance().store(option, node, group="experiment", package="_global_", replace=True)
    return option


def decode_experiment_path(option: str) -> str:
    return (
        os.fsdecode(bytes.fromhex(option.removeprefix(_FILE_OPTION_PREFIX)))
        if option.startswith(_FILE_OPTION_PREFIX)
        else option
    )


@contextmanager
def isolate_hydra() -> Iterator[None]:
    """Initialize Hydra on conf/, and restore the calling application's Hydra instance on exit."""
    global_hydra = GlobalHydra.instance()
    previous_hydra, global_hydra.hydra = global_hydra.hydra, None
    try:
        with hydra.initialize_config_dir(str(CONF)):
            yield
    finally:
        GlobalHydra.instance().hydra = previous_hydra


def is_sweep_experiment(selection: Sequence[str]) -> bool:
    """Whether the overrides in `selection` choose an experiment that sets `hydra.mode` to MULTIRUN."""
    # The composition with all arguments reports any error, and may succeed where this one fails (--config-dir).
    with suppress(HydraException), isolate_hydra():
        return bool(hydra.compose("config", list(selection), return_hydra_config=True).hydra.mode == RunMode.MULTIRUN)
    return False


def format_experiment(composed: dict[str, Any], options: Mapping[str, str | None], comment: str) -> str:
    """Return YAML that selects `options` and sets the keys that differ. A third-party option is written in full."""
    builtin_options = {group: option for group, option in options.items() if (CONF / group / f"{option}.yaml").exists()}
    base = _compose_defaults(*(f"{group}={option}" for group, option in builtin_options.items()))
    inherited = {key: value for key, value in base.items() if key in builtin_options or key not in options}
    changes = _diff_configs(inherited, {key: value for key, value in composed.items() if key != "output_dir"})
    defaults = [{f"override /{group}": builtin_options.get(group)} for group in options]
    return f"{HEADER}\n# {comment}\n" + yaml.dump(
        {"defaults": defaults} | _escape_strings(changes), Dumper=_Dumper, sort_keys=False
    )


@cache
def _compose_defaults(*options: str) -> dict[str, Any]:
    with isolate_hydra():
        return cast(dict[str, Any], OmegaConf.to_container(hydra.compose("config", list(options))))


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        """Use flow style for lists without mappings, such as `tree.choices`."""
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict) for item in sequence))


# OmegaConf's loader parses 1e3 as a float, so such a string needs quotes.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def _escape_strings(value: Any, name: str = "") -> Any:
    """Escape `${` in the values that an experiment file interpolates."""
    if name in (*TEXT_KEYS, "tools", TEMPLATE_KWARGS_KEY):
        return value
    if isinstance(value, dict):
        return {key: _escape_strings(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_strings(item, f"{name}[]") for item in value]
    return escape_interpolations(value) if isinstance(value, str) else value


def _diff_configs(base: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `config` that differ from `base`, with input paths made absolute."""
    changes = {}
    for key, value in config.items():
        if key in base and base[key] == value:
            continue
        if isinstance(value, dict) and key not in (TEMPLATE_KWARGS_KEY, "json_schema"):
            value = _diff_configs(base[key] if isinstance(base.get(key), dict) else {}, value)
        elif key in INPUT_KEYS and isinstance(value, str) and os.path.exists(value):
            value = str(Path(value).absolute())
        changes[key] = value
    return changes
