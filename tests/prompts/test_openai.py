"""Converting OpenAI bodies to requests."""

import copy
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from specpipe import UserError
from specpipe.core.logits_settings import LogitsSettings
from specpipe.prompts.openai import parse_body

MESSAGES = [{"role": "user", "content": "Hi"}]
CITY_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Oslo"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_time"}},
    {"type": "function", "function": {"name": "get_weather", "parameters": CITY_PARAMETERS}},
]


def parse_chat(**fields):
    (request,) = parse_body({"messages": MESSAGES} | fields, "chat").requests
    return request


def matches_grammar(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def test_every_setting_applies():
    unrenamed = {"temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1}
    unrenamed |= {"repetition_penalty": 1.2, "ignore_eos": True, "bad_words": ["no"], "top_k": 4}
    body = {"model": "x", "messages": MESSAGES, "max_completion_tokens": 9, "min_tokens": 2, "n": 3, "seed": 0}
    body |= {"stop": "END", "stop_token_ids": [5], "logit_bias": {"7": -100}, "logprobs": True, "top_logprobs": 2}
    body |= {"tools": TOOLS, "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    parsed = parse_body(body | unrenamed, "chat")
    (request,) = parsed.requests
    assert (parsed.sample_count, parsed.forces_tool_call, request.max_new_tokens, request.seed) == (3, False, 9, 0)
    assert (request.stop_strings, request.stop_token_ids, request.tools) == (["END"], [5], TOOLS)
    assert request.chat_template_kwargs == {"enable_thinking": False, "reasoning_effort": "low"}
    expected = unrenamed | {"min_new_tokens": 2, "logit_bias": {7: -100}, "logprobs": 2, "penalize_prompt": True}
    settings = LogitsSettings().with_overrides(request.logits)
    assert {key: getattr(settings, key) for key in expected} == expected


def test_null_and_neutral_fields_leave_the_run_defaults():
    request = parse_chat(stop=None, logprobs=None, max_tokens=None, seed=-1, echo=False, best_of=1, user="u")
    assert (request.model_fields_set, request.logits) == ({"messages", "logits"}, {"model_defaults": True})
    assert parse_chat(top_k=-1, temperature=0).logits == {"model_defaults": True, "top_k": 0, "temperature": 0}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([0, 2], [[0, 2]]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_completions_give_one_raw_request_for_each_prompt(prompt, expected):
    requests = parse_body({"prompt": prompt, "logprobs": 0, "max_tokens": 1}, "completions").requests
    assert [request.prompt or request.token_ids for request in requests] == expected
    assert {(request.chat_template, request.max_new_tokens) for request in requests} == {(False, 1)}
    assert LogitsSettings().with_overrides(requests[0].logits).top_logprob_count == 0


def test_tool_call_arguments_are_decoded_without_modifying_the_body():
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "reasoning": "Hm"},
        {"role": "tool", "content": "sun", "tool_call_id": "1"},
        {"role": "assistant", "content": "Sunny", "tool_calls": []},
    ]
    original = copy.deepcopy(messages)
    decoded = call | {"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    assert [message.model_dump() for message in parse_chat(messages=messages).messages] == [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [decoded], "reasoning": "Hm", "reasoning_content": "Hm"},
        messages[2],
        {"role": "assistant", "content": "Sunny"},
    ]
    assert messages == original


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}}, {"json_schema": {}}),
        ({"structured_outputs": {"json": CITY_PARAMETERS}}, {"json_schema": CITY_PARAMETERS}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, {"grammar": 'start: "a"'}),
    ],
)
def test_structured_output_becomes_a_logits_key(fields, expected):
    assert parse_chat(**fields).logits == {"model_defaults": True} | expected


def test_choices_are_literal_text():
    grammar = LLMatcher.grammar_from_lark(parse_chat(structured_outputs={"choice": ['a."', "é|"]}).logits["grammar"])
    assert [matches_grammar(grammar, text) for text in ('a."', "é|", 'ab"', "é")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("tool_choice", "expected"),
    [("required", [True, True, False, False]), (TOOLS[0], [True, False, False, False])],
)
def test_forced_tool_choice_allows_only_valid_calls(tool_choice, expected):
    parsed = parse_body({"messages": MESSAGES, "tools": TOOLS, "tool_choice": tool_choice}, "chat")
    grammar = LLMatcher.grammar_from_json_schema(parsed.requests[0].logits["json_schema"])
    calls = [("get_time", {}), ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"}), ("other", {})]
    texts = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    assert [matches_grammar(grammar, text) for text in texts] == expected
    assert parsed.forces_tool_call


def test_tool_choice_none_overrides_all_tools():
    request = parse_chat(tools=TOOLS, tool_choice="none")
    assert (request.tools, "tools" in request.model_fields_set) == (None, True)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"chat_template": "{{ x }}"}, "'chat_template' is not supported"),
        ({"logits": {"custom": {"a": {"_target_": "a.b"}}}}, "'logits' is not supported"),
        ({"max_token": 5}, "'max_token' is not supported"),
        ({"prompt": "a"}, "'prompt' is not supported in a chat body"),
        ({"best_of": 2}, "best_of=2 is not supported"),
        ({"prompt_logprobs": 0}, "'prompt_logprobs' is not supported"),
        ({"max_tokens": 0}, "max_tokens: should be greater"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens and max_completion_tokens differ"),
        ({"n": 10**9}, "n: should be less than or equal to"),
        ({"temperature": "hot"}, "temperature: should be a valid number"),
        ({"top_logprobs": 2}, "top_logprobs requires logprobs"),
        ({"response_format": {"type": "json_schema"}}, "require each other"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "regex and structured_outputs.choice both"),
        ({"tool_choice": "required"}, "tool_choice requires tools"),
        ({"tools": TOOLS[1:], "tool_choice": TOOLS[0]}, "'get_time', which is not in tools"),
        ({"tools": TOOLS, "parallel_tool_calls": False}, "parallel_tool_calls=false is not supported"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "is set twice"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "can only be text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]}, "arguments: not"),
        ({"metadata": json.loads("[" * 100 + "]" * 100)}, "the limit is 100 levels"),
    ],
)
def test_unsupported_field_is_refused_by_name(fields, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_chat(**fields)


def test_caller_can_handle_a_field():
    body = {"prompt": "a", "echo": True}
    with pytest.raises(UserError, match="echo=True is not supported"):
        parse_body(body, "completions")
    assert parse_body(body, "completions", handled_fields={"echo"}).requests[0].prompt == "a"
