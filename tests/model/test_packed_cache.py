"""Packed weights and model specs from the disk cache equal freshly computed ones."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from specpipe import UserError
from specpipe.core import disk_cache
from specpipe.head.stored import read_header
from specpipe.model import spec_parser
from specpipe.model.info import ModelInfo
from specpipe.model.quantization import LINEAR_METHODS
from specpipe.model.weights import load_model
from specpipe_kernels.numba_ops import target
from specpipe_kernels.numba_ops.model import NumbaModelOps
from support import (
    FAMILIES,
    backend,
    make_decoder,
    make_pipeline,
    random_tokens,
    record_drafts,
    run_prompt,
    write_model,
    write_untrained_heads,
)


@pytest.fixture(autouse=True)
def entry_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SPECPIPE_CACHE_LIMIT_GB", raising=False)
    return tmp_path / "cache" / "models"


@pytest.fixture
def pack_calls(monkeypatch):
    calls, pack = [], NumbaModelOps.pack_weight
    monkeypatch.setattr(
        NumbaModelOps, "pack_weight", lambda *args, **options: calls.append(1) or pack(*args, **options)
    )
    return calls


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def compute_logits(directory, *overrides):
    return run_prompt(make_decoder(directory, "mode=none", *overrides), random_tokens(12))[0]


def compute_uncached_logits(directory, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECPIPE_CACHE_LIMIT_GB", "0")
        return compute_logits(directory, *overrides)


def rewrite_in_place(path):
    """Negates one matrix, and keeps the file's inode, size and modification time."""
    status, content = path.stat(), path.read_bytes()
    old = next(tensor for name, tensor in load_file(path).items() if "down_proj" in name).clone()
    with path.open("r+b") as file:
        file.seek(content.index(old.numpy().tobytes()))
        file.write((-old).numpy().tobytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("family", "override"),
    [
        *((family, "runtime.dtype=bfloat16") for family in FAMILIES),
        *(("gpt2", override) for override in ("runtime.dtype=float32", "runtime.weights=int8")),
    ],
)
def test_a_second_load_packs_nothing_and_gives_the_same_logits(tiny_of, pack_calls, family, override):
    expected = compute_logits(tiny_of(family), override)
    assert pack_calls
    pack_calls.clear()
    assert torch.equal(compute_logits(tiny_of(family), override), expected)
    assert not pack_calls


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_checkpoint_rewritten_with_the_same_size_and_mtime_is_packed_again(tmp_path, shard_size):
    directory = write_model(tmp_path / "model", shard_size=shard_size)
    original = compute_logits(directory)
    paths = [path for path in sorted(directory.glob("*.safetensors")) if b"down_proj" in path.read_bytes()]
    rewrite_in_place(paths[-1])
    assert torch.equal(logits := compute_logits(directory), compute_uncached_logits(directory))
    assert not torch.equal(logits, original)


def test_a_checkpoint_that_changes_during_packing_is_not_cached(checkpoint, entry_directory, monkeypatch):
    pack, pending = NumbaModelOps.pack_weight, [checkpoint / "model.safetensors"]

    def rewrite_and_pack(*arguments, **options):
        while pending:
            rewrite_in_place(pending.pop())
        return pack(*arguments, **options)

    monkeypatch.setattr(NumbaModelOps, "pack_weight", rewrite_and_pack)
    compute_logits(checkpoint)
    assert not list(entry_directory.glob("weights-*"))


def test_a_changed_config_takes_effect(checkpoint):
    original, path = compute_logits(checkpoint), checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "gelu_new"}))
    assert torch.equal(logits := compute_logits(checkpoint), compute_uncached_logits(checkpoint))
    assert not torch.equal(logits, original)


@pytest.mark.parametrize("change", ["dtype", "int8", "kernels", "loader", "target", "features", "torch"])
def test_each_input_of_the_layout_is_in_the_key(tiny, monkeypatch, pack_calls, change):
    model_info, numba = ModelInfo(str(tiny)), backend("numba")
    load_model(model_info, numba)
    pack_calls.clear()
    match change:
        case "dtype":
            numba = backend("numba", "bfloat16")
        case "kernels":
            numba = replace(numba, build="other")
        case "loader":
            monkeypatch.setattr(disk_cache, "hash_producer_sources", lambda: ["other"])
        case "target":
            monkeypatch.setattr(target, "TARGET", target.TARGET._replace(byte_dot="other"))
        case "features":
            monkeypatch.setattr(target, "CPU_FEATURES", "+other")
        case "torch":
            monkeypatch.setattr(torch, "__version__", "99.0.0")
    load_model(model_info, numba, LINEAR_METHODS["int8" if change == "int8" else "native"])
    assert pack_calls


@pytest.mark.parametrize(
    "corrupt_content", [lambda content: content[:-5000], lambda content: b"\x7f" * 64 + content[64:]]
)
def test_corrupt_entries_are_replaced(tiny, entry_directory, pack_calls, corrupt_content):
    expected = compute_logits(tiny)
    for path in entry_directory.glob("*.entry"):
        path.write_bytes(corrupt_content(path.read_bytes()))
    for is_packed in True, False:
        pack_calls.clear()
        assert torch.equal(compute_logits(tiny), expected)
        assert bool(pack_calls) == is_packed


def test_an_unexpected_tensor_is_rejected_at_every_load(checkpoint):
    path = checkpoint / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | {"surplus": torch.ones(1)}, path)
    for _ in range(2):
        with pytest.raises(UserError, match="unexpected tensor: surplus"):
            compute_logits(checkpoint)


def test_the_torch_back_end_caches_no_weights(tiny, entry_directory):
    compute_logits(tiny, "runtime.backend=torch")
    assert [path.name.partition("-")[0] for path in entry_directory.glob("*.entry")] == ["spec"]


@pytest.mark.parametrize("method", ["medusa", "redrafter", "eagle", "dflash"])
def test_a_cached_head_drafts_the_same_trees_until_its_file_changes(checkpoint, pack_calls, method):
    path = write_untrained_heads(checkpoint) / f"{method}.safetensors"

    def collect_drafts():
        pack_calls.clear()
        pipeline = make_pipeline(checkpoint, f"mode={method}", f"drafter.path={path}", "tree=dynamic")
        drafts = record_drafts(pipeline)
        pipeline.generate(token_ids=random_tokens(9), max_new_tokens=6)
        return drafts

    expected = collect_drafts()
    assert any(expected)
    assert collect_drafts() == expected
    assert len(pack_calls) <= (method == "redrafter")  # its small recurrent matrix is packed at every load
    metadata = {"specpipe_head": read_header(path).model_dump_json()}
    tensors = {
        name: tensor.flip(0) if tensor.dim() == 2 else tensor.clone() for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, metadata)
    collect_drafts()
    assert len(pack_calls) > 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_spec_equals_the_computed_one(tiny_of, monkeypatch, family):
    computed, compute_spec = [], spec_parser._build_spec
    monkeypatch.setattr(
        spec_parser, "_build_spec", lambda *inputs: computed.append(compute_spec(*inputs)) or computed[-1]
    )
    specs = [ModelInfo(str(tiny_of(family))).spec for _ in range(2)]
    assert list(map(repr, specs)) == list(map(repr, computed * 2))
    monkeypatch.setattr(disk_cache, "get_library_version", lambda name: "0")
    ModelInfo(str(tiny_of(family)))
    assert len(computed) == 2
