"""Each field of a record applies, is reported as ignored, or is refused."""

import json

import pytest

from specpipe import UserError
from specpipe.prompts.template import PromptTemplate
from support import read_lines, write_lines

USER, ANSWER = {"role": "user", "content": "Give JSON"}, {"role": "assistant", "content": '{"name":'}
TOOLS = [{"type": "function", "function": {"name": "w"}}]
TOOL_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Weather"}, {"type": "text", "text": "?"}], "name": "Ann"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "w", "arguments": {}}}]},
    {"role": "tool", "content": "sun", "tool_call_id": "1"},
]


@pytest.fixture
def read_records(read_content):
    return lambda *records, **options: read_content("p.jsonl", "\n".join(map(json.dumps, records)), **options)


def dump_requests(conversations):
    return [entry.first_request.model_dump(exclude_unset=True) for entry in conversations]


def test_tool_chat_is_unchanged(read_records):
    record = {"id": 1, "messages": TOOL_CHAT, "tools": TOOLS, "chat_template_kwargs": {"Enable-Thinking": False}}
    assert dump_requests(read_records(record)) == [record]


def test_later_turns_keep_tools_and_template_arguments(read_records):
    record = {"turns": ["a", "b"], "tools": json.dumps(TOOLS), "chat_template_kwargs": {"x": 1}, "system": "S"}
    request = read_records(record)[0].build_request(0, 0, ["A"])
    assert (request.tools, request.chat_template_kwargs) == (TOOLS, {"x": 1})
    assert [message.text for message in request.get_messages()] == ["S", "a", "A", "b"]


@pytest.mark.parametrize(
    ("record_value", "run_value", "is_kept"),
    [(None, False, False), (True, False, True), (None, True, True), (False, True, False)],
)
def test_final_assistant_message_is_kept_only_to_continue_it(read_records, caplog, record_value, run_value, is_kept):
    fields = {"messages": [USER, ANSWER], "continue_final_message": record_value}
    requests = dump_requests(read_records(fields, {"body": fields}, continue_final_message=run_value))
    assert [request["messages"] for request in requests] == [[USER, ANSWER] if is_kept else [USER]] * 2
    assert ("final assistant message of 2 chats" in caplog.text) != is_kept


def test_logged_chat_can_be_continued(read_records):
    chat = [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": ANSWER["content"]}]
    assert dump_requests(read_records({"conversations": chat}, continue_final_message=True))[0]["messages"] == [
        USER,
        ANSWER,
    ]


def test_batch_lines_apply_their_settings(read_records, caplog):
    chat = {"model": "x", "messages": [USER], "max_tokens": 5, "temperature": 0.9, "n": 2, "stream": True}
    conversations = read_records(
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat, "category": "qa"},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": ["x", "y"]}},
        {"body": {"prompt": [1, 2], "max_new_tokens": 3}},
    )
    logits = {"model_defaults": True}
    assert dump_requests(conversations) == [
        {"id": "a", "category": "qa", "messages": [USER], "max_new_tokens": 5, "logits": logits | {"temperature": 0.9}},
        {"id": "b/0", "prompt": "x", "chat_template": False, "logits": logits},
        {"id": "b/1", "prompt": "y", "chat_template": False, "logits": logits},
        {"id": 3, "token_ids": [1, 2], "chat_template": False, "logits": logits, "max_new_tokens": 3},
    ]
    assert ([entry.sample_count for entry in conversations], caplog.text) == ([2, None, None, None], "")


def test_openai_settings_apply_outside_a_body(read_records, read_content):
    expected = {"id": 0, "prompt": "a", "max_new_tokens": 5, "logits": {"temperature": 0.5, "top_k": 3}}
    from_json = read_records({"prompt": "a", "max_tokens": 5, "temperature": 0.5, "logits": {"top_k": 3}, "n": 2})
    from_csv = read_content("p.csv", "prompt,Max tokens,temperature,logits.top_k,n\na,5,0.5,3,2\n")
    assert dump_requests(from_json) == dump_requests(from_csv) == [expected]
    assert from_json[0].sample_count == from_csv[0].sample_count == 2


@pytest.mark.parametrize(
    ("records", "expected_ids", "ignored_key"),
    [
        ([{"task_id": "HumanEval/0"}, {"task_id": "HumanEval/1"}], ["HumanEval/0", "HumanEval/1"], None),
        ([{"task_id": "qa", "uid": 7}, {"task_id": "qa", "uid": 9}], [7, 9], "task_id"),
        ([{"task_id": "a"}, {}], [0, 1], "task_id"),
        ([{"id": "a", "question_id": 5}], ["a"], "question_id"),
    ],
)
def test_ids_come_from_the_data_set(read_records, caplog, records, expected_ids, ignored_key):
    conversations = read_records(*(record | {"prompt": "a"} for record in records))
    assert [entry.first_request.id for entry in conversations] == expected_ids
    assert [message.partition("ignoring the keys ")[2] for message in caplog.messages] == [ignored_key] * bool(
        ignored_key
    )


