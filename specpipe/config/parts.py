"""Instantiates `_target_` classes. A constructor's annotations are the schema of its config keys."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import hydra.utils
from pydantic import ConfigDict, validate_call

from ..core.errors import UserError, convert_validation_errors, prefix_errors
from ..core.files import read_limited_text
from ..drafter import Drafter
from .limits import MAX_FILE_BYTES

GRAMMAR_FILES = {"json_schema": (".json",), "grammar": (".lark", ".gbnf", ".ebnf")}


def build_part[Part](group: str, settings: Any, base: type[Part]) -> Part:
    part_class, arguments = _resolve_target(group, settings)
    if not (isinstance(part_class, type) and issubclass(part_class, base)) or inspect.isabstract(part_class):
        raise UserError(
            f"{group}._target_: {settings['_target_']} is not a subclass of {base.__name__} with all its methods"
        )
    if base is Drafter and isinstance(sources := arguments.get("sources"), dict):
        arguments["sources"] = {
            name: build_part(f"{group}.sources.{name}", node, Drafter) for name, node in sources.items()
        }
    part: Part = _construct_part(group, part_class, arguments)
    return part


def build_logits(settings: Any) -> Any:
    """Instantiate the `custom` callables and read grammar files. A config may do either; a request may not."""
    if not isinstance(settings, dict):
        return settings
    built = dict(settings)
    if isinstance(settings.get("custom"), dict):
        built["custom"] = {
            name: _build_callable(f"logits.custom.{name}", node) for name, node in settings["custom"].items()
        }
    for key, suffixes in GRAMMAR_FILES.items():
        if isinstance(value := settings.get(key), str) and value.lower().endswith(suffixes):
            with prefix_errors(f"logits.{key}"):
                built[key] = read_limited_text(value, MAX_FILE_BYTES)
    return built


def _build_callable(group: str, settings: Any) -> Callable[..., Any]:
    """Instantiate a class with the other keys, or bind them to a function as keyword arguments."""
    target, arguments = _resolve_target(group, settings)
    function = (
        _construct_part(group, target, arguments)
        if isinstance(target, type)
        else functools.partial(target, **arguments)
    )
    try:
        inspect.signature(function).bind("logits", "prompt", "output")
    except (TypeError, ValueError) as error:
        raise UserError(f"{group} cannot be called with (logits, prompt, output) and its keys: {error}") from None
    return function


def _resolve_target(group: str, settings: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(settings, dict) or "_target_" not in settings:
        raise UserError(f"{group} needs a _target_")
    arguments = dict(settings)
    name = str(arguments.pop("_target_"))
    try:
        target = hydra.utils.get_object(name)
    except (ImportError, ValueError) as error:
        raise UserError(f"{group}._target_: cannot import {name} ({error.__cause__ or 'no such name'})") from None
    if not callable(target):
        raise UserError(f"{group}._target_: {name} is not a class or a function")
    return target, arguments


def _construct_part(group: str, part_class: Any, arguments: dict[str, Any]) -> Any:
    part = object.__new__(part_class)
    if part_class.__init__ is not object.__init__:
        with convert_validation_errors(group):
            validate_call(config=ConfigDict(strict=True, arbitrary_types_allowed=True))(part.__init__)(**arguments)
    elif arguments:
        raise UserError(f"unknown key {group}.{next(iter(arguments))}")
    return part
