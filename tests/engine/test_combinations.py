"""With `verifier=match`, any mode, tree, batch and set of processors gives the tokens of `mode=none`."""

import random

import pytest

from specpipe import Request
from support import EOS, TUNED_NAMES, make_pipeline, random_tokens, write_model

BRANCHING = ["tree=auto", "tree=dynamic", "tree=chain", "tree=medusa", "tree=eagle tree.max_nodes=9"]
DRAFTERS = {
    "mode=recall": BRANCHING,
    "mode=token_recycling": [*BRANCHING[:3], "tree=token_recycling"],
    "mode=suffix": BRANCHING,
    "mode=prompt_lookup": BRANCHING[:3],
    "mode=ngram_mod drafter.n=1 drafter.reset_below=0.01 drafter.reset_after=30": BRANCHING[:3],
    "mode=external drafter.path={draft}": ["tree=auto drafter.weights=int8", *BRANCHING[1:]],  # else it costs too much
    "mode=lookahead": ["tree.max_nodes=20", "drafter.window=7 drafter.ngram=7 drafter.guesses=7", "drafter.ngram=2"],
    "experiment=merged +drafter@drafter.sources.m=model drafter.sources.m.path={draft}": BRANCHING,
}
CASES = [f"{drafter} {tree}" for drafter, trees in DRAFTERS.items() for tree in trees]


def boost_by_parity(logits, prompt, output):
    logits[sum(output) % 2 :: 2] += 1


PROCESSORS = [
    {"temperature": 0.5},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 0.8, "top_p": 0.5, "min_p": 0.1},
    {"repetition_penalty": 0.7, "penalize_prompt": True},
    {"presence_penalty": 0.8},
    {"frequency_penalty": -0.2},
    {"logit_bias": {EOS: 2.5, 64: 3.0, 65: 3.0}},
    {"bad_words": [[64, 64], [65, 64, 65], "c"]},
    {"min_new_tokens": 7},
    {"repetition_ngram": {"size": 3, "threshold": 4}},
    {"logprobs": 2, "processed_logprobs": True},
    {"custom": {"parity": boost_by_parity}},
    {"regex": "([a-f]{1,3}, then ){9}"},
]


def draw_requests(seed, count, new=30):
    generator, requests = random.Random(seed), []
    for _ in range(count):
        logits = {
            key: value for part in generator.sample(PROCESSORS, generator.randint(0, 4)) for key, value in part.items()
        }
        prompt = random_tokens(generator.randint(1, 8), generator.randrange(999), below=70) * generator.choice(
            [1, 3, 8]
        )
        requests.append(Request(token_ids=prompt, logits=logits, seed=generator.randrange(999), max_new_tokens=new))
    return requests


def list_outputs(results):
    return [(r.token_ids, r.text, r.finish_reason, r.logprobs, r.top_logprobs) for r in results]


@pytest.fixture(scope="module")
def baseline(tiny_with_eos):
    return make_pipeline(tiny_with_eos, "mode=none", "runtime.dtype=bfloat16")


@pytest.mark.parametrize("case", CASES)
def test_every_combination_gives_the_baseline_output(tiny_with_eos, baseline, flat_cost_curve, case):
    requests = draw_requests(case, 6) * 2
    batch = f"runtime.max_batch={random.Random(case).choice([1, 4])}"
    overrides = case.format(draft=tiny_with_eos).split() + [flat_cost_curve] * (
        "tree=auto" in case or "lookahead" in case
    )
    pipeline = make_pipeline(tiny_with_eos, *overrides, "runtime.dtype=bfloat16", batch)
    results = pipeline.generate_all(requests)
    assert list_outputs(results) == list_outputs(baseline.generate_all(requests))
    assert "error" not in [result.finish_reason for result in results]
    assert sum(result.accepted for result in results) > 0


@pytest.mark.parametrize("name", ["torch", *TUNED_NAMES])
def test_every_processor_on_every_back_end(tmp_path, name):
    directory = write_model(tmp_path, eos_token_id=EOS, num_hidden_layers=1, num_key_value_heads=1)
    on_device = {key: value for part in PROCESSORS[:-2] for key, value in part.items()}
    every = on_device | PROCESSORS[-2] | PROCESSORS[-1]
    requests = [Request(token_ids=[64, 65], logits=logits, seed=1, max_new_tokens=8) for logits in (on_device, every)]
    expected = make_pipeline(directory, "mode=none", "runtime.backend=torch", "runtime.dtype=float64").generate_all(
        requests
    )
    overrides = "mode=external", f"drafter.path={directory}", "tree=choices", "tree.choices=[[0],[1],[0,0]]"
    results = make_pipeline(directory, *overrides, f"runtime.backend={name}").generate_all(requests)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert sum(result.accepted for result in results) > 0
