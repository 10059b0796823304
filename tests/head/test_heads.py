"""Heads in the published formats, against reference passes in torch. The tests write every checkpoint."""

import pickle
from functools import cache
from pathlib import Path

import pytest
import torch

from heads import LAYER_COUNT, LAYOUTS, Target, get_draft_head, record_candidates, write_head
from specpipe import Request, UserError
from specpipe.api.pipeline import Pipeline
from specpipe.drafter import NoDrafter
from specpipe.head import catalog
from specpipe.head.redrafter import ReDrafter
from specpipe.head.table import HEAD_CLASSES
from support import make_job, make_pipeline, needs_triton, random_tokens, require_hub, tokens_of, write_model

ONE_CASE_PER_KIND = ["medusa-heads_only", "redrafter-rnn", "eagle-first", "eagle-third", "dflash-original"]
TREE = "tree=choices", "tree.choices=[[0],[1],[0,0],[1,0],[1,1],[1,1,0]]"
BF16 = "runtime.dtype=bfloat16"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(
        write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYER_COUNT, max_position_embeddings=512)
    )


def create_biasing_processor(records):
    """A processor that makes the target accept some of a random head's drafts, at several depths and ranks."""

    def bias_candidates(logits, prompt, output):
        text = (*prompt, *output)
        for committed, path, tokens, _ in records[-60:]:
            if committed + path == text and sum(text) % 5:
                logits[tokens[int(sum(text) % 3 > 0)]] += 100

    return {"custom": {"bias_candidates": bias_candidates}}


def assert_candidates_match(records, target, reference, tolerance=2e-4):
    states = cache(lambda text: target.compute_hidden_states(list(text[:-1])))
    for text, path, tokens, probs in records:
        expected = reference(states(text), list(text), list(path))
        torch.testing.assert_close(probs.double(), expected[tokens], atol=tolerance, rtol=0)
        assert probs[0] > expected.max() - tolerance


@pytest.mark.parametrize(
    ("name", "case"), [*(("numba", case) for case in LAYOUTS), *(("torch", case) for case in ONE_CASE_PER_KIND)]
)
@pytest.mark.slow
def test_candidates_match_the_reference_in_every_round(target, tmp_path, name, case):
    head, reference = write_head(tmp_path, target, case)
    settings = f"runtime.backend={name}", "drafter.weights=native", "runtime.max_batch=3", "max_new_tokens=16"
    pipeline = make_pipeline(target.directory, *head, *TREE, *settings)
    records = record_candidates(pipeline)
    prompts = [Request(token_ids=random_tokens(length, length)) for length in (1, 58)]
    results = pipeline.generate_all(prompts, logits=create_biasing_processor(records))
    assert sum(sum(result.accepted_by_depth[1:]) for result in results) > 2
    assert_candidates_match(records, target, reference)


@needs_triton
@pytest.mark.parametrize(
    "case", ["medusa-heads_only", "redrafter-rnn", "eagle-first", "eagle-speculators", "dflash-original"]
)
def test_candidates_match_the_reference_on_triton(target, tmp_path, case):
    """The target runs on Triton too, so only one round is checked."""
    head, reference = write_head(tmp_path, target, case)
    job = make_job(
        target.directory, *head, "tree=chain", "tree.max_depth=2", "runtime.backend=triton", "drafter.weights=native"
    )
    pipeline = Pipeline(job.model, job.stages, job.options, 0, job.plan)
    records, stream = record_candidates(pipeline), pipeline.stream(token_ids=[5, 6], max_new_tokens=9)
    pipeline.step()
    pipeline.stages.tree.build_draft()
    assert (len(records), len(stream.result.token_ids)) == (2, 1)
    assert_candidates_match(records, target, reference)


def test_fixed_tree_keeps_a_head_within_the_context_in_a_mixed_batch(target, tmp_path):
    """The reference ops check their indexes."""
    head, _ = write_head(tmp_path, target, "eagle-third")
    settings = "runtime.backend=torch", "runtime.dtype=float64", "runtime.max_batch=2", "cache.max_length=64"
    greedy_requests = [Request(token_ids=random_tokens(length), max_new_tokens=12) for length in (58, 3)]
    speculative, baseline = (
        make_pipeline(target.directory, *overrides, *settings).generate_all(greedy_requests)
        for overrides in ([*head, "tree=chain", "tree.max_depth=6"], ["mode=none"])
    )
    assert tokens_of(speculative) == tokens_of(baseline)


