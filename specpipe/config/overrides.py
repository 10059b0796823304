"""Converts a composed config to the command-line overrides that give it."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from .compose import compose
from .keys import CONF, INPUT_KEYS, LIST_KEYS, TEMPLATE_KWARGS_KEY, TEXT_KEYS, is_path_key
from .literals import escape_interpolations, quote_text
from .paths import escape_path, path_exists, restore_path
from .settings import STAGE_GROUPS

Config = dict[str, Any]


def resolve_paths(node: Config, working_directory: Path, prefix: str = "") -> Config:
    """Make each path absolute, unless it names an input that does not exist, such as a hub id."""
    resolved = dict(node)
    for name, value in node.items():
        if isinstance(value, dict) and (key := f"{prefix}{name}") not in (*TEXT_KEYS, TEMPLATE_KWARGS_KEY):
            resolved[name] = resolve_paths(value, working_directory, f"{key}.")
        elif isinstance(value, str) and f"{prefix}{name}" not in ("prompt", "system", "prediction", "logits.regex"):
            is_input = name in (*INPUT_KEYS, "json_schema", "grammar") and value != "auto"
            path = working_directory / os.path.expanduser(value) if is_input or name == "save_memory" else None
            if path and (not is_input or path_exists(str(path))):
                resolved[name] = str(path)
    return resolved


def list_overrides(config: Config, base_overrides: list[str]) -> list[str]:
    """Return the overrides that, after `base_overrides`, give each key of `config` its value."""
    options = {group: _choose_option(group, config[group]) for group in STAGE_GROUPS}
    selection = [f"{group}={options[group]}" for group in ("drafter", "tree")]
    mode_path = CONF / "mode" / f"{options['drafter']}.yaml"
    if mode_path.exists():  # a mode is named after its drafter
        selection[0] = f"mode={options['drafter']}"
        if options["tree"] == ("lookahead" if options["drafter"] == "lookahead" else "auto"):
            selection.pop()
    default = compose(base_overrides)
    selection += (
        f"{group}={options[group]}"
        for group in ("verifier", "cache")
        if config[group].get("_target_") != default[group]["_target_"]
    )
    placeholders = ["drafter._target_=none"] * (options["drafter"] == "custom")  # it has no default
    return [*selection, *_iterate_changes(compose([*base_overrides, *selection, *placeholders]), config)]


def _read_option(path: Path) -> Config:
    content = yaml.safe_load(path.read_text())
    parents = (_read_option(path.with_stem(name)) for name in content.pop("defaults", ()) if name != "_self_")
    return {key: value for node in (*parents, content) for key, value in node.items()}


def _choose_option(group: str, node: Config) -> str:
    """Return the option with `node`'s class whose keys differ least from it, or else the one with the fewest keys."""

    def compute_distance(path: Path) -> tuple[bool, int]:
        option = _read_option(path)
        if option["_target_"] != node["_target_"]:
            return True, len(option) - (path.stem == "custom")
        return False, sum(node.get(key, value) != value for key, value in option.items())

    return min(sorted((CONF / group).glob("*.yaml")), key=compute_distance).stem


def _iterate_changes(base: Mapping[str, Any], node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    if base.get("_target_") != node.get("_target_"):
        yield from (f"~{prefix}{name}" for name in base if name not in node)
    for name, value in node.items():
        key = f"{prefix}{name}"
        if name in base and base[name] == value:
            continue
        if isinstance(value, dict) and isinstance(base.get(name), dict) and key != TEMPLATE_KWARGS_KEY:
            yield from _iterate_changes(base[name], value, f"{key}.")
        else:
            yield f"{'+' * (name not in base)}{key}={_format_argument(key, value)}"


def _format_argument(key: str, value: Any) -> str:
    if key in LIST_KEYS:
        return json.dumps([value] if isinstance(value, str) else value, ensure_ascii=False)
    if key in (*TEXT_KEYS, "tools", TEMPLATE_KWARGS_KEY) and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if key in TEXT_KEYS:
        return str(value.replace("\\", "\\\\") if key == "prompt_template" else value)
    return restore_path(escape_path(value)) if is_path_key(key) and isinstance(value, str) else _format_value(value)


def _format_value(value: Any) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_value, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_name = all(map(str.isidentifier, value.split("."))) and value.isascii()
    is_keyword = value.lower() in ("null", "true", "false", "inf", "nan")
    return value if is_name and not is_keyword else quote_text(escape_interpolations(value))
