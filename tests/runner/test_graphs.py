"""The round as a GPU runs it: planned ahead, replayed, and read once. Without one, the graphs are fakes."""

import random
import time
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from fake_graphs import FakeGraphs
from heads import LAYER_COUNT, Target, write_head
from specpipe import Request
from specpipe.drafter import Recall
from specpipe_kernels.graphs import CapturedGraph, Graphs
from specpipe_kernels.torch_ops.model import ModelOps
from support import (
    EOS,
    GPU,
    VOCABULARY,
    make_job,
    make_pipeline,
    needs_triton,
    random_tokens,
    tokens_of,
    write_lines,
    write_model,
)

CHAIN = {"temperature": 0.5, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.2}
DYNAMIC = "tree=dynamic tree.max_nodes=6 tree.max_depth=3 tree.top_k=3"
EAGLE, MEDUSA = "drafter.path=random:eagle", "drafter.path=random:medusa"


def create_gpu_job(directory, *overrides, replays=True):
    """On a CPU, numba's ops are the kernels."""
    overrides = " ".join(overrides).split()
    job = make_job(directory, *overrides, *["runtime.backend=triton"] * GPU, "runtime.dtype=bfloat16")
    backend, graphs = job.model.backend, FakeGraphs() if replays else Graphs()
    if GPU and replays:
        return job
    for ops in (backend.model, backend.logits, backend.tree, backend.recall, backend.calibration) * (
        replays and not GPU
    ):
        for name in (
            name for name in dir(ops) if callable(getattr(ops, name)) and not name.startswith(("_", "capture"))
        ):
            setattr(ops, name, graphs.wrap_kernel(getattr(ops, name)))
    job.model_loader.model = replace(job.model, backend=replace(backend, is_host_memory=False, graphs=graphs))
    return job


def create_requests(new=40):
    settings = [{}, CHAIN, {"logit_bias": {5: 2.0}, "min_new_tokens": 3}, {"logit_bias": {7: 1.0, 9: 3.0}}, {}]
    return 2 * [
        Request(token_ids=random_tokens(9 + 40 * i, seed=i), logits=logits, seed=i, max_new_tokens=new - i)
        for i, logits in enumerate(settings)
    ]


def list_counters(results):
    return [(result.token_ids, result.rounds, result.drafted, result.accepted) for result in results]


def record_steps(pipeline):
    """A list that gets each launched step, with whether it ran from a graph that had already been captured."""
    runner, steps, execute = pipeline.engine.runner, [], pipeline.engine.runner.execute
    build_draft, draft_calls = pipeline.stages.tree.build_draft, []
    pipeline.stages.tree.build_draft = lambda: draft_calls.append(1) or build_draft()

    def execute_and_record(plan):
        draft_calls.clear()
        steps.append(step := execute(plan))
        step.is_replayed = step.round is not None and not draft_calls
        return step

    runner.execute = execute_and_record
    return steps


def list_decode_steps(steps):
    return [step for step in steps if not step.plan.prefill_counts]


@pytest.fixture(scope="module")
def flat_curve(flat_cost_curve):
    return f"{flat_cost_curve} tree.max_nodes=7"


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("llama", "mode=none"),
        ("llama", "mode=recall runtime.max_batch=3 {flat_curve}"),
        ("gemma2", f"mode=auto {EAGLE} {DYNAMIC} cache=window"),
        ("llama", f"mode=eagle {EAGLE} runtime.max_batch=3 {DYNAMIC}"),
        ("recurrent_gemma", f"mode=medusa {MEDUSA} tree=choices tree.choices=[[0],[1],[0,0]] runtime.max_batch=2"),
        ("llama", "mode=recall tree=beam tree.width=2 tree.max_depth=2"),
    ],
)
def test_replayed_rounds_equal_eager_rounds(tiny_of, flat_curve, family, setting):
    setting, requests = setting.format(flat_curve=flat_curve), create_requests(24)
    baseline = create_gpu_job(tiny_of(family), "mode=none", replays=False).build_pipeline().generate_all(requests)
    eager, replayed = (
        create_gpu_job(tiny_of(family), setting, replays=replays).build_pipeline() for replays in (False, True)
    )
    drafts = [record_scores(pipeline) for pipeline in (eager, replayed)]
    steps, results = record_steps(replayed), replayed.generate_all(requests)
    assert tokens_of(results) == tokens_of(baseline)
    assert list_counters(results) == list_counters(eager.generate_all(requests))
    assert drafts[0] == drafts[1]  # a random head's drafts are rejected, so only they can show a stale input
    assert all(step.is_asynchronous for step in list_decode_steps(steps))
    assert sum(step.is_replayed for step in steps) > 0.25 * len(steps)
    assert sum(result.drafted for result in results) >= 20 * (setting != "mode=none")
    assert sum(result.accepted for result in results) >= 20 * ("mode=recall" in setting)


