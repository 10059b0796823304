import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from specpipe import UserError
from specpipe.core.draft import HostTree
from specpipe.drafter import Drafter
from specpipe.tree import Chain, Choices, compile_choices, cost
from specpipe.tree.cost import CostCurve, get_machine_curve
from specpipe.tree.presets import PRESETS
from specpipe_kernels.tensors import Ranked
from support import Oracle, make_job, make_pipeline, random_tokens, record_drafts, shared_vectors


def compile_to_lists(choices):
    compiled = compile_choices(choices)
    return {name: tensor.tolist() for name, tensor in vars(compiled).items()} | {"total_paths": compiled.total_paths}


def test_compile_choices_matches_worked_example():
    assert compile_to_lists([[0, 2], [1], [0], [0, 0]]) == {
        "top_ks": [2, 3],
        "parents": [-1, 0, 0, 1, 1],
        "position_offsets": [0, 1, 1, 2, 2],
        "tree_ids": [0, 1, 2, 4],
        "paths": [[0, 1, 3], [0, 1, 4], [0, 2, -1]],
        "packed_mask": [[1], [3], [5], [11], [19]],
        "total_paths": 3,
    }


def test_compile_choices_matches_reference_vectors():
    for case in shared_vectors("medusa_trees.json")["cases"]:
        actual = compile_to_lists(case["choices"])
        assert actual == {name: case["expected"][name] for name in actual}, case["name"]
    assert {
        tree["name"]: tree["choices"] for tree in shared_vectors("named_trees.json")["trees"]
    }.items() <= PRESETS.items()


@given(st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=9), max_size=15))
def test_mask_marks_exactly_the_ancestors(leaves):
    choices = {tuple(leaf[: end + 1]) for leaf in leaves for end in range(len(leaf))}
    nodes = [(), *sorted(sorted(choices), key=len)]
    for node, words in zip(nodes, compile_to_lists(choices)["packed_mask"], strict=True):
        bits = sum(word % 2**32 << 32 * word_index for word_index, word in enumerate(words))
        assert bits == sum(1 << index for index, other in enumerate(nodes) if node[: len(other)] == other)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("[[0],[1,0]]", r"\[1, 0\] is missing its parent"),
        ("[[0,0]]", "is missing its parent"),
        ("[[0],[0]]", "listed twice"),
        ("[[],[0]]", "the root is implicit"),
        ("[[0],[-1]]", "negative rank"),
        ("[[0],[32]]", "too wide"),
        ("[0,1]", "should be a valid list"),
        ("[[0.5]]", "should be a valid integer"),
        ("unknown_preset", "mc_sim_7b_63"),
    ],
)
def test_malformed_choices_are_rejected_before_model_loads(choices, message):
    with pytest.raises(UserError, match=f"tree.choices.*{message}"):
        make_job("no/model", "tree=choices", f"tree.choices={choices}")


def test_drafter_max_depth_rejects_choices_and_truncates_chain():
    drafter, chain = Oracle(), Chain()
    drafter.max_depth = 2
    with pytest.raises(UserError, match=r"tree.choices: \[0, 0, 0\] is too deep"):
        Choices("mc_sim_7b_63").fit_to_drafter(drafter)
    chain.fit_to_drafter(drafter)
    assert (chain.max_nodes, chain.max_depth) == (2, 2)


def test_choices_are_truncated_in_listed_order_with_their_ancestors():
    assert Choices("mc_sim_7b_63", max_nodes=4).choices == [(0,), (0, 0), (1,), (0, 1)]
    assert Choices("mc_sim_7b_63", max_nodes=3, max_depth=1).choices == [(0,), (1,), (2,)]
    assert Choices([[1, 0], [0], [1]], max_nodes=2).choices == [(1,), (1, 0)]


def write_curve(path, seconds):
    path.write_text(json.dumps({"rows": list(seconds), "seconds": list(seconds.values())}))
    return f"tree.cost_curve={path}"


@pytest.mark.parametrize("backend_name", ["numba", "torch"])
def test_auto_node_count_follows_cost_curve(tiny, tmp_path, backend_name):
    prompt, overrides = random_tokens(10), ["max_new_tokens=60", f"runtime.backend={backend_name}"]
    expected_tokens = make_pipeline(tiny, "mode=none", *overrides).generate(token_ids=prompt).token_ids

    def measure_nodes_per_round(seconds):
        curve = write_curve(tmp_path / "curve.json", seconds)
        result = make_pipeline(tiny, curve, *overrides, drafter=Oracle(expected_tokens)).generate(token_ids=prompt)
        assert result.token_ids == expected_tokens
        return result.drafted / result.rounds

    assert measure_nodes_per_round({1: 1.0, 2: 2.0}) == 0
    assert 3.5 < measure_nodes_per_round({1: 1.0, 5: 1.0, 6: 2.0, 7: 3.0}) <= 4
    assert measure_nodes_per_round({1: 1.0, 64: 1.0}) > 20


def test_auto_plans_from_estimates_without_device_reads(tiny, tmp_path):
    prompt, curve = random_tokens(10), write_curve(tmp_path / "curve.json", {1: 1.0, 6: 1.0, 7: 9.0})
    expected_tokens = make_pipeline(tiny, "mode=none").generate(token_ids=prompt, max_new_tokens=60).token_ids
    job = make_job(tiny, curve)
    object.__setattr__(job.model.backend, "is_host_memory", False)
    pipeline = job.build_pipeline(job.build_stages(Oracle(expected_tokens)))
    drafts, build_draft = [], pipeline.stages.tree.build_draft
    pipeline.stages.tree.build_draft = lambda: drafts.append(draft := build_draft()) or draft
    result = pipeline.generate(token_ids=prompt, max_new_tokens=60)
    assert result.token_ids == expected_tokens
    assert {draft.sizes[0] for draft in drafts} <= {1, 2, 4}
    assert result.rounds < 25


