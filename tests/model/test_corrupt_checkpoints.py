import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from specpipe import UserError
from specpipe.head.catalog import open_head
from specpipe.head.stored import write_head
from specpipe.model.info import ModelInfo
from support import make_job

WEIGHT = "model.layers.0.mlp.up_proj.weight"


def set_first_value(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view(tensor.shape)


@pytest.fixture
def model_directory(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (WEIGHT, set_first_value(torch.nan)),
        ("model.norm.weight", set_first_value(-torch.inf)),
        (WEIGHT, lambda tensor: tensor.to(torch.int8)),
        (WEIGHT, lambda tensor: tensor.to(torch.float8_e4m3fn)),
    ],
)
def test_invalid_model_tensor_is_named(model_directory, name, change):
    tensors = load_file(path := model_directory / "model.safetensors")
    save_file({key: tensor.clone() for key, tensor in tensors.items()} | {name: change(tensors[name])}, path)
    with pytest.raises(UserError, match=re.escape(name)):
        _ = make_job(model_directory, "mode=none").model


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"x": "a.safetensors", "y": "b.safetensors"}, "is in b.safetensors and in another shard"),
        ({"x": "a.safetensors", "y": "c.safetensors"}, "has no c.safetensors"),
        ({"x": "../model/a.safetensors"}, "weight_map"),
        (["a.safetensors"], "weight_map"),
    ],
)
def test_invalid_shard_index_is_rejected(model_directory, weight_map, message):
    shard = (model_directory / "model.safetensors").rename(model_directory / "a.safetensors")
    shutil.copy(shard, model_directory / "b.safetensors")
    (model_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(UserError, match=message):
        ModelInfo(str(model_directory)).checkpoint.hash_weights()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id"),
        ("generation_config.json", None, "generation_config.json is a broken link"),
        ("adapter_config.json", "{}", "adapter_config.json is not supported"),
    ],
)
def test_unusable_file_is_rejected(model_directory, name, content, message):
    (path := model_directory / name).unlink(missing_ok=True)
    path.symlink_to("absent") if content is None else path.write_text(content)
    with pytest.raises(UserError, match=message):
        ModelInfo(str(model_directory))


def test_eos_ids_outside_the_vocabulary_are_dropped(model_directory):
    (model_directory / "generation_config.json").write_text('{"eos_token_id": [-1, 3, 50256]}')
    assert ModelInfo(str(model_directory)).spec.eos_ids == (3,)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fc.weight.column_scales", None),
        ("fc.weight.row_scales", None),
        ("fc.weight.column_scales", lambda tensor: tensor[1:]),
        ("fc.weight.row_scales", set_first_value(torch.nan)),
        ("norm.weight", set_first_value(torch.inf)),
        ("norm.weight", lambda tensor: tensor.to(torch.int8)),
    ],
)
def test_invalid_head_tensor_is_named(tiny, tmp_path, name, change):
    target, path = ModelInfo(str(tiny)), tmp_path / "head.safetensors"
    head = open_head("random:eagle", None, target)
    write_head(path, head.spec, {"fc.weight": torch.ones(4, 6), "norm.weight": torch.ones(4)}, target, [])
    open_head(str(path), None, target)
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensor = tensors.pop(name)
    save_file(tensors | ({name: change(tensor)} if change else {}), path, metadata)
    with pytest.raises(UserError, match=re.escape(name)):
        open_head(str(path), None, target)
