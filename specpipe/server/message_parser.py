"""Splits the streamed text of a chat answer into content, reasoning and tool calls."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass
class MessageDelta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class MessageParser:
    """All text is content."""

    def __init__(self) -> None:
        self.call_count = 0

    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        return MessageDelta(text)

    def _convert_calls(self, value: Any, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Convert one call or a list of them to the API's form. Raise ValueError unless each calls one of `tools`."""
        functions, names = [], [_get_function(tool).get("name") for tool in tools]
        for function in map(_get_function, value if isinstance(value, list) else [value]):
            arguments = function.get("arguments", function.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if function.get("name", "") not in names or not isinstance(arguments, dict):
                raise ValueError("not a call of one of the tools")
            arguments_text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            arguments_text.encode()  # an escaped lone surrogate raises a ValueError
            functions.append({"name": function["name"], "arguments": arguments_text})
        first_index, self.call_count = self.call_count, self.call_count + len(functions)
        return [  # Mistral's templates require an id of nine letters and digits
            {"index": index, "id": secrets.token_hex(5)[:9], "type": "function", "function": function}
            for index, function in enumerate(functions, first_index)
        ]


def _get_function(value: Any) -> dict[str, Any]:
    match value:
        case {"function": dict(function)} | dict(function):
            return function
    return {}


class ForcedCallParser(MessageParser):
    """A grammar makes the whole text one call. If it is cut off, it is returned as content."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        super().__init__()
        self._tools, self._text = tools, ""

    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        self._text += text
        try:
            return MessageDelta(tool_calls=self._convert_calls(json.loads(self._text), self._tools) if is_final else [])
        except (ValueError, RecursionError):
            return MessageDelta(self._text)


class TemplateParser(MessageParser):
    """From a malformed tool call on, the text is content. The result does not depend on how the text is split."""

    def __init__(self, template: dict[str, Any], prefix: str, tools: list[dict[str, Any]]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__()
        self._tools = tools
        self._parser: Any = ResponseParser(template, prefix=prefix, tools=tools)
        self._unparsed_text = ""  # since the last chunk or call
        self._strips_whitespace = bool(self._parser.initial_events)  # whitespace after a delimiter is not content

    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        delta = MessageDelta()
        for character in text:  # an exception discards the other events of its `feed` call
            self._feed_parser(character, delta)
        if is_final:
            self._feed_parser("", delta)
        return delta

    def _feed_parser(self, character: str, delta: MessageDelta) -> None:
        """An empty `character` ends the text."""
        self._unparsed_text += character
        try:
            if self._parser:
                for event in self._parser.feed(character) if character else self._parser.finalize()[1]:
                    self._apply_event(event, delta)
                return
        except (ValueError, RecursionError):
            self._parser = None
        delta.content += self._unparsed_text
        self._unparsed_text = ""

    def _apply_event(self, event: dict[str, Any], delta: MessageDelta) -> None:
        name = event["field"]
        if event["type"] == "region_chunk":
            if name != "tool_calls":
                self._unparsed_text = self._unparsed_text.partition(event["text"])[2]
                text = event["text"].lstrip() if self._strips_whitespace else event["text"]
                self._strips_whitespace &= not text
                if name in REASONING_FIELDS:
                    delta.reasoning += text
                else:
                    delta.content += text
        elif name != "content":
            self._strips_whitespace = True
            if event["type"] == "region_close":
                if name == "tool_calls":
                    delta.tool_calls += self._convert_calls(event["value"], self._tools)
                self._unparsed_text = ""
