"""Converts a line of an OpenAI batch file."""

from typing import Any

from ..core.errors import UserError
from .keys import ID_KEYS, normalize_key
from .openai import Endpoint, parse_body
from .openai_settings import merge_fields, omit_nulls

_TRANSPORT_FIELDS = ("stream", "stream_options", "return_token_ids", "cache_salt")  # results.jsonl is the same
_RECORD_FIELDS = ("max_new_tokens", "logits", "system", "trace", "category", *ID_KEYS)


def parse_batch_line(fields: dict[str, Any]) -> tuple[list[dict[str, Any]], int | None]:
    """Return the request fields of each prompt, and `n`. The body's native keys move to `fields`."""
    body, url = fields.pop("body"), fields.pop("url", None)
    fields.pop("method", None)
    named_values, body = omit_nulls(body).items(), {}
    for name, value in named_values:
        destination = fields if (key := normalize_key(name)) in _RECORD_FIELDS else body
        destination |= merge_fields({key: destination[key]} if key in destination else {}, {key: value})
    parsed = parse_body(body, _get_endpoint(url, body), _TRANSPORT_FIELDS)
    prompts = [{key: getattr(request, key) for key in request.model_fields_set} for request in parsed.requests]
    return prompts, parsed.sample_count


def _get_endpoint(url: Any, body: dict[str, Any]) -> Endpoint:
    if url is None:
        return "completions" if "prompt" in body and "messages" not in body else "chat"
    path = str(url).partition("?")[0].rstrip("/")
    if not path.endswith("/completions"):
        raise UserError(f"url={url!r:.80} is not supported; use /v1/chat/completions or /v1/completions")
    return "chat" if path.endswith("/chat/completions") else "completions"
