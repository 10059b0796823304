"""The unmodified `openai` client gets what the Python interface gives."""

import json
import re
import runpy
import shutil

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from servers import serve_in_thread
from specpipe.server.service import UNLIMITED_TOKENS
from support import ROOT, documented, make_job, make_pipeline, write_lines

TEMPLATE = """{% if tools %}{{ tools[0].function.name }} in <tool_call>{% endif %}{% for m in messages %}<{{ m.role }}>\
{{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}<assistant>\
{% if enable_thinking %}<think>{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "山"]}}, "required": ["city"]}
PARAMETERS["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("time", "date")]


@pytest.fixture(scope="module")
def model(tiny_with_eos, tmp_path_factory):
    directory = shutil.copytree(tiny_with_eos, tmp_path_factory.mktemp("server") / "model")
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    return directory


@pytest.fixture(scope="module")
def server(model):
    with serve_in_thread(
        model, "mode=recall", "tree=dynamic", "runtime.max_batch=4", "cache.max_tokens=512"
    ) as running:
        yield running


@pytest.fixture(scope="module")
def baseline(model):
    return make_pipeline(model, "mode=none", "max_new_tokens=40")


def force_text(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}, "max_tokens": 200}


def test_a_chat_has_the_text_and_usage_of_autoregressive_decoding(server, baseline):
    expected, _, reply = baseline.generate("Why?"), server.chat("Why?"), server.chat("Why?")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, len(expected.token_ids))
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    speculation = reply.metrics["speculative_decoding"]
    histogram = speculation["acceptance_histogram"]
    assert (len(histogram), sum(histogram)) == (speculation["num_spec_tokens"] + 1, speculation["num_spec_steps"])
    assert sum(depth * count for depth, count in enumerate(histogram)) == speculation["num_accepted_draft_tokens"] > 0
    unassisted = server.chat("Why?", extra_body={"speculation": False})
    assert (unassisted.choices[0].message.content, unassisted.timings["draft_n"]) == (expected.text, 0)


def test_a_stream_joins_to_the_whole_reply(server):
    options = {"temperature": 1, "seed": 5, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole, chunks = (
        server.chat(**options),
        list(server.chat(stream=True, stream_options={"include_usage": True}, **options)),
    )
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes or ())
        assert data.decode(errors="replace") == choice.message.content


def test_the_temperature_defaults_to_one(server, baseline):
    reply = server.complete(temperature=None, seed=3, top_p=0.9)
    logits = {"temperature": 1.0, "top_p": 0.9}
    assert (
        reply.choices[0].text
        == baseline.generate("Hello", chat_template=False, max_new_tokens=16, seed=3, logits=logits).text
    )


def test_echo_scores_batched_prompts_as_transformers_does(server, model):
    prompts, reference = [list(range(40, 240)), [7], [9, 8, 7]], AutoModelForCausalLM.from_pretrained(model)
    server.complete(prompts)  # the prefix cache must not hide positions
    reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(1).detach()
        scores = choice.logprobs
        assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(prompt))
        assert scores.token_logprobs[1:] == pytest.approx(
            expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3
        )
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
            expected.amax(1).tolist(), abs=1e-3
        )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (204, 0)
    echoed = server.complete("aé", echo=True, logprobs=0, max_tokens=1, extra_body={"prompt_logprobs": 0}).choices[0]
    assert (echoed.text[:2], echoed.logprobs.text_offset) == ("aé", [0, 1, 2, 2])
    assert [
        entry["logprob"] for entries in echoed.prompt_logprobs[1:] for entry in entries.values()
    ] == echoed.logprobs.token_logprobs[1:3]


def test_structured_output_follows_its_schema(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
    reply = server.chat(response_format=response_format, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert json.loads(reply.choices[0].message.content)["city"] in ("Oslo", "山")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "date"}}])
def test_a_forced_tool_call_can_be_answered(server, tool_choice):
    choice = server.chat(tools=TOOLS, tool_choice=tool_choice, max_tokens=80).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "date" or tool_choice == "required"
    messages = [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    city = json.loads(call.function.arguments)["city"]
    assert (
        server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
        == f"<assistant>{city}<tool>Noon<assistant>"
    )


@pytest.mark.parametrize("is_parallel", [True, False])
def test_reasoning_and_tool_calls_are_parsed_from_the_text(server, is_parallel):
    calls = "".join(
        f'\n<tool_call>{{"name": "{name}", "arguments": {{"a": 1}}}}</tool_call>' for name in ("time", "date")
    )
    options = force_text(f"<think>\nHm.\n</think>\n\nWait.{calls}") | {
        "tools": TOOLS,
        "parallel_tool_calls": is_parallel,
    }
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **options):
        state.handle_chunk(chunk)
    for reply in server.chat(**options), state.get_final_completion():
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
            "Hm.",
            "Wait.",
            "tool_calls",
        )
        expected = [("time", '{"a": 1}'), ("date", '{"a": 1}')][: 1 + is_parallel]
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == expected


def test_a_template_can_open_the_reasoning(server):
    message = server.chat(extra_body={"chat_template_kwargs": {"enable_thinking": True}}).choices[0].message
    assert (message.content, bool(message.reasoning)) == (None, True)


@pytest.mark.parametrize(
    ("fields", "status", "expected_reason"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"best_of": 2}, 400, "best_of"),
        ({"mirostat": 2}, 400, "mirostat"),
        ({"temprature": 1}, 400, "write temperature"),
        ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ({"logits": {"custom": {"a": {"_target_": "os.getcwd"}}}}, 400, "logits"),
        ({"n": 129}, 400, "128"),
        ({"n": 128, "prompt": ["a"] * 9}, 400, "1028"),
        ({"logprobs": 21}, 400, "20"),
        ({"stop": ["a"] * 257}, 400, "256"),
        ({"prompt": "a" * 256}, 400, "context of 256"),
        ({"prompt": "a" * 2**22}, 413, "task.max_body_mb"),
        ({"prompt": [259]}, 400, "vocabulary"),
        ({"stream": "yes"}, 400, "stream"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(server, fields, status, expected_reason):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["code"]) == (status, status)
    assert expected_reason in response.json()["error"]["message"]


def test_a_request_cannot_name_a_file(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": "secret"}')
    (grammar_path := tmp_path / "grammar.lark").write_text('start: "secret"')
    for outputs in {"json": str(path)}, {"grammar": str(grammar_path)}:
        with pytest.raises(openai.BadRequestError):
            server.complete(extra_body={"structured_outputs": outputs})


def test_fields_without_an_effect_are_accepted(server):
    fields = {"user": "a", "trace_parent": 1, "stop": None, "best_of": 1, "mirostat": None}
    assert server.complete(extra_body=fields).choices[0].text == server.complete().choices[0].text


def test_models_health_and_tokenization(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/docs").json()["error"]["code"] == 404
    for key in "prompt", "content":
        reply = server.http.post("/tokenize", json={key: "é<end>"}).json()
        assert (reply["count"], reply["max_model_len"]) == (3, 256)
        assert server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()[key] == "é<end>"


def test_the_metrics_add_up_the_replies(server):
    server.chat("Count")
    names = ["prompt_tokens", "generation_tokens", "prefix_cache_hits", "spec_decode_num_draft_tokens"]
    names += ["spec_decode_num_accepted_tokens", "spec_decode_num_accepted_tokens_per_pos", "request_success"]
    names = [*(f"{name}_total" for name in names), "time_to_first_token_seconds_count"]
    before, reply = list(map(server.read_metric, names)), server.chat("Count")
    usage, timings = reply.usage, reply.timings
    expected = [usage.prompt_tokens, usage.completion_tokens, timings["cache_n"], timings["draft_n"]]
    expected += [timings["draft_n_accepted"]] * 2 + [1, 1]
    assert [server.read_metric(name) - start for name, start in zip(names, before, strict=True)] == expected


def test_answers_under_load_equal_solo_answers(server):
    outcomes = runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))["run_soak"](server.address, 200, 16, 24)
    assert outcomes["identical"] == 160
    assert outcomes["malformed, status 400"] > 10


def test_the_documented_commands_and_client(server, capsys):
    assert [make_job("model", *arguments).config.max_new_tokens for arguments in documented("docs/serving.md")] == [
        UNLIMITED_TOKENS
    ] * 3
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "serving.md").read_text(), re.DOTALL)[1]
    exec(program.replace("127.0.0.1:8000", server.address), {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_serving_benchmark(model, tmp_path, monkeypatch, capsys):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    engines = "--specpipe", "runtime.dtype=float32", "--python", "runtime.dtype=float32"
    monkeypatch.setattr("sys.argv", ["serve.py", str(prompts), "--model", str(model), "--concurrency", "2", *engines])
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    runpy.run_path(str(ROOT / "benchmarks" / "serve.py"), run_name="__main__")
    assert len(re.findall(r"float32 \| 2 \| [1-9]", capsys.readouterr().out)) == 2
