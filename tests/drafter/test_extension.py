"""The drafter interface: protocols, calibration, and drafters that are defined outside the package."""

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from specpipe import UserError
from specpipe.config.keys import CONF
from specpipe.drafter import Drafter, HostDrafter, SupportsCostModel, SupportsGraphCapture, SupportsPersistence
from support import Oracle, make_pipeline, random_tokens, write_lines

PROMPT = random_tokens(12)


@pytest.fixture(scope="module")
def expected_tokens(tiny):
    return make_pipeline(tiny, "mode=none").generate(token_ids=PROMPT, max_new_tokens=200).token_ids


class ScriptedDrafter(HostDrafter):
    """Proposes the correct token at every `period`-th position, always with the same `confidence`."""

    def __init__(self, output=(), period=1, confidence=0.5):
        super().__init__()
        self.output, self.period, self.confidence = output, period, confidence

    def offer(self, slot, path):
        position = self.batch.count_generated_tokens(slot) + len(path)
        return [(token ^ (position % self.period > 0), self.confidence) for token in self.output[position:][:1]]


@pytest.mark.parametrize("backend_name", ["numba", "torch"])
@pytest.mark.parametrize(("period", "confidence"), [(1, 0.1), (2, 0.99), (4, 0.9)])
def test_host_confidences_converge_to_acceptance_rate(tiny, expected_tokens, backend_name, period, confidence):
    drafter = ScriptedDrafter(expected_tokens, period, confidence)
    pipeline = make_pipeline(tiny, "tree=chain", "tree.max_nodes=2", f"runtime.backend={backend_name}", drafter=drafter)
    root_probs, expand = [], drafter.expand

    def record_root_prob(tree, level, ranks):
        candidates = expand(tree, level, ranks)
        if level.start == 0:
            root_probs.append(float(candidates.probs[0, 0, 0]))
        return candidates

    drafter.expand = record_root_prob
    assert pipeline.generate(token_ids=PROMPT, max_new_tokens=200).token_ids == expected_tokens
    assert root_probs[0] == pytest.approx(confidence, abs=1e-4)
    assert root_probs[-1] == pytest.approx(1 / period, abs=0.15)
    pipeline.forget()
    pipeline.generate(token_ids=PROMPT, max_new_tokens=3)
    assert root_probs[-1] == pytest.approx(confidence, abs=1e-4)


def test_base_drafter_implements_no_protocol(tiny, tmp_path):
    drafter = Drafter()
    assert not isinstance(drafter, SupportsCostModel | SupportsGraphCapture | SupportsPersistence)
    pipeline = make_pipeline(tiny, "tree=chain", drafter=drafter)
    pipeline.save_memory()
    with pytest.raises(UserError, match="drafter=custom has no state to save"):
        pipeline.save_memory(tmp_path / "state")


def test_prepare_is_called_without_inheriting_its_protocol(tiny):
    class PreparingDrafter(Oracle):
        call_count = 0

        def prepare(self, levels):
            self.call_count += 1

    pipeline = make_pipeline(tiny, "tree=chain", drafter=(drafter := PreparingDrafter()))
    drafter.call_count = 0
    assert pipeline.generate(token_ids=PROMPT, max_new_tokens=6).rounds == drafter.call_count == 5


@pytest.mark.parametrize(("relative_cost", "is_profitable"), [(0.0, True), (5.0, False)])
def test_auto_tree_charges_declared_relative_cost(tiny, tmp_path, expected_tokens, relative_cost, is_profitable):
    curve = write_lines(tmp_path / "curve.json", [{"rows": [1, 64], "seconds": [1.0, 1.0]}])
    drafter = Oracle(expected_tokens)
    drafter.relative_cost = relative_cost
    pipeline = make_pipeline(tiny, f"tree.cost_curve={curve}", drafter=drafter)
    assert (pipeline.generate(token_ids=PROMPT, max_new_tokens=30).drafted > 0) == is_profitable


def test_new_drafter_needs_only_a_module_and_a_yaml_file(command, tmp_path, monkeypatch):
    assert not (CONF / "drafter" / "constant.yaml").exists()
    (tmp_path / "constant_drafter.py").write_text(
        "from specpipe.drafter import HostDrafter\n"
        "class Constant(HostDrafter):\n"
        "    name = 'constant'\n"
        "    def offer(self, slot, path):\n"
        "        return [(65, 0.9)]\n"
    )
    (tmp_path / "conf" / "drafter").mkdir(parents=True)
    (tmp_path / "conf" / "drafter" / "constant.yaml").write_text(
        yaml.safe_dump({"_target_": "constant_drafter.Constant", "memory": "run"})
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = "drafter=constant", "tree=chain", "prompt=a", "logits.logit_bias={65:99}", "output_dir=out"
    assert command("--config-dir=conf", *arguments)[0] == 0
    metrics = yaml.safe_load((tmp_path / "out" / "metrics.json").read_text())
    assert (metrics["mode"], metrics["rounds"]) == ("constant", 2)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("probs", lambda tensor: tensor.double(), "'probs' has dtype torch.float64, expected torch.float32"),
        ("keys", lambda tensor: tensor[1:], r"'keys' has shape \[\d+\], expected \[\d+\]"),
        ("tokens", lambda tensor: tensor.flatten(), r"'tokens' has shape \[\d+\], expected \[\d+, 8\]"),
        ("places", lambda tensor: tensor.flip(1), "'places' has a value outside"),
        ("weights", lambda tensor: tensor * torch.nan, "'weights' has a value outside"),
        ("extra", lambda _: torch.zeros(1), "has tensors .*'extra'.*, expected"),
    ],
)
def test_corrupt_state_file_error_names_the_tensor(tiny, tmp_path, name, corrupt, message):
    path, pipeline = tmp_path / "state", make_pipeline(tiny, "mode=recall", "tree=chain")
    pipeline.generate("a", max_new_tokens=5)
    pipeline.save_memory(path)
    with safe_open(path, "pt") as stored:
        tensors, header = load_file(path), stored.metadata()
    save_file(tensors | {name: corrupt(tensors.get(name))}, tmp_path / "corrupt", header)
    with pytest.raises(UserError, match=message):
        make_pipeline(tiny, "mode=recall", f"drafter.load_memory={tmp_path / 'corrupt'}")


@pytest.mark.parametrize("memory", ["run", "request"])
def test_hooks_that_do_not_call_super_still_reset_the_calibrator(tiny, memory):
    class Counting(HostDrafter):
        def forget(self):
            self.start_count = 0

        def start(self, slot):
            self.start_count += 1

        def offer(self, slot, path):
            return [(7, 0.9)]

    pipeline = make_pipeline(tiny, "tree=chain", "max_new_tokens=20", drafter=(drafter := Counting(memory)))
    initial_weights = drafter.calibrator.weights.tolist()
    pipeline.generate("a")
    assert (drafter.start_count, drafter.calibrator.weights.tolist() == initial_weights) == (1, False)
    pipeline.forget() if memory == "run" else pipeline.generate("a", max_new_tokens=1)
    assert drafter.calibrator.weights.tolist() == initial_weights