def record_scores(pipeline):
    """A list that gets the tokens and scores of each round's trees."""
    trees, observe_draft = [], pipeline.stages.tree.observe_draft

    def record_draft(tree, shape):
        trees.append(
            [
                (tree.tokens[slot, :size].tolist(), tree.scores[slot, :size].tolist())
                for slot, size in enumerate(shape.sizes)
            ]
        )
        observe_draft(tree, shape)

    pipeline.stages.tree.observe_draft = record_draft
    return trees


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("recurrent_gemma", "mode=recall tree=chain tree.max_depth=2"),
        ("llama", f"mode=eagle {EAGLE} tree=dynamic tree.max_nodes=3 tree.max_depth=2 tree.top_k=2"),
    ],
)
@pytest.mark.slow
def test_random_arrivals_replay_captured_graphs(tiny_of, family, setting):
    pipeline = create_gpu_job(
        tiny_of(family), setting, "runtime.max_batch=32 cache.max_length=200 seed=0"
    ).build_pipeline()
    generator, streams, steps = random.Random(0), [], record_steps(pipeline)
    for _ in range(700):
        if generator.random() < 0.3:
            prompt, length = random_tokens(generator.randint(2, 30), len(streams)), generator.randint(20, 160)
            streams.append(pipeline.stream(token_ids=prompt, max_new_tokens=length, logits={"temperature": 2.0}))
        pipeline.step()
    measured = list_decode_steps(steps[300:])
    assert len({step.plan.decode_slots for step in measured}) > 50
    assert sum(step.is_replayed for step in measured) >= 0.99 * len(measured)
    finished = [stream for stream in streams if stream.finished][-8:]
    requests = [
        Request(token_ids=it.request.prompt, seed=it.result.seed, max_new_tokens=it.request.max_new_tokens)
        for it in finished
    ]
    baseline = create_gpu_job(tiny_of(family), "mode=none runtime.max_batch=8", replays=False).build_pipeline()
    expected = baseline.generate_all(requests, logits={"temperature": 2.0})
    assert tokens_of(stream.result for stream in finished) == tokens_of(expected)


@pytest.mark.parametrize("drafter", [f"mode=eagle {EAGLE}", f"mode=medusa {MEDUSA}", "mode=recall"])
def test_padding_changes_no_draft(tiny, drafter):
    """Three requests in five slots are padded to four, and on a CPU they are not."""
    setting, requests = f"{drafter} tree=chain tree.max_depth=2 runtime.max_batch=5", []
    for index in range(3):
        requests.append(Request(token_ids=random_tokens(9, index), max_new_tokens=30, logits={"logit_bias": {5: 1.0}}))
    padded = create_gpu_job(tiny, setting).build_pipeline()
    reference = create_gpu_job(tiny, setting.replace("max_batch=5", "max_batch=3"), replays=False).build_pipeline()
    reference.engine.runner._round.layout_buffer.count_padded_rows = sum
    drafts = record_scores(padded), record_scores(reference)
    assert list_counters(padded.generate_all(requests)) == list_counters(reference.generate_all(requests))
    assert [trees[:3] for trees in drafts[0]] == drafts[1]


def test_logprobs_and_a_grammar_keep_the_draft_and_the_commit_in_graphs(tiny_with_eos):
    settings = {}, {"logprobs": 2}, {"regex": "([a-f]{1,3}, then ){9}"}
    requests = [Request(token_ids=[1, 2], logits=logits, max_new_tokens=40) for logits in settings]
    expected = create_gpu_job(tiny_with_eos, "mode=none", replays=False).build_pipeline().generate_all(requests)
    pipeline = create_gpu_job(tiny_with_eos, f"mode=auto {EAGLE} {DYNAMIC} runtime.max_batch=4").build_pipeline()
    steps, results = record_steps(pipeline), pipeline.generate_all(requests)
    assert [(it.token_ids, it.logprobs) for it in results] == [(it.token_ids, it.logprobs) for it in expected]
    assert results[2].accepted > 15
    assert sum(step.is_replayed for step in steps if not step.is_asynchronous) > 0.5 * len(steps)


