"""Continuous batching: requests join and leave between passes, and do not affect each other's output."""

import gc
import json
import random
import tracemalloc
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from specpipe import Request
from support import make_pipeline, random_tokens, read_lines, tokens_of, write_lines, write_model

BF16 = "runtime.dtype=bfloat16"
SETTINGS = [{}, {"temperature": 0.9, "top_k": 30}, {"repetition_penalty": 1.3, "logprobs": 1}, {"regex": "[a-f]{90}"}]


@pytest.mark.parametrize("mode", ["none", "recall", "suffix", "lookahead", "ngram_mod", "external"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "recurrent_gemma"])
@pytest.mark.slow
def test_preemption_does_not_change_the_output(tmp_path, family, mode):
    directory = write_model(
        tmp_path, family=family, eos_token_id=256, **{"attention_window_size": 200} if "rec" in family else {}
    )
    requests = [
        Request(
            token_ids=random_tokens(30 + seed, seed),
            seed=seed,
            logits=logits | {"min_new_tokens": 80},
            max_new_tokens=170,
        )
        for seed, logits in enumerate(SETTINGS)
    ]
    alone = make_pipeline(directory, "mode=none", BF16).generate_all(requests)
    drafter = [f"drafter.path={directory}", "tree=chain"] * (mode == "external")
    pipeline = make_pipeline(directory, f"mode={mode}", *drafter, BF16, "runtime.max_batch=4", "cache.max_tokens=384")
    batched = pipeline.generate_all(requests)
    assert sum(result.preemptions for result in batched) > 0
    assert [(r.token_ids, r.text, r.logprobs, r.cached_tokens) for r in batched] == [
        (r.token_ids, r.text, r.logprobs, 0) for r in alone
    ]


@pytest.mark.slow
def test_other_requests_get_tokens_in_every_pass_of_a_long_prefill(tmp_path):
    directory, prompt = write_model(tmp_path, max_position_embeddings=4096), random_tokens(4000, seed=9)
    pipeline = make_pipeline(directory, "tree=dynamic", "tree.max_nodes=3", "runtime.max_batch=4", "max_new_tokens=200")
    short = [pipeline.stream(token_ids=random_tokens(20, seed)) for seed in range(3)]
    pipeline.step()
    assert [len(stream.result.token_ids) for stream in short] == [1, 1, 1]
    pipeline.step()
    decoder, row_counts = pipeline.engine.runner.decoder, []
    decoder.forward = lambda rows, *rest, run=decoder.forward: row_counts.append(len(rows.tokens)) or run(rows, *rest)
    long = pipeline.stream(token_ids=prompt, max_new_tokens=5)
    for pass_count in count(1):
        lengths = [len(stream.result.token_ids) for stream in short]
        pipeline.step()
        assert len(row_counts) == pass_count
        assert all(len(stream.result.token_ids) > length for stream, length in zip(short, lengths, strict=True))
        if long.result.token_ids:
            break
    assert all(192 - 12 <= row_count <= 192 + 12 for row_count in row_counts[:-1])  # tree sizes are estimated
    assert long.result.prefill_seconds > 3 * short[0].result.stage_seconds["score"] > 0
    assert (long.result.decode_seconds, long.result.rounds) == (0, 0)
    baseline = make_pipeline(directory, "mode=none")
    assert long.wait().token_ids == baseline.generate(token_ids=prompt, max_new_tokens=5).token_ids
    assert short[0].wait().token_ids == baseline.generate(token_ids=random_tokens(20), max_new_tokens=200).token_ids


def test_rounds_do_not_corrupt_an_incomplete_prefill(tiny):
    requests = [Request(token_ids=random_tokens(length, length), max_new_tokens=9) for length in (189, 50)]
    alone = make_pipeline(tiny, "mode=none").generate_all(requests)
    assert tokens_of(make_pipeline(tiny, "runtime.max_batch=2").generate_all(requests)) == tokens_of(alone)


def test_a_cancelled_prefill_leaves_its_chunks_in_the_prefix_cache(tiny_of):
    pipeline, prompt = make_pipeline(tiny_of("recurrent_gemma"), "mode=suffix", "max_new_tokens=9"), random_tokens(600)
    stream = pipeline.stream(token_ids=prompt)
    pipeline.step()
    stream.cancel()
    assert (stream.wait().finish_reason, stream.result.token_ids) == ("cancelled", [])
    again = pipeline.generate(token_ids=prompt)
    pipeline.forget()
    assert (again.cached_tokens, again.token_ids) == (192, pipeline.generate(token_ids=prompt).token_ids)


@pytest.mark.parametrize("policy", ["paged", "contiguous"])
def test_nothing_starts_from_the_state_of_an_interrupted_round(tiny_of, monkeypatch, policy):
    pipeline, prompt = (
        make_pipeline(tiny_of("recurrent_gemma"), f"cache={policy}", "max_new_tokens=9"),
        random_tokens(30),
    )
    expected, stream = pipeline.generate(token_ids=prompt).token_ids, pipeline.stream(token_ids=prompt)
    pipeline.step()

    def interrupt(*_arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline.model.backend.tree, "append_path", interrupt)  # the state has moved on, the text has not
        stream.wait()
    assert pipeline.generate(token_ids=prompt + expected[:1], max_new_tokens=8).token_ids == expected[1:]