@pytest.mark.parametrize("case", ONE_CASE_PER_KIND)
def test_int8_candidates_are_close_to_the_reference(target, tmp_path, case):
    head, reference = write_head(tmp_path, target, case)
    pipeline = make_pipeline(target.directory, *head, *TREE)
    records = record_candidates(pipeline)
    pipeline.generate(token_ids=random_tokens(9), max_new_tokens=6)
    assert_candidates_match(records, target, reference, tolerance=0.06)
    with pytest.raises(AssertionError):
        assert_candidates_match(records, target, reference, tolerance=1e-5)


@pytest.mark.parametrize("case", ["eagle-third", "dflash-speculators"])
def test_backlog_is_flushed_after_a_long_prompt_and_skipped_rounds(target, tmp_path, case):
    head, reference = write_head(tmp_path, target, case)
    pipeline = make_pipeline(target.directory, *head, "tree=dynamic", "tree.max_nodes=2", "drafter.weights=native")
    records, batch = record_candidates(pipeline), pipeline.engine.runner.batch
    pipeline.stages.tree._should_expand = lambda level, depth: batch.count_generated_tokens(0) in (1, 60, 200)
    pipeline.generate(token_ids=random_tokens(230), max_new_tokens=204)
    assert {len(text) for text, *_ in records} == {231, 290, 430}
    assert_candidates_match(records, target, reference)


@pytest.mark.parametrize("case", ["eagle-third", "dflash-original"])
def test_backlog_larger_than_the_buffers_is_split_into_passes(target, tmp_path, case):
    head, reference = write_head(tmp_path, target, case)
    settings = "tree=dynamic", "tree.max_nodes=2", "drafter.weights=native", "runtime.max_batch=5"
    pipeline = make_pipeline(target.directory, *head, *settings)
    records, batch = record_candidates(pipeline), pipeline.engine.runner.batch
    assert get_draft_head(pipeline).max_rows < 2 * 50
    pipeline.stages.tree._should_expand = lambda level, depth: batch.count_generated_tokens(0) in (50, 130)
    pipeline.generate_all(Request(token_ids=random_tokens(3 + n, n), max_new_tokens=135) for n in range(5))
    assert len({text for text, *_ in records}) == 2 * 5
    assert_candidates_match(records, target, reference)


def test_new_head_kind_needs_only_a_class_and_a_table_row(target, tmp_path, monkeypatch):
    class Variant(ReDrafter):
        kinds = ("variant",)

        @classmethod
        def matches_checkpoint(cls, config, tensors):
            return "variant" in config

        @classmethod
        def parse_checkpoint(cls, config, tensors, target):
            return super().parse_checkpoint(config, tensors, target) | {"kind": "variant"}

    monkeypatch.setitem(HEAD_CLASSES, "variant", Variant)
    (_, path), reference = write_head(tmp_path, target, "redrafter-rnn", lambda config, _: config.update(variant=True))
    pipeline = make_pipeline(target.directory, "mode=auto", path, "tree=chain", "drafter.weights=native")
    records = record_candidates(pipeline)
    pipeline.generate(token_ids=random_tokens(9), max_new_tokens=6)
    assert (type(get_draft_head(pipeline)), pipeline.stages.drafter.name) == (Variant, "variant+recall")
    assert records
    assert_candidates_match(records, target, reference)


@pytest.mark.parametrize("policy", ["paged", "contiguous", "window"])
@pytest.mark.parametrize("case", ["medusa-heads_only", "eagle-third", "dflash-speculators"])
def test_prefix_cache_hit_gives_the_candidates_of_a_cold_run(target, tmp_path, case, policy):
    head, _ = write_head(tmp_path, target, case)
    pipeline = make_pipeline(target.directory, *head, *TREE, f"cache={policy}", BF16, "max_new_tokens=6")
    records, cached_prompt = record_candidates(pipeline), random_tokens(150)

    def run_request(prompt):
        records.clear()
        cached = pipeline.generate(token_ids=prompt).cached_tokens
        return cached, [(text, path, tokens.tolist(), probs.tolist()) for text, path, tokens, probs in records]

    for prompt, min_cached in (
        (cached_prompt, 149),
        ([*cached_prompt[:140], 1, 2, 3], 139),
        ([9, *cached_prompt[1:]], 0),
    ):
        pipeline.forget()
        cold = run_request(prompt)[1]
        pipeline.forget()
        run_request(cached_prompt)
        cached, warm = run_request(prompt)
        assert (min_cached <= cached <= min_cached + 1, warm) == (True, cold)


