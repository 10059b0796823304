import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specpipe import Request, UserError
from specpipe.drafter import auto, external
from support import make_job, make_pipeline, random_tokens, read_lines, write_lines, write_model

PROMPT = random_tokens(20)


@pytest.fixture(scope="module")
def expected_tokens(tiny):
    return make_pipeline(tiny, "mode=none").generate(token_ids=PROMPT, max_new_tokens=121).token_ids


def copy_resized_model(tiny, directory, vocabulary=259, **changes):
    """Copy the model with a padded vocabulary. The added rows are scaled up so that greedy decoding selects them."""
    shutil.copytree(tiny, directory)
    tensors = load_file(tiny / "model.safetensors")
    for name in "lm_head.weight", "model.embed_tokens.weight":
        tensors[name] = torch.cat([tensors[name], 1.2 * tensors[name][: vocabulary - 259].flip(0)])
    save_file(tensors, directory / "model.safetensors")
    config = json.loads((tiny / "config.json").read_text()) | {"vocab_size": vocabulary} | changes
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize("backend_name", ["torch", "numba"])
@pytest.mark.parametrize(("tree", "rounds"), [("tree=chain", 24), ("tree=eagle", 20)])
def test_target_as_its_own_draft_model_is_always_accepted(tiny, expected_tokens, backend_name, tree, rounds):
    pipeline = make_pipeline(tiny, "mode=external", f"drafter.path={tiny}", tree, f"runtime.backend={backend_name}")
    result = pipeline.generate(token_ids=PROMPT, max_new_tokens=121)
    assert (result.token_ids, result.rounds) == (expected_tokens, rounds)


def test_draft_model_kv_cache_equals_fresh_prefill_after_many_rounds(tiny, tmp_path):
    draft_path = write_model(tmp_path, seed=1)
    long_running, fresh = (
        make_pipeline(tiny, "mode=external", f"drafter.path={draft_path}", "tree=dynamic") for _ in range(2)
    )
    stream = long_running.stream(token_ids=PROMPT, max_new_tokens=200)
    for _ in range(70):
        long_running.step()
    text = PROMPT + stream.result.token_ids
    fresh.stream(token_ids=text)
    fresh.step()
    caches = [pipeline.stages.drafter.sources["model"].decoder.cache.groups[0] for pipeline in (long_running, fresh)]
    for actual_pool, expected_pool in zip(caches[0].pool, caches[1].pool, strict=True):
        assert actual_pool[:, caches[0].pages.table[0, 0]].any()
        assert torch.equal(actual_pool[:, caches[0].pages.table[0, 0]], expected_pool[:, caches[1].pages.table[0, 0]])


@pytest.mark.parametrize("verifier", ["match", "rejection"])
@pytest.mark.parametrize("larger", ["target", "draft"])
def test_differently_padded_vocabularies(tiny, tmp_path, larger, verifier):
    padded = copy_resized_model(tiny, tmp_path / "padded", 280)
    target, draft = (padded, tiny) if larger == "target" else (tiny, padded)
    overrides = "runtime.backend=torch", "max_new_tokens=40"  # torch checks every index
    expected = make_pipeline(target, "mode=none", *overrides).generate(token_ids=PROMPT).token_ids
    pipeline = make_pipeline(
        target, "mode=external", f"drafter.path={draft}", "tree=eagle", f"verifier={verifier}", *overrides
    )
    result = pipeline.generate(token_ids=PROMPT)
    assert result.token_ids == expected
    assert result.accepted > 3
    assert (max(expected) >= 259) == (larger == "target")
    assert pipeline.generate(token_ids=PROMPT, logits={"temperature": 1.0}, seed=0).accepted > 0


def test_different_tokenizer_of_equal_size_is_rejected_before_weights_load(tiny, tmp_path):
    directory = copy_resized_model(tiny, tmp_path / "other")
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"drafter.path=.* has a different tokenizer"):
        _ = make_job(tiny, "mode=external", f"drafter.path={directory}").target


def test_generation_continues_past_draft_model_context_length(tiny, tmp_path, expected_tokens):
    short = copy_resized_model(tiny, tmp_path / "short", max_position_embeddings=43)
    pipeline = make_pipeline(tiny, "mode=external", f"drafter.path={short}", "tree=chain")
    result = pipeline.generate(token_ids=PROMPT, max_new_tokens=121)
    assert (result.token_ids, result.accepted) == (expected_tokens, 19)


