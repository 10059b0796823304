"""`prompt_template`: a format string over the fields of a record."""

import json
import re
from string import Formatter
from typing import Any

from ..core.errors import UserError, prefix_errors
from .keys import normalize_key
from .limits import validate_record_size

_BRACE_HINT = "write a literal brace as {{ or }}"


class PromptTemplate:
    def __init__(self, template: str) -> None:
        try:
            parts = list(Formatter().parse(template))
        except ValueError as error:
            raise UserError(f"prompt_template: {error}; {_BRACE_HINT}") from None
        for _, name, format_spec, conversion in parts:
            if name is not None and (format_spec or conversion or not re.fullmatch(r"\w[\w -]*", name)):
                raise UserError(
                    f"prompt_template: the field {name!r:.80} should be only a name, such as {{question}}, "
                    f"with no attribute, index or format; {_BRACE_HINT}"
                )
        self._parts = [(literal, name and normalize_key(name)) for literal, name, _, _ in parts]
        self.keys = tuple(dict.fromkeys(key for _, key in self._parts if key))
        if not self.keys:
            raise UserError("prompt_template should name a field, such as {question}")

    def render(self, fields: dict[str, Any]) -> str:
        """`fields` has normalized keys. A value that is not text is written as JSON."""
        with prefix_errors("prompt_template"):
            texts = {key: _format_value(key, fields) for key in self.keys}
            pieces = [piece for literal, key in self._parts for piece in (literal, texts[key] if key else "")]
            validate_record_size(sum(map(len, pieces)))
        return "".join(pieces)


def _format_value(key: str, fields: dict[str, Any]) -> str:
    if (value := fields.get(key)) is None:
        raise UserError(f"the record has no value for {{{key}}}; it has {', '.join(fields) or 'no keys':.200}")
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise UserError(f"{{{key}}} contains NaN or an infinity") from None
