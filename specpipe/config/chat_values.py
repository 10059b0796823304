"""Parses `tools` and `chat_template_kwargs`. Their strings are never interpolated."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from ..core.errors import UserError, prefix_errors
from ..core.files import read_limited_text
from .keys import TEMPLATE_KWARGS_KEY
from .limits import MAX_FILE_BYTES, parse_json, validate_override_sizes
from .literals import register_literal
from .paths import path_exists


def is_inline_json(value: str) -> bool:
    """Whether the value of `tools` is JSON text, as opposed to a path."""
    return value.lstrip().startswith(("[", "{")) and not path_exists(value)


def load_tools(value: str) -> Any:
    """`value` is JSON text or the path of a JSON file."""
    with prefix_errors("tools"):
        name, text = (
            ("the value", value) if is_inline_json(value) else (value, read_limited_text(value, MAX_FILE_BYTES))
        )
        try:
            tools = parse_json(name, text)
        except json.JSONDecodeError as error:
            raise UserError(f"{name}, line {error.lineno}: not JSON ({error.msg})") from None
        if not isinstance(tools, list):
            raise UserError(f"{name} should be a JSON list of objects")
        return tools


def escape_template_kwargs(key: str, value: str) -> Iterator[str]:
    """Yield an override for each variable, so that they merge with those of an experiment."""
    if key != TEMPLATE_KWARGS_KEY:
        is_sweep = re.fullmatch(r"[\w.+-]+(,[\w.+-]+)+", value)
        items = value.split(",") if is_sweep else [value]
        yield f"++{key}=" + ",".join(register_literal(_parse_variable(key, item), item) for item in items)
        return
    try:
        variables = parse_json(key, value)
    except json.JSONDecodeError:
        validate_override_sizes([f"{key}={value}"])
        variables = OverridesParser.create().parse_overrides([f"{key}={value}"])[0].value()
    if not (isinstance(variables, dict) and _has_identifier_keys(variables)):
        raise UserError(f'{key} should be a JSON object of template variables, such as {{"enable_thinking": false}}')
    for name, variable in variables.items():
        yield f"++{key}.{name}={register_literal(variable, json.dumps(variable, ensure_ascii=False, default=repr))}"


def _parse_variable(key: str, text: str) -> Any:
    """A JSON value, or else text. `False` is a boolean as for other keys: as text, a template would read it as true."""
    with suppress(json.JSONDecodeError):
        if text not in ("NaN", "Infinity", "-Infinity"):
            return parse_json(key, text.lower() if text.lower() in ("true", "false", "null") else text)
    return text


def _has_identifier_keys(mapping: dict[Any, Any]) -> bool:
    return all(isinstance(name, str) and name.isascii() and name.isidentifier() for name in mapping)
