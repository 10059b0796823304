"""Passes values through Hydra without parsing, conversion or interpolation.

The config holds a reference, `${specpipe_literal:<digest>}`, so Hydra's time does not depend on the value's size.
"""

import hashlib
import json
import re
from copy import deepcopy
from typing import Any, NamedTuple, cast

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

_RESOLVER_NAME = "specpipe_literal"
_REFERENCE_PATTERN = re.compile(rf"\$\{{{_RESOLVER_NAME}:(\w+)\}}")


class _Literal(NamedTuple):
    value: Any
    source_text: str  # as typed on the command line


class _LiteralStore(metaclass=Singleton):
    """Hydra's launchers copy every `Singleton` to their worker processes."""

    def __init__(self) -> None:
        self.literals: dict[str, _Literal] = {}


def _get_literals() -> dict[str, _Literal]:
    return cast(_LiteralStore, Singleton.instance(_LiteralStore)).literals


def _escape_missing_marker(text: str) -> str:
    """OmegaConf reads `???` as a missing value, and removes one backslash before it."""
    return f"\\{text}" if text.lstrip("\\") == "???" else text


def _resolve_literal(key: str) -> Any:
    value = _get_literals()[key].value
    return _escape_missing_marker(value) if isinstance(value, str) else deepcopy(value)


OmegaConf.register_resolver(_RESOLVER_NAME, _resolve_literal, replace=True)


def register_literal(value: Any, source_text: str = "") -> str:
    """Return an interpolation that resolves to `value`. It is deterministic, since a stored Optuna study records it."""
    digest = hashlib.sha256(json.dumps([value, source_text], default=repr).encode()).hexdigest()
    key = f"sha_{digest[:32]}"  # the prefix keeps OmegaConf from parsing a number
    _get_literals()[key] = _Literal(value, source_text)
    return f"${{{_RESOLVER_NAME}:{key}}}"


def is_long_integer_list(text: str) -> bool:
    """Such a list, as for `tree.choices`, becomes a literal, since Hydra takes about 0.3 ms per value."""
    return len(text) > 256 and re.fullmatch(r"\[[][\d\s,-]*\]", text) is not None


def get_source_text(value: str) -> str | None:
    """Return None unless `value` is a result of `register_literal`."""
    match = _REFERENCE_PATTERN.fullmatch(value.replace("\\", ""))  # a sweeper escapes the braces and the colon
    literal = _get_literals().get(match[1]) if match else None
    return literal.source_text if literal else None


def quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def escape_interpolations(text: str) -> str:
    """Return the YAML value that OmegaConf resolves to `text`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", _escape_missing_marker(text))
