"""`task=tune`: the probe, the fit, and the file that it writes."""

import json
import random
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest

from specpipe.task import tune
from specpipe.tree.cost import CostCurve
from specpipe.tree.fitting import LEVEL_OVERHEAD_SECONDS, fit_tree
from specpipe.tree.probe import AcceptanceStats, Probe, get_request_key
from support import Oracle, make_job, make_pipeline, read_lines, write_lines

FLAT_COST_CURVE = '{"rows": [1, 8, 32], "seconds": [0.05, 0.05, 0.2]}'
REPETITIVE_OVERRIDES = "logits.logit_bias={64:5,65:5,66:5}", "max_new_tokens=60"


def test_probe_records_ranks_of_scripted_drafter(tiny):
    generation = make_pipeline(tiny, "mode=none").stream("Hi", max_new_tokens=12, seed=0)
    output = generation.wait().token_ids
    probe, job = Probe({get_request_key(generation.request): output}, [(2,)], 3, 10), make_job(tiny)
    result = job.build_pipeline(job.build_stages(Oracle(output, [4], rank=2), tree=probe)).generate(
        "Hi", max_new_tokens=12, seed=0
    )
    # Rounds start at output positions 1, 3, 5, 7, 9 and 11, with a budget of 10, 8, 6, 4, 2 and 0 drafts.
    assert (result.token_ids, result.rounds) == (output, 6)
    assert probe.stats.hits == {(): 6, (2,): 5, (2, 2): 4, (2, 2, 2): 3}


@pytest.mark.parametrize("mode", ["suffix", "prompt_lookup"])
@pytest.mark.parametrize("batch", [1, 3])
def test_probe_matches_acceptance_of_simulated_tree(tiny, mode, batch):
    choices, prompts = [[0], [0, 0], [1], [0, 0, 0]], ["a", "b", "c", "d"]
    overrides = (
        f"mode={mode}",
        *REPETITIVE_OVERRIDES,
        "tree=choices",
        f"tree.choices={choices}",
        "drafter.memory=request",
    )
    job = make_job(tiny, *overrides, f"runtime.max_batch={batch}")
    pipeline = job.build_pipeline()
    generations = [pipeline.stream(prompt, seed=0) for prompt in prompts]
    probe = Probe(
        {get_request_key(entry.request): entry.wait().token_ids for entry in generations}, map(tuple, choices), 6, 10
    )
    probed = job.build_pipeline(job.build_stages(tree=probe)).generate_all(prompts, seed=0)
    assert [result.accepted_by_depth for result in probed] == [entry.result.accepted_by_depth for entry in generations]
    assert probed[0].accepted > 5


@pytest.mark.parametrize("seed", range(5))
def test_fit_tree_matches_exhaustive_search(seed):
    rng = random.Random(seed)
    paths = [tuple(rng.choices([0, 1], [3, 1], k=rng.randrange(4))) for _ in range(900)]
    hits = Counter(path[:end] for path in paths for end in range(len(path) + 1))
    level_seconds, curve = (
        rng.choice([1e-4, 2e-3]),
        CostCurve(rows=[1, 4, 20], seconds=[0.01, 0.011, rng.uniform(0.02, 0.05)]),
    )

    def compute_throughput(choices):
        tokens = sum(1 + sum(path[: end + 1] in choices for end in range(len(path))) for path in paths) / len(paths)
        draft_seconds = max(map(len, choices), default=0) * (level_seconds + LEVEL_OVERHEAD_SECONDS)
        return tokens / (curve.interpolate_seconds(9)[1 + len(choices)] + draft_seconds + 1e-3)

    trees = (set(nodes) for size in range(7) for nodes in combinations(hits.keys() - {()}, size))
    best = max(compute_throughput(tree) for tree in trees if all(len(node) == 1 or node[:-1] in tree for node in tree))
    fit = fit_tree(
        AcceptanceStats(hits, Counter({3: len(paths)}), dict.fromkeys(range(3), (level_seconds,))), curve, 1, 6, 1e-3
    )
    assert fit.tokens_per_second == pytest.approx(best) == compute_throughput(set(fit.choices))


@pytest.mark.slow
def test_tune_improves_setting_and_writes_relocatable_experiment(command, monkeypatch):
    monkeypatch.setattr(tune, "is_clear_gain", lambda speedup: True)  # the verdict depends on timings
    write_lines("p.jsonl", [{"prompt": f"Prompt {number}"} for number in range(8)])
    Path("curve.json").write_text(FLAT_COST_CURVE)
    arguments = "mode=ngram_mod", "prompts=p.jsonl", "tree.cost_curve=curve.json", *REPETITIVE_OVERRIDES
    code, out, err = command("task=tune", *arguments, "seed=0", "output_dir=fit")  # it selects the held-out prompts
    assert (code, out.splitlines()[-1]) == (0, "specpipe experiment=fit/tuned.yaml"), err
    fitted = json.loads(Path("fit/metrics.json").read_text())
    assert fitted["settings"]["n"] < 12
    assert (fitted["fitted_prompts"], fitted["requests"], fitted["identical"]) == (6, 2, 2)
    assert fitted["tokens_per_round"] > 1

    monkeypatch.chdir("fit")
    assert command("experiment=tuned.yaml", "max_new_tokens=60", "output_dir=run")[0] == 0
    config = json.loads(Path("run/config.json").read_text())["config"]
    assert (config["tree"]["choices"], config["drafter"]["n"]) == (fitted["choices"], fitted["settings"]["n"])
    assert len(read_lines("run/results.jsonl")) == 8
    assert command("experiment=tuned.yaml", "task=bench", "prompt=Another")[0] == 0


def test_the_given_config_is_recommended_unless_the_fitted_one_is_faster(command, monkeypatch):
    monkeypatch.setattr(tune, "is_clear_gain", lambda speedup: False)
    code, out, _ = command("task=tune", "mode=ngram_mod", "prompt=a", "task.settings={}", "output_dir=fit")
    assert (code, "keeps the given config" in out) == (0, True)
    assert json.loads(Path("fit/metrics.json").read_text())["choices"] == []  # the drafter has no expected gain
    assert command("experiment=fit/tuned.yaml", "output_dir=run")[0] == 0
    assert json.loads(Path("run/config.json").read_text())["config"]["tree"]["_target_"] == "specpipe.tree.Auto"


def test_a_gain_must_exceed_the_noise():
    cases = (0.98, None), (1.01, [1.005, 1.02]), (1.2, [0.9, 1.5]), (None, None), (1.2, [1.1, 1.3]), (1.2, None)
    verdicts = [tune.is_clear_gain({"value": value, "interval": interval}) for value, interval in cases]
    assert verdicts == [False] * 4 + [True] * 2


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("mode=none", "none has none"),
        ("mode=lookahead", "lookahead has none"),
        ("task.settings={width:[3]}", "unknown key drafter.width"),
        ("max_new_tokens=1", "too short to tune on"),
    ],
)
def test_untunable_config_is_rejected(command, override, expected_message):
    code, _, err = command("task=tune", "prompt=a", override)
    assert (code, expected_message in err) == (1, True)
