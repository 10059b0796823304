"""Converts the body of an OpenAI chat or completions call to requests.

Each field is applied, has no effect on the output, or is refused by name. None can name a file, a template or code.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from ..core.errors import UserError, convert_validation_errors, prefix_errors
from ..core.request import Request
from .json_values import parse_json, validate_depth
from .openai_settings import SETTING_KEYS, convert_settings, forces_tool_call, merge_fields, omit_nulls

Endpoint = Literal["chat", "completions"]

MAX_BODY_PROMPTS = 4096
_PROMPT_FIELDS = {"chat": "messages", "completions": "prompt"}
_REQUEST_FIELDS = {"seed", "stop", "stop_token_ids", "chat_template_kwargs", "continue_final_message"}
_CHAT_ONLY_FIELDS = {"messages", "tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort"}
_INERT_FIELDS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
_NEUTRAL_VALUES = {  # unsupported fields, each with the one value that has no effect
    "stream": False,
    "echo": False,
    "suffix": "",
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "return_token_ids": False,
}
BODY_FIELDS = {  # every field that `parse_body` knows
    *(*_PROMPT_FIELDS.values(), "prediction", "add_special_tokens", "add_generation_prompt"),
    *(*SETTING_KEYS, *_REQUEST_FIELDS, *_INERT_FIELDS, *_NEUTRAL_VALUES),
}


@dataclass(frozen=True)
class ParsedBody:
    requests: list[Request]  # one for each prompt; only the body's own settings are in `model_fields_set`
    sample_count: int | None  # the body's `n`
    forces_tool_call: bool  # the output is then one JSON object with the keys "name" and "arguments"


def parse_body(body: Any, endpoint: Endpoint, handled_fields: Collection[str] = ()) -> ParsedBody:
    """`handled_fields` are those that the caller implements, such as `stream`; they are neither read nor refused."""
    if not isinstance(body, dict):
        raise UserError("the body should be a JSON object")
    validate_depth(body)
    body = {key: value for key, value in omit_nulls(body).items() if key not in handled_fields}
    _validate_field_names(body, endpoint)
    fields = merge_fields(
        convert_settings({key: body[key] for key in body.keys() & SETTING_KEYS}),
        {key: body[key] for key in body.keys() & _REQUEST_FIELDS},
    )
    fields["logits"] = {"model_defaults": True} | fields.get("logits", {})
    if fields.get("seed") == -1:  # a random seed, in vLLM and llama.cpp
        del fields["seed"]
    if "prediction" in body:
        fields["prediction"] = _convert_prediction(body["prediction"])
    sample_count = fields.pop("n", None)
    prompts = [_convert_chat(body["messages"])] if endpoint == "chat" else _convert_prompts(body["prompt"])
    with convert_validation_errors():
        requests = [Request.model_validate(fields | prompt) for prompt in prompts]
    return ParsedBody(requests, sample_count, forces_tool_call(body.get("tool_choice")))


def normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    """Map the API's variants of a message to the form that chat templates read. Only `content` may remain null."""
    message = {key: value for key, value in message.items() if value is not None or key == "content"}
    if message.get("role") == "developer":
        message["role"] = "system"
    if "function_call" in message:
        raise UserError("a message's function_call is not supported; use tool_calls")
    if message.get("role") == "assistant" and "content" not in message and not message.get("tool_calls"):
        raise UserError(f"an assistant message needs content or tool_calls; it has {', '.join(message):.200}")
    if isinstance(parts := message.get("content"), list):
        message["content"] = list(map(_convert_text_part, parts))
    return message


def _convert_text_part(part: Any) -> dict[str, str]:
    match part:
        case {"text": str(text)} if part.get("type", "text") in ("text", "input_text", "output_text"):
            return {"type": "text", "text": text}
    raise UserError(f"a message's content can only be text, got the part {part!r:.80}")


def _validate_field_names(body: dict[str, Any], endpoint: Endpoint) -> None:
    if (prompt_field := _PROMPT_FIELDS[endpoint]) not in body:
        raise UserError(f"a {endpoint} body requires {prompt_field}")
    neutral_values = _NEUTRAL_VALUES | {
        "add_special_tokens": endpoint == "completions",
        "add_generation_prompt": not body.get("continue_final_message"),
    }
    for key, value in body.items():
        if endpoint == "completions" and key in _CHAT_ONLY_FIELDS and value:
            raise UserError(f"{key} is not supported in a completions body, which has no chat template")
        if key in neutral_values:
            if value != neutral_values[key]:
                raise UserError(f"{key}={value!r:.80} is not supported; only {json.dumps(neutral_values[key])} is")
        elif not (key in (prompt_field, "prediction") or key in SETTING_KEYS or key in _REQUEST_FIELDS | _INERT_FIELDS):
            raise UserError(f"the field {key!r:.80} is not supported in a {endpoint} body")


def _convert_chat(messages: Any) -> dict[str, Any]:
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UserError('messages should be a list of objects, such as {"role": "user", "content": "..."}')
    converted = list(map(normalize_message, messages))
    for message in converted:
        if "reasoning" in message:  # vLLM's name for the key that chat templates read
            message.setdefault("reasoning_content", message["reasoning"])
        if not isinstance(tool_calls := message.pop("tool_calls", []), list):
            raise UserError(f"tool_calls should be a list, got {tool_calls!r:.80}")
        if tool_calls:  # some templates test only for the key's presence
            message["tool_calls"] = list(map(_decode_arguments, tool_calls))
    return {"messages": converted}


def _decode_arguments(tool_call: Any) -> Any:
    """The API encodes a call's arguments as a string, and chat templates expect a mapping."""
    match tool_call:
        case {"function": {"arguments": str(text)} as function}:
            with prefix_errors("tool_calls: function.arguments"):
                try:
                    arguments = parse_json(text.strip() or "{}")
                except json.JSONDecodeError as error:
                    raise UserError(f"not JSON ({error.msg}): {text!r:.80}") from None
                if not isinstance(arguments, dict):
                    raise UserError(f"should encode a JSON object, got {text!r:.80}")
            return tool_call | {"function": function | {"arguments": arguments}}
    return tool_call


def _convert_prompts(prompt: Any) -> list[dict[str, Any]]:
    """`prompt` is text, token ids, or a list of either."""
    prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    if len(prompts) > MAX_BODY_PROMPTS:
        raise UserError(f"prompt has {len(prompts)} items; the limit is {MAX_BODY_PROMPTS}")
    for item in prompts:
        is_token_ids = isinstance(item, list) and item and all(type(token) is int and token >= 0 for token in item)
        if not (isinstance(item, str) or is_token_ids):
            raise UserError(f"prompt: should be text, token ids, or a list of either, got {item!r:.80}")
    return [{"prompt" if isinstance(item, str) else "token_ids": item, "chat_template": False} for item in prompts]


def _convert_prediction(prediction: Any) -> str:
    match prediction:
        case {"content": str(text)}:
            return text
        case {"content": list(parts)}:
            return "".join(_convert_text_part(part)["text"] for part in parts)
    raise UserError(f'prediction: should be {{"type": "content", "content": "..."}}, got {prediction!r:.80}')
