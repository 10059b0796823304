"""Converts the message lists of data sets to chat messages, or to user turns."""

from typing import Any

from ..core.errors import UserError, convert_validation_errors
from ..core.request import Message
from .keys import normalize_key
from .openai import normalize_message
from .openai_settings import merge_fields

_KEY_ALIASES = {"role": "role", "from": "role", "content": "content", "value": "content"}
_KEY_ALIASES |= {key: key for key in ("tool_calls", "tool_call_id", "name")}
_ROLE_ALIASES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "bing", "bard"), "assistant")


def parse_message(message: Any) -> dict[str, Any]:
    """Keys other than the role and the content are kept, for the chat template."""
    if not isinstance(message, dict):
        raise UserError('each message should be an object, such as {"role": "user", "content": "..."}')
    fields: dict[str, Any] = {}
    for name, value in message.items():
        key: str = _KEY_ALIASES.get(normalize_key(name)) or name
        if fields.get(key) is None:
            fields[key] = value
        elif value is not None:
            merge_fields(fields, {key: value}, "messages.")
    if isinstance(role := fields.get("role"), str):
        fields["role"] = _ROLE_ALIASES.get(role.strip().lower(), role.strip().lower())
    return normalize_message(fields)


def remove_final_answer(messages: list[Message]) -> list[Message]:
    """Remove the final assistant messages, which are a data set's answer."""
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    if end < len(messages) and all(message.role == "system" for message in messages[:end]):
        raise UserError("the chat has only an assistant message; set continue_final_message to continue it")
    return messages[:end]


def extract_turns(key: str, items: list[Any], ignored_keys: set[str]) -> tuple[list[str], list[tuple[int, str]]]:
    """Return a logged chat's user turns, and its system messages with their indices. The model regenerates answers."""
    with convert_validation_errors(key):
        messages = [Message.model_validate(parse_message(item)) for item in items]
    for message in messages:
        extra_keys = message.model_extra or {}
        if extra_keys.get("tool_calls") or message.role not in ("system", "user", "assistant"):
            cause = "tool_calls" if extra_keys.get("tool_calls") else f"the role {message.role!r:.80}"
            raise UserError(
                f"{key} has a message with {cause}, so it is either a chat to answer once or a list of user turns; "
                f"rename {key} to messages, or remove that message"
            )
        if message.role != "assistant":
            ignored_keys.update(f"{key}.{name}" for name in extra_keys)
    turns = [message.text for message in messages if message.role == "user"]
    return turns, [(index, message.text) for index, message in enumerate(messages) if message.role == "system"]


def get_turn_text(turn: Any) -> Any:
    """An item of `turns` is text or a user's message."""
    if not isinstance(turn, dict):
        return turn
    with convert_validation_errors("turns"):
        message = Message.model_validate({"role": "user"} | parse_message(turn))
    if message.role != "user" or message.model_extra:
        raise UserError("turns can only have the user's text; put a chat with roles or other keys under messages")
    return message.text
