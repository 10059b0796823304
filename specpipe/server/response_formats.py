"""How a model marks reasoning and tool calls in its output, as a `response_template` of transformers."""

import json
from typing import Any

from ..model.token_bytes import TokenBytes
from ..model.tokenizer import Tokenizer

THINK_OPENING = "<think>"
PROMPT_TAIL_TOKENS = 16

_REASONING_FIELD = {"open_pattern": rf"\A\s*{THINK_OPENING}", "close_pattern": r"\s*</think>", "content": "text"}
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# The first format whose marker occurs in the chat template is used.
_TOOL_CALL_FIELDS: dict[str, dict[str, Any]] = {
    "<function=": {  # Qwen3-Coder
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\s]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\s]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED_CALL,
    },
    "<tool_call>": {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>"},  # Qwen, SmolLM, Hermes
    "[ARGS]": {  # Mistral, from its tokenizer v11
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "transform": _NAMED_CALL,
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]"},
    "<|tool_call|>": {"open": "<|tool_call|>", "close": "<|/tool_call|>"},  # Phi-4, Granite
    "": {  # Llama 3 answers with a bare JSON object
        "open_pattern": r'\s*<tool_call>|\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")',
        "close": "</tool_call>",
    },
}


class ResponseFormat:
    """A checkpoint's own `response_template` is used if it has one. Otherwise the chat template tells the format."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, renderer = tokenizer, tokenizer.chat_renderer
        sources = renderer.sources if renderer else ""
        self.reads_tools = "tools" in sources
        self._own_template: dict[str, Any] | None = renderer.response_template if renderer else None
        self._has_reasoning = "think>" in sources
        self._tool_call_field = next(field for marker, field in _TOOL_CALL_FIELDS.items() if marker in sources)
        self._token_bytes: dict[bool, TokenBytes] = {}

    def get_template(self, parses_tools: bool) -> dict[str, Any] | None:
        """Return None if the output needs no parsing."""
        if self._own_template or not (parses_tools or self._has_reasoning):
            return self._own_template
        fields: dict[str, Any] = {"content": {"content": "text"}, "reasoning_content": _REASONING_FIELD}
        if parses_tools:
            fields["tool_calls"] = {"content": "json", "repeats": True} | self._tool_call_field
        return {"start_anchor": "\0", "fields": fields}  # `get_prefix` needs no anchor

    def get_token_bytes(self, parses_tools: bool) -> TokenBytes:
        """Special tokens that the template names stay in the text, for the parser."""
        if parses_tools not in self._token_bytes:
            patterns = json.dumps(self.get_template(parses_tools), ensure_ascii=False).replace("\\\\", "")
            self._token_bytes[parses_tools] = TokenBytes(self._tokenizer.require_backend("a chat"), patterns)
        return self._token_bytes[parses_tools]

    def get_prefix(self, prompt: list[int]) -> str:
        """Return the text that the parser must see before the output: a chat template may open the reasoning."""
        if self._own_template:
            return "".join(map(self._tokenizer.decode_token, prompt))
        tail = "".join(map(self._tokenizer.decode_token, prompt[-PROMPT_TAIL_TOKENS:]))
        return THINK_OPENING if tail.rstrip().endswith(THINK_OPENING) else ""
