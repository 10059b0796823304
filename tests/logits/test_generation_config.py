import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from specpipe import UserError
from specpipe.core.logits_settings import LogitsSettings
from specpipe.model.info import ModelInfo
from support import EOS, make_pipeline, random_tokens

PROMPT = random_tokens(12)


@pytest.fixture
def write_checkpoint(tiny_with_eos, tmp_path):
    def write_settings(values, file_name="generation_config.json"):
        directory = tmp_path / "model"
        shutil.copytree(tiny_with_eos, directory, dirs_exist_ok=True)
        path = directory / file_name
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
        if file_name == "config.json":
            (directory / "generation_config.json").unlink()
        return str(directory)

    return write_settings


def generate_reference(directory, **settings):
    model = AutoModelForCausalLM.from_pretrained(directory)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=30, **settings)[0, len(PROMPT) :].tolist()


def resolve_settings(directory, **settings):
    return ModelInfo(directory).generation_config.resolve_settings(LogitsSettings(**settings))


@pytest.fixture(scope="module")
def plain_ids(tiny_with_eos):
    return generate_reference(tiny_with_eos)


CHECKPOINT_SETTINGS = {
    "repetition_penalty": lambda ids: {"repetition_penalty": 3.0},
    "suppress_tokens": lambda ids: {"suppress_tokens": [ids[2], 100_000]},
    "begin_suppress_tokens": lambda ids: {"begin_suppress_tokens": ids[:4]},
    "bad_words_ids": lambda ids: {"bad_words_ids": [ids[2:4], [EOS]], "sequence_bias": [[[EOS], 2.0]]},
    "sequence_bias": lambda ids: {"sequence_bias": [[ids[2:4], -9.0], [[ids[1], 7], 30.0], [[7], 0.5]]},
    "no_repeat_ngram_size": lambda ids: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0], [[8], 20.0]]},
    "min_length": lambda ids: {"min_length": 17, "sequence_bias": [[[EOS], 30.0]]},
    "min_new_tokens": lambda ids: {"min_new_tokens": 3, "min_length": 20, "sequence_bias": [[[EOS], 30.0]]},
    "eos_token_id": lambda ids: {"eos_token_id": [EOS, ids[4]]},
}


@pytest.mark.parametrize(
    ("key", "file_name"),
    [*((key, "generation_config.json") for key in CHECKPOINT_SETTINGS), ("repetition_penalty", "config.json")],
)
def test_checkpoint_setting_gives_the_ids_of_transformers(write_checkpoint, plain_ids, key, file_name):
    directory = write_checkpoint(CHECKPOINT_SETTINGS[key](plain_ids), file_name)
    pipeline = make_pipeline(directory, "mode=recall", "tree=dynamic", "max_new_tokens=30")
    for _ in range(2):  # the drafter has seen the output by the second request
        assert pipeline.generate(token_ids=PROMPT).token_ids == generate_reference(directory) != plain_ids


def test_user_settings_override_the_checkpoint(write_checkpoint, plain_ids):
    values = {"repetition_penalty": 3.0, "suppress_tokens": plain_ids, "begin_suppress_tokens": plain_ids}
    pipeline = make_pipeline(write_checkpoint(values), "max_new_tokens=30")
    overrides = {"repetition_penalty": 1, "suppress_tokens": [], "ignore_model_keys": ["begin_suppress_tokens"]}
    for logits in overrides, {"ignore_model_keys": True}:
        assert pipeline.generate(token_ids=PROMPT, logits=logits).token_ids == plain_ids


@pytest.mark.parametrize(
    ("checkpoint_values", "user_values", "expected"),
    [
        ({"temperature": 0.6, "top_p": 0.9}, {"model_defaults": False}, (0, 0, 1)),
        ({"temperature": 0.6, "top_p": 0.9}, {"top_k": 5}, (0.6, 5, 0.9)),
        ({"temperature": 0.6, "top_p": 0.9}, {"top_p": 1, "temperature": 2}, (2, 0, 1)),
        ({"top_k": -1}, {"top_p": 0.5}, (1, 0, 0.5)),
        ({"do_sample": False}, {}, (0, 0, 1)),
        ({"do_sample": False}, {"top_k": 5}, (1, 5, 1)),
        ({"typical_p": 0.5}, {"temperature": 0}, (0, 0, 1)),
    ],
)
def test_model_defaults_fill_unset_sampling_keys(write_checkpoint, checkpoint_values, user_values, expected):
    settings = resolve_settings(write_checkpoint(checkpoint_values), **{"model_defaults": True} | user_values)
    assert (settings.temperature, settings.top_k, settings.top_p) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("num_beams", 4), ("forced_eos_token_id", 0), ("guidance_scale", 2.0), ("typical_p", 0.5)),
        *(("repetition_penalty", "high"), ("top_p", float("nan")), ("bad_words_ids", [[100_000]])),
    ],
)
def test_unsupported_or_invalid_setting_is_rejected_unless_ignored(write_checkpoint, key, value):
    directory = write_checkpoint({key: value})
    with pytest.raises(UserError, match=f"generation_config.json.*{key}"):
        resolve_settings(directory, model_defaults=True)
    assert resolve_settings(directory, model_defaults=True, ignore_model_keys=[key]).temperature == 1


def test_order_must_list_the_checkpoint_penalty(write_checkpoint):
    with pytest.raises(UserError, match=r"generation_config\.json.*repetition_penalty is set, so order must list it"):
        resolve_settings(write_checkpoint({"repetition_penalty": 1.2}), order=["temperature"])


def test_checkpoint_stop_strings_are_exposed(write_checkpoint):
    assert ModelInfo(write_checkpoint({"stop_strings": "END"})).generation_config.get_stop_strings() == ["END"]


@pytest.mark.parametrize(("key", "value"), [("top_k", 5), ("top_p", 0.9), ("min_p", 0.1)])
def test_filter_without_temperature_is_rejected(command, key, value):
    code, _, err = command("prompt=a", "model.path=/absent", f"logits.{key}={value}")
    assert (code, "logits.temperature" in err) == (1, True)
    with pytest.raises(UserError, match=r"logits\.temperature"):
        LogitsSettings().with_overrides({key: value})
    assert not LogitsSettings().with_overrides({key: value, "temperature": 0}).uses_processor(key)
