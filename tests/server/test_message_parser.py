"""Each family's way to mark tool calls gives the same message, however the text is split."""

from types import SimpleNamespace

import pytest

from specpipe.server.message_parser import TemplateParser
from specpipe.server.response_formats import ResponseFormat

TOOLS = [{"function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
CALL = '{"name": "add", "arguments": {"a": 1}}'
OWN_TEMPLATE = {
    "start_anchor": "<turn>",
    "fields": {"content": {}, "tool_calls": {"open": "<c>", "close": "</c>", "content": "json", "repeats": True}},
}


def parse_answer(marker, text, own_template=None):
    """Return the content and the calls' arguments."""
    renderer = SimpleNamespace(sources=f"tools {marker}", response_template=own_template)
    template, outcomes = ResponseFormat(SimpleNamespace(chat_renderer=renderer)).get_template(True), []
    for size in 1, 7, len(text):
        parser = TemplateParser(template, "", TOOLS)
        deltas = [parser.parse_text(text[start : start + size], False) for start in range(0, len(text), size)]
        deltas.append(parser.parse_text("", True))
        arguments = [call["function"]["arguments"] for delta in deltas for call in delta.tool_calls]
        outcomes.append(("".join(delta.content for delta in deltas), arguments))
    assert outcomes[1:] == outcomes[:-1]
    return outcomes[0]


@pytest.mark.parametrize(
    ("marker", "text", "expected_content", "call_count"),
    [
        ("<tool_call>", f"So:\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", "So:", 2),
        ("<tool_call>", f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        ("<function=", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>", "", 1),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{CALL}]", "", 1),
        ("[ARGS]", 'So[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[ARGS]{"a": 1}', "So", 2),
        ("<|tool_call|>", f"<|tool_call|>[{CALL}]<|/tool_call|>", "", 1),
        ("ipython", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", 1),
        ("ipython", '{"name": "add", "parameters": {"a": 1}}', "", 1),
    ],
)
def test_tool_calls_are_found(marker, text, expected_content, call_count):
    assert parse_answer(marker, text) == (expected_content, ['{"a": 1}'] * call_count)


def test_a_checkpoints_own_response_template_is_used():
    assert parse_answer("<tool_call>", f"So<c>{CALL}</c>", OWN_TEMPLATE) == ("So", ['{"a": 1}'])


@pytest.mark.parametrize(
    ("marker", "text"),
    [
        ("<tool_call>", "So:\n<tool_call>{bad}</tool_call> and more"),
        ("<tool_call>", 'So:\n<tool_call>{"name": "add", "argu'),
        ("<tool_call>", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("<tool_call>", "<tool_call>3</tool_call>"),
        ("<tool_call>", " a <think> b </think> <tool_c \n"),
        ("ipython", '{"name": "Ada", "age": 36}'),
        ("ipython", f"Call {CALL}"),
    ],
)
def test_text_that_is_not_a_valid_call_is_content(marker, text):
    assert parse_answer(marker, text) == (text, [])
