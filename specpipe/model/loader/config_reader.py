"""Reads values and RoPE settings from a transformers config."""

from typing import Any

import torch

from ...core.errors import UserError
from ...core.rope import Rope

# `dynamic` differs from `default` only beyond the context length, which no request exceeds.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")


def make_unsupported_error(key: str, value: Any) -> UserError:
    return UserError(f"{key}={value!s:.60} in config.json is not supported")


class ConfigReader:
    """Wraps a transformers config, so that layers parse their specs without depending on transformers."""

    def __init__(self, config: Any, has_rope: bool) -> None:
        self._config, self._has_rope = config, has_rope
        self._ropes: dict[str, Rope] = {}
        self.head_size: int = self.get_value("head_dim", config.hidden_size // config.num_attention_heads)

    def get_value(self, key: str, default: Any = None) -> Any:
        """Return `default` if `key` is absent or null."""
        value = getattr(self._config, key, None)
        return default if value is None else value

    def read_rope(self, layer_type: str) -> Rope:
        """A model with learned position embeddings gets a `Rope` that rotates nothing."""
        if layer_type not in self._ropes:
            self._ropes[layer_type] = self._compute_rope(layer_type) if self._has_rope else Rope()
        return self._ropes[layer_type]

    def _compute_rope(self, layer_type: str) -> Rope:
        config, head_size = self._config, self.head_size
        is_per_layer = layer_type in config.rope_parameters
        settings = config.rope_parameters[layer_type] if is_per_layer else config.rope_parameters
        rope_type, rotary_dim = settings["rope_type"], int(head_size * settings.get("partial_rotary_factor", 1))
        if rope_type not in ROPE_TYPES:
            raise make_unsupported_error("rope_type", rope_type)
        if rotary_dim % 2 or rotary_dim > head_size:
            raise UserError(
                f"head_dim={head_size} in config.json gives a rotary dimension of {rotary_dim}; "
                "it must be even and at most head_dim"
            )
        if rope_type == "default":
            exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
            return Rope(tuple((1.0 / settings["rope_theta"] ** exponents).tolist()))
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        def compute_scaled_parameters(length: int | None) -> tuple[tuple[float, ...], float]:
            inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](
                config, seq_len=length, layer_type=layer_type if is_per_layer else None
            )
            return tuple(inv_freq.tolist()), float(attention_factor)

        threshold = settings["original_max_position_embeddings"] if rope_type == "longrope" else None
        inv_freq, attention_factor = compute_scaled_parameters(None)
        long_inv_freq = compute_scaled_parameters(threshold + 1)[0] if threshold else ()
        return Rope(inv_freq, attention_factor, threshold, long_inv_freq)
