"""Reads config.json with transformers. An unsupported feature raises an error that names its key."""

from typing import Any

import torch

from specpipe_kernels.tensors import Activation

from ...core.errors import UserError
from ...core.model_spec import MixerSpec, ModelSpec
from ..families import BIAS_KEYS, FAMILIES, Family
from .config_reader import ConfigReader, make_unsupported_error

MAX_LAYER_COUNT = 1024
DEFAULT_MAX_POSITIONS = 1 << 17  # for a config without max_position_embeddings
ACTIVATIONS = dict.fromkeys(("silu", "swish"), Activation.SILU)
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Activation.GELU)

# Keys that change the computation, each with its neutral value. Any other value requires `Family.features`.
FEATURES: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "embeddings_scale_by_sqrt_dim": True,
    "final_logit_softcapping": None,
    "is_causal": True,
    "layer_types": None,
    "logits_soft_cap": None,
    "long_mscale": None,
    "mrope_section": None,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": {},
    "query_pre_attn_scalar": None,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "short_mscale": None,
    "sliding_window": None,
    "transformers_weights": None,
    "use_bidirectional_attention": False,
}


def get_stored_dtype(config: dict[str, Any]) -> str:
    dtype = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return dtype if dtype in ("bfloat16", "float16") else "float32"


def find_family(raw_config: dict[str, Any]) -> Family:
    model_type, architecture = raw_config.get("model_type"), (raw_config.get("architectures") or [None])[0]
    family = FAMILIES.get(str(model_type))
    if family is None or architecture not in (None, family.architecture):
        architecture_text = f"{architecture}, " if architecture else ""
        raise UserError(
            f"unsupported architecture ({architecture_text}model_type {model_type}); "
            f"expected a causal language model of one of these types: {', '.join(FAMILIES)}"
        )
    return family


def load_config(family: Family, raw_config: dict[str, Any]) -> ConfigReader:
    """Apply the defaults of transformers, and reject the features that `family` does not support."""
    import transformers

    for key in ("num_hidden_layers", "n_layer"):
        if not 0 < raw_config.get(key, 1) <= MAX_LAYER_COUNT:
            raise make_unsupported_error(key, raw_config[key])
    config = getattr(transformers, family.config_class).from_dict(dict(raw_config))
    for settings in raw_config, getattr(config, "rope_parameters", None) or {}:
        for key, value in settings.items():
            if key not in family.features and value not in (None, FEATURES.get(key, value)):
                raise make_unsupported_error(key, value)
    return ConfigReader(config, has_rope="positions" not in family.part_names)


def read_model_spec(
    reader: ConfigReader, family: Family, mixers: tuple[MixerSpec, ...], generation_config: dict[str, Any]
) -> ModelSpec:
    get_value = reader.get_value
    hidden_size, head_count = get_value("hidden_size"), get_value("num_attention_heads")
    activation, kv_head_count = get_value(family.activation_key), get_value("num_key_value_heads", head_count)
    if activation not in ACTIVATIONS:
        raise make_unsupported_error(family.activation_key, activation)
    if head_count % kv_head_count:
        raise make_unsupported_error("num_key_value_heads", kv_head_count)
    is_griffin = "lru" in family.part_names
    embedding_scale = torch.tensor(hidden_size**0.5 if family.is_gemma else 1.0)
    biased_parts = [part for key, parts in BIAS_KEYS.items() if get_value(key) for part in parts]
    if (eos := generation_config.get("eos_token_id")) is None:
        eos = get_value("eos_token_id", ())
    eos_ids = list(eos) if isinstance(eos, list | tuple) else [eos]
    if not all(type(token) is int for token in eos_ids):
        raise UserError(f"eos_token_id should be a token id or a list of them, got {eos!r:.60}")
    return ModelSpec(
        part_names=family.part_names,
        biased_parts=(*family.biased_parts, *biased_parts),
        is_transposed=family.is_transposed,
        mixers=mixers,
        hidden_size=hidden_size,
        mlp_size=get_value("intermediate_size", get_value("n_inner", 4 * hidden_size)) // (2 if is_griffin else 1),
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_size=reader.head_size,
        vocab_size=get_value("vocab_size"),
        max_positions=get_value("max_position_embeddings", DEFAULT_MAX_POSITIONS),
        activation=ACTIVATIONS[activation],
        is_gated=family.is_gated,
        norm_eps=get_value("rms_norm_eps", get_value("layer_norm_epsilon")),
        norm_offset=float(family.is_gemma),
        embedding_scale=float(embedding_scale.bfloat16() if is_griffin else embedding_scale),  # as in training
        logit_softcap=float(get_value("final_logit_softcapping", get_value("logits_soft_cap", 0))),
        tied_embeddings=get_value("tie_word_embeddings"),
        stored_dtype=get_stored_dtype({"dtype": get_value("dtype")}),
        eos_ids=tuple(token for token in eos_ids if 0 <= token < get_value("vocab_size")),  # no other id is generated
    )


def read_layer_types(reader: ConfigReader, family: Family) -> list[str]:
    """Return a key of `MIXER_CLASSES` for each layer."""
    default_name = "sliding_attention" if reader.get_value("sliding_window") else "full_attention"
    pattern = reader.get_value(family.layer_types_key) or [default_name]  # repeats if there are more layers
    names = [pattern[index % len(pattern)] for index in range(reader.get_value("num_hidden_layers"))]
    for name in names:
        if name not in family.layer_types:
            raise make_unsupported_error(family.layer_types_key, name)
    return [family.layer_types[name] for name in names]
