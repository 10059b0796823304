"""Parses the YAML of a user's experiment file, within the size limits and with its text values kept as text."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader  # the public loaders would parse ${...} inside text values

from ..core.errors import UserError
from ..core.files import read_limited_text
from .chat_values import is_inline_json
from .keys import CONF, LIST_KEYS, TEMPLATE_KWARGS_KEY, TEXT_KEYS, is_path_key
from .limits import (
    MAX_CONFIG_DEPTH,
    MAX_FILE_BYTES,
    MAX_NESTING_DEPTH,
    MAX_VALUE_COUNT,
    validate_argument_depth,
    validate_expanded_size,
)
from .literals import is_long_integer_list, register_literal

HEADER = "# @package _global_"
_NULL_TAG, _STRING_TAG = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"


def read_experiment(path: str) -> dict[str, Any]:
    """Return the file's content, with a `register_literal` reference in place of each text value."""
    text = read_limited_text(path, MAX_FILE_BYTES)
    if not re.search(r"^[ \t]*#[ \t]*@package[ \t]+_global_", text, re.MULTILINE):
        raise UserError(f"{path} needs the first line '{HEADER}'")
    content = _parse_yaml(path, text) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain a YAML mapping")
    validate_expanded_size(path, content, MAX_NESTING_DEPTH)
    for key, value in content.items():
        if isinstance(value, str) and os.path.isdir(CONF / str(key)):
            raise UserError(f"{path}: choose an option under 'defaults:', with '- override /{key}: {value}'")
    protected: dict[str, Any] = _protect_text(content, "", Path(os.path.expanduser(path)).parent)
    validate_expanded_size(path, protected, MAX_CONFIG_DEPTH)
    return protected


def _parse_yaml(path: str, text: str) -> Any:
    loader_class = get_yaml_loader(max_yaml_expanded_nodes=MAX_VALUE_COUNT)
    try:
        _validate_events(path, text, loader_class)
        loader = loader_class(text)
        root = loader.get_single_node()
        _tag_text_scalars(root, "", set())
        return root and loader.construct_document(root)
    except UserError:
        raise
    except RecursionError:  # a chain of aliases
        raise UserError(f"{path}: the nesting depth exceeds the limit of {MAX_NESTING_DEPTH}") from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:  # as for `!!bool x`
        message = " ".join(re.sub(r"See https://.*", "", str(error)).split())
        raise UserError(f"{path} is not valid YAML: {message:.400}") from None


def _validate_events(path: str, text: str, loader_class: Any) -> None:
    """The event parser is iterative. The composer is recursive, and overflows the C stack on deep input."""
    depth = value_count = 0
    for event in yaml.parse(text, loader_class):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        value_count += isinstance(event, yaml.NodeEvent)
        if depth > MAX_NESTING_DEPTH:
            raise UserError(f"{path}: the nesting depth exceeds the limit of {MAX_NESTING_DEPTH}")
        if value_count > MAX_VALUE_COUNT:
            raise UserError(f"{path} exceeds the limit of {MAX_VALUE_COUNT} values")


def _tag_text_scalars(node: yaml.Node | None, prefix: str, visited: set[yaml.Node]) -> None:
    """Keep the source text of a text or path value such as `1.10`, `no` or `007`."""
    if not isinstance(node, yaml.MappingNode) or node in visited:
        return
    visited.add(node)
    for index, (key, value) in enumerate(node.value):
        name = prefix + key.value if isinstance(key, yaml.ScalarNode) else prefix
        if name in LIST_KEYS and isinstance(value, yaml.SequenceNode):
            node.value[index] = key, yaml.SequenceNode(value.tag, list(map(_tag_as_string, value.value)))
        elif name in TEXT_KEYS or is_path_key(name):
            node.value[index] = key, _tag_as_string(value)
        else:
            _tag_text_scalars(value, f"{name}.", visited)


def _tag_as_string(node: yaml.Node) -> yaml.Node:
    is_text = isinstance(node, yaml.ScalarNode) and node.tag != _NULL_TAG
    return yaml.ScalarNode(_STRING_TAG, node.value) if is_text else node


def _protect_text(value: Any, name: str, directory: Path) -> Any:
    if name in ("prompts", "tools") and isinstance(value, str):
        if "${" not in value and not os.path.exists(value) and os.path.isfile(directory / value):
            return register_literal(str(directory / value))
        if name == "tools" and is_inline_json(value):
            return register_literal(value)
    elif value is not None and (name in (*TEXT_KEYS, "tools") or name.startswith(f"{TEMPLATE_KWARGS_KEY}.")):
        return register_literal(value)
    if isinstance(value, dict):
        return {key: _protect_text(item, f"{name}.{key}".lstrip("."), directory) for key, item in value.items()}
    if isinstance(value, list) and is_long_integer_list(str(value)):
        return register_literal(value)
    if isinstance(value, list):
        return [_protect_text(item, f"{name}[]", directory) for item in value]
    if isinstance(value, str) and "${" in value:
        validate_argument_depth(name, re.sub("['\"]", "", value))
    return value
