"""Parses JSON with a limit on nesting, and refuses an object that repeats a key."""

import json
from collections import Counter
from typing import Any

from ..config.limits import MAX_NESTING_DEPTH
from ..core.errors import UserError

_DEPTH_MESSAGE = f"the JSON nesting is too deep; the limit is {MAX_NESTING_DEPTH} levels"


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"the key {key!r:.80} appears twice in one JSON object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def parse_json(text: str) -> Any:
    """Raise JSONDecodeError for a syntax error, and UserError for a repeated key or an exceeded limit."""
    value, end = parse_json_at(text, len(text) - len(text.lstrip()))
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, len(text) - len(text[end:].lstrip()))
    return value


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins at index `start`, and the index after it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise UserError(_DEPTH_MESSAGE) from None
    except (json.JSONDecodeError, UserError):
        raise
    except ValueError:
        raise UserError("a JSON integer has too many digits") from None
    if end - start > MAX_NESTING_DEPTH < text.count("[", start, end) + text.count("{", start, end):
        validate_depth(value)
    return value, end


def validate_depth(value: Any) -> None:
    containers: list[Any] = [[value]]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, list | dict)
        ]
        if not containers:
            return
    raise UserError(_DEPTH_MESSAGE)
