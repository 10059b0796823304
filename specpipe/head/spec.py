"""A head's architecture and tensors, independent of the checkpoint format."""

import string
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..core.schema import Count, Positive, Schema
from ..model.families import FAMILIES
from ..model.loader.checkpoint import TensorSource
from ..model.loader.config_reader import make_unsupported_error
from ..model.spec_parser import parse_spec

LAYER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
AUTOREGRESSIVE_DEPTH = 8  # EAGLE and ReDrafter have no depth limit, but no published head was trained beyond this
ID_DTYPES = (torch.int64, torch.int32, torch.int16)
INDEX_DTYPES = {"token_map": ID_DTYPES, "d2t": ID_DTYPES, "t2d": (torch.bool, torch.uint8, *ID_DTYPES)}

Config = dict[str, Any]  # a config.json, or the fields of a HeadSpec


class HeadSpec(Schema):
    """The field names are keys of stored heads."""

    kind: str  # a key of `HEAD_CLASSES`, followed by a version number if the method has several
    # The auxiliary hidden layers: i is the input of the target's layer i; its layer count is the final norm's output.
    taps: Annotated[list[Count], Field(min_length=1)]
    depth: Annotated[int, Field(ge=1, le=128)]  # the maximum draft depth
    width: Positive  # the input size of the output matrix
    vocabulary: Positive
    output: str | None = None  # the output matrix's name, with {k} for a Medusa head's index; None is the target's
    bias: bool = False  # whether the residual blocks, or EAGLE-1's fc, have a bias
    # Medusa and ReDrafter:
    blocks: Annotated[int, Field(ge=0, le=64)] = 0  # the number of residual blocks before the output matrix
    block_name: str = ""  # with {k} as above, and {j} for the block's index
    rnn: bool = False
    # EAGLE and DFlash:
    transformer: Config = {}  # the config.json of the decoder layers
    first_layer: str = "layers.0"
    qkv_bias: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False  # whether a child reads its parent's hidden state after the final norm
    mask_token: Count = 0
    embedding_scale: float = 1.0
    from_anchor: bool = False  # whether the root's position in the block also predicts a token
    causal: list[bool] = []  # for each layer: whether attention within the block is causal

    @property
    def method(self) -> str:
        return self.kind.rstrip(string.digits)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The distinct `taps`, in ascending order."""
        return tuple(sorted(set(self.taps)))

    def parse_layer_spec(self) -> ModelSpec:
        family = "qwen3" if self.kind == "dflash" else self.transformer.get("model_type", "llama")
        if family not in LAYER_FAMILIES:
            raise make_unsupported_error("model_type", family)
        return parse_spec(FAMILIES[family], self.transformer, {})


def get_default_aux_layers(layer_count: int) -> list[int]:
    """Return EAGLE-3's low, middle and high layers."""
    return [min(2, layer_count - 1), layer_count // 2, max(layer_count - 3, 0)]


@dataclass
class HeadCheckpoint(TensorSource):
    label: str
    spec: HeadSpec
    tensors: dict[str, Tensor]

    @property
    def tensor_names(self) -> Collection[str]:
        return self.tensors.keys()

    @cached_property
    def layer_spec(self) -> ModelSpec:
        return self.spec.parse_layer_spec()

    def validate_tensor(self, name: str, tensor: Tensor) -> None:
        if name not in INDEX_DTYPES:
            super().validate_tensor(name, tensor)
        elif tensor.dtype not in INDEX_DTYPES[name]:
            raise UserError(f"{self.label}: {name} has dtype {tensor.dtype}, expected {INDEX_DTYPES[name][0]}")

    def _load_tensor(self, name: str) -> Tensor:
        return self.tensors[name]
