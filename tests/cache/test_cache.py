"""Every cache policy gives the baseline's tokens, and reuses and evicts prefixes as documented."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specpipe import Request, UserError
from specpipe.cache import Prefix
from specpipe.drafter import Drafter
from specpipe_kernels.tensors import PAGE
from support import (
    FAMILIES,
    Oracle,
    make_job,
    make_pipeline,
    needs_triton,
    random_tokens,
    read_lines,
    tokens_of,
    write_lines,
    write_model,
)

POLICIES = ["contiguous", "paged", "window"]
ONE_FAMILY_PER_STATE_TYPE = ["llama", "mistral", "gemma2", "recurrent_gemma"]
BF16 = "runtime.dtype=bfloat16"
BRANCHING_TREE = "tree=choices", "tree.choices=[[0],[1],[1,0],[1,1],[1,1,0],[1,1,1],[1,1,1,1]]"


def create_baseline(directory, *overrides):
    return make_pipeline(directory, "mode=none", "cache=contiguous", "cache.reuse=false", *overrides)


@pytest.mark.parametrize(("name", "dtype"), [("numba", "bfloat16"), ("torch", "float64")])
@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_matches_the_baseline_under_each_policy(tiny_of, family, name, dtype):
    """The ring of `cache=window` has five pages here, and wraps during the generation."""
    runtime, prompt = (f"runtime.backend={name}", f"runtime.dtype={dtype}"), random_tokens(300)
    expected = create_baseline(tiny_of(family), *runtime).generate(token_ids=prompt, max_new_tokens=40).token_ids
    assert len(set(expected)) > 8
    for policy in POLICIES:
        oracle = Oracle(expected, mistakes={3, 4, 12, 19, 20, 31}, rank=1)
        pipeline = make_pipeline(tiny_of(family), f"cache={policy}", *BRANCHING_TREE, *runtime, drafter=oracle)
        result = pipeline.generate(token_ids=prompt, max_new_tokens=40)
        assert result.token_ids == expected
        assert result.accepted > 25


@needs_triton
@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_matches_the_baseline_on_triton(tiny_of, family):
    """The interpreter is slow, so each family runs one policy. The sequence exceeds the window."""
    policy, prompt = POLICIES[list(FAMILIES).index(family) % 3], random_tokens(5)
    expected = create_baseline(tiny_of(family)).generate(token_ids=prompt, max_new_tokens=7).token_ids
    job = make_job(
        tiny_of(family), f"cache={policy}", "runtime.backend=triton", "tree=choices", "tree.choices=[[0],[1],[1,1]]"
    )
    result = job.build_pipeline(job.build_stages(Oracle(expected, mistakes={5}, rank=1))).generate(
        token_ids=prompt, max_new_tokens=7
    )
    assert (result.token_ids, result.accepted) == (expected, 3)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", ONE_FAMILY_PER_STATE_TYPE)
@pytest.mark.slow
def test_samples_and_later_turns_hit_the_prefix_cache(tiny_of, family, policy):
    prompt, reference = random_tokens(700), create_baseline(tiny_of(family), BF16, "max_new_tokens=70")
    samples = [Request(token_ids=prompt, seed=seed, logits={"temperature": 1.0}) for seed in range(4)]
    expected = tokens_of(reference.generate_all(samples))
    assert len(set(map(tuple, expected))) == 4
    for slot_count in 1, 3:
        pipeline = make_pipeline(
            tiny_of(family), f"cache={policy}", BF16, "max_new_tokens=70", f"runtime.max_batch={slot_count}"
        )
        results = pipeline.generate_all(samples)
        assert tokens_of(results) == expected
        assert [result.cached_tokens for result in results] == [0, 699, 699, 699]
        turn = prompt + expected[3] + random_tokens(9, seed=1)
        later = pipeline.generate(token_ids=turn)
        assert (later.token_ids, later.cached_tokens) == (reference.generate(token_ids=turn).token_ids, 769)
        pipeline.forget()
        assert pipeline.generate(token_ids=turn).cached_tokens == 0


@pytest.mark.parametrize(
    ("family", "policy", "expected_cached_tokens"),
    [
        ("llama", "paged", 430),
        ("llama", "contiguous", 430),
        ("gemma2", "paged", 430),
        ("gemma2", "window", 0),  # the ring buffer has overwritten the window
        ("recurrent_gemma", "paged", 384),  # the last snapshot: one is taken after each chunk of 192
        ("recurrent_gemma", "contiguous", 0),
    ],
)
def test_a_hit_ends_where_every_layer_group_can_be_restored(tiny_of, family, policy, expected_cached_tokens):
    shared, pipeline = random_tokens(430), make_pipeline(tiny_of(family), f"cache={policy}", BF16, "max_new_tokens=20")
    first, second = ([*shared, seed, *random_tokens(400, seed)] for seed in (1, 2))
    results = [pipeline.generate(token_ids=prompt) for prompt in (first, second, first)]
    reference = create_baseline(tiny_of(family), BF16, "max_new_tokens=20")
    assert tokens_of(results) == [reference.generate(token_ids=prompt).token_ids for prompt in (first, second, first)]
    assert results[1].cached_tokens == expected_cached_tokens


def test_running_requests_share_the_pages_of_their_prefix(tiny):
    pipeline, prompt = make_pipeline(tiny, "runtime.max_batch=3", "cache.max_tokens=512"), random_tokens(140)
    streams = [pipeline.stream(token_ids=prompt, max_new_tokens=20) for _ in range(3)]
    while not streams[2].result.token_ids:
        pipeline.step()
    columns = pipeline.engine.runner.cache.groups[0].pages.table[:, :3].T.tolist()
    assert [len(set(pages)) for pages in columns] == [1, 1, 3]


@pytest.mark.parametrize(("bound", "length"), [("cache.max_tokens=640", 190), ("cache.keep_mb=0", 120)])
def test_least_recently_used_entry_is_evicted(tiny, bound, length):
    pipeline = make_pipeline(tiny, "mode=none", "max_new_tokens=1", "runtime.max_batch=2", bound)
    order = [0, 1, 2, 0, 3, 0, 1]
    hits = [pipeline.generate(token_ids=random_tokens(length, seed)).cached_tokens > 100 for seed in order]
    assert hits == [False, False, False, True, False, True, False]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", ONE_FAMILY_PER_STATE_TYPE)
@pytest.mark.slow
def test_random_arrivals_match_the_baseline(tiny_of, family, policy):
    """Prompts extend or truncate earlier sequences, arrive at random steps, and exhaust a small pool."""
    rng, pool = random.Random(0), ["cache.max_tokens=960"] * (policy == "paged")
    pipeline = make_pipeline(
        tiny_of(family), f"cache={policy}", BF16, "runtime.max_batch=4", "runtime.threads=2", "tree=dynamic", *pool
    )
    reference, texts, streams = create_baseline(tiny_of(family), BF16), [[]], []
    for seed in range(30):
        earlier = rng.choice(texts[-4:])
        prompt = earlier[: rng.choice([800, rng.randrange(800)])] + random_tokens(rng.choice([1, 5, 70, 150]), seed)
        request = Request(
            token_ids=prompt, max_new_tokens=rng.randint(1, 70), seed=seed, logits={"temperature": seed % 2}
        )
        streams.append((pipeline.stream(request), reference.generate(request).token_ids))
        texts.append(prompt + streams[-1][1])
        for _ in range(rng.choice([0, 3, 80])):
            pipeline.step()
    for stream, expected in streams:
        assert stream.wait().token_ids == expected
    assert sum(stream.result.cached_tokens > 0 for stream, _ in streams) > 3


@pytest.mark.parametrize("policy", ["paged", "window"])
def test_griffin_page_usage_is_constant_beyond_the_window(tmp_path, policy):
    directory = write_model(tmp_path, family="recurrent_gemma", attention_window_size=100, max_position_embeddings=None)
    pipeline = make_pipeline(directory, f"cache={policy}", "tree=chain", "max_new_tokens=1100")
    groups, stream, written_page_counts = pipeline.engine.runner.cache.groups, pipeline.stream(token_ids=[1, 2, 3]), []
    assert [(group.spec.layers, len(group.parts[0])) for group in groups] == [((0, 1), 2), ((2,), 1)]
    for length in 600, 1000:
        while len(stream.result.token_ids) < length:
            pipeline.step()
        written_page_counts.append([int(group.parts[0][0, :99].flatten(1).any(1).sum()) for group in groups])
    assert written_page_counts[0] == written_page_counts[1]
    assert 3 <= written_page_counts[0][1] <= 8


def test_the_window_policy_is_sized_by_the_window_and_not_by_the_context(tiny_of):
    def get_page_counts(policy, length):
        return make_job(tiny_of("gemma2"), f"cache={policy}", f"cache.max_length={length}").plan.pages

    assert (get_page_counts("window", 768), get_page_counts("window", 1024), get_page_counts("contiguous", 1024)) == (
        (10, 12),
        (10, 16),
        (16, 16),
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_max_length_above_the_context_is_clamped_with_a_warning(command, policy):
    code, out, err = command("task=describe", f"cache={policy}", "cache.max_length=9999")
    assert (code, "context: 256" in out) == (0, True)
    assert "cache.max_length=9999 is lowered to the model's context, 256" in err


def test_max_tokens_bounds_a_request_and_must_cover_max_length(tiny):
    result = make_pipeline(tiny, "cache.max_tokens=128").generate(token_ids=random_tokens(100))
    assert (len(result.token_ids), result.finish_detail) == (28, "the context is full")
    with pytest.raises(UserError, match=r"cache\.max_tokens=128 cannot hold one request of cache\.max_length=200"):
        make_pipeline(tiny, "cache.max_tokens=128", "cache.max_length=200")


@pytest.mark.parametrize("family", ["llama", "recurrent_gemma"])
def test_a_draft_model_restores_its_own_state(tiny_of, family):
    """The draft model is the target, so any error in its state causes a rejected draft."""
    settings = "mode=external", f"drafter.path={tiny_of(family)}", "tree=chain", "max_new_tokens=21", BF16
    pipeline, prompt = make_pipeline(tiny_of(family), *settings), random_tokens(300)
    decoder, rows = pipeline.stages.drafter.sources["model"].decoder, []
    forward = decoder.forward
    decoder.forward = lambda pass_rows, logit_rows: rows.append(len(pass_rows.tokens)) or forward(pass_rows, logit_rows)
    first = pipeline.generate(token_ids=prompt)
    rows.clear()
    results = [first, pipeline.generate(token_ids=prompt), pipeline.generate(token_ids=[*prompt, *first.token_ids, 7])]
    assert [(result.drafted, result.accepted) for result in results] == [(16, 16)] * 3
    assert sum(rows) < 70


def test_drafter_with_hidden_layers_disables_prefix_hits(tiny):
    class HiddenStateRecorder(Drafter):
        hidden_layers, hidden_states = (1,), []

        def prompt(self, slot, positions, output):
            self.hidden_states.append(output.hidden.clone())

    pipeline = make_pipeline(tiny, drafter=HiddenStateRecorder())
    HiddenStateRecorder.hidden_states.clear()
    for _ in range(2):
        assert pipeline.generate(token_ids=random_tokens(50), max_new_tokens=2).cached_tokens == 0
    assert HiddenStateRecorder.hidden_states[0].shape == (1, 50, 60)
    assert torch.equal(*HiddenStateRecorder.hidden_states)


@given(st.lists(st.integers(0, 1), max_size=2 * PAGE), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_count_shared_tokens(common, left, right):
    matches = [a == b for a, b in zip(left, right, strict=False)]
    assert Prefix("", False, common + left).count_shared_tokens(Prefix("", False, common + right)) == len(common) + [
        *matches,
        False,
    ].index(False)
    assert Prefix("", False, common).count_shared_tokens(Prefix("", True, common)) == 0


def test_command_prefills_a_prompt_once_for_all_samples(command):
    write_lines("p.jsonl", [{"turns": ["Tell me about the sea.", "More."]}])
    assert command("prompts=p.jsonl", "n=3", "logits=sample", "output_dir=out")[0] == 0
    results = sorted(read_lines("out/results.jsonl"), key=lambda result: (result["turn"], result["sample"]))
    prompt_length = results[0]["prompt_tokens"] - 1
    assert [result["cached_tokens"] for result in results[:3]] == [0, prompt_length, prompt_length]
    assert all(result["cached_tokens"] > prompt_length for result in results[3:])
