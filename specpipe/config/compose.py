"""Composes conf/ with overrides, and converts Hydra's exceptions to `UserError`."""

import re
import secrets
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..core.errors import UserError
from .arguments import escape_arguments
from .chat_values import load_tools
from .experiment import isolate_hydra
from .extras import PLUGIN_EXTRAS, describe_missing_extra
from .keys import CONF
from .limits import validate_config_size

_COMPOSITION_MODULES = "hydra._internal.config_loader_impl", "hydra.core.override_parser.overrides_parser"


@cache
def _unique_output_dir() -> str:
    return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"


def is_default_output_dir(path: str) -> bool:
    return path == _unique_output_dir()


OmegaConf.register_resolver("unique_output_dir", _unique_output_dir, replace=True)


def compose(overrides: Iterable[str]) -> dict[str, Any]:
    with convert_hydra_errors(), isolate_hydra():
        return resolve_config(hydra.compose("config", escape_arguments(overrides)))


def resolve_config(config: DictConfig) -> dict[str, Any]:
    with convert_hydra_errors():
        validate_config_size(config)
        resolved = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    if isinstance(resolved.get("tools"), str):  # the stored config has the content, which a resumed run compares
        resolved["tools"] = load_tools(resolved["tools"])
    return resolved


@contextmanager
def convert_hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_format_hydra_error(error)) from None
    except (ValueError, TypeError, AttributeError, LookupError, AssertionError, RecursionError) as error:
        # Hydra's loader raises built-in exceptions for some inputs, such as `mode=true` or `hydra: null`.
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if isinstance(error, UserError) or modules.isdisjoint(_COMPOSITION_MODULES):
            raise
        raise UserError(f"cannot compose the config; check each group's option: {error!s:.300}") from None


def _format_hydra_error(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return f'cannot parse {error.override!r}; check its brackets and quotes, and give text as prompt="..."'
    if isinstance(error, MissingConfigException) and (missing := error.missing_cfg_file) in PLUGIN_EXTRAS:
        return describe_missing_extra("=".join(missing.rsplit("/", 1)), PLUGIN_EXTRAS[missing])
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        is_model = error.missing_cfg_file.startswith("model/")  # a hub id contains a slash
        group, _, option = (str.partition if is_model else str.rpartition)(error.missing_cfg_file, "/")
        model_hint = f", or give a hub id or a directory as model.path={option}" * is_model
        return f"{group}={option} does not exist; choose from {', '.join(error.options)}{model_hint}"
    if unknown := re.match(r"Could not override '(.*?)'\.\s+To append", text):
        if unknown[1] in yaml.safe_load((CONF / "logits" / "greedy.yaml").read_text()):
            return f"unknown key {unknown[1]}; write logits.{unknown[1]}"
        return f"unknown key {unknown[1]}; add --help to see the keys of the chosen options"
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", text):
        return f"{ambiguous[1]} has several values; add -m to sweep over them, or write a list in [brackets]"
    if changed := re.match(r"'(hydra.\w+)' must be \w+ before the sweep starts", text):
        return f"a swept option sets {changed[1]}, which is fixed for a whole sweep; run each such experiment by itself"
    cause = f": {error.__cause__}" if error.__cause__ else ""
    return " ".join((text.split("\n\n")[0] + cause).split())
