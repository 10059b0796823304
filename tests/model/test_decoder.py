import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specpipe import UserError
from specpipe.core.draft import create_layout
from specpipe.model.loader.checkpoint import TensorSource
from specpipe.tree import compile_choices
from specpipe.tree.presets import PRESETS
from specpipe_kernels.tensors import Path, Rows
from support import TUNED, make_decoder, make_pipeline, random_tokens, run_prompt


@pytest.mark.parametrize("aux_layers", [(), (2,)])
def test_selected_rows_get_the_logits_of_a_full_pass(tiny, aux_layers):
    decoder, tokens = make_decoder(tiny, aux_layers=aux_layers), random_tokens(20)
    logits, hidden = run_prompt(decoder, tokens)
    for rows in [3, 19], []:
        selected_logits, selected_hidden = run_prompt(
            decoder, tokens, slot=1, logit_rows=torch.tensor(rows, dtype=torch.long)
        )
        assert torch.equal(selected_logits, logits[rows])
        assert torch.equal(selected_hidden, hidden)


@pytest.mark.parametrize(("name", "dtype"), TUNED)
@pytest.mark.slow
def test_tree_nodes_are_bitwise_equal_to_prefill_across_a_page_boundary(tiny, name, dtype):
    decoder = make_decoder(tiny, f"runtime.backend={name}", f"runtime.dtype={dtype}")
    device, tree = decoder.model.backend.device, compile_choices(PRESETS["eagle_static_25"])
    prompt, nodes = random_tokens(61), torch.tensor(random_tokens(26, seed=1), dtype=torch.int32)
    run_prompt(decoder, prompt, logit_rows=torch.arange(0))
    (group,) = decoder.cache.groups
    for part in group.pool:
        part[:, group.pages.table[1]] = part[:, group.pages.table[0]]
    rows = Rows(nodes, tree.position_offsets + 61, create_layout((0, 26), torch.device("cpu")).slots, tree.packed_mask)
    tree_logits = decoder.forward(rows).logits.to("cpu", copy=True)
    for padded_path in tree.paths[[1, -1, 0]]:
        path = padded_path[padded_path >= 0]
        assert torch.equal(tree_logits[path], run_prompt(decoder, nodes[path].tolist(), start=61)[0])
    lengths, counts = torch.tensor([[0, 62], [0, len(path)]], dtype=torch.int32, device=device)
    decoder.cache.commit_path(lengths, Path(*path.repeat(2, 2, 1).to(device), counts), 0)
    assert torch.equal(*(run_prompt(decoder, [5], 61 + len(path), slot)[0] for slot in range(2)))


def test_the_tiny_model_depends_on_distant_tokens(tiny):
    pipeline, prompt = make_pipeline(tiny, "mode=none", "max_new_tokens=30"), random_tokens(20)
    first, second = (pipeline.generate(token_ids=[start, *prompt]).token_ids for start in (1, 2))
    assert first != second
    assert len(set(first)) > 15


def test_corrupt_and_pickled_weights_are_rejected(tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="is not a valid safetensors file"):
        make_pipeline(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(UserError, match="safetensors only"):
        make_pipeline(weights.parent)


def test_logits_that_are_not_finite_end_the_request_with_an_error(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(TensorSource, "validate_tensor", lambda *_: None)  # it would refuse the weights
    weights = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.embed_tokens.weight"][77] = torch.nan
    save_file(tensors, weights)
    pipeline = make_pipeline(weights.parent, "max_new_tokens=5", "mode=none")
    expected = pipeline.generate(token_ids=[1, 2, 3])
    failed = pipeline.generate(token_ids=[1, 77, 3, 4, 5, 6, 7, 8])
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert pipeline.generate(token_ids=[1, 2, 3]).token_ids == expected.token_ids