def test_cost_curve_is_measured_once_and_again_if_its_file_is_corrupt(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path))
    model = make_job(tiny).model
    first = get_machine_curve(model)
    assert get_machine_curve(model) == first
    (path,) = (tmp_path / "cost").iterdir()
    path.write_text("{")
    assert get_machine_curve(model) != first
    assert json.loads(path.read_text())["rows"][0] == 1


class SimulatedMachine:
    """A pass takes the longer of its memory time and its compute time."""

    def __init__(self, monkeypatch, memory_seconds):
        self.memory_seconds, self.row_seconds, self.cold_pass_count, self.measurement_count = memory_seconds, 1e-3, 0, 0
        self._measure_curve = cost.measure_curve
        monkeypatch.setattr(cost, "_create_pass_timer", lambda *_: self.time_pass)
        monkeypatch.setattr(cost, "measure_curve", self.measure_curve)

    def time_pass(self, row_count, _context):
        self.cold_pass_count -= 1
        return max(self.memory_seconds, row_count * self.row_seconds) * (3 if self.cold_pass_count >= 0 else 1)

    def measure_curve(self, model):
        self.measurement_count += 1
        return self._measure_curve(model)


@pytest.mark.parametrize(
    ("memory_seconds", "row_seconds", "expected_measurement_count"),
    [(0.024, 1e-3, 1), (0.040, 1e-3, 1), (0.010, 1e-3, 1), (0.032, 2e-3, 1), (0.012, 0.75e-3, 1), (0.008, 1e-3, 2)],
)
def test_stored_curve_is_rescaled_to_current_speed(
    tiny, tmp_path, monkeypatch, memory_seconds, row_seconds, expected_measurement_count
):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path))
    model, machine = make_job(tiny).model, SimulatedMachine(monkeypatch, 0.016)
    get_machine_curve(model)
    machine.memory_seconds, machine.row_seconds = memory_seconds, row_seconds
    for _ in range(2):
        curve = get_machine_curve(model)
        assert curve.seconds == pytest.approx([machine.time_pass(row_count, 0) for row_count in curve.rows])
    assert machine.measurement_count == expected_measurement_count


def test_slow_first_passes_leave_the_stored_curve_unchanged(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path))
    model, machine = make_job(tiny).model, SimulatedMachine(monkeypatch, 0.016)
    expected, machine.cold_pass_count = get_machine_curve(model), 5
    assert (get_machine_curve(model), machine.measurement_count) == (expected, 1)


@pytest.mark.parametrize("attention_seconds", [0, 1e-4])
def test_attention_cost_has_a_flop_lower_bound(tiny, monkeypatch, attention_seconds):
    monkeypatch.setattr(
        cost, "_create_pass_timer", lambda *_: lambda rows, context: rows * (1e-3 + attention_seconds * context)
    )
    reference = AutoModelForCausalLM.from_pretrained(tiny)
    weight_count = sum(weight.numel() for weight in reference.parameters() if weight.dim() == 2)
    attention_products = sum(2 * layer.self_attn.q_proj.out_features for layer in reference.model.layers)
    curve = cost.measure_curve(make_job(tiny).model)
    assert curve.row_position_seconds == pytest.approx(attention_seconds or 1e-3 * attention_products / weight_count)


def test_cost_curve_interpolates_and_extrapolates():
    assert CostCurve(rows=[1, 3, 5], seconds=[1.0, 2.0, 4.0]).interpolate_seconds(7)[1:].tolist() == [
        1,
        1.5,
        2,
        3,
        4,
        5,
        6,
    ]


def test_invalid_pinned_curve_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"tree.cost_curve: rows should be two or more increasing"):
        make_job("no/model", write_curve(tmp_path / "curve.json", {4: 1.0, 2: 1.0}))


def test_beam_tree_matches_beam_search_with_shared_prefixes(tiny):
    class RandomDrafter(Drafter):
        def get_candidates(self, path):
            rng = random.Random(repr(path))
            tokens = rng.sample(range(256), 3)
            return list(zip(tokens, sorted((rng.random() / 3 for _ in range(3)), reverse=True), strict=True))

        def expand(self, tree, level, ranks):
            host = HostTree(tree, level.stop)
            table = torch.tensor(
                [self.get_candidates(host.get_path(0, node)) for node in range(level.start, level.stop)]
            )
            return Ranked(table[None, ..., 0].int().contiguous(), table[None, ..., 1].contiguous())

    pipeline = make_pipeline(tiny, "tree=beam", "tree.width=3", "tree.max_depth=5", drafter=RandomDrafter())
    rounds, beams = record_drafts(pipeline), {(): 1.0}
    pipeline.generate(token_ids=[1], max_new_tokens=9)
    for _ in range(5):
        extended = {
            (*path, token): score * prob
            for path, score in beams.items()
            for token, prob in RandomDrafter().get_candidates(path)
        }
        beams = {path: extended[path] for path in sorted(extended, key=extended.get)[-3:]}
    assert sorted(rounds[0]) == sorted({beam[:end] for beam in beams for end in range(1, 6)})
    assert len(rounds[0]) < 15
