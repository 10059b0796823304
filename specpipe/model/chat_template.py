"""Renders a chat template as transformers does, without importing it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """A template is untrusted, and an attribute such as `__class__` or `__html__` would be visible to Python."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} starts with an underscore")
        super().__setitem__(name, value)


def _make_namespace(*arguments: Any, **attributes: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*arguments, **attributes).items():
        namespace[name] = value
    return namespace


def _make_dict(*arguments: Any, **items: Any) -> dict[Any, Any]:
    """The class itself would expose methods that mutate, such as `dict.update`."""
    return dict(*arguments, **items)


def _dump_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own `tojson` escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=8)
def _compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _dump_json
    environment.globals.update(
        raise_exception=_raise_template_error,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        dict=_make_dict,
        namespace=_make_namespace,
    )
    return environment.from_string(source)


def render_chat(source: str, messages: Sequence[dict[str, str]], variables: Mapping[str, Any]) -> str:
    """Render `messages` with the template `source`, and append the generation prompt."""
    defaults = {"messages": list(messages), "tools": None, "documents": None, "add_generation_prompt": True}
    return _compile_template(source).render(defaults | dict(variables))
