"""The tables of layer types and weight formats."""

from dataclasses import dataclass, replace
from typing import get_args

import pytest
import torch

from specpipe.core.runtime_settings import WeightFormat
from specpipe.model.families import FAMILIES
from specpipe.model.info import ModelInfo
from specpipe.model.layers.attention import AttentionMixer
from specpipe.model.layers.table import MIXER_CLASSES
from specpipe.model.quantization import LINEAR_METHODS
from specpipe.model.weights import count_model_bytes, load_model
from support import backend, make_decoder, random_tokens, run_prompt, write_model


def test_the_config_accepts_exactly_the_formats_in_the_table():
    assert set(get_args(WeightFormat)) == LINEAR_METHODS.keys()


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", LINEAR_METHODS)
def test_byte_counts_equal_the_size_of_the_packed_matrices(tmp_path, name, is_tied):
    model_info, method = ModelInfo(str(write_model(tmp_path, tie_word_embeddings=is_tied))), LINEAR_METHODS[name]
    model = load_model(model_info, backend("torch"), method)
    matrices = model.embedding, model.lm_head, *(matrix for layer in model.layers for matrix in layer.matrices)
    bytes_by_address = {matrix.data.data_ptr(): matrix.data.nbytes for matrix in matrices}
    assert count_model_bytes(model.spec, torch.float32, method) == sum(bytes_by_address.values())
    scales = model.lm_head.scales
    assert method.count_scale_bytes(model.spec.vocab_size) == (0 if scales is None else scales.nbytes)


def test_a_new_layer_type_needs_only_a_class_and_a_table_row(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class LocalAttentionMixer(AttentionMixer):
        @classmethod
        def parse_spec(cls, config, layer_type, layer_index):
            return replace(super().parse_spec(config, layer_type, layer_index), window=1)

    directory = write_model(tmp_path)
    monkeypatch.setitem(MIXER_CLASSES, "local_attention", LocalAttentionMixer)
    monkeypatch.setitem(
        FAMILIES, "llama", replace(FAMILIES["llama"], layer_types={"full_attention": "local_attention"})
    )
    decoder, tokens = make_decoder(directory, "runtime.backend=torch"), random_tokens(9)
    assert {type(layer.mixer) for layer in decoder.layers} == {LocalAttentionMixer}
    # With a window of 1, a token's logits do not depend on the tokens before it.
    torch.testing.assert_close(run_prompt(decoder, tokens)[0][-1], run_prompt(decoder, tokens[-1:], slot=1)[0][0])
