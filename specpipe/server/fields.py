"""Parses the body of a call: the server's own fields, and the rest as in an OpenAI batch file."""

import difflib
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from ..core.errors import UserError, convert_validation_errors
from ..core.logits_settings import SAMPLING_KEYS
from ..core.request import Request
from ..core.schema import Schema, Text
from ..prompts.openai import BODY_FIELDS, Endpoint, parse_body

MAX_SAMPLE_COUNT = 128
MAX_TOP_LOGPROBS = 20
MAX_FIELD_COUNT = 256
# Fields that change the output in other servers. They are refused, whereas a field of unknown meaning is ignored.
UNSUPPORTED_FIELDS = {
    *("functions", "function_call", "audio", "web_search_options", "verbosity", "reasoning", "thinking", "system"),
    *("chat_template", "documents", "truncate_prompt_tokens", "allowed_token_ids", "logits_processors", "vllm_xargs"),
    *("prompt_embeds", "mm_processor_kwargs", "structural_tag", "early_stopping", "include_reasoning", "lora"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern", "lora_path"),
    *("grammar", "json_schema", "regex", "ebnf", "n_predict", "n_probs", "n_keep", "samplers", "repeat_penalty"),
    *("repeat_last_n", "typical_p", "tfs_z", "top_a", "top_n_sigma", "mirostat", "mirostat_tau", "mirostat_eta"),
    *("dry_multiplier", "dynatemp_range", "xtc_probability", "no_repeat_ngram_size", "num_beams", "do_sample"),
    *("max_new_tokens", "min_new_tokens", "max_output_tokens", "stop_sequences", "stop_regex", "no_stop_trim"),
    *("custom_logit_processor", "thinking_token_budget", "enable_thinking", "return_tokens_as_token_ids", "logits"),
    *("prompt", "messages", "input", "prompts", "prompt_template", "token_ids", "draft_token_ids", "custom"),
}


class _StreamOptions(Schema):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ServerFields(Schema):
    model: Text | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    parallel_tool_calls: bool = True
    speculation: bool = True
    cache_salt: str = ""


@dataclass(frozen=True)
class Call:
    endpoint: Endpoint
    fields: ServerFields
    requests: list[Request]  # one for each prompt, with only the body's settings set
    sample_count: int | None
    forces_tool_call: bool
    is_prompt_only: bool  # `echo` with `max_tokens=0`

    @property
    def is_chat(self) -> bool:
        return self.endpoint == "chat"


def parse_call(body: dict[str, Any], endpoint: Endpoint, uses_model_defaults: bool) -> Call:
    """Without `uses_model_defaults`, a body with no sampling setting takes the config's."""
    body = {key: value for key, value in body.items() if value is not None}
    with convert_validation_errors():
        fields = ServerFields.model_validate({key: body.pop(key) for key in ServerFields.model_fields if key in body})
    if fields.echo and endpoint == "chat":
        raise UserError("echo is supported only in /v1/completions")
    is_prompt_only = fields.echo and body.get("max_tokens") == 0
    if is_prompt_only:
        body["max_tokens"] = 1
    parsed = parse_body(body, endpoint, _list_ignored_fields(body))
    if (parsed.sample_count or 1) > MAX_SAMPLE_COUNT:
        raise UserError(f"n={parsed.sample_count} is above the limit of {MAX_SAMPLE_COUNT}")
    logits = dict(parsed.requests[0].logits)
    if (top_count := logits.get("logprobs", 0)) > MAX_TOP_LOGPROBS:
        raise UserError(f"logprobs or top_logprobs is {top_count}; the limit is {MAX_TOP_LOGPROBS}")
    if fields.prompt_logprobs is not None:
        logits["prompt_logprobs"] = max(fields.prompt_logprobs, top_count * fields.echo)
    elif fields.echo and "logprobs" in logits:
        logits["prompt_logprobs"] = top_count
    if not uses_model_defaults and logits.keys().isdisjoint(SAMPLING_KEYS):
        del logits["model_defaults"]
    updates = {"logits": logits, "speculation": fields.speculation, "cache_salt": fields.cache_salt}
    requests = [request.model_copy(update=updates) for request in parsed.requests]
    return Call(endpoint, fields, requests, parsed.sample_count, parsed.forces_tool_call, is_prompt_only)


def _list_ignored_fields(body: dict[str, Any]) -> set[str]:
    if len(body) > MAX_FIELD_COUNT:
        raise UserError(f"the body has {len(body)} fields; the limit is {MAX_FIELD_COUNT}")
    names = body.keys() - BODY_FIELDS - UNSUPPORTED_FIELDS
    for name in names:
        if matches := difflib.get_close_matches(name[:64].lower(), [*BODY_FIELDS, *ServerFields.model_fields], 1, 0.85):
            raise UserError(f"the field {name!r:.80} is not supported; write {matches[0]}")
    return names
