"""Applies the run's options to a request and tokenizes it. No weights are needed, so bad input fails early."""

from typing import Any

import torch
from torch import Tensor

from ..core.errors import UserError, convert_validation_errors
from ..core.request import Message, Options, Request
from ..core.tokenized_request import TokenizedRequest
from ..logits.grammar import compile_grammar
from ..model.chat import Chat
from ..model.info import ModelInfo
from ..model.tokenizer import Tokenizer, validate_text_length
from ..runner.stages import Stages
from .logits_resolution import resolve_logits, validate_token_ids


def apply_options(options: Options, prompt: str | Request | None, **fields: Any) -> Request:
    given = (
        {key: getattr(prompt, key) for key in prompt.model_fields_set}
        if isinstance(prompt, Request)
        else {"prompt": prompt}
    )
    values = dict(options) | given | fields
    if isinstance(kwargs := values["chat_template_kwargs"], dict):
        values["chat_template_kwargs"] = options.chat_template_kwargs | kwargs
    with convert_validation_errors():
        return Request.model_validate(values)


def tokenize_request(
    request: Request, seed: int, stages: Stages, identity: ModelInfo, context_length: int
) -> TokenizedRequest:
    spec, tokenizer = identity.spec, identity.tokenizer
    settings, bad_words = resolve_logits(request, stages.logits, identity)
    prompt, draft = encode_prompt(request, tokenizer, context_length), request.draft_token_ids
    if len(prompt) >= context_length:
        raise UserError(f"the prompt has {len(prompt)} tokens, which leaves no room in the context of {context_length}")
    if request.prediction is not None:
        tokenizer.validate_length("prediction", request.prediction, context_length)
        draft = tokenizer.encode_fragment(request.prediction)
    for key, ids in {
        "token_ids": prompt,
        "stop_token_ids": request.stop_token_ids,
        "draft_token_ids": draft or [],
    }.items():
        validate_token_ids(key, ids, spec.vocab_size)
    tokenized = TokenizedRequest(
        prompt=prompt,
        max_new_tokens=min(request.max_new_tokens, context_length - len(prompt)),
        seed=seed,
        logits=settings,
        eos_ids=spec.eos_ids,
        stop_ids=request.stop_token_ids,
        bad_words=bad_words,
        grammar=compile_grammar(settings, identity),
        draft_tokens=draft,
        draft_logits=_read_draft_logits(request, spec.vocab_size),
        is_traced=request.trace,
        uses_speculation=request.speculation,
        cache_salt=request.cache_salt,
    )
    stages.drafter.validate_request(tokenized)
    return tokenized


def uses_chat_template(request: Request, tokenizer: Tokenizer) -> bool:
    return request.token_ids is None and request.chat_template and tokenizer.chat_renderer is not None


def encode_prompt(request: Request, tokenizer: Tokenizer, context_length: int) -> list[int]:
    """Without a chat template, the messages' texts are joined by blank lines."""
    is_chat = uses_chat_template(request, tokenizer)
    if not is_chat and (request.tools or any(map(_has_tool_calls, request.messages or ()))):
        raise UserError("tools and tool_calls need a chat template, and this prompt or model has none")
    if request.token_ids is not None:
        return request.token_ids
    tokenizer.require_backend("a prompt other than token_ids")
    messages = request.get_messages()
    validate_text_length("prompt", sum(len(message.text) for message in messages), context_length)
    if is_chat:
        dumps = [message.model_dump() for message in messages]
        dumps = [{key: value for key, value in dump.items() if value is not None} for dump in dumps]
        chat = Chat(dumps, request.tools, request.chat_template_kwargs, request.continue_final_message)
        tokens = tokenizer.encode_chat(chat, context_length)
    else:
        if request.chat_template and request.chat_template_kwargs:
            raise UserError("chat_template_kwargs needs a chat template, and this model has none")
        text = "\n\n".join(message.text for message in messages)
        tokenizer.validate_length("prompt", text, context_length)
        tokens = tokenizer.encode_raw_prompt(text)
    if not tokens:
        raise UserError("the prompt is empty")
    return tokens


def _has_tool_calls(message: Message) -> bool:
    return bool((message.model_extra or {}).get("tool_calls"))


def _read_draft_logits(request: Request, vocabulary: int) -> Tensor | None:
    if request.draft_logits is None:
        return None
    tokens = request.draft_token_ids or []
    try:
        logits = torch.as_tensor(request.draft_logits).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise UserError("draft_logits should be a table of numbers") from None
    if not tokens or logits.dim() != 2 or len(logits) != len(tokens):
        raise UserError(f"draft_logits needs a row for each of the {len(tokens)} draft_token_ids")
    logits = torch.nn.functional.pad(logits, (0, vocabulary - logits.shape[1]), value=-torch.inf)
    if not (logits.softmax(1)[range(len(tokens)), tokens] > 0).all():
        raise UserError("draft_logits must give each of draft_token_ids a probability above 0")
    return logits