@pytest.mark.parametrize("case", ["redrafter-rnn", "eagle-first", "dflash-original"])
def test_candidates_match_the_reference_after_preemption(target, tmp_path, case):
    head, reference = write_head(tmp_path, target, case)
    settings = "runtime.max_batch=2", "cache.max_tokens=192", "drafter.weights=native", "tree=chain", "tree.max_depth=2"
    pipeline = make_pipeline(target.directory, *head, *settings, "max_new_tokens=16")
    records = record_candidates(pipeline)
    results = pipeline.generate_all(Request(token_ids=random_tokens(55, seed)) for seed in range(2))
    assert results[1].preemptions == 1
    assert_candidates_match(records, target, reference)


@pytest.mark.parametrize("case", ONE_CASE_PER_KIND)
@pytest.mark.slow
def test_output_matches_the_baseline_with_every_tree_and_verifier(target, tmp_path, case):
    head, _ = write_head(tmp_path, target, case)
    small_vocabulary = {"logit_bias": dict.fromkeys(range(256), -100.0) | dict.fromkeys(range(40), 0.0)}
    greedy_requests = [
        Request(token_ids=random_tokens(3 + n, n), seed=n, logits=small_vocabulary | {"repetition_penalty": 1.2})
        for n in range(3)
    ]
    sampled_requests = [
        request.model_copy(update={"logits": {"temperature": 0.8, "top_p": 0.9}}) for request in greedy_requests
    ]
    baseline = make_pipeline(target.directory, "mode=none", BF16, "max_new_tokens=25")
    for overrides, requests in [
        (["tree=auto"], greedy_requests + sampled_requests),
        (["tree=beam", "runtime.max_batch=4"], greedy_requests + sampled_requests),
        (
            ["mode=auto", "tree=dynamic", "tree.top_k=30", "runtime.max_batch=2", "drafter.memory=request"],
            greedy_requests + sampled_requests,
        ),
        (["tree=medusa", "tree.max_depth=3", "verifier=traversal"], greedy_requests),
        (["tree=chain", "verifier=block"], greedy_requests),
    ]:
        pipeline = make_pipeline(
            target.directory, *head["mode=auto" in overrides :], *overrides, BF16, "max_new_tokens=25"
        )
        assert tokens_of(pipeline.generate_all(requests)) == tokens_of(baseline.generate_all(requests))


