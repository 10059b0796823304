"""`task=train`, from data generation to a head that the other modes load."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from heads import record_candidates
from specpipe.head.stored import read_head
from specpipe.train import trainer as trainer_module
from specpipe.train.corpus import Corpus, TrainingSample
from specpipe.train.packing import Teacher
from specpipe.train.recorder import get_recorded_layers
from specpipe.train.trainable_heads import TRAINABLE_HEADS
from support import make_decoder, make_pipeline, read_lines, run_prompt, write_lines, write_model

METHODS = ["medusa", "redrafter", "eagle", "dflash"]
QUICK_OVERRIDES = (
    "task=train",
    "task.minutes=null",
    "task.tokens=2500",
    "max_new_tokens=40",
    "task.batch_tokens=256",
    "seed=0",
)


@pytest.fixture(scope="module")
def learnable_model(tmp_path_factory):
    """A model whose next token depends mostly on the last one, so a head learns it in seconds."""
    directory = tmp_path_factory.mktemp("learnable")
    write_model(directory, num_hidden_layers=4, initializer_range=0.02, max_position_embeddings=512, eos_token_id=256)
    tensors = load_file(directory / "model.safetensors")
    torch.manual_seed(0)
    tensors["model.embed_tokens.weight"], tensors["lm_head.weight"] = torch.randn(259, 60) * 0.1, torch.randn(259, 60)
    save_file(tensors, directory / "model.safetensors")
    return directory


@pytest.fixture
def train(command, learnable_model, monkeypatch, tmp_path):
    monkeypatch.setenv("SPECPIPE_HEADS", str(tmp_path / "installed"))
    return lambda *overrides: command(f"model.path={learnable_model}", *QUICK_OVERRIDES, *overrides)


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def read_samples(directory):
    source = json.loads(safe_open(min(Path(directory).glob("shard-*")), "pt").metadata()["specpipe_shard"])["source"]
    corpus = Corpus(Path(directory), source)
    return [corpus[index] for index in range(len(corpus))]


def compute_reference_sample(directory, tokens, prompt_length):
    decoder = make_decoder(directory, aux_layers=get_recorded_layers(4))
    parts = [run_prompt(decoder, tokens[start : start + 128], start)[1] for start in range(0, len(tokens), 128)]
    return TrainingSample(torch.tensor(tokens), torch.cat(parts, 1).transpose(0, 1)[:-1], prompt_length)


@pytest.mark.parametrize("method", METHODS)
def test_trained_head_matches_training_forward_pass_and_is_accepted(train, learnable_model, method):
    code, _, err = train(f"mode={method}", "output_dir=out", "task.vocabulary=250", "task.learning_rate=0.02")
    assert code == 0, err
    assert "accepted by depth" in err
    assert read_metrics("out")["acceptance_by_depth"][0] > 0.3

    pipeline = make_pipeline(
        learnable_model, f"mode={method}", "tree=chain", "tree.max_depth=3", "drafter.weights=native"
    )
    candidate_records, prompt = (
        record_candidates(pipeline),
        list(range(50, 250)) + list(range(100)),
    )  # longer than the head's window
    result = pipeline.generate(token_ids=prompt, max_new_tokens=30, logits={"ignore_eos": True})
    assert result.accepted > 5

    target = pipeline.model.model_info
    head = read_head(Path("out/head.safetensors"), "", target)
    teacher = Teacher(target, [2, 2, 1], head.tensors["token_map"], torch.device("cpu"))
    text = candidate_records[-6][0]
    drafts = [record for record in candidate_records if record[0] == text]
    packed_batch = teacher.pack_samples(
        [compute_reference_sample(learnable_model, [*text, *drafts[-1][1], 0, 0], len(text) - 1)]
    )
    trainable_head = TRAINABLE_HEADS[method](teacher, [2, 2, 1], None, 1.0, packed_batch)
    trainable_head.spec, trainable_head.weights, trainable_head.input_scales = head.spec, head.tensors, {}
    assert len(drafts) > 1
    for (_, _, tokens, probs), state in zip(drafts, trainable_head.compute_states(packed_batch), strict=False):
        expected = (teacher.output @ state[0]).softmax(0)
        torch.testing.assert_close(probs, expected[teacher.draft_ids_by_token[tokens]], atol=1e-3, rtol=0)


def test_auto_mode_finds_head_and_export_drafts_identically(train, command, learnable_model, tiny):
    assert train("output_dir=out", "task.export=true", "task.learning_rate=0.02")[0] == 0
    rounds = {}
    for name, overrides in {"auto": [], "no_head": ["drafter.path=null"], "baseline": ["mode=none"]}.items():
        command(
            f"model.path={learnable_model}",
            "prompt=Hi",
            "max_new_tokens=30",
            "tree=chain",
            f"output_dir={name}",
            *overrides,
        )
        (rounds[read_metrics(name)["mode"]],) = read_lines(f"{name}/results.jsonl")
    assert rounds["eagle+recall"]["token_ids"] == rounds["none"]["token_ids"]
    assert rounds["eagle+recall"]["rounds"] < rounds["recall"]["rounds"]
    assert make_pipeline(tiny).stages.drafter.name == "recall"

    config, tensors = json.loads(Path("out/eagle3/config.json").read_text()), load_file("out/eagle3/model.safetensors")
    assert (config["architectures"], config["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
    assert {"d2t", "t2d", "fc.weight", "lm_head.weight", "norm.weight", "midlayer.hidden_norm.weight"} < tensors.keys()
    drafts = []
    for path in "out", "out/eagle3":
        pipeline = make_pipeline(learnable_model, "mode=eagle", f"drafter.path={path}", "tree=chain")
        candidate_records = record_candidates(pipeline)
        pipeline.generate("Hi", max_new_tokens=9)
        drafts.append([(path, tokens.tolist(), probs.tolist()) for _, path, tokens, probs in candidate_records])
    assert drafts[0] == drafts[1]


def test_head_rejects_different_target_weights_of_same_shape(train, command, tmp_path):
    train("output_dir=out", "mode=medusa", "task.epochs=0.1", "task.install=false")
    assert not (tmp_path / "installed").exists()
    other = write_model(tmp_path / "other", seed=1, num_hidden_layers=4)
    code, _, err = command(f"model.path={other}", "prompt=Hi", "mode=medusa", "drafter.path=out/head.safetensors")
    assert (code, "was trained for" in err and "whose weights are not those of" in err) == (1, True)


def test_stored_hidden_states_match_target_after_prefix_cache_hit(train, learnable_model):
    write_lines("p.jsonl", [{"prompt": f"The same long opening, then {n}"} for n in range(20)])
    assert train("prompts=p.jsonl", "output_dir=out", "task.epochs=0.1", "runtime.max_batch=3")[0] == 0
    samples = read_samples("out/data")
    assert 40 < len(samples) <= 60
    for sample in samples[::9]:
        assert torch.equal(
            sample.features, compute_reference_sample(learnable_model, sample.tokens.tolist(), 0).features.bfloat16()
        )


def test_interrupted_training_resumes_to_identical_head(train, monkeypatch):
    arguments = "task.epochs=2", "task.data_dir=shared", "task.install=false"
    assert train("output_dir=whole", *arguments)[0] == 0
    shards = {path: path.stat().st_mtime_ns for path in Path("shared").iterdir()}
    step = trainer_module.MuonOptimizer.step

    def interrupting_step(self, learning_rate, step_number):
        if step_number == 12:
            raise KeyboardInterrupt
        step(self, learning_rate, step_number)

    with monkeypatch.context() as patch:
        patch.setattr(trainer_module, "CHECKPOINT_SECONDS", 0)
        patch.setattr(trainer_module.MuonOptimizer, "step", interrupting_step)
        assert train("output_dir=killed", *arguments)[0] == 130
    assert not Path("killed/head.safetensors").exists()
    assert train("output_dir=killed", *arguments)[0] == 0
    torch.testing.assert_close(*(load_file(f"{name}/head.safetensors") for name in ("whole", "killed")), atol=0, rtol=0)
    assert shards == {path: path.stat().st_mtime_ns for path in Path("shared").iterdir()}


def test_interrupted_data_generation_keeps_samples_and_resumes_with_new_prompts(train, monkeypatch):
    from specpipe.api.pipeline import Pipeline

    step, step_numbers = Pipeline.step, iter(range(10**6))

    def interrupting_step(self):
        if next(step_numbers) == 130:
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(Pipeline, "step", interrupting_step)
    assert train("output_dir=out", "task.epochs=0.1")[0] == 130
    interrupted_samples = read_samples("out/data")
    assert train("output_dir=out", "task.epochs=0.1")[0] == 0
    samples = [tuple(sample.tokens.tolist()) for sample in read_samples("out/data")]
    assert 0 < len(interrupted_samples) < len(samples) == len(set(samples))


def test_time_budget_ends_data_generation_and_training(command, learnable_model):
    arguments = "task=train", "task.minutes=0.05", "task.epochs=9999", "task.install=false", "max_new_tokens=20"
    assert command(f"model.path={learnable_model}", *arguments, "output_dir=out")[0] == 0
    stored_metrics = read_metrics("out")
    assert (
        stored_metrics["writing_seconds"] + stored_metrics["training_seconds"]
        >= 3
        > stored_metrics["training_seconds"] / 20
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["task.tokens=null"], "task.minutes=null needs task.tokens"),
        (["+task.epoch=3"], "unknown key task.epoch"),
        (["task.learning_rate=-1"], "task.learning_rate"),
        (["mode=medusa", "task.export=true"], "task.export writes EAGLE-3's layout"),
        (["prompt=Hi"], "takes prompts=FILE"),
        (["max_new_tokens=1"], "no usable answer to 200 prompts in a row"),
    ],
)
def test_invalid_setting_error_names_key(train, overrides, expected_message):
    code, _, err = train(*overrides)
    assert (code, expected_message in err) == (1, True)


def test_data_from_another_model_is_rejected(train, command, tiny):
    train("output_dir=out", "task.epochs=0.1", "task.install=false")
    code, _, err = command(*QUICK_OVERRIDES, "task.data_dir=out/data")
    assert (code, "contains data from another model" in err) == (1, True)
