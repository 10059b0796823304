"""The asyncio interface, and the request fields that servers use."""

import asyncio
import io

import pytest
import torch
from transformers import AutoModelForCausalLM

import specpipe
from support import Oracle, make_job, make_pipeline, random_tokens, read_lines


@pytest.fixture(scope="module")
def pipeline(tiny):
    return specpipe.load(f"model.path={tiny}", "runtime.max_batch=3", "max_new_tokens=30", "tree=dynamic")


def test_concurrent_calls_give_the_blocking_results(pipeline):
    async def read_stream(prompt):
        stream = pipeline.stream_async(prompt)
        return "".join([piece async for piece in stream]), (await stream.wait()).token_ids

    async def run_calls():
        return await asyncio.gather(pipeline.generate_async("a", max_new_tokens=5), *map(read_stream, "bcde"))

    first, *streamed = asyncio.run(run_calls())
    assert first.token_ids == pipeline.generate("a").token_ids[:5]
    assert streamed == [(result.text, result.token_ids) for result in pipeline.generate_all(list("bcde"))]
    with pytest.raises(specpipe.UserError, match="unknown key"):
        asyncio.run(pipeline.generate_async("a", max_tokens=1))


def test_leaving_a_stream_or_cancelling_its_task_cancels_the_request(tiny):
    pipeline = specpipe.load(f"model.path={tiny}", "drafter=custom", "drafter._target_=support.SlowDrafter")

    async def run_calls():
        left, timed_out = pipeline.stream_async("a"), await pipeline.stream_async("b")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(timed_out.wait(), 0.01)
        async for _ in left:
            break
        return [(await stream.wait()).finish_reason for stream in (left, timed_out)]

    assert asyncio.run(run_calls()) == ["cancelled"] * 2


@pytest.mark.parametrize("tree", ["tree=medusa", "tree=dynamic", "tree=beam", "tree=auto", "mode=lookahead"])
def test_a_request_can_switch_speculation_off(tiny, pipeline, flat_cost_curve, tree):
    expected = pipeline.generate("a").token_ids
    overrides = [tree, "runtime.max_batch=2", "max_new_tokens=30"] + [flat_cost_curve] * (
        tree in ("tree=auto", "mode=lookahead")
    )
    drafting = make_pipeline(tiny, *overrides, drafter=Oracle(expected) if tree.startswith("tree") else None)
    off, on = drafting.generate_all([specpipe.Request(prompt="a", speculation=False), "a"])
    assert off.token_ids == on.token_ids == expected
    assert (off.drafted, off.rounds, on.accepted > 0 or tree == "mode=lookahead") == (0, 29, True)


@pytest.mark.parametrize("family", ["gemma2", "recurrent_gemma"])
def test_prompt_logprobs_match_transformers_and_do_not_depend_on_the_batch(tiny_of, family):
    prompts, directory = [random_tokens(count, count) for count in (600, 1, 33, 500)], tiny_of(family)
    requests = [
        specpipe.Request(token_ids=prompt, logits={"prompt_logprobs": 2}, max_new_tokens=9) for prompt in prompts
    ]
    alone = make_pipeline(directory, "mode=none").generate_all(requests)
    batched = make_pipeline(directory, "runtime.max_batch=4", "tree=dynamic").generate_all(requests * 2)
    for result, other in zip(alone * 2, batched, strict=True):
        assert (result.prompt_logprobs, result.prompt_top_logprobs) == (
            other.prompt_logprobs,
            other.prompt_top_logprobs,
        )
        assert result.token_ids == other.token_ids
    reference = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    expected = reference(torch.tensor(prompts[:1])).logits[0, :-1].log_softmax(1)[range(599), prompts[0][1:]]
    assert alone[0].prompt_logprobs == pytest.approx(expected.tolist(), abs=2e-3)
    assert alone[1].prompt_logprobs == []


def test_prompt_logprobs_are_stored(command):
    assert command("prompt=abc", "chat_template=false", "logits.prompt_logprobs=3", "output_dir=out")[0] == 0
    assert list(map(len, read_lines("out/results.jsonl")[0]["prompt_top_logprobs"])) == [3, 3]


def test_a_terminal_chat_keeps_the_conversation_and_reuses_its_prefix(command, tiny, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\\\nTwo\n\nThree\n/reset\nThree\n/exit\nFour\n"))
    logits = "logits.logit_bias={64:9,65:9,66:9}"
    code, out, err = command("task=chat", logits)
    baseline = make_job(tiny, "mode=none", "max_new_tokens=8", logits).build_pipeline()
    first = baseline.generate("One\nTwo")
    turns = zip(("user", "assistant", "user"), ("One\nTwo", first.text, "Three"), strict=True)
    second = baseline.generate(messages=[{"role": role, "content": content} for role, content in turns])
    assert (code, out) == (0, f"{first.text}\n{second.text}\n{baseline.generate('Three').text}\n")
    assert f"{first.prompt_tokens + 7} of {second.prompt_tokens} prompt tokens cached" in err