def test_heads_merge_with_other_drafters(target, tmp_path):
    write_head(tmp_path / "a", target, "eagle-third")
    write_head(tmp_path / "b", target, "medusa-original")
    sources = {"a": "eagle", "b": "medusa", "c": "suffix"}
    overrides = [f"+drafter@drafter.sources.{name}={option}" for name, option in sources.items()]
    overrides += [f"drafter.sources.{name}.path={tmp_path / name}" for name in "ab"]
    pipeline = make_pipeline(target.directory, "drafter=merged", *overrides, "tree=dynamic", "max_new_tokens=30")
    baseline = make_pipeline(target.directory, "mode=none", "max_new_tokens=30").generate(token_ids=[1, 2])
    results = [pipeline.generate(token_ids=[1, 2]) for _ in range(2)]
    assert tokens_of(results) == [baseline.token_ids] * 2
    assert results[1].rounds < 15


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("eagle-first", lambda c, t: t.pop("fc.bias"), "is missing the tensor fc.bias"),
        ("eagle-first", lambda c, t: t.update({"norm.weight": torch.ones(60)}), "unexpected tensor: norm.weight"),
        ("eagle-first", lambda c, t: c.update(hidden_size=64), "another target: its hidden_size is 64"),
        (
            "eagle-third",
            lambda c, t: t.pop("midlayer.hidden_norm.weight"),
            "is missing the tensor midlayer.hidden_norm",
        ),
        ("eagle-third", lambda c, t: t.pop("d2t"), "is missing the tensor d2t"),
        ("eagle-third", lambda c, t: t["d2t"].add_(200), "d2t must map to 100 distinct token ids"),
        ("eagle-third", lambda c, t: t["t2d"].logical_not_(), "t2d and d2t select different token ids"),
        (
            "eagle-third",
            lambda c, t: c.update(head_dim=10),
            r"q_proj.weight has shape \[48, 120\], expected \[40, 120\]",
        ),
        ("eagle-third", lambda c, t: c.update(vocab_size=300), "another target: its vocab_size is 300"),
        ("eagle-third", lambda c, t: c.update(eagle_aux_hidden_state_layer_ids=[2, 16, 29]), "reads layer 29"),
        ("eagle-third", lambda c, t: c.update(model_type="gemma2"), "model_type=gemma2"),
        ("medusa-original", lambda c, t: t.pop("1.2.weight"), "is missing the tensor 1.2.weight"),
        (
            "medusa-with_its_target",
            lambda c, t: t["model.norm.weight"].add_(1),
            "require the model in the same checkpoint",
        ),
        ("medusa-original", lambda c, t: t.clear(), "match none of the head kinds medusa, redrafter"),
        ("redrafter-rnn", lambda c, t: c.update(rnn=False), "unexpected tensor: rnn_u.bias"),
        ("redrafter-rnn", lambda c, t: c.pop("exit_dim"), "lacks the key 'exit_dim'"),
        ("dflash-original", lambda c, t: c.update(num_target_layers=36), "another target: its num_target_layers"),
        (
            "dflash-original",
            lambda c, t: c["dflash_config"].update(mask_token_id=999),
            "token ids outside the target's",
        ),
        ("dflash-original", lambda c, t: c["dflash_config"].update(selector_rank=8), "dflash_config.selector_rank"),
        ("dflash-speculators", lambda c, t: c.update(sliding_window_non_causal=True), "non-causal sliding-window"),
    ],
)
def test_invalid_head_error_names_the_key_or_tensor(target, tmp_path, case, change, message):
    head, _ = write_head(tmp_path, target, case, change)
    with pytest.raises(UserError, match=message):
        make_pipeline(target.directory, *head, "tree=chain")


def test_wrong_mode_excess_depth_and_missing_head_are_rejected(target, tmp_path):
    _, path = write_head(tmp_path, target, "medusa-original")[0]
    for overrides, message in [
        (["mode=eagle", path], "is a head for mode=medusa, not for mode=eagle"),
        (["mode=medusa", path, "tree=medusa"], r"tree.choices: \[0, 0, 0, 0\] is too deep; set tree.max_depth=3"),
        (["mode=dflash"], "no dflash head is known .* task=train mode=dflash"),
    ]:
        with pytest.raises(UserError, match=message):
            _ = make_job(target.directory, *overrides).target


def test_pickle_with_code_is_rejected(target, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    head, _ = write_head(tmp_path, target, "eagle-first")
    for write in torch.save, lambda content, path: path.write_bytes(pickle.dumps(content)):
        write({"fc.weight": Payload()}, tmp_path / "pytorch_model.bin")
        with pytest.raises(UserError, match="contains objects other than tensors"):
            make_pipeline(target.directory, *head)
    assert not (tmp_path / "ran").exists()


def test_auto_uses_the_preset_or_falls_back_to_recall(target, tmp_path, monkeypatch, command):
    write_head(tmp_path / "head", target, "eagle-third")
    for path, mode, warning in (tmp_path / "head", "eagle+recall", ""), (tmp_path, "recall", "recall only"):
        monkeypatch.setitem(catalog.PRESETS, target.directory.name, {"eagle": str(path)})
        code, out, err = command("task=describe", f"model.path={target.directory}")
        assert (code, f"\nmode: {mode}\n" in out, warning in err) == (0, True, True)


@pytest.mark.parametrize(("size", "method"), [*((360, method) for method in HEAD_CLASSES), (135, "eagle")])
@pytest.mark.slow
def test_shipped_head_is_found_and_its_drafts_are_accepted(size, method):
    name, prompt = require_hub(f"HuggingFaceTB/SmolLM2-{size}M-Instruct"), "Why do leaves change colour in autumn?"
    job = make_job(name, f"mode={method}", "tree=dynamic", "tree.max_nodes=5", "max_new_tokens=32")
    result, baseline = (
        job.build_pipeline(job.build_stages(drafter)).generate(prompt) for drafter in (None, NoDrafter())
    )
    assert result.token_ids == baseline.token_ids
    assert result.accepted >= 6
