"""The dense MLP, with or without a gate projection."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from specpipe_kernels.tensors import Epilogue, Matrix, Norm

from ..loader.weight_loader import WeightLoader
from ..quantization import LinearMethod
from ..workspace import Workspace
from .base import ResidualConnection


@dataclass(frozen=True)
class Mlp:
    up_projection: Matrix  # with the gate projection, if there is one
    residual: ResidualConnection
    linear_method: LinearMethod

    @classmethod
    def load_weights(cls, loader: WeightLoader, prefix: str) -> Self:
        spec = loader.spec
        output_sizes, epilogue = [spec.mlp_size] * (1 + spec.is_gated), Epilogue(spec.activation, spec.is_gated)
        up_projection = loader.load_matrix(prefix, "up", output_sizes, spec.hidden_size, epilogue)
        residual = ResidualConnection.load_weights(loader, prefix, "mlp", "down", spec.mlp_size)
        return cls(up_projection, residual, loader.linear_method)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.up_projection, self.residual.projection

    def forward(self, workspace: Workspace, hidden: Tensor, next_norm: Norm | None) -> None:
        """Add the MLP's output to the residual stream `hidden`."""
        output = workspace.get_buffer("mlp", hidden.shape[0], self.up_projection.outputs, is_operand=True)
        self.linear_method.multiply_matrix(
            workspace.backend, hidden, self.up_projection, output, self.residual.pre_norm
        )
        self.residual.add_output(workspace, output, hidden, next_norm)
