"""A decoder layer: a token mixer, then an MLP."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from specpipe_kernels.tensors import Matrix, Norm

from ..loader.weight_loader import WeightLoader
from ..workspace import Workspace
from .base import Mixer
from .mlp import Mlp
from .table import MIXER_CLASSES


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer[Any, Any]
    mlp: Mlp

    @classmethod
    def load_weights(
        cls, loader: WeightLoader, prefix: str, index: int, input_size: int = 0, has_input_norm: bool = True
    ) -> Self:
        """A draft head's first layer may have an `input_size` other than the hidden size, or no input norm."""
        spec, input_size = loader.spec.mixers[index], input_size or loader.spec.hidden_size
        mixer = MIXER_CLASSES[spec.layer_type].load_weights(loader, prefix, spec, input_size, has_input_norm)
        return cls(mixer, Mlp.load_weights(loader, prefix))

    @property
    def input_norm(self) -> Norm | None:
        return self.mixer.residual.pre_norm

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.mixer.matrices, *self.mlp.matrices

    def add_outputs(self, workspace: Workspace, mixer_output: Tensor, hidden: Tensor, next_norm: Norm | None) -> None:
        """Add the mixer's output to the residual stream `hidden`, and then the MLP's."""
        self.mixer.residual.add_output(workspace, mixer_output, hidden, self.mlp.residual.pre_norm)
        self.mlp.forward(workspace, hidden, next_norm)
