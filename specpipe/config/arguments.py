"""Escapes command-line arguments for Hydra's override grammar, and restores them from a job's overrides."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ..core.errors import UserError
from ..core.files import read_limited_stream
from .chat_values import escape_template_kwargs, is_inline_json
from .experiment import decode_experiment_path, is_sweep_experiment, register_experiment
from .keys import CONF, LIST_KEYS, TEMPLATE_KWARGS_KEY, TEXT_KEYS, force_option_key, is_path_key
from .limits import MAX_ARGUMENT_COUNT, MAX_STANDARD_INPUT_BYTES, parse_json, validate_override_sizes
from .literals import get_source_text, is_long_integer_list, register_literal
from .paths import escape_paths, restore_path, split_paths
from .text_values import parse_text_list, unescape_text

EXCLUSIVE_KEYS = {"prompt": "prompts", "prompts": "prompt"}  # setting one clears the experiment's other
SWEEP_FLAGS = {"-m", "--multirun"}
VALUE_FLAGS = {  # Hydra's flags that take the next argument
    *("--cfg", "-c", "--package", "-p", "--info", "-i", "--experimental-rerun"),
    *("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd"),
}


def reject_bare_words(arguments: Sequence[str]) -> None:
    """Reject an argument that is not an override, a flag or the value of a flag."""
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if previous in VALUE_FLAGS or re.match(r"--?[a-zA-Z][\w-]*(=|\Z)|~\S|[^\s=]+=", argument):
            continue
        if argument in ("help", "version"):
            raise UserError(f"write --{argument}")
        for group in ("task", "mode", "model", "experiment"):
            if argument in {path.stem for path in (CONF / group).glob("*.yaml")}:
                raise UserError(f"arguments are key=value; write {group}={argument}")
        if key := {"yaml": "experiment", "jsonl": "prompts", "csv": "prompts"}.get(argument.rpartition(".")[2]):
            raise UserError(f"arguments are key=value; write {key}={argument:.200}")
        raise UserError(f"{argument[:80]!r} is not key=value; give a prompt as prompt='...', in shell quotes")


def escape_arguments(arguments: Iterable[str], allows_sweep: bool = False) -> list[str]:
    """With `allows_sweep`, an experiment's `hydra.mode` is added: Hydra reads it only from overrides and conf/."""
    parts = [argument.partition("=") for argument in arguments]
    if len(parts) > MAX_ARGUMENT_COUNT:
        raise UserError(f"{len(parts)} arguments exceed the limit of {MAX_ARGUMENT_COUNT}")
    values = {key.lstrip("+"): value for key, _, value in parts}
    is_sweep = bool(values.keys() & SWEEP_FLAGS) or values.get("hydra.mode", "").upper().endswith("MULTIRUN")
    escaped = []
    if "experiment" in values:
        paths = split_paths("experiment", values["experiment"], is_sweep)
        values["experiment"] = ",".join(map(register_experiment, paths))
        selection = [f"{key}={values[key]}" for key in ("experiment", "hydra.searchpath") if key in values]
        validate_override_sizes(selection)
        if allows_sweep and not is_sweep and "hydra.mode" not in values and is_sweep_experiment(selection):
            is_sweep, escaped = True, ["hydra.mode=MULTIRUN"]
    for key, equals, value in parts:
        name = key.lstrip("+")
        if not equals:
            escaped.append(key)
        elif name == "experiment":
            escaped.append(f"{name}={values[name]}")
        else:
            escaped += _escape_argument(
                force_option_key(key) if is_sweep or "experiment" in values else key, value, is_sweep
            )
            if name in EXCLUSIVE_KEYS and "experiment" in values and EXCLUSIVE_KEYS[name] not in values:
                escaped.append(f"{EXCLUSIVE_KEYS[name]}=null")
    validate_override_sizes(escaped)
    return escaped


def _escape_argument(key: str, value: str, is_sweep: bool) -> Iterator[str]:
    name = key.lstrip("+")
    if name.partition(".")[0] == TEMPLATE_KWARGS_KEY:
        yield from escape_template_kwargs(name, value)
    else:
        yield f"{key}={_escape_value(name, value, is_sweep)}"


def _escape_value(name: str, value: str, is_sweep: bool) -> str:
    if name == "prompt" and value == "-":
        text = read_limited_stream(sys.stdin.buffer, "standard input", MAX_STANDARD_INPUT_BYTES).removesuffix("\n")
        return register_literal(text, text)
    if name == "prompt_template":
        return register_literal(unescape_text(value), value)
    if name in LIST_KEYS:
        return register_literal(parse_text_list(value), value)
    if name == "task.served_model_name" and value == "null":
        return value
    if name in TEXT_KEYS or (name == "tools" and is_inline_json(value)):
        return register_literal(value, value)
    if is_path_key(name):
        return escape_paths(name, value, is_sweep)
    if is_long_integer_list(value):
        with suppress(json.JSONDecodeError):
            return register_literal(parse_json(name, value), value)
    return value


def restore_arguments(overrides: Iterable[str], command_line: Sequence[str]) -> list[str]:
    """Invert `escape_arguments` for one job of `command_line`, and omit `output_dir`."""
    arguments, command_line_keys = [], {argument.partition("=")[0] for argument in command_line}
    for key, equals, value in (override.partition("=") for override in overrides):
        name = key.lstrip("+")
        if name == "output_dir" or (name in EXCLUSIVE_KEYS and value == "null"):
            continue
        if (source_text := get_source_text(value)) is not None:
            value = source_text
        elif name == "experiment":
            value = decode_experiment_path(value)
        elif is_path_key(name):
            value = restore_path(value)
        arguments.append(
            (name if key == force_option_key(name) and key not in command_line_keys else key) + equals + value
        )
    return arguments
