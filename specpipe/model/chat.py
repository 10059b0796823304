"""Turns a chat into the text of a prompt. transformers renders all but plain messages, which need no import of it."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.errors import UserError
from .chat_template import render_chat
from .control_tokens import ControlTokens

log = logging.getLogger(__name__)

# `render_chat` is used for a template only if it renders these as the installed transformers does.
PROBE_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"))
TRUSTED_ROLES = ("system", "developer", "assistant")  # their messages may spell control tokens
# Parameters of `apply_chat_template` that are not variables of the template.
RESERVED_KWARGS = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template", "continue_final_message"),
    *("tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # without null values
    tools: list[dict[str, Any]] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False

    @property
    def has_plain_messages(self) -> bool:
        return all(m.keys() == {"role", "content"} and isinstance(m["content"], str) for m in self.messages)

    def map_parts(self, convert_parts: Callable[[list[dict[str, str]]], Any]) -> "Chat":
        """Convert each content that is a list of text parts."""
        messages = [
            message | {"content": convert_parts(message["content"])} if _has_parts(message) else message
            for message in self.messages
        ]
        return replace(self, messages=messages)


def _has_parts(message: dict[str, Any]) -> bool:
    return isinstance(message.get("content"), list)


def _render_with_transformers(reference: Any, chat: Chat) -> str:
    options = {"add_generation_prompt": not chat.continue_final_message} | chat.kwargs
    return str(
        reference.apply_chat_template(
            chat.messages, chat.tools, continue_final_message=chat.continue_final_message, tokenize=False, **options
        )
    )


def _extract_template(reference: Any) -> str | None:
    """Return None if there is no template, or if only transformers renders it correctly."""
    is_verified = False
    for roles in PROBE_ROLES:
        messages = [{"role": role, "content": f' <{role}> "é"\n'} for role in roles]
        try:
            expected = _render_with_transformers(reference, Chat(messages))
        except Exception:  # a template may reject a role, with any exception
            continue
        with suppress(Exception):
            source = str(reference.get_chat_template())
            if is_verified := render_chat(source, messages, reference.special_tokens_map) == expected:
                continue
        return None
    return source if is_verified else None


def describe_templates(reference: Any) -> dict[str, Any] | None:
    """Return what `ChatRenderer` needs of a transformers tokenizer, or None if it has no chat template."""
    if (templates := reference.chat_template) is None:
        return None
    sources = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    listed_names = getattr(reference, "chat_control_tokens", None)
    control_names = [
        token.content
        for token in reference.added_tokens_decoder.values()
        if (
            not reference.split_special_tokens
            if token.special
            else token.content in (sources if listed_names is None else listed_names) and not token.content.isspace()
        )
    ]
    return {
        "sources": sources,
        "response_template": getattr(reference, "response_template", None),
        "template": _extract_template(reference),
        "special_tokens": reference.special_tokens_map,
        "control_names": control_names,
        "masks_all_input": bool(getattr(reference, "sanitize_control_tokens", False)),
    }


class ChatRenderer:
    def __init__(self, description: dict[str, Any], backend: Any, get_reference: Callable[[], Any]) -> None:
        self._description, self._get_reference = description, get_reference
        self.control_tokens = ControlTokens(backend, description["control_names"])
        self.sources: str = description["sources"]  # of all the checkpoint's templates
        self.response_template: dict[str, Any] | None = description["response_template"]
        self._has_warned = False

    def render_prompt(self, chat: Chat) -> str:
        """Control tokens that must stay text are masked in the result."""
        if reserved_names := RESERVED_KWARGS.intersection(chat.kwargs):
            raise UserError(f"chat_template_kwargs.{min(reserved_names)} is not a variable of the chat template")
        self._warn_of_unused_input(chat)
        if any(map(_has_parts, chat.messages)) and not self._renders_parts(chat):
            chat = chat.map_parts(lambda parts: "\n".join(part["text"] for part in parts))
        chat = self._mask_chat(chat)
        try:
            return self._render_with_null_content(chat)
        except Exception as error:  # a template can raise any exception
            reason = str(error).partition("\n")[0]
            raise UserError(f"the chat template rejected these messages: {reason:.300}") from None

    def _warn_of_unused_input(self, chat: Chat) -> None:
        keys = {f"chat_template_kwargs.{name}": name for name in chat.kwargs}
        keys |= {"tools": "tools"} if chat.tools else {}
        keys |= {"tool_calls": "tool_calls"} if any(message.get("tool_calls") for message in chat.messages) else {}
        if not self._has_warned and (unused := [key for key, name in keys.items() if name not in self.sources]):
            self._has_warned = True
            log.warning("The chat template does not read %.200s, so the model will not see that.", ", ".join(unused))

    def _renders_parts(self, chat: Chat) -> bool:
        """A template that expects strings raises an error on a list, prints its repr, or drops it."""
        marker = secrets.token_hex(8)
        probe = chat.map_parts(lambda parts: [{"type": "text", "text": marker, f"{marker}_key": ""} for _ in parts])
        part_count = sum(len(message["content"]) for message in chat.messages if _has_parts(message))
        try:
            text = self._render_with_null_content(probe)
        except Exception:
            return False
        return f"{marker}_key" not in text and text.count(marker) >= max(part_count, 1)

    def _mask_chat(self, chat: Chat) -> Chat:
        mask_value, masks_all_input = self.control_tokens.mask_value, self._description["masks_all_input"]
        messages = []
        for message in chat.messages:
            if masks_all_input or message["role"] not in TRUSTED_ROLES:
                if _has_parts(message):  # a spelling may span parts
                    texts = self.control_tokens.mask_texts([part["text"] for part in message["content"]])
                    message = message | {"content": [{"type": "text", "text": text} for text in texts]}
                message = mask_value(message)
            messages.append(message)
        if masks_all_input:
            chat = replace(chat, tools=mask_value(chat.tools), kwargs=mask_value(chat.kwargs))
        return replace(chat, messages=messages)

    def _render_with_null_content(self, chat: Chat) -> str:
        """A template that needs a string gets an empty one."""
        if all("content" in message for message in chat.messages):
            return self._render_chat(chat)
        with suppress(Exception):
            return self._render_chat(chat)
        return self._render_chat(replace(chat, messages=[{"content": ""} | message for message in chat.messages]))

    def _render_chat(self, chat: Chat) -> str:
        source = self._description["template"]
        if source is not None and chat.has_plain_messages and chat.tools is None and not chat.continue_final_message:
            with suppress(Exception):  # transformers then renders the messages or reports the error
                return render_chat(source, chat.messages, self._description["special_tokens"] | chat.kwargs)
        return _render_with_transformers(self._get_reference(), chat)
