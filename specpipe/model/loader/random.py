"""`model.path=random:NAME`: random weights in the shapes of a real model, for timing without a download."""

import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from .checkpoint import Checkpoint

RANDOM_PREFIX = "random:"

_COMMON = {"dtype": "bfloat16", "eos_token_id": None}
_LLAMA = _COMMON | {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072, "rope_theta": 5e5}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "recurrentgemma-2b": _COMMON
    | {"model_type": "recurrent_gemma", "vocab_size": 256000, "hidden_size": 2560, "intermediate_size": 15360}
    | {"num_hidden_layers": 26, "num_attention_heads": 10, "num_key_value_heads": 1, "attention_window_size": 2048},
}


def make_random_tensor(name: str, *shape: int) -> Tensor:
    """Seeded by `name`. Each matrix row is the previous row shifted by one, so that few values are sampled."""
    if "norm" in name:
        return torch.ones(shape)
    values = torch.randn(sum(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return (values * shape[-1] ** -0.5).bfloat16().as_strided(shape, [1] * len(shape)).contiguous()


class RandomCheckpoint(Checkpoint):
    """Has no files, and generates any requested tensor."""

    is_random = True

    def read_config(self) -> dict[str, Any]:
        if (name := self.path.removeprefix(RANDOM_PREFIX)) not in CONFIGS:
            paths = ", ".join(RANDOM_PREFIX + name for name in CONFIGS)
            raise UserError(f"{self.label}: the random models are {paths}")
        return CONFIGS[name]

    def find_file(self, name: str) -> Path | None:
        return None

    @property
    def tensor_names(self) -> Collection[str]:
        return ()

    def validate_tensor(self, name: str, tensor: Tensor) -> None:
        pass

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        return make_random_tensor(name, *shape)
