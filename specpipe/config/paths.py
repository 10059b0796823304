"""Escapes the value of a path key, so that Hydra passes it on as typed."""

import os
import re

from ..core.errors import UserError
from .keys import INPUT_KEYS, REQUIRED_PATH_KEYS
from .literals import get_source_text, quote_text, register_literal

_QUOTED_PATH = r"""'[^']*'|"[^"]*\""""


def path_exists(path: str) -> bool:
    return "\0" not in path and (os.path.lexists(path) or os.path.lexists(os.path.expanduser(path)))


def split_paths(key: str, value: str, is_sweep: bool) -> list[str]:
    """Return the paths that `value` names: itself, or the items of a comma-separated list, without their quotes."""
    if not value or "\0" in value:
        raise UserError(f"{key} is empty or contains a NUL character")
    items = re.findall(rf"(?:^|,)({_QUOTED_PATH}|[^,]*)(?=,|\Z)", value)
    paths = [item[1:-1] if re.fullmatch(_QUOTED_PATH, item) else item for item in items]
    is_list = len(paths) > 1 and key != "output_dir"
    all_paths_exist = is_list and all(map(path_exists, paths))
    if path_exists(value):
        if is_sweep and all_paths_exist:
            raise UserError(
                f"{key}={value} is both a path and a list of {len(paths)} paths; "
                "put the path in quotes inside the shell's quotes, or write ./ before the last item of the list"
            )
        return [value]
    if len(paths) > 1 and not (all_paths_exist or (is_list and is_sweep)):
        return [value]
    if not all(paths):
        raise UserError(f"{key}={value:.200} contains an empty path")
    return paths


def escape_paths(key: str, value: str, is_sweep: bool) -> str:
    """`null` unsets an optional key, unless it is quoted or is the name of an existing input."""
    is_input = key.rpartition(".")[2] in INPUT_KEYS
    is_nullable = key not in REQUIRED_PATH_KEYS and not (is_input and os.path.lexists("null"))
    has_null = is_nullable and "null" in value.split(",")
    return ",".join(
        path if path == "null" and has_null else escape_path(path) for path in split_paths(key, value, is_sweep)
    )


def escape_path(path: str) -> str:
    """An ordinary path stays readable in Hydra's output and in an Optuna study."""
    if path.startswith("~") and (os.path.lexists(path) or os.path.expanduser(path) == path):
        path = f"./{path}"  # not a home directory
    is_ordinary = path.isprintable() and not re.search(r"""[$?\\'",]""", path) and path != "null"
    return quote_text(path) if is_ordinary else register_literal(path, _format_path(path))


def _format_path(path: str) -> str:
    """Return the text that `escape_paths` reads as `path` in a single run."""
    if path == "null" or re.fullmatch(_QUOTED_PATH, path):
        return f'"{path}"' if '"' not in path else f"'{path}'"
    return path


def restore_path(value: str) -> str:
    """Invert `escape_path`."""
    return get_source_text(value) or (value[1:-1] if re.fullmatch(_QUOTED_PATH, value) else value)