@pytest.mark.parametrize("is_dynamic_tree", [True, False])
def test_mode_auto_adds_default_draft_model_only_if_model_and_batch_are_small(
    tiny, expected_tokens, monkeypatch, is_dynamic_tree
):
    monkeypatch.setitem(external.DEFAULT_DRAFT_MODELS, str(tiny).lower(), str(tiny))
    tree = ["tree=dynamic", "tree.max_nodes=6"] * is_dynamic_tree
    recall_only = make_pipeline(tiny, *tree)
    assert recall_only.stages.drafter.name == "recall"
    monkeypatch.setattr(auto, "MAX_MODEL_PARAMETER_FRACTION", 1.0)
    combined = make_pipeline(tiny, "runtime.max_batch=2", *tree)
    results = combined.generate_all([Request(token_ids=PROMPT)] * 3, max_new_tokens=121)
    assert combined.stages.describe_settings()["mode"] == "model+recall"
    assert [result.token_ids for result in results] == [expected_tokens] * 3
    if is_dynamic_tree:
        assert results[0].rounds < 0.6 * recall_only.generate(token_ids=PROMPT, max_new_tokens=121).rounds
    large_batch_job = make_job(tiny, "runtime.max_batch=9")
    assert (large_batch_job.plan.slot_count, large_batch_job.stages.describe_settings()["mode"]) == (9, "recall")


def test_mode_auto_falls_back_to_recall_if_draft_weights_are_missing(
    tiny, expected_tokens, tmp_path, monkeypatch, caplog
):
    (write_model(tmp_path, hidden_size=12, num_hidden_layers=1) / "model.safetensors").unlink()
    monkeypatch.setitem(external.DEFAULT_DRAFT_MODELS, str(tiny).lower(), str(tmp_path))
    monkeypatch.setattr(auto, "MAX_MODEL_PARAMETER_FRACTION", 1.0)
    monkeypatch.setattr(logging.getLogger("specpipe"), "propagate", True)
    pipeline = make_pipeline(tiny)
    assert pipeline.generate(token_ids=PROMPT, max_new_tokens=121).token_ids == expected_tokens
    assert pipeline.stages.describe_settings()["mode"] == "recall"
    assert "has no model.safetensors" in caplog.text


def test_auto_tree_stops_running_an_inaccurate_draft_model(tiny, tmp_path):
    curve = write_lines(tmp_path / "curve.json", [{"rows": [1, 64], "seconds": [1.0, 1.0]}])
    wrong = write_model(tmp_path / "wrong", seed=1, num_hidden_layers=1, hidden_size=18, initializer_range=1.0)
    pipeline = make_pipeline(tiny, "mode=external", f"drafter.path={wrong}", f"tree.cost_curve={curve}")
    model, levels = pipeline.stages.drafter.sources["model"], []
    cost = model.decoder.model.spec.parameter_count / pipeline.model.spec.parameter_count
    model.expand = lambda *arguments, expand=model.expand: levels.append(1) or expand(*arguments)
    pipeline.generate(token_ids=PROMPT, max_new_tokens=200)
    levels.clear()
    pipeline.generate(token_ids=PROMPT[::-1], max_new_tokens=200)
    assert 0 < len(levels) * cost < 0.025 * 200


@pytest.mark.parametrize("edit", ["same", "replaced", "inserted", "deleted", "moved"])
def test_supplied_draft_realigns_after_mismatch(tiny, expected_tokens, edit):
    prediction = {
        "same": expected_tokens,
        "replaced": [*expected_tokens[:40], 258, *expected_tokens[41:]],
        "inserted": expected_tokens[:40] + [258] * 9 + expected_tokens[40:],
        "deleted": expected_tokens[:40] + expected_tokens[43:],
        "moved": expected_tokens[60:] + expected_tokens[:60],
    }[edit]
    pipeline = make_pipeline(tiny, "mode=external", "tree=chain", "tree.max_nodes=11")
    result = pipeline.generate(token_ids=PROMPT, draft_token_ids=prediction, max_new_tokens=121)
    assert result.token_ids == expected_tokens
    assert result.rounds <= (10 if edit == "same" else 15)


def test_predictions_in_a_prompts_file_and_a_draft_model_share_a_batch(tiny, command):
    letter_bias = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 50)}
    text = make_pipeline(tiny, "mode=none").generate("a", logits=letter_bias, max_new_tokens=21).text
    write_lines("p.jsonl", [{"prompt": "a", "prediction": text, "logits": letter_bias}, {"prompt": "b"}])
    arguments = "prompts=p.jsonl", "max_new_tokens=21", "tree=chain", "runtime.max_batch=2"
    assert command(*arguments, "mode=external", f"drafter.path={tiny}", "output_dir=out")[0] == 0
    assert [result["rounds"] for result in read_lines("out/results.jsonl")] == [4, 4]
    assert "line 2: mode=external needs drafter.path" in command(*arguments, "mode=external")[2]
    assert "line 1: drafter=recall cannot use a supplied draft; use mode=external" in command(*arguments)[2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"draft_token_ids": [259]}, "draft_token_ids: 259"),
        ({"draft_token_ids": [1], "draft_logits": [[0, 1], [0, 1]]}, "a row for each"),
        ({"draft_token_ids": [2], "draft_logits": [[0, 1]]}, "probability above 0"),
        ({"draft_token_ids": [1], "draft_logits": "high"}, "table of numbers"),
    ],
)
def test_invalid_supplied_draft_is_rejected(tiny, fields, message):
    with pytest.raises(UserError, match=message):
        make_pipeline(tiny, "mode=external").generate(Request(prompt="a", **fields))
