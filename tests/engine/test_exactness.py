"""Speculation gives the tokens of autoregressive decoding, and autoregressive decoding those of transformers."""

import itertools
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specpipe import Request
from specpipe.model.decoder import Decoder
from support import (
    GPU,
    ROOT,
    TUNED,
    Oracle,
    make_decoder,
    make_job,
    make_pipeline,
    needs_gpu,
    random_tokens,
    require_hub,
    run_prompt,
    tokens_of,
    write_model,
    write_untrained_heads,
)

SAMPLED = {"temperature": 0.4, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
TREES = ["tree=auto", "tree=dynamic", "tree=chain", "tree=medusa", "tree=eagle"]


def create_requests(length=55, new=40):
    """Each prompt comes twice, so that recall has something to offer."""
    settings = enumerate([{}, SAMPLED, {"temperature": 1.0}])
    return 2 * [
        Request(token_ids=random_tokens(length + i, seed=i), logits=logits, seed=i, max_new_tokens=new - i)
        for i, logits in settings
    ]


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(("name", "dtype"), [("torch", "float64"), *TUNED[:3]])
@pytest.mark.slow
def test_recall_gives_the_baseline_tokens(tiny, flat_cost_curve, name, dtype, tree):
    overrides = f"runtime.backend={name}", f"runtime.dtype={dtype}"
    baseline = make_pipeline(tiny, "mode=none", *overrides).generate_all(create_requests())
    results = make_pipeline(
        tiny, "mode=recall", tree, *[flat_cost_curve] * (tree == "tree=auto"), *overrides
    ).generate_all(create_requests())
    assert tokens_of(results) == tokens_of(baseline)
    assert all(result.rounds == len(result.token_ids) - 1 for result in baseline)
    assert results[3].accepted > 20


@pytest.mark.parametrize(("name", "dtype"), TUNED[3:] if GPU else TUNED[4:])
def test_a_whole_generation_on_triton(tmp_path, name, dtype):
    tiny, requests = write_model(tmp_path, num_key_value_heads=1), create_requests(length=4, new=8)
    overrides = f"runtime.backend={name}", f"runtime.dtype={dtype}", "runtime.max_batch=2"
    baseline = make_pipeline(tiny, "mode=none", *overrides).generate_all(requests[:2])
    results = make_pipeline(tiny, "tree=dynamic", "tree.max_nodes=5", *overrides).generate_all(requests[:2] * 2)
    assert tokens_of(results) == 2 * tokens_of(baseline)
    assert results[2].accepted > 2
    if dtype == "float32":
        reference = make_pipeline(tiny, "mode=none", "runtime.backend=torch", "runtime.dtype=float64")
        assert tokens_of(baseline) == tokens_of(reference.generate_all(requests[:2]))


@needs_gpu
@pytest.mark.parametrize("mode", sorted(path.stem for path in (ROOT / "conf/mode").glob("*.yaml")))
def test_every_mode_gives_the_baseline_tokens_on_triton_in_bfloat16(tmp_path, mode):
    """The sizes are a real model's, so that sums and contexts are split."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128, "num_attention_heads": 8}
    directory = write_model(tmp_path, **sizes, initializer_range=0.03, max_position_embeddings=4096)
    drafter = [f"drafter.path={directory}"] * (mode == "external") + [f"drafter.path=random:{mode}"] * (
        mode in ("medusa", "eagle")
    )
    if mode in ("redrafter", "dflash"):
        drafter = [f"drafter.path={write_untrained_heads(directory) / mode}.safetensors"]
    requests, on_gpu = create_requests(length=2030), ("runtime.backend=triton", "runtime.dtype=bfloat16")
    baseline = make_pipeline(directory, "mode=none", *on_gpu).generate_all(requests)
    for batch_size in 1, 2:
        drafting = make_pipeline(directory, f"mode={mode}", *drafter, *on_gpu, f"runtime.max_batch={batch_size}")
        assert tokens_of(drafting.generate_all(requests)) == tokens_of(baseline)


@pytest.mark.parametrize("tree", TREES[:4])
@pytest.mark.parametrize("memory", ["run", "request"])
def test_a_request_is_the_same_alone_and_in_any_batch(tiny, tree, memory):
    requests = create_requests() + create_requests(length=200, new=20)
    alone = make_pipeline(tiny, "mode=none", "runtime.dtype=bfloat16", "runtime.threads=1").generate_all(requests)
    overrides = (
        "runtime.dtype=bfloat16",
        "runtime.max_batch=5",
        "runtime.threads=2",
        f"drafter.memory={memory}",
        "drafter.prompt_rows=300",
    )
    batched = make_pipeline(tiny, tree, *overrides)
    assert tokens_of(batched.generate_all(requests)) == tokens_of(alone)
    assert tokens_of(batched.generate_all(requests[::-1])) == tokens_of(alone[::-1])


def test_greedy_tokens_match_transformers(tiny):
    prompt = random_tokens(30)
    expected = AutoModelForCausalLM.from_pretrained(tiny).generate(torch.tensor([prompt]), max_new_tokens=60)
    assert make_pipeline(tiny).generate(token_ids=prompt, max_new_tokens=60).token_ids == expected[0, 30:].tolist()


@pytest.mark.slow
def test_sampled_continuations_follow_the_filtered_distribution(tmp_path):
    directory, prompt, count = write_model(tmp_path, vocab_size=6, initializer_range=0.1), [1, 2, 3], 2500
    reference, expected = AutoModelForCausalLM.from_pretrained(directory), {}
    for path in itertools.product(range(6), repeat=3):
        logits = reference(torch.tensor([[*prompt, *path]])).logits[0, 2:5].detach() / 0.8
        for warper in TopKLogitsWarper(5), TopPLogitsWarper(0.9), MinPLogitsWarper(0.15):
            logits = warper(None, logits)
        expected[path] = count * logits.softmax(1)[range(3), path].prod().item()
    pipeline = make_pipeline(directory, "tree=dynamic", "tree.max_nodes=4", "max_new_tokens=3", "runtime.max_batch=16")

    def chi_square(temperature):
        logits = {"temperature": temperature, "top_k": 5, "top_p": 0.9, "min_p": 0.15}
        results = pipeline.generate_all(Request(token_ids=prompt, seed=seed, logits=logits) for seed in range(count))
        assert sum(result.accepted for result in results) > count / 2
        seen = Counter(tuple(result.token_ids) for result in results)
        return sum((seen[path] - mean) ** 2 / max(mean, 0.01) for path, mean in expected.items())

    cells = sum(mean > 0 for mean in expected.values())
    assert cells > 20
    assert chi_square(0.8) < cells + 4 * (2 * cells) ** 0.5 < chi_square(0.6)


def test_the_tree_is_followed_through_lower_ranks(tiny):
    prompt = random_tokens(10)
    baseline = make_pipeline(tiny, "mode=none").generate(token_ids=prompt, max_new_tokens=31).token_ids
    pipeline = make_pipeline(
        tiny, "tree=choices", "tree.choices=[[0],[2],[0,0],[2,0],[2,2]]", drafter=Oracle(baseline, rank=2)
    )
    result = pipeline.generate(token_ids=prompt, max_new_tokens=31)
    assert (result.token_ids, result.rounds, result.drafted, result.accepted) == (baseline, 10, 50, 20)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.slow
def test_a_real_model_matches_transformers_in_float32(name):
    name = require_hub(name)
    job = make_job(
        name, "runtime.dtype=float32", "tree=dynamic", "tree.max_nodes=5", "max_new_tokens=24", "cache=window"
    )
    generation = job.build_pipeline().stream("Count from one to five, twice.")
    result, reference = generation.wait(), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = reference.generate(torch.tensor([generation.request.prompt]), max_new_tokens=24, do_sample=False)
    assert generation.request.prompt + result.token_ids == expected[0].tolist()
    assert result.text == job.target.tokenizer.decode(result.token_ids)
    decoder = Decoder(job.model, job.plan.allocate_cache(job.model.backend), 128)
    logits = decoder.forward(decoder.build_prefill_rows(0, 0, expected[0].int())).logits
    torch.testing.assert_close(logits, reference(expected).logits[0].detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_int8_weights_stay_near_the_model_and_speculation_stays_exact(tiny_of, family):
    directory, tokens = tiny_of(family), random_tokens(40)
    native, int8 = (
        run_prompt(make_decoder(directory, f"runtime.weights={name}"), tokens)[0] for name in ("native", "int8")
    )
    assert 1e-4 < (int8 - native).std() / native.std() < 0.1
    baseline = make_pipeline(directory, "mode=none", "runtime.weights=int8").generate_all(create_requests())
    results = make_pipeline(directory, "tree=dynamic", "runtime.weights=int8", "runtime.max_batch=2").generate_all(
        create_requests()
    )
    assert tokens_of(results) == tokens_of(baseline)
    assert results[3].accepted > 20
