"""The verifiers' exact output distributions, from enumerating every draft and every random decision."""

import itertools
import json
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from specpipe import Request
from specpipe.verifier import Block, Rejection, Traversal, Typical
from support import make_pipeline, random_tokens, write_model

VOCABULARY_SIZE, LENGTH = 3, 3
CHAIN, TREE = [-1, 0, 1], [-1, 0, 0, 1, 1]  # parents


def make_distribution(seed, has_zeros=False):
    def get_probs(path):
        weights = np.random.default_rng([seed, *(token + 1 for token in path)]).random(VOCABULARY_SIZE) ** 2 + 0.02
        weights[(sum(path) + seed) % VOCABULARY_SIZE] *= not has_zeros
        return weights / weights.sum()

    return get_probs


def enumerate_drafts(parents, draft, sampled):
    """Return (probability, paths, proposals) of every draft; siblings are sampled without replacement."""
    drafts = [(1.0, [()], [None])]
    for parent in parents[1:]:
        extended = []
        for probability, paths, proposals in drafts:
            proposal = draft(paths[parent]).copy()
            proposal[[paths[sibling][-1] for sibling in range(len(paths)) if parents[sibling] == parent]] = 0
            proposal = proposal / proposal.sum() if sampled else np.eye(VOCABULARY_SIZE)[proposal.argmax()]
            extended += [
                (probability * proposal[t], [*paths, (*paths[parent], t)], [*proposals, proposal])
                for t in np.flatnonzero(proposal)
            ]
        drafts = extended
    return drafts


class ScriptExhausted(Exception):
    pass


class ScriptedWalk:
    def __init__(self, parents, paths, proposals, target, script):
        self.parents, self.paths, self.tokens = parents, paths, [path[-1] if path else None for path in paths]
        self.draft_probs, self.script = proposals.__getitem__, iter(script)
        self.target_probs = lambda node: target(paths[node])

    def children(self, node):
        return [child for child, parent in enumerate(self.parents) if parent == node]

    def draw(self, weights):
        if (choice := next(self.script, None)) is None:
            raise ScriptExhausted(np.array(weights) / sum(weights))
        return choice

    def flip(self, probability):
        return bool(self.draw([1 - min(probability, 1), min(probability, 1)]))


def compute_output_distribution(verifier, parents, target, draft, sampled):
    emitted = defaultdict(float)
    for draft_probability, paths, proposals in enumerate_drafts(parents, draft, sampled):
        scripts = [((), draft_probability)]
        while scripts:
            script, probability = scripts.pop()
            try:
                node, token = verifier.walk(ScriptedWalk(parents, paths, proposals, target, script))
                emitted[(*paths[node], token)] += probability
            except ScriptExhausted as exhausted:
                scripts += [((*script, i), probability * p) for i, p in enumerate(exhausted.args[0]) if p > 0]
    return emitted


def compute_total_variation(emitted, target):
    """Return the total variation distance, after the target has extended each output to LENGTH tokens."""

    def compute_probability(tokens, start):
        return np.prod([target(tokens[:end])[tokens[end]] for end in range(start, LENGTH)])

    return sum(
        abs(
            compute_probability(tokens, 0)
            - sum(emitted.get(tokens[:end], 0) * compute_probability(tokens, end) for end in range(1, LENGTH + 1))
        )
        / 2
        for tokens in itertools.product(range(VOCABULARY_SIZE), repeat=LENGTH)
    )


def compute_mean_accepted(emitted):
    return sum((len(text) - 1) * probability for text, probability in emitted.items())


@pytest.mark.parametrize("sampled", [True, False])
@pytest.mark.parametrize(
    "draft",
    [make_distribution(1), make_distribution(2, has_zeros=True), make_distribution(0)],
    ids=["other", "top_k", "same"],
)
@pytest.mark.parametrize(
    "target", [make_distribution(0), make_distribution(3, has_zeros=True)], ids=["full", "filtered"]
)
@pytest.mark.parametrize(
    ("verifier", "parents"),
    [(Rejection, CHAIN), (Rejection, TREE), (Block, CHAIN), (Traversal, CHAIN), (Traversal, TREE)],
)
def test_lossless_verifiers_match_target_distribution(verifier, parents, target, draft, sampled):
    assert (
        compute_total_variation(compute_output_distribution(verifier(), parents, target, draft, sampled), target)
        < 1e-12
    )


def test_typical_deviates_from_target_distribution():
    assert (
        compute_total_variation(
            compute_output_distribution(Typical(), TREE, make_distribution(0), make_distribution(1), False),
            make_distribution(0),
        )
        > 0.1
    )


def test_mean_accepted_length_matches_published_values():
    target, draft = (lambda path: np.array([1, 2, 0]) / 3), (lambda path: np.array([2, 1, 0]) / 3)
    means = [
        compute_mean_accepted(compute_output_distribution(verifier(), CHAIN, target, draft, True))
        for verifier in (Rejection, Block, Traversal)
    ]
    assert means == pytest.approx([10 / 9, 11 / 9, 11 / 9])


def test_typical_accepts_longest_path_then_emits_argmax():
    table = {(): [0.6, 0.35, 0.05], (0,): [0.05, 0.9, 0.05], (1,): [0.3, 0.3, 0.4], (1, 0): [0.2, 0.7, 0.1]}
    parents, paths = [-1, 0, 0, 0, 1, 2], [(), (0,), (1,), (2,), (0, 0), (1, 0)]
    assert Typical().walk(ScriptedWalk(parents, paths, [], lambda path: np.array(table[path]), ())) == (5, 1)


