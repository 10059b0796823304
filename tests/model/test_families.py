"""Each model family against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from specpipe import UserError
from support import (
    FAMILIES,
    Oracle,
    make_decoder,
    make_job,
    make_pipeline,
    needs_triton,
    random_tokens,
    run_prompt,
    write_model,
)


def make_rope_config(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0} | settings}


ORIGINAL_CONTEXT = {"original_max_position_embeddings": 32}
LONGROPE = make_rope_config("longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[2.0, 3.0, 5.0]) | ORIGINAL_CONTEXT
VARIANTS = {
    "tied_and_sharded": {"tie_word_embeddings": True, "shard_size": "40KB", "num_key_value_heads": 6},
    "llama3_rope": make_rope_config(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL_CONTEXT
    ),
    "biases_and_linear_rope": {"attention_bias": True, "mlp_bias": True} | make_rope_config("linear", factor=3.0),
    "dynamic_rope": make_rope_config("dynamic", factor=3.0),
    "yarn": {"family": "qwen3", "attention_bias": True} | make_rope_config("yarn", factor=8.0, **ORIGINAL_CONTEXT),
    "windowed_phi3": {"family": "phi3", "sliding_window": 20},
    "mistral_without_a_window": {"family": "mistral", "sliding_window": None},
    "two_ropes": {
        "family": "gemma3_text",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": make_rope_config("linear", factor=8.0)["rope_parameters"],
            "sliding_attention": make_rope_config("default")["rope_parameters"],
        },
    },
    "gpt2_scaled_by_layer": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True, "n_inner": 50},
    "unscaled_gpt2": {"family": "gpt2", "scale_attn_weights": False},
    "griffin_ending_in_recurrence": {"family": "recurrent_gemma", "num_hidden_layers": 4, "conv1d_width": 2},
}
CASES = {family: {"family": family} for family in FAMILIES} | VARIANTS


def run_transformers(directory, tokens, **options):
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
        return model(torch.tensor([tokens]), use_cache=False, **options)


def copy_with_config_changes(directory, destination, **changes):
    shutil.copytree(directory, destination)
    (destination / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | changes))
    return destination


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, case) for name in ("torch", "numba") for case in CASES),
        *(pytest.param("triton", family, marks=needs_triton) for family in FAMILIES),
    ],
)
def test_float32_logits_and_aux_hidden_states_match_transformers(tmp_path, name, case):
    directory, tokens = write_model(tmp_path, **CASES[case]), random_tokens(11 if name == "triton" else 80)
    assert (directory / "model.safetensors.index.json").exists() == ("sharded" in case)
    expected = run_transformers(directory, tokens, output_hidden_states=True)
    decoder = make_decoder(directory, f"runtime.backend={name}", aux_layers=(1, 0))
    (first, hidden), (second, _) = run_prompt(decoder, tokens[:6]), run_prompt(decoder, tokens[6:], start=6)
    torch.testing.assert_close(torch.cat([first, second]), expected.logits[0], atol=2e-4, rtol=0)
    torch.testing.assert_close(hidden, torch.cat(expected.hidden_states[1::-1])[:, :6], atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_the_weights_is_known_before_they_load(tiny_of, family):
    tensors = load_file(tiny_of(family) / "model.safetensors")
    matrices = (
        tensor
        for name, tensor in tensors.items()
        if tensor.dim() > 1 and name.endswith("weight") and "conv" not in name
    )
    assert make_job(tiny_of(family)).target.spec.parameter_count == sum(tensor.numel() for tensor in matrices)


@pytest.mark.parametrize("policy", ["paged", "contiguous"])
def test_longrope_switches_the_whole_sequence_as_transformers_does(tmp_path, policy):
    directory, prompt = write_model(tmp_path, family="phi3", **LONGROPE), random_tokens(20)
    text = list(prompt)
    for _ in range(30):
        text.append(int(run_transformers(directory, text).logits[0, -1].argmax()))
    pipeline = make_pipeline(directory, "tree=chain", f"cache={policy}", drafter=Oracle(text[20:]))
    result = pipeline.generate(token_ids=prompt, max_new_tokens=30)
    assert (result.token_ids, result.rounds) == (text[20:], 7)
    pipeline.stages.drafter.output = []
    for length in 40, 31, 32, 33:  # prefix cache entries must not be reused across the threshold
        assert pipeline.generate(token_ids=text[:length], max_new_tokens=5).token_ids == text[length : length + 5]


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma_3_loads_only_its_text_decoder(tiny_of, tmp_path, prefix):
    text, tokens = tiny_of("gemma3_text"), random_tokens(20)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=json.loads((text / "config.json").read_text()), vision_config=vision)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    vision_tensors = {
        name: tensor for name, tensor in load_file(tmp_path / "model.safetensors").items() if "language" not in name
    }
    text_tensors = {
        name.replace("model.", prefix): tensor for name, tensor in load_file(text / "model.safetensors").items()
    }
    assert any("vision_tower" in name for name in vision_tensors)
    save_file(vision_tensors | text_tensors, tmp_path / "model.safetensors")
    assert torch.equal(*(run_prompt(make_decoder(directory), tokens)[0] for directory in (tmp_path, text)))


def test_any_of_several_eos_ids_ends_a_request(tiny, tmp_path):
    prompts = [random_tokens(9, seed) for seed in range(2)]
    outputs = [make_pipeline(tiny).generate(token_ids=prompt, max_new_tokens=4).token_ids for prompt in prompts]
    directory = copy_with_config_changes(tiny, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [output[-1] for output in outputs]}))
    results = [make_pipeline(directory).generate(token_ids=prompt) for prompt in prompts]
    assert [(result.token_ids, result.finish_detail) for result in results] == [(output, "eos") for output in outputs]


@pytest.mark.parametrize(
    ("family", "change", "expected_error"),
    [
        ("llama", {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "unsupported .*MambaForCausalLM"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", make_rope_config("proportional"), "rope_type=proportional"),
        ("llama", make_rope_config("default", partial_rotary_factor=0.6), "partial_rotary_factor=0.6"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"sliding_window": 8}, "sliding_window=8"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_size": "wide"}, "config.json is not valid"),
        ("llama", {"intermediate_size": 71}, r"gate_proj.weight has shape \[70, 60\], expected \[71, 60\]"),
        ("llama", {"num_hidden_layers": 3}, "is missing the tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "unexpected tensor: model.layers.1"),
        ("llama", {"num_hidden_layers": 10**8}, "num_hidden_layers=100000000"),
        ("llama", {"intermediate_size": 10**11}, r"needs 144,000.00 GB for its weights; [\d.]+ GB are free"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types=chunked_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("recurrent_gemma", {"block_types": ["recurrent", "mamba"]}, "block_types=mamba"),
    ],
)
def test_an_unsupported_config_is_rejected_with_its_key(tiny_of, tmp_path, family, change, expected_error):
    with pytest.raises(UserError, match=expected_error):
        make_pipeline(copy_with_config_changes(tiny_of(family), tmp_path / "model", **change))