def test_prompt_logprobs_and_disabled_speculation_in_a_replayed_batch(tiny):
    prompts = [random_tokens(length, seed=length) for length in (70, 1, 33)]
    requests = [
        Request(token_ids=prompt, logits={"prompt_logprobs": 2}, max_new_tokens=20, speculation=bool(index))
        for index, prompt in enumerate(prompts)
    ]
    expected = create_gpu_job(tiny, "mode=none", replays=False).build_pipeline().generate_all(requests)
    pipeline = create_gpu_job(tiny, f"mode=eagle {EAGLE} {DYNAMIC} runtime.max_batch=3").build_pipeline()
    results = pipeline.generate_all(3 * requests)  # a prefill pass of one shape is replayed from its third run on
    for field in "token_ids", "prompt_logprobs", "prompt_top_logprobs":
        assert [getattr(result, field) for result in results] == 3 * [getattr(result, field) for result in expected]
    assert [result.drafted > 0 for result in results] == 3 * [False, True, True]
    reference = make_pipeline(tiny, "mode=none", "runtime.backend=torch", "runtime.dtype=float32").generate(requests[0])
    assert results[0].prompt_logprobs == pytest.approx(reference.prompt_logprobs, abs=0.25)


@pytest.mark.parametrize("case", ["redrafter-rnn", "eagle-first", "dflash-original"])
def test_a_replayed_head_drafts_as_on_a_cpu(tmp_path, case):
    target, prompt = Target(write_model(tmp_path / "target", num_hidden_layers=LAYER_COUNT)), random_tokens(30)
    head, _ = write_head(tmp_path / "head", target, case)
    setting, scores = (*head, "tree=chain", "tree.max_depth=2", "drafter.weights=native", "runtime.max_batch=2"), []
    for job in (
        create_gpu_job(target.directory, *setting),
        make_job(target.directory, *setting, "runtime.dtype=bfloat16"),
    ):
        pipeline = job.build_pipeline()
        pipeline.stages.tree.observe_draft = lambda tree, _shape: scores.append(tree.scores[0].clone())
        pipeline.generate(token_ids=prompt, max_new_tokens=3 if GPU else 12)  # a GPU's tokens soon differ
    torch.testing.assert_close(*torch.stack(scores).chunk(2), rtol=0.3 if GPU else 1e-5, atol=0)


@pytest.mark.parametrize("mode", ["suffix", "prompt_lookup", "lookahead", "external drafter.path={tiny}"])
def test_drafters_that_need_the_host(tiny, mode):
    setting = f"mode={mode.format(tiny=tiny)} runtime.max_batch=2 tree.max_nodes=5"
    setting += " drafter.window=2 drafter.ngram=3 drafter.guesses=1" if mode == "lookahead" else " tree=dynamic"
    job, requests = create_gpu_job(tiny, setting), create_requests(20)
    pipeline = job.build_pipeline()
    if mode in ("suffix", "prompt_lookup"):
        job.model.backend.tree.expand_level = None  # their trees grow on the host
    results = pipeline.generate_all(requests)
    assert tokens_of(results) == tokens_of(create_gpu_job(tiny, "mode=none").build_pipeline().generate_all(requests))
    if not GPU:
        assert list_counters(results) == list_counters(
            make_pipeline(tiny, *setting.split(), "runtime.dtype=bfloat16").generate_all(requests)
        )


def test_requests_with_other_biases_replay_the_same_graphs(tiny):
    biases = [dict.fromkeys(range(first, first + count), 50.0) for first in (10, 20, 30) for count in (3, 1, 4)]
    pipeline = create_gpu_job(tiny, "mode=none").build_pipeline()
    steps = record_steps(pipeline)
    for bias in biases:
        assert set(pipeline.generate(token_ids=[1], logits={"logit_bias": bias}, max_new_tokens=5).token_ids) <= {*bias}
    # There are two sizes of table, and each runs once before it is captured.
    assert sum(not step.is_replayed for step in list_decode_steps(steps)) == 4


