"""/tokenize and /detokenize. The text is `prompt` in vLLM and `content` in llama.cpp, and both names work."""

from typing import Any

from pydantic import ConfigDict

from ..api.encoding import encode_prompt
from ..api.logits_resolution import validate_token_ids
from ..core.errors import UserError, convert_validation_errors
from ..core.schema import Count, Schema, Text
from ..model.token_bytes import TokenBytes
from .fields import parse_call
from .service import Service


class _TokenizeBody(Schema):
    model_config = ConfigDict(extra="ignore")

    model: Text | None = None
    prompt: Text | None = None
    content: Text | None = None
    add_special_tokens: bool | None = None
    add_special: bool = False
    return_token_strs: bool = False


class _DetokenizeBody(Schema):
    model_config = ConfigDict(extra="ignore")

    model: Text | None = None
    tokens: list[Count]


def tokenize_body(service: Service, body: dict[str, Any]) -> dict[str, Any]:
    with convert_validation_errors():
        fields = _TokenizeBody.model_validate(body)
    service.validate_model(fields.model)
    tokenizer, capacity = service.pipeline.tokenizer, service.pipeline.capacity
    if "messages" in body:
        call = parse_call(body, "chat", uses_model_defaults=True)
        tokens = encode_prompt(service.resolve_request(call, call.requests[0]), tokenizer, capacity)
    elif (text := fields.content if fields.prompt is None else fields.prompt) is not None:
        tokenizer.validate_length("prompt", text, capacity)
        adds_special_tokens = fields.add_special_tokens
        if adds_special_tokens is None:  # each name has the default of its server
            adds_special_tokens = fields.prompt is not None or fields.add_special
        tokens = (tokenizer.encode_raw_prompt if adds_special_tokens else tokenizer.encode_fragment)(text)
    else:
        raise UserError("the body requires prompt, content or messages")
    names = list(map(tokenizer.require_backend("text").id_to_token, tokens)) if fields.return_token_strs else None
    return {"tokens": tokens, "count": len(tokens), "max_model_len": capacity, "token_strs": names}


def detokenize_body(service: Service, body: dict[str, Any]) -> dict[str, Any]:
    """Special tokens are kept, so that this is the inverse of /tokenize."""
    with convert_validation_errors():
        fields = _DetokenizeBody.model_validate(body)
    service.validate_model(fields.model)
    validate_token_ids("tokens", fields.tokens, service.pipeline.model.spec.vocab_size)
    tokenizer = service.pipeline.tokenizer
    token_bytes = TokenBytes(tokenizer.require_backend("text"), set(tokenizer.token_bytes.special_names.values()))
    return dict.fromkeys(("prompt", "content"), token_bytes.decode_text(fields.tokens))
