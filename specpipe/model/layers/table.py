"""The layer types. A new one is a module with a `Mixer` and its `MixerSpec`, and a row of `MIXER_CLASSES`."""

from typing import Any

from .attention import AttentionMixer
from .base import Mixer
from .recurrent import RecurrentMixer

# By layer type. `Family.layer_types` maps the names in config.json to these keys.
MIXER_CLASSES: dict[str, type[Mixer[Any, Any]]] = {
    "full_attention": AttentionMixer,
    "sliding_attention": AttentionMixer,
    "rg_lru": RecurrentMixer,
}