@pytest.fixture(scope="module")
def model_pair(tmp_path_factory):
    sizes = {"vocab_size": 4, "initializer_range": 0.1, "num_hidden_layers": 1}
    return [write_model(tmp_path_factory.mktemp("model"), seed=seed, **sizes) for seed in (0, 1)]


def compute_chi_square_z_score(directory, results, prompt, temperature):
    """Return the standardized chi-square statistic over three-token continuations."""
    reference, observed_counts = (
        AutoModelForCausalLM.from_pretrained(directory),
        Counter(tuple(r.token_ids[:3]) for r in results),
    )
    paths = list(itertools.product(range(4), repeat=3))
    logits = reference(torch.tensor([[*prompt, *path] for path in paths])).logits[:, len(prompt) - 1 : -1].detach()
    means = len(results) * (logits / temperature).softmax(2).gather(2, torch.tensor(paths)[..., None]).prod(1)[:, 0]
    total = sum((observed_counts[path] - mean) ** 2 / mean for path, mean in zip(paths, means.tolist(), strict=True))
    return (total - 63) / (2 * 63) ** 0.5


@pytest.mark.parametrize(
    ("overrides", "lossless"),
    [
        ("verifier=rejection tree=choices tree.choices=[[0],[2],[0,0],[0,1],[2,0]]", True),
        ("verifier=traversal tree=choices tree.choices=[[0],[2],[0,0],[0,1],[2,0]]", True),
        ("verifier=traversal tree=dynamic tree.max_nodes=4", True),
        ("verifier=block tree=chain", True),
        ("verifier=typical tree=chain", False),
    ],
)
@pytest.mark.slow
def test_pipeline_samples_from_target_distribution(model_pair, overrides, lossless):
    settings = "logits.temperature=1.3", "max_new_tokens=4", "runtime.max_batch=32"
    pipeline = make_pipeline(
        model_pair[0], "mode=external", f"drafter.path={model_pair[1]}", *settings, *overrides.split()
    )
    results = pipeline.generate_all(Request(token_ids=[1, 2], seed=seed) for seed in range(1500))
    assert (compute_chi_square_z_score(model_pair[0], results, [1, 2], 1.3) < 4) == lossless
    assert {result.lossy for result in results} == {not lossless}
    assert sum(result.accepted for result in results) > 1000


@pytest.mark.parametrize("verifier", ["rejection", "block"])
@pytest.mark.slow
def test_supplied_draft_with_logits_preserves_distribution(model_pair, verifier):
    logits, generator = torch.tensor([[2.0, 0, 1, -1]] * 3), torch.Generator().manual_seed(0)
    overrides = "drafter.path=null", "tree=chain", "tree.max_nodes=2", "logits=sample", "max_new_tokens=4"
    pipeline = make_pipeline(model_pair[0], "mode=external", f"verifier={verifier}", "runtime.max_batch=32", *overrides)
    draws = [torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0].tolist() for _ in range(1500)]
    results = pipeline.generate_all(
        Request(token_ids=[1, 2], seed=seed, draft_token_ids=draw, draft_logits=logits)
        for seed, draw in enumerate(draws)
    )
    assert compute_chi_square_z_score(model_pair[0], results, [1, 2], 1.0) < 4


@pytest.mark.parametrize("verifier", ["rejection", "block", "traversal"])
def test_draft_with_target_logits_is_fully_accepted(tiny, verifier):
    prompt, baseline = random_tokens(5), make_pipeline(tiny, "mode=none", "logits=sample")
    draft = baseline.generate(token_ids=prompt, seed=1, max_new_tokens=6).token_ids
    logits = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([prompt + draft])).logits[0, 4:-1]
    overrides = "drafter.path=null", "tree=chain", "tree.max_nodes=8", f"verifier={verifier}", "logits=sample"
    result = make_pipeline(tiny, "mode=external", *overrides).generate(
        token_ids=prompt, draft_token_ids=draft, draft_logits=logits.tolist(), max_new_tokens=7, seed=2
    )
    assert (result.token_ids[:6], result.rounds, result.accepted) == (draft, 1, 6)


@pytest.mark.parametrize("verifier", ["rejection", "block", "traversal"])
@pytest.mark.parametrize("logits", ["logits.temperature=0", "logits.temperature=1e-9", "logits.top_k=5"])
def test_target_as_its_own_drafter_is_always_accepted(tiny, verifier, logits):
    overrides = "mode=external", f"drafter.path={tiny}", "tree=chain", f"verifier={verifier}", "logits=sample", logits
    first, second = (make_pipeline(tiny, *overrides, "seed=1").generate("Hi", max_new_tokens=31) for _ in range(2))
    assert (first.rounds, first.accepted, first.token_ids) == (6, 24, second.token_ids)
    if "temperature" in logits:
        assert first.token_ids == make_pipeline(tiny, "mode=none").generate("Hi", max_new_tokens=31).token_ids


def test_lossy_run_is_labelled_in_log_results_and_metrics(command):
    _, _, err = command("prompt=a", "verifier=typical", "logits=sample", "output_dir=out")
    assert "LOSSY" in err
    with open("out/results.jsonl") as results, open("out/metrics.json") as metrics:
        assert json.load(results)["lossy"] is json.load(metrics)["lossy"] is True
