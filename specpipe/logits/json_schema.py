"""Rejects the parts of a JSON schema that llguidance would accept and then not enforce exactly."""

import json
import math
import re
from typing import Any

from ..core.errors import UserError

MAX_SCHEMA_DEPTH = 64  # nested objects and arrays
# llguidance recurses along references, and a stack overflow ends the process. These bound the longest chain.
MAX_REFERENCE_DEPTH = 1024
MAX_GRAMMAR_NODES = 1280
MAX_EXACT_INTEGER = 2**53 - 1  # llguidance holds each number as a float64
MAX_BOUND = 2**63  # and converts an integer's bounds to int64
BOUND_MARGIN = 2048  # the spacing of float64 values at MAX_BOUND

BOUND_SIGNS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # towards the interior
SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
LITERAL_KEYWORDS = ("const", "enum", "multipleOf")
ANNOTATION_KEYWORDS = ("default", "examples", "example")
APPROXIMATING_OPTIONS = ("lenient", "coerce_one_of")
CONSTRAINT_KEYWORDS = (
    *(*BOUND_SIGNS, *SUBSCHEMA_KEYWORDS, *LITERAL_KEYWORDS, "type", "properties", "patternProperties", "required"),
    *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    "uniqueItems",
)
KEYWORD_BY_LOWERCASE_NAME = {keyword.lower(): keyword for keyword in CONSTRAINT_KEYWORDS}
GRAMMAR_TOKEN = re.compile(
    r'(?://|#).*|"(?:\\.|[^"\\\n])*"|/(?:\\.|[^/\\\n])+/'  # comments, strings and regular expressions are skipped
    r"|(?P<json>%json\s*)(?=\{)|(?P<node>:+|[(\[])"
)


def normalize_schema(source: str) -> str:
    """Return the JSON text of a schema that llguidance enforces exactly or rejects."""
    schema, end = _decode_json(source, len(source) - len(source.lstrip()))
    if source[end:].strip():
        raise UserError(f"unexpected text after the schema, at character {end}")
    return json.dumps(_normalize_node(schema))


def normalize_grammar(grammar: str) -> str:
    """Normalize each `%json {...}` of a Lark or GBNF grammar, and limit the grammar's recursion depth."""
    pieces, position, node_count = [], 0, 0
    while match := GRAMMAR_TOKEN.search(grammar, position):
        pieces.append(grammar[position : match.end()])
        position = match.end()
        node_count += bool(match["node"])
        if node_count > MAX_GRAMMAR_NODES:
            raise UserError(f"the grammar has more than {MAX_GRAMMAR_NODES} rules and bracketed groups")
        if match["json"]:
            schema, position = _decode_json(grammar, position)
            pieces.append(json.dumps(_normalize_node(schema)))
    return "".join(pieces) + grammar[position:]


def _decode_json(text: str, start: int) -> tuple[Any, int]:
    depth_error = UserError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_build_object).raw_decode(text, start)
    except RecursionError:
        raise depth_error from None
    level = [value]
    reference_depths: dict[str, int] = {}
    for depth in range(MAX_SCHEMA_DEPTH):
        references = (node.get("$ref") for node in level if isinstance(node, dict))
        reference_depths |= {target: max(depth - 1, 1) for target in references if isinstance(target, str)}
        level = [child for node in level for child in _list_children(node) if isinstance(child, dict | list)]
    if level:
        raise depth_error
    if sum(reference_depths.values()) > MAX_REFERENCE_DEPTH:
        raise UserError(f"the nesting depths of the distinct $ref values add up to more than {MAX_REFERENCE_DEPTH}")
    return value, end


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise UserError(f"the key {key!r} occurs twice in one object")
        members[key] = value
    return members


def _list_children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _normalize_node(node: Any, is_schema: bool = True) -> Any:
    """A `$ref` can point into the value of an unknown keyword, so its numbers are checked too, but not its keys."""
    if isinstance(node, list):
        return [_normalize_node(child, is_schema) for child in node]
    if not isinstance(node, dict):
        return node
    normalized = {}
    for key, value in node.items():
        keyword = KEYWORD_BY_LOWERCASE_NAME.get(re.sub("[-_]", "", key.lower()), key)
        if is_schema and keyword != key:
            raise UserError(f"{key} is not a keyword and would be ignored; write {keyword}")
        if key == "x-guidance" and isinstance(value, dict):
            if option := next(filter(value.get, APPROXIMATING_OPTIONS), None):
                raise UserError(f"x-guidance.{option} is not supported, since it leaves keywords unenforced")
        elif key in LITERAL_KEYWORDS:
            _validate_literal(key, value)
        elif key in BOUND_SIGNS and _is_number(value):
            value = _tighten_bound(key, value)
        elif key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            value = {name: _normalize_node(child, is_schema) for name, child in value.items()}
        elif key not in ANNOTATION_KEYWORDS:
            value = _normalize_node(value, is_schema and key in SUBSCHEMA_KEYWORDS)
        normalized[key] = value
    return normalized


def _validate_literal(keyword: str, value: Any) -> None:
    if _is_number(value) and not abs(value) <= MAX_EXACT_INTEGER:
        raise UserError(f"{keyword} has {value!s:.60}, outside ±{MAX_EXACT_INTEGER}; use a string or logits.regex")
    for child in _list_children(value):
        _validate_literal(keyword, child)


def _tighten_bound(keyword: str, value: float) -> float:
    """Move a bound that float64 would round into the range, so that no output violates the original."""
    if not abs(value) <= MAX_BOUND:
        raise UserError(f"{keyword}={value!s:.60} is outside ±2**63")
    return value if abs(value) <= MAX_EXACT_INTEGER else math.trunc(value) + BOUND_SIGNS[keyword] * BOUND_MARGIN