def test_a_grammar_drafts_its_forced_run_and_is_masked_in_one_call(tiny_with_eos):
    logits, results = {"regex": "(a|b)cdefgh(i|j)klmnop"}, []
    for setting in "mode=none", f"mode=recall {DYNAMIC}":
        pipeline = create_gpu_job(tiny_with_eos, setting).build_pipeline()
        chain, picks = pipeline.engine.runner.chain, []
        chain.sample_tokens = lambda *arguments, pick=chain.sample_tokens, picks=picks: (
            picks.append(1) or pick(*arguments)
        )
        results.append(pipeline.generate(token_ids=[1, 2], logits=logits))
        assert len(picks) == 1 + results[-1].rounds
    assert results[1].token_ids == results[0].token_ids
    assert results[1].accepted >= 9


def test_the_next_round_starts_before_one_is_emitted_and_stop_strings_still_apply(tiny):
    pipeline, prompt = (
        create_gpu_job(tiny, f"mode=recall {DYNAMIC} runtime.max_batch=2").build_pipeline(),
        random_tokens(9),
    )
    whole = pipeline.generate(token_ids=prompt, max_new_tokens=30)
    steps, stream = record_steps(pipeline), pipeline.stream(token_ids=random_tokens(9, seed=1), max_new_tokens=30)
    for _ in range(3):
        pipeline.step()
    assert (len(list_decode_steps(steps)), stream.result.rounds) == (3, 2)
    stream.cancel()
    pipeline.forget()

    stop = next(char for char in whole.text[8:] if char.isascii() and whole.text.index(char) >= 8)
    requests = [Request(token_ids=prompt, stop=stop), Request(token_ids=prompt), Request(token_ids=prompt, stop=stop)]
    cut, other, again = pipeline.generate_all(requests, max_new_tokens=30)
    assert (cut.text, again.text, other.token_ids) == (*[whole.text.partition(stop)[0]] * 2, whole.token_ids)
    assert len(cut.token_ids) - cut.rounds - cut.accepted in (0, 1)  # the round after the stop is not counted


@pytest.mark.parametrize("mode", ["mode=none", f"mode=recall {DYNAMIC}", "mode=recall tree=chain tree.max_depth=3"])
def test_a_round_is_enqueued_before_the_previous_one_is_read(tiny_with_eos, mode):
    """Requests end at EOS, at their limit and at the end of the context, while a later round is in flight."""
    setting, events = f"{mode} runtime.max_batch=2 cache.max_length=128", []
    requests = [
        Request(
            token_ids=random_tokens(50 + seed, seed),
            logits={"logit_bias": {EOS: seed % 4}, "temperature": 1.0},
            seed=seed,
        )
        for seed in range(8)
    ]
    requests += [request.model_copy(update={"max_new_tokens": 15}) for request in requests[:2]]
    pipeline = create_gpu_job(tiny_with_eos, setting).build_pipeline()
    runner = pipeline.engine.runner
    execute, collect_outputs = runner.execute, runner.collect_outputs
    runner.execute = lambda plan: events.append(1) or execute(plan)
    runner.collect_outputs = lambda step: events.append(-1) or collect_outputs(step)
    results = pipeline.generate_all(requests)
    expected = create_gpu_job(tiny_with_eos, "mode=none cache.max_length=128", replays=False).build_pipeline()
    expected.engine.runner._can_run_ahead = False
    assert tokens_of(results) == tokens_of(expected.generate_all(requests))
    assert {result.finish_detail for result in results} == {"eos", "max_new_tokens", "the context is full"}
    assert list(accumulate(events)).count(2) > 0.5 * events.count(1)  # launches with two steps pending


def test_a_failure_with_a_round_in_flight_ends_only_its_request(tiny):
    pipeline = create_gpu_job(tiny, f"mode=recall {DYNAMIC} runtime.max_batch=2").build_pipeline()
    expected = pipeline.generate(token_ids=[3], max_new_tokens=20).token_ids
    banned = {"logit_bias": {9: 50.0}, "bad_words": [[9, 9, 9, token] for token in range(VOCABULARY)]}
    failed, other = pipeline.generate_all(
        [Request(token_ids=[1], logits=banned), Request(token_ids=[3])], max_new_tokens=20
    )
    assert (failed.finish_reason, failed.token_ids, other.token_ids) == ("error", [9, 9, 9], expected)