@pytest.mark.parametrize(
    ("record", "expected_turns"),
    [
        ({"instruction": "Add", "input": 0}, ["Add\n\n0"]),
        ({"instruction": "Sum up", "context": "Tides", "response": "x"}, ["Sum up\n\nTides"]),
        ({"instruction": "Add", "input": "1", "output": "2", "text": "### Add\n1\n### 2"}, ["Add\n\n1"]),
        ({"prompt": "Why?", "question": "Why?", "context": ""}, ["Why?"]),
        ({"turn_1": "b", "turn_0": "a", "turn 10": "d", "turn02": "c"}, ["a", "b", "c", "d"]),
        ({"turns": [{"content": "a"}, {"role": "user", "content": "b"}]}, ["a", "b"]),
    ],
)
def test_data_set_record_keeps_all_its_input(read_records, record, expected_turns):
    (conversation,) = read_records(record)
    assert [conversation.first_request.prompt, *conversation.later_turns] == expected_turns


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        ({"question": "Who?", "context": "Ann."}, "context would not be sent .* prompt_template"),
        ({"instruction": "Translate", "input": "hola", "context": "Spanish"}, "context would not be sent"),
        ({"prompt": "Translate", "input": "hola"}, "input would not be sent"),
        ({"question": "Which?", "choices": ["a", "b"]}, "choices would not be sent"),
        ({"prompt": "a", "turn_2": "b"}, "turn_2 would not be sent"),
        ({"prompt": "a", "body": {"messages": [USER]}}, "prompt would not be sent"),
        ({"instruction": "Sort", "input": [2, 1]}, "input should be text"),
        ({"prompt": ["a", "b"]}, "either separate prompts or the turns of one chat"),
        ({"turns": [USER, ANSWER]}, "turns can only have the user's text"),
        ({"role": "assistant", "text": "a"}, "either a prompt or a message"),
        ({"prompt": "a", "Prompt": "b"}, "prompt is set twice"),
        ({"prompt": "a", "system": "b", "system_prompt": "c"}, "system is set twice"),
        ({"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}, "max_new_tokens is set twice"),
        ({"prompt": "a", "temperature": 1, "logits": {"temperature": 0}}, "logits.temperature is set twice"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}, USER]}, "a different system message"),
        ({"system": "a", "conversations": [{"from": "system", "value": "b"}, USER]}, "system is set twice"),
        ({"messages": [USER | {"value": "b"}]}, "messages.content is set twice"),
        ({"messages": [USER, {"role": "assistant", "text": "b"}, USER]}, "needs content or tool_calls"),
        ({"messages": [ANSWER]}, "only an assistant message"),
        ({"conversations": TOOL_CHAT}, "with tool_calls, so it is either"),
        ({"conversations": [USER, {"from": "observation", "value": "sun"}]}, "the role 'observation'"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "/v1/embeddings' is not supported"),
        ({"body": {"prompt": "a", "suffix": "b"}}, "suffix='b' is not supported"),
    ],
)
def test_record_with_two_readings_is_refused(read_records, record, expected_message):
    with pytest.raises(UserError, match=f"line 1: .*{expected_message}"):
        read_records(record)


def test_template_inserts_fields_as_text(read_records, read_content, caplog):
    template = "{{{Long Context}}}\n{question} {n} {choices}"
    record = {"long_context": " {n} \\n", "question": "é?", "n": 0, "choices": ["é", 1], "seed": 4, "title": "t"}
    expected = [{"id": 0, "seed": 4, "prompt": '{ {n} \\n}\né? 0 ["é", 1]'}]
    assert dump_requests(read_records(record, template=template)) == expected
    assert caplog.text.endswith("ignoring the keys title\n")
    (row,) = read_content("p.csv", "id,a,b,seed\n7,1.50,,007\n", template="{id}:{a}:{b}:{seed}")
    assert dump_requests([row]) == [{"id": 7, "prompt": "7:1.50::007"}]
    with pytest.raises(UserError, match=r"line 1: prompt_template: the record has no value for \{b\}; it has a"):
        read_records({"a": "x", "b": None}, template="{a}{b}")


@pytest.mark.parametrize("template", ["{a.b}", "{a[0]}", "{a!r}", "{a:>999999999}", "{}", "{a", 'x {"a": 1}', "text"])
def test_template_allows_only_names(template):
    with pytest.raises(UserError, match=r"^prompt_template"):
        PromptTemplate(template)


def test_command_applies_template_and_sample_count(command):
    write_lines("p.jsonl", [{"a": "x", "b": "y", "n": 2, "max_tokens": 3, "ignore_eos": True}])
    assert command("prompts=p.jsonl", "prompt_template={a}\\n{b}", "output_dir=a")[0] == 0
    assert (
        command(
            "prompt=y", "prompt_template=x\n{prompt}", "max_new_tokens=3", "logits.ignore_eos=true", "output_dir=b"
        )[0]
        == 0
    )
    write_lines("p.jsonl", [{"a": "x", "b": "y", "n": 1, "max_tokens": 3, "ignore_eos": True}])
    assert "another prompts file" in command("prompts=p.jsonl", "prompt_template={a}\\n{b}", "output_dir=a")[2]
    results, (expected,) = read_lines("a/results.jsonl"), read_lines("b/results.jsonl")
    assert sorted(result["sample"] for result in results) == [0, 1]
    assert (results[0]["prompt_tokens"], results[0]["token_ids"]) == (expected["prompt_tokens"], expected["token_ids"])
