"""Size limits of arguments, config files and sweeps, checked before Hydra or OmegaConf expands the input."""

import json
import math
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from ..core.errors import UserError
from .keys import CONF

MAX_ARGUMENT_COUNT = 1024
MAX_PARSED_CHARACTERS = 1 << 15  # of all arguments that Hydra parses; text values do not count
MAX_PARSED_ITEMS = 2048  # of one such argument
MAX_STANDARD_INPUT_BYTES = 1 << 26
MAX_FILE_BYTES = 1 << 22  # of an experiment, tools or grammar file
MAX_ARGUMENT_DEPTH = 16  # Hydra's parser is superlinear in the depth
MAX_NESTING_DEPTH = 100  # of JSON and YAML values
MAX_CONFIG_DEPTH = 24  # of nodes that OmegaConf holds; it takes about 20 stack frames per level
MAX_VALUE_COUNT = 1 << 15  # after the expansion of aliases and interpolations
MAX_EXPANDED_CHARACTERS = 1 << 24
MAX_JOB_COUNT = 10_000


def validate_argument_depth(name: str, text: str) -> None:
    """Brackets inside quotes are text, except those of an interpolation."""
    depth = 0
    for token in re.findall(r"""\\.|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[][(){}]""", text, re.DOTALL):
        if token[0] in "'\"" and "${" in token:
            validate_argument_depth(name, re.sub("['\"]", "", token))
        depth = max(0, depth + (token in "[({") - (token in "])}"))
        if depth > MAX_ARGUMENT_DEPTH:
            raise UserError(f"{name:.80}: the nesting depth exceeds the limit of {MAX_ARGUMENT_DEPTH}")


def validate_override_sizes(overrides: Iterable[str]) -> None:
    character_count = 0
    for override in overrides:
        key, _, value = override.partition("=")
        validate_argument_depth(key, "[" * (key.count(".") + key.count("[")) + value[:MAX_PARSED_CHARACTERS])
        if value.count(",") >= MAX_PARSED_ITEMS:
            raise UserError(f"{key:.80} exceeds the limit of {MAX_PARSED_ITEMS} items; use an experiment file")
        if (character_count := character_count + len(override)) > MAX_PARSED_CHARACTERS:
            raise UserError(
                f"{key:.80}: the arguments exceed the limit of {MAX_PARSED_CHARACTERS} characters; "
                "use an experiment file"
            )


def parse_json(name: str, text: str) -> Any:
    """Raise `json.JSONDecodeError` for invalid syntax, and `UserError` for a limit or a duplicate key."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            raise UserError(f"{name}: a JSON object has a duplicate key")
        return content

    try:
        value = json.loads(text, object_pairs_hook=build_object)
    except RecursionError:
        raise UserError(f"{name}: the nesting depth exceeds the limit of {MAX_NESTING_DEPTH}") from None
    except (json.JSONDecodeError, UserError):
        raise
    except ValueError:
        raise UserError(f"{name}: an integer has too many digits") from None
    validate_expanded_size(name, value, MAX_NESTING_DEPTH)
    return value


def validate_expanded_size(name: str, root: Any, max_depth: int, follows_references: bool = False) -> None:
    """Visit a shared value once for each alias of it and, with `follows_references`, for each `${key}`."""
    stack: list[tuple[Any, tuple[Any, ...], int]] = [(root, (), 0)]  # a value, its ancestors and its depth
    value_count = character_count = 0
    while stack:
        value, ancestors, depth = stack.pop()
        children = []
        if isinstance(value, dict | list):
            children = list(value.values()) if isinstance(value, dict) else value
            stack += [(child, (*ancestors, value), depth + 1) for child in children[:MAX_VALUE_COUNT]]
        elif isinstance(value, str):
            character_count += len(value)
            if follows_references and "${" in value:
                children = re.findall(r"(?<!\\)\$\{\s*([\w.\[\]-]+)\s*\}", value)
                stack += [(*_select_reference(key, ancestors), depth + 1) for key in children[:MAX_VALUE_COUNT]]
        if depth > max_depth:
            cycle_hint = ", or an interpolation is circular" * follows_references
            raise UserError(f"{name}: the nesting depth exceeds the limit of {max_depth}{cycle_hint}")
        if (value_count := value_count + len(children)) > MAX_VALUE_COUNT:
            raise UserError(f"{name} exceeds the limit of {MAX_VALUE_COUNT} values")
        if character_count > MAX_EXPANDED_CHARACTERS:
            raise UserError(f"{name} exceeds the limit of {MAX_EXPANDED_CHARACTERS} characters")


def _select_reference(key: str, ancestors: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return the value of `${key}` and its ancestors. The value is None if it is absent, which OmegaConf reports."""
    dot_count = len(key) - len(key.lstrip("."))
    *parents, value = ancestors[: max(1, len(ancestors) + 1 - dot_count) if dot_count else 1]
    for part in re.findall(r"[\w-]+", key):
        parents.append(value)
        if isinstance(value, list) and re.fullmatch("[0-9]{1,9}", part) and int(part) < len(value):
            value = value[int(part)]
        else:
            value = value.get(part) if isinstance(value, dict) else None
    return value, tuple(parents)


def validate_config_size(config: DictConfig) -> None:
    validate_expanded_size("the config", OmegaConf.to_container(config), MAX_CONFIG_DEPTH, follows_references=True)


def validate_job_count(sweeper: DictConfig, overrides: Iterable[str]) -> None:
    """`overrides` replace the sweeper's `params` of the same key."""
    params = [f"{key!s}={values}" for key, values in (sweeper.get("params") or {}).items()]
    validate_override_sizes(params)
    parsed = OverridesParser.create().parse_overrides([*params, *overrides])
    has_trials = "n_trials" in sweeper  # Optuna samples from a range without enumerating it
    counts = {override.get_key_element(): _count_sweep_values(override, has_trials) for override in parsed}
    if has_trials and isinstance(sweeper.n_trials, int):
        counts = {"hydra.sweeper.n_trials": sweeper.n_trials} | {
            key: count for key, count in counts.items() if count > MAX_JOB_COUNT
        }
    if math.prod(counts.values()) > MAX_JOB_COUNT:
        keys = ", ".join(key.lstrip("+") for key, count in counts.items() if count > 1)
        raise UserError(f"the sweep over {keys:.200} exceeds the limit of {MAX_JOB_COUNT} jobs")


def _count_sweep_values(override: Override, samples_ranges: bool) -> int:
    """The count of a range saturates at `MAX_JOB_COUNT` + 1."""
    match sweep := override.value():
        case RangeSweep() if sweep.shuffle or not samples_ranges:
            try:
                count = sum(1 for _ in islice(sweep.range(), MAX_JOB_COUNT + 1))
            except (ValueError, ArithmeticError):  # a step of 0, or a NaN
                count = 0
        case ChoiceSweep():
            count = len(sweep.list)
        case Glob():
            count = len(sweep.filter([path.stem for path in (CONF / override.key_or_group).glob("*.yaml")])) or 1
        case _:
            count = 1
    if not count:
        raise UserError(f"{override.input_line!s:.200} has no values")
    return count
