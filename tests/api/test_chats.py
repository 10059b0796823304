"""Chats give the token ids of transformers' `apply_chat_template`."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from specpipe import Request, UserError
from specpipe.api.encoding import apply_options, encode_prompt
from specpipe.core.request import Options
from specpipe.model.info import ModelInfo
from support import EOS, make_pipeline

TEMPLATE = """{% if tools %}<tools>{{ tools | tojson }}{% endif %}
{% for m in messages %}<{{ m.role }}{{ m.name }}{{ m.tool_call_id }}>
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}
{% for call in m.tool_calls %}<call>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{{ m.reasoning_content }}<end>{% endfor %}
{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
STRING_TEMPLATES = {
    "raises": "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}<end>{% endfor %}",
    "prints": "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}",
    "drops": "{% for m in messages %}<{{ m.role }}>{{ m.content if m.content is string }}<end>{% endfor %}",
}
TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": {"city": "山"}}}
QUESTION = {"role": "user", "content": "What time is it?"}
TOOL_CHAT = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "A tool knows."},
    {"role": "tool", "tool_call_id": "1", "name": "get_time", "content": "Noon"},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]


@pytest.fixture(params=["tiny", "tiny_sentencepiece"])
def load_template(request, tmp_path):
    """Gives the encoder of a request, and transformers' tokenizer, for a model with the given template."""

    def load(template, **settings):
        directory = shutil.copytree(request.getfixturevalue(request.param), tmp_path / "model", dirs_exist_ok=True)
        (directory / "chat_template.jinja").unlink()
        if template:
            (directory / "chat_template.jinja").write_text(template)
        path = directory / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        tokenizer = ModelInfo(str(directory)).tokenizer
        return lambda **fields: encode_prompt(Request(**fields), tokenizer, 4096), AutoTokenizer.from_pretrained(
            directory
        )

    return load


def test_chat_structure_matches_transformers(load_template):
    encode, reference = load_template(TEMPLATE)

    def apply_template(messages, **options):
        return reference.apply_chat_template(messages, return_dict=False, **{"add_generation_prompt": True} | options)

    partial_chat = [QUESTION, {"role": "assistant", "content": '{"name":'}]
    cases = [
        ({"messages": [QUESTION]}, {}),
        ({"messages": TOOL_CHAT, "tools": TOOLS}, {"tools": TOOLS}),
        ({"messages": PARTS}, {}),
        ({"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"messages": partial_chat}, {}),
        (
            {"messages": partial_chat, "continue_final_message": True},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ]
    encoded = [encode(**fields) for fields, _ in cases]
    assert encoded == [apply_template(fields["messages"], **options) for fields, options in cases]
    assert len({*map(tuple, encoded)}) == len(cases)


@pytest.mark.parametrize("name", STRING_TEMPLATES)
def test_a_template_for_strings_gets_joined_parts_and_empty_content(load_template, name):
    encode, reference = load_template(STRING_TEMPLATES[name])
    encoded = encode(messages=[*PARTS, {"role": "assistant", "content": None}])
    assert encoded == reference.encode("<user>a\nb<end><assistant><end>", add_special_tokens=False)


def test_a_spelled_control_token_stays_text_for_users_and_tools(load_template):
    encode, reference = load_template("{% for m in messages %}{{ m.name }}{{ m.content }}<end>{% endfor %}")
    for role, expected_count in {"user": 1, "tool": 1, "system": 3, "assistant": 3}.items():
        encoded = encode(messages=[{"role": role, "name": "<end>", "content": "a<end>b"}])
        assert (encoded.count(EOS), reference.decode(encoded)) == (expected_count, "<end>a<end>b<end>")
    assert encode(prompt="a<end>b", chat_template=False).count(EOS) == 1


def test_a_control_token_that_spans_parts_stays_text(load_template):
    encode, reference = load_template("{% for part in messages[0].content %}{{ part.text }}{% endfor %}")
    encoded = encode(messages=[{"role": "user", "content": [{"text": "a<e"}, {"text": "nd>"}]}])
    assert (encoded.count(EOS), reference.decode(encoded)) == (0, "a<end>")


def test_a_checkpoint_that_asks_for_it_keeps_control_tokens_as_text_in_every_role(load_template):
    encode, _ = load_template(STRING_TEMPLATES["prints"], sanitize_control_tokens=True)
    assert encode(messages=[{"role": "system", "content": "<end>"}]).count(EOS) == 1


@pytest.mark.parametrize(
    ("template", "fields", "expected_reason"),
    [
        (TEMPLATE, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
        (TEMPLATE, {"tools": TOOLS, "chat_template": False}, "need a chat template"),
        (None, {"tools": TOOLS}, "need a chat template"),
        (None, {"chat_template_kwargs": {"enable_thinking": False}}, "needs a chat template"),
        ("{{ 1 + messages }}", {}, "the chat template rejected"),
        ("{{ tools }}", {"tools": [{"name": "x" * 10**6}]}, "characters"),
        (TEMPLATE, {"prompt": "😀" * 10**5}, "more tokens than the context of 4096"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(load_template, template, fields, expected_reason):
    with pytest.raises(UserError, match=expected_reason):
        load_template(template)[0](**{"prompt": "a"} | fields)


def test_input_that_the_template_does_not_read_is_reported(load_template, caplog):
    load_template(STRING_TEMPLATES["prints"])[0](prompt="a", tools=TOOLS)
    assert "does not read tools" in caplog.text


def test_the_template_file_on_the_hub_wins_over_the_tokenizer_config(tiny, tmp_path, monkeypatch):
    source = shutil.copytree(tiny, tmp_path / "hub")
    path = source / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": "old"}))
    model_info = ModelInfo(str(shutil.copytree(source, tmp_path / "cache", ignore=shutil.ignore_patterns("*.jinja"))))

    def download_file(name):
        return shutil.copy(source / name, tmp_path / "cache") if (source / name).exists() else None

    monkeypatch.setattr(model_info.checkpoint, "find_file", download_file)
    tokenizer = model_info.tokenizer
    assert tokenizer.decode(encode_prompt(Request(prompt="a"), tokenizer, 4096)) == "<user>a<assistant>"


def test_a_requests_template_arguments_are_merged_with_the_runs():
    request = apply_options(Options(chat_template_kwargs={"a": 1, "b": 1}), "Hi", chat_template_kwargs={"b": 2})
    assert request.chat_template_kwargs == {"a": 1, "b": 2}


def test_a_checkpoints_stop_strings_apply_unless_the_request_has_its_own(tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    (directory / "generation_config.json").write_text('{"stop_strings": ["aa"]}')
    pipeline = make_pipeline(directory, "mode=none", "max_new_tokens=3", "logits.logit_bias={64:99}")
    assert (pipeline.generate("x").finish_reason, pipeline.generate("x", stop=[]).text) == ("stop", "aaa")
