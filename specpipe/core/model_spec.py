"""A model's architecture. Families differ only by these values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from specpipe_kernels.tensors import Activation

from .rope import Rope


@dataclass(frozen=True)
class KVCacheSpec:
    """Keys and values for each position."""

    window: int  # the sliding window; 0 for full attention


@dataclass(frozen=True)
class RecurrentStateSpec:
    """One [kernel_size, width] state for each sequence."""

    kernel_size: int
    width: int


StateSpec = KVCacheSpec | RecurrentStateSpec


def restore_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the lists that JSON made of a dataclass's tuples."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


@dataclass(frozen=True)
class MixerSpec(ABC):
    """The token mixer of one layer. Each module of `model/layers` that defines a mixer subclasses this."""

    layer_type: str  # a key of `MIXER_CLASSES`

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict` and a JSON round trip."""
        return cls(**restore_tuples(fields))

    @property
    @abstractmethod
    def state_spec(self) -> StateSpec:
        """The state that the cache allocates for this layer."""

    def get_rope(self) -> Rope | None:
        return None

    @abstractmethod
    def count_parameters(self, model: "ModelSpec") -> int:
        """Count the weights of the mixer's matrices, including its output projection."""

    @abstractmethod
    def count_activations(self, model: "ModelSpec") -> int:
        """Count the elements per row of the mixer's buffers. Mixers of one class share them."""


@dataclass(frozen=True)
class ModelSpec:
    # The checkpoint's module name for each part; see model/families.py. The model has only the parts listed here.
    part_names: Mapping[str, str]
    biased_parts: tuple[str, ...]  # a norm with a bias is a layer norm
    is_transposed: bool  # whether a layer's matrices are stored as [inputs, outputs]
    mixers: tuple[MixerSpec, ...]  # one per layer
    hidden_size: int
    mlp_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    vocab_size: int
    max_positions: int  # the context length
    activation: Activation
    is_gated: bool  # whether the MLP has a gate projection
    norm_eps: float
    norm_offset: float  # added to each stored norm weight
    embedding_scale: float
    logit_softcap: float  # 0 disables it
    tied_embeddings: bool
    stored_dtype: str
    eos_ids: tuple[int, ...]

    @property
    def layer_count(self) -> int:
        return len(self.mixers)

    @property
    def qkv_size(self) -> int:
        return (self.head_count + 2 * self.kv_head_count) * self.head_size

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct RoPE settings, in layer order."""
        return tuple(dict.fromkeys(filter(None, (mixer.get_rope() for mixer in self.mixers))))

    @cached_property
    def long_rope_threshold(self) -> int | None:
        """LongRoPE: all positions of a sequence longer than this use `Rope.long_inv_freq`."""
        return next((rope.long_threshold for rope in self.ropes), None)

    def uses_long_rope(self, length: int) -> bool:
        return length > (self.long_rope_threshold or length)

    @cached_property
    def parameter_count(self) -> int:
        """The weights of all matrices. Norms and biases are not counted."""
        mixer_count = sum(mixer.count_parameters(self) for mixer in self.mixers)
        mlp_rows = self.layer_count * (2 + self.is_gated) * self.mlp_size
        vocab_rows = (2 - self.tied_embeddings) * self.vocab_size
        position_rows = ("positions" in self.part_names) * self.max_positions
        return mixer_count + self.hidden_size * (mlp_rows + vocab_rows + position_rows)