def test_a_slow_reader_is_not_counted_as_decoding(tiny):
    pipeline = create_gpu_job(tiny, "mode=none").build_pipeline()
    stream = pipeline.stream(token_ids=[1, 2], max_new_tokens=6)
    start, slept = time.perf_counter(), 0.0
    while not stream.finished:
        pipeline.step()
        time.sleep(0.1)
        slept += 0.1
    assert 0 < stream.result.decode_seconds <= time.perf_counter() - start - 0.7 * slept


def test_auto_stops_drafting_what_is_never_accepted(tiny, tmp_path):
    steep = write_lines(tmp_path / "steep.json", [{"rows": [1, 2, 64], "seconds": [1.0, 1.2, 9.0]}])
    pipeline = create_gpu_job(tiny, f"mode=recall tree.cost_curve={steep}", replays=False).build_pipeline()
    result = pipeline.generate(token_ids=[1], logits={"temperature": 9.0}, seed=0, max_new_tokens=200)
    assert 0 < result.drafted < 0.3 * result.rounds


@pytest.mark.parametrize("accepted", [0, 2])
def test_the_scripted_verifier_accepts_the_configured_node_count(tiny, accepted):
    setting = f"mode=eagle {EAGLE} tree=eagle verifier=scripted verifier.accepted={accepted}"
    pipeline = create_gpu_job(tiny, setting).build_pipeline()
    result = pipeline.generate(token_ids=[1, 2], max_new_tokens=31, trace=bool(accepted))
    assert (result.rounds, result.accepted, result.lossy) == (30 // (1 + accepted), 10 * accepted, True)
    if accepted:  # the last token of each round is the target's own
        text, baseline = [1, 2, *result.token_ids], create_gpu_job(tiny, "mode=none").build_pipeline()
        assert [baseline.generate(token_ids=text[:end], max_new_tokens=1).token_ids[0] for end in (5, 8)] == text[5:9:3]


@pytest.mark.skipif(not GPU, reason="only a GPU can wait")
def test_launching_a_replayed_round_never_waits(tiny):
    pipeline = create_gpu_job(tiny, f"mode=auto {EAGLE} {DYNAMIC}").build_pipeline()
    stream, launch = pipeline.stream(token_ids=[1, 2], logits=CHAIN, max_new_tokens=100), pipeline.engine.runner.execute
    for _ in range(5):
        pipeline.step()

    def execute_without_sync(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    pipeline.engine.runner.execute = execute_without_sync
    assert stream.wait().finish_reason == "length"


@needs_triton
@pytest.mark.skipif(GPU, reason="there every test here runs Triton's kernels")
def test_tritons_own_launches_can_be_captured(tmp_path, monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    directory, graphs = write_model(tmp_path, num_key_value_heads=1, num_hidden_layers=1), FakeGraphs()
    monkeypatch.setattr(GridExecutor, "__call__", graphs.wrap_kernel(GridExecutor.__call__))
    record_time = "specpipe_kernels.triton_ops.model.TritonModelOps.record_time"  # the interpreter has no GPU clock
    monkeypatch.setattr(record_time, graphs.wrap_kernel(ModelOps.record_time))
    monkeypatch.setattr("specpipe_kernels.triton_ops.backend.Graphs", lambda: graphs)
    requests = Request(token_ids=[1, 2], logits=CHAIN | {"min_new_tokens": 2}, seed=0, max_new_tokens=6)
    job = make_job(directory, EAGLE, "tree=dynamic", "tree.max_nodes=2", "tree.max_depth=2", "runtime.backend=triton")
    monkeypatch.setattr("specpipe.api.pipeline.Pipeline.warm_up", lambda _: None)
    assert (
        job.build_pipeline().generate(requests).token_ids
        == make_pipeline(directory, "mode=none").generate(requests).token_ids
    )
    assert graphs.replays


@pytest.mark.skipif(GPU, reason="there the graphs are real")
def test_fake_graph_rejects_host_sync_and_freed_memory(tiny):
    class SynchronizingRecall(Recall):
        def commit(self, scored, path):
            path.counts.tolist()

    held = [torch.zeros(3)]
    recording = CapturedGraph(FakeGraphs(), lambda: held[0].add_(1).sum())
    assert [float(recording()) for _ in range(3)] == [3, 6, 9]
    held[0] = None
    with pytest.raises(AssertionError, match="freed"):
        recording()
    job = create_gpu_job(tiny, DYNAMIC)
    with pytest.raises(AssertionError, match="tolist in a capture"):
        job.build_pipeline(job.build_stages(SynchronizingRecall())).generate(token_ids=[1])
