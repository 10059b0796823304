"""Converts the generation settings of the OpenAI API, and vLLM's extras, to the fields of a request."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from ..core.errors import UserError, convert_validation_errors
from ..core.request import SampleCount
from ..core.schema import Count, JsonObject, Positive, Schema, Text

_UNRENAMED_LOGITS_KEYS = (
    *("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "bad_words", "ignore_eos"),
)


class _NamedSchema(Schema):
    name: Text | None = None
    description: Text | None = None
    strict: bool | None = None  # a schema is always enforced
    json_schema: JsonObject = Field(alias="schema")


class _ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(Schema):
    json_schema: JsonObject | Text | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Text | None = None
    choice: Annotated[list[Text], Field(min_length=1)] | None = None
    grammar: Text | None = None


class _Settings(Schema):
    """`LogitsSettings` validates the ranges of its own keys."""

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: Count | None = None
    n: SampleCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    bad_words: list[Text] | None = None
    ignore_eos: bool | None = None
    logprobs: bool | Count | None = None
    top_logprobs: Count | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Text | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Text | None = None


SETTING_KEYS = frozenset(_Settings.model_fields)


def convert_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Convert `values`, whose keys are in SETTING_KEYS, to fields of `Request` and `n`. Unset fields are omitted."""
    with convert_validation_errors():
        settings = _Settings.model_validate(values)
    if len(token_limits := {settings.max_tokens, settings.max_completion_tokens} - {None}) > 1:
        raise UserError("max_tokens and max_completion_tokens differ; set only one")
    logits = {key: getattr(settings, key) for key in _UNRENAMED_LOGITS_KEYS} | {
        "min_new_tokens": settings.min_tokens,
        "top_k": settings.top_k and max(settings.top_k, 0),  # vLLM disables it with -1 too
        "penalize_prompt": None if settings.repetition_penalty is None else True,  # as in vLLM and transformers
        "logprobs": _convert_logprobs(settings),
    }
    fields = omit_nulls(
        {
            "max_new_tokens": next(iter(token_limits), None),
            "n": settings.n,
            "logits": (omit_nulls(logits) | _convert_constraint(settings)) or None,
        }
    )
    if settings.reasoning_effort is not None:
        fields["chat_template_kwargs"] = {"reasoning_effort": settings.reasoning_effort}
    if settings.tools is not None or settings.tool_choice == "none":
        fields["tools"] = None if settings.tool_choice == "none" else settings.tools or None
    return fields


def merge_fields(fields: dict[str, Any], other: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Merge two sources of request fields. A key with two different values is refused."""
    merged = fields | other
    for key in fields.keys() & other.keys():
        first, second = fields[key], other[key]
        if key in ("logits", "chat_template_kwargs") and isinstance(first, dict) and isinstance(second, dict):
            merged[key] = merge_fields(first, second, f"{key}.")
        elif first != second:
            raise UserError(f"{prefix}{key} is set twice, to {first!r:.80} and {second!r:.80}")
    return merged


def omit_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def forces_tool_call(tool_choice: Any) -> bool:
    return tool_choice not in (None, "auto", "none")


def _convert_logprobs(settings: _Settings) -> bool | int | None:
    if not settings.top_logprobs:
        return settings.logprobs
    if settings.logprobs is not True:
        raise UserError("top_logprobs requires logprobs=true")
    return settings.top_logprobs


def _convert_constraint(settings: _Settings) -> dict[str, Any]:
    """Return at most one of the logits keys json_schema, regex and grammar."""
    constraints: list[tuple[str, str, Any]] = []  # the field's name, the logits key, its value
    if response_format := settings.response_format:
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            raise UserError("response_format: type=json_schema and the key json_schema require each other")
        if response_format.type != "text":
            schema = response_format.json_schema.json_schema if response_format.json_schema else {"type": "object"}
            constraints.append(("response_format", "json_schema", schema))
    if outputs := settings.structured_outputs:
        choices = outputs.choice and " | ".join(json.dumps(choice, ensure_ascii=False) for choice in outputs.choice)
        constraints += [
            ("structured_outputs.json", "json_schema", outputs.json_schema),
            ("structured_outputs.json_object", "json_schema", {"type": "object"} if outputs.json_object else None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "grammar", choices and f"start: {choices}"),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
        ]
    if forces_tool_call(settings.tool_choice):
        constraints.append(("tool_choice", "json_schema", _build_tool_call_schema(settings)))
    elif settings.parallel_tool_calls is False and settings.tools and settings.tool_choice != "none":
        raise UserError("parallel_tool_calls=false is not supported with tool_choice=auto")
    if len(constraints := [constraint for constraint in constraints if constraint[2] is not None]) > 1:
        raise UserError(f"{constraints[0][0]} and {constraints[1][0]} both constrain the output; set only one")
    return {key: value for _, key, value in constraints}


def _build_tool_call_schema(settings: _Settings) -> dict[str, Any]:
    """Return the schema of one call, {"name": ..., "arguments": {...}}, of a function that `tool_choice` allows."""
    functions: list[Any] = [tool.get("function") for tool in settings.tools or []]
    if not functions or not all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in functions):
        raise UserError("tool_choice requires tools, each with a function.name")
    match settings.tool_choice:
        case "required":
            pass
        case {"function": {"name": name}}:
            if not (functions := [function for function in functions if function["name"] == name]):
                raise UserError(f"tool_choice names the function {name!r:.80}, which is not in tools")
        case other:
            raise UserError(f"tool_choice: should be none, auto, required or a named function, got {other!r:.80}")
    calls, definitions = [], {}
    for index, function in enumerate(functions):
        pointer = f"#/$defs/arguments_{index}"
        parameters = function.get("parameters") or {"type": "object", "additionalProperties": False}
        definitions[f"arguments_{index}"] = _relocate_references(parameters, pointer)
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": pointer}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}


def _relocate_references(schema: Any, pointer: str) -> Any:
    """Rewrite the local `$ref` values of `schema` for its new location, the JSON pointer `pointer`."""
    if isinstance(schema, list):
        return [_relocate_references(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    relocated = {key: _relocate_references(value, pointer) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.partition("/")[0] == "#":
        relocated["$ref"] = pointer + reference[1:]
    return relocated