def test_the_node_budget_goes_to_the_request_with_the_higher_expected_gain(tiny, tmp_path):
    curve = tmp_path / "curve.json"
    curve.write_text(json.dumps({"rows": [1, 10, 11, 20, 99], "seconds": [1.0, 1.05, 9.0, 9.0, 9.0]}))
    pipeline = make_pipeline(
        tiny, "mode=suffix", f"tree.cost_curve={curve}", "runtime.max_batch=2", "max_new_tokens=100"
    )
    pipeline.generate(token_ids=[1, 2, 3])
    known, random_result = pipeline.generate_all(
        [Request(token_ids=[1, 2, 3]), Request(token_ids=[4], logits={"temperature": 9.0})]
    )
    assert 5 < known.drafted / known.rounds <= 8
    assert random_result.drafted / random_result.rounds < 1


@pytest.mark.slow
def test_two_thousand_requests_leak_nothing(tiny_of):
    overrides = "runtime.max_batch=8", "cache.max_tokens=512", "tree=dynamic", "tree.max_nodes=3"
    pipeline, generator, endings = make_pipeline(tiny_of("gemma2"), *overrides), random.Random(0), Counter()
    stems = [random_tokens(length, length) for length in (0, 58, 59, 122, 250)]

    def fails(logits, prompt, output):
        if len(output) == 2:
            raise RuntimeError("on purpose")

    def serve_requests(request_count):
        streams = {}
        for seed in range(request_count):
            expected_reason = generator.choice(["length", "length", "length", "cancelled", "error"])
            prompt, logits = (
                generator.choice(stems) + random_tokens(3, seed),
                {"custom": {"fails": fails}} if expected_reason == "error" else {},
            )
            streams[
                pipeline.stream(
                    token_ids=prompt, max_new_tokens=200 if expected_reason == "cancelled" else 6, logits=logits
                )
            ] = expected_reason
            for _ in range(generator.randrange(3)):
                pipeline.step()
            for stream in list(streams)[-9:]:
                if streams[stream] == "cancelled" and generator.random() < 0.3:
                    stream.cancel()
        for stream, expected_reason in streams.items():
            if expected_reason == "cancelled":
                stream.cancel()
        for stream, expected_reason in streams.items():
            assert stream.wait().finish_reason == expected_reason
            endings.update({expected_reason: 1, "preempted": stream.result.preemptions})
        pipeline.step()

    def get_python_bytes():
        pipeline.engine.runner.decoder.workspace.captured_graphs.clear()  # bounded by their count, but slow to reach it
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    for _ in range(16):
        serve_requests(100)
    tracemalloc.start()
    sizes = [serve_requests(100) or get_python_bytes() for _ in range(4)]
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 100_000
    assert min(endings.values()) > 10
    cache = pipeline.engine.runner.cache
    for index, pool in enumerate(cache.block_pools):
        saved = Counter(page for entry in cache.prefix_cache.entries for page in entry.block_tables[index].values())
        assert (pool.slot_refs, pool.entry_refs) == ({}, saved)
        assert sorted([*pool.free_pages, *saved]) == list(range(pool.page_count))


def test_a_prompts_file_is_batched_by_default_and_printed_in_order(command):
    lines = [{"turns": [f"Question {n}", "And?"], "max_new_tokens": 30 - n} for n in range(20)]
    write_lines("p.jsonl", lines)
    batched, alone = (
        command("prompts=p.jsonl", "output_dir=a"),
        command("prompts=p.jsonl", "output_dir=b", "runtime.max_batch=1"),
    )
    assert batched[:2] == alone[:2]
    assert command("prompts=p.jsonl", "output_dir=c", "task=bench", "limit=2")[0] == 0
    assert [json.loads(Path(name, "metrics.json").read_text())["max_batch"] for name in "abc"] == [16, 1, 1]


def fails_on_question_marks(logits, prompt, output):
    if 30 in prompt and output:
        raise RuntimeError("no questions")


def test_a_failing_request_gets_its_own_line_and_the_others_finish(command):
    write_lines("p.jsonl", [{"prompt": text} for text in ("One.", "Two?", "Three.")])
    code, _, err = command(
        "prompts=p.jsonl", "output_dir=out", f"+logits.custom.strict._target_={__name__}.fails_on_question_marks"
    )
    results = sorted(read_lines("out/results.jsonl"), key=lambda result: result["id"])
    assert [(result["finish_reason"], len(result["token_ids"])) for result in results] == [
        ("length", 8),
        ("error", 1),
        ("length", 8),
    ]
    assert (code, "1 failed, first id 1, turn 0: logits.custom.strict raised" in err) == (1, True)


def test_tokens_do_not_depend_on_the_order_of_a_mixed_batch(tiny_of):
    requests = [
        Request(token_ids=random_tokens(n, n), max_new_tokens=1 + n % 17) for n in (1, 191, 192, 193, 2, 400, 64, 65)
    ]
    alone = tokens_of(make_pipeline(tiny_of("recurrent_gemma"), "mode=none", BF16).generate_all(requests))
    pipeline = make_pipeline(
        tiny_of("recurrent_gemma"), BF16, "runtime.max_batch=5", "cache.reuse=false", "tree=medusa"
    )
    assert tokens_of(pipeline.generate_all(requests)) == alone
    assert tokens_of(pipeline.generate_all(requests[::-1])) == alone[::-1]
