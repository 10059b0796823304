"""The model families, as data: the properties of each that config.json does not state."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# The module name of each part. Those of a layer follow "{layers}.{index}."; space-separated modules are fused.
LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "layers": "layers",
    "final_norm": "norm",
    "mixer_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
}
QK_NORM_NAMES = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
GEMMA_NAMES = LLAMA_NAMES | {
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "layers": "h",
    "final_norm": "ln_f",
    "mixer_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
GRIFFIN_NAMES = LLAMA_NAMES | {
    "final_norm": "final_norm",
    "mixer_norm": "temporal_pre_norm",
    "qkv": "temporal_block.q_proj temporal_block.k_proj temporal_block.v_proj",
    "attention_out": "temporal_block.o_proj",
    "recurrent_in": "temporal_block.linear_x",
    "recurrent_gate": "temporal_block.linear_y",
    "recurrent_out": "temporal_block.linear_out",
    "convolution": "temporal_block.conv_1d",
    "lru": "temporal_block.rg_lru",
    "mlp_norm": "channel_pre_norm",
    "up": "mlp_block.gate_proj mlp_block.up_proj",
    "down": "mlp_block.down_proj",
}
BIAS_KEYS = {"attention_bias": ("qkv", "attention_out"), "mlp_bias": ("up", "down")}
ATTENTION_TYPES = {"full_attention": "full_attention", "sliding_attention": "sliding_attention"}


@dataclass(frozen=True)
class Family:
    architecture: str
    config_class: str  # in transformers, which supplies the defaults
    part_names: Mapping[str, str]
    features: tuple[str, ...] = ()  # the keys of `loader.config.FEATURES` that this family supports
    biased_parts: tuple[str, ...] = ()  # in addition to those that `BIAS_KEYS` enable
    activation_key: str = "hidden_act"
    layer_types_key: str = "layer_types"
    # From each value of `layer_types_key` to a key of `MIXER_CLASSES`.
    layer_types: Mapping[str, str] = field(default_factory=ATTENTION_TYPES.copy)
    is_gated: bool = True
    is_transposed: bool = False
    is_gemma: bool = False  # norm weights are stored minus 1, and embeddings are scaled by sqrt(hidden_size)


_WINDOW_FEATURES = "sliding_window", "layer_types"
_GEMMA = Family("", "", GEMMA_NAMES, activation_key="hidden_activation", is_gemma=True)
_GEMMA_FEATURES = *_WINDOW_FEATURES, "query_pre_attn_scalar", "final_logit_softcapping"
_GEMMA3 = replace(
    _GEMMA, config_class="Gemma3TextConfig", part_names=GEMMA_NAMES | QK_NORM_NAMES, features=_GEMMA_FEATURES
)

FAMILIES = {  # by model_type
    "llama": Family("LlamaForCausalLM", "LlamaConfig", LLAMA_NAMES),
    "mistral": Family("MistralForCausalLM", "MistralConfig", LLAMA_NAMES, _WINDOW_FEATURES),
    "qwen2": Family("Qwen2ForCausalLM", "Qwen2Config", LLAMA_NAMES, _WINDOW_FEATURES, biased_parts=("qkv",)),
    "qwen3": Family("Qwen3ForCausalLM", "Qwen3Config", LLAMA_NAMES | QK_NORM_NAMES, _WINDOW_FEATURES),
    "gemma2": replace(
        _GEMMA,
        architecture="Gemma2ForCausalLM",
        config_class="Gemma2Config",
        features=(*_GEMMA_FEATURES, "attn_logit_softcapping"),
    ),
    "gemma3_text": replace(_GEMMA3, architecture="Gemma3ForCausalLM"),
    "gemma3": replace(_GEMMA3, architecture="Gemma3ForConditionalGeneration"),  # only its text_config is read
    "phi3": Family(
        "Phi3ForCausalLM",
        "Phi3Config",
        LLAMA_NAMES | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"},
        ("sliding_window", "partial_rotary_factor"),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        "GPT2Config",
        GPT2_NAMES,
        ("scale_attn_by_inverse_layer_idx",),
        biased_parts=("qkv", "attention_out", "up", "down", "mixer_norm", "mlp_norm", "final_norm"),
        activation_key="activation_function",
        is_gated=False,
        is_transposed=True,
    ),
    "recurrent_gemma": replace(
        _GEMMA,
        architecture="RecurrentGemmaForCausalLM",
        config_class="RecurrentGemmaConfig",
        part_names=GRIFFIN_NAMES,
        features=(*_WINDOW_FEATURES, "partial_rotary_factor", "logits_soft_cap"),
        biased_parts=("attention_out", "up", "down", "recurrent_in", "recurrent_gate", "recurrent_out"),
        layer_types_key="block_types",
        layer_types=ATTENTION_TYPES | {"recurrent": "rg_lru", "attention": "sliding_attention"},
    ),
}
