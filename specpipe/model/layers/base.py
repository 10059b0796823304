"""The interface of a token mixer, and the residual connection that mixers and MLPs share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from torch import Tensor

from specpipe_kernels.tensors import KeyValues, Matrix, Norm, Pages, Rows

from ...core.model_spec import MixerSpec
from ...core.rope import Rope
from ..loader.config_reader import ConfigReader
from ..loader.weight_loader import WeightLoader
from ..quantization import LinearMethod
from ..workspace import Workspace


class LayerResources(NamedTuple):
    """The tensors that a `Stack` allocates for one of its layers."""

    pool: KeyValues | Tensor  # as the mixer's `state_spec` describes
    pages: Pages
    rope_tables: Mapping[Rope, Tensor]
    rope_offsets: Tensor  # [slots]: the row of a RoPE table that holds position 0


@dataclass(frozen=True)
class ResidualConnection:
    """The norm before a mixer or an MLP, and the projection that adds its output to the residual stream."""

    pre_norm: Norm | None
    projection: Matrix
    post_norm: Norm | None
    linear_method: LinearMethod

    @classmethod
    def load_weights(
        cls, loader: WeightLoader, prefix: str, sublayer: str, part: str, input_size: int, has_pre_norm: bool = True
    ) -> Self:
        """`sublayer` is "mixer" or "mlp". `part` names the projection, which has `input_size` inputs."""
        post_norm_part = f"{sublayer}_post_norm"
        post_norm = loader.load_norm(prefix, post_norm_part) if post_norm_part in loader.spec.part_names else None
        pre_norm = loader.load_norm(prefix, f"{sublayer}_norm") if has_pre_norm else None
        projection = loader.load_matrix(prefix, part, [loader.spec.hidden_size], input_size)
        return cls(pre_norm, projection, post_norm, loader.linear_method)

    def add_output(self, workspace: Workspace, x: Tensor, hidden: Tensor, next_norm: Norm | None) -> None:
        """Add the projection of `x` to `hidden`. A back end may fuse `next_norm`, the next norm of `hidden`."""
        if self.post_norm is None:
            return workspace.ops.linear_residual(x, self.projection, hidden, next_norm)
        projected = workspace.get_buffer("projected", *hidden.shape)
        self.linear_method.multiply_matrix(workspace.backend, x, self.projection, projected)
        workspace.ops.normalize(projected, self.post_norm, hidden, accumulate=True)


class Mixer[SpecT: MixerSpec, StateT](ABC):
    """The weights and the forward pass of a token mixer.

    Several stacks may share a mixer, so each passes in its own `StateT`, from `bind_state`.
    """

    spec_class: ClassVar[type[MixerSpec]]
    residual: ResidualConnection

    @classmethod
    @abstractmethod
    def parse_spec(cls, config: ConfigReader, layer_type: str, layer_index: int) -> SpecT: ...

    @classmethod
    @abstractmethod
    def load_weights(cls, loader: WeightLoader, prefix: str, spec: SpecT, input_size: int, has_pre_norm: bool) -> Self:
        """Load the tensors whose names start with `prefix`."""

    @property
    @abstractmethod
    def matrices(self) -> tuple[Matrix, ...]: ...

    @abstractmethod
    def bind_state(self, resources: LayerResources) -> StateT: ...

    @abstractmethod
    def update_state(self, workspace: Workspace, state: StateT, x: Tensor, norm: Norm | None, rows: Rows) -> Tensor:
        """Write `rows` to the cache, from the input `x` after `norm`. Return the mixer's output buffer."""

    def compute_output(self, workspace: Workspace, state: StateT, rows: Rows, output: Tensor) -> None:  # noqa: B027
        """Complete `output`, if `update_state` has not. A pass that only fills the cache skips this."""
