"""Griffin's recurrent block: a causal convolution, then a real-gated linear recurrent unit (RG-LRU)."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor

from specpipe_kernels.tensors import Epilogue, Matrix, Norm, Pages, Recurrence, Rows

from ...core.model_spec import MixerSpec, ModelSpec, RecurrentStateSpec
from ..loader.config_reader import ConfigReader
from ..loader.weight_loader import WeightLoader
from ..quantization import UNQUANTIZED, LinearMethod
from ..workspace import Workspace
from .base import LayerResources, Mixer, ResidualConnection


@dataclass(frozen=True)
class RecurrentSpec(MixerSpec):
    width: int
    kernel_size: int  # of the convolution

    @property
    def state_spec(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(self.kernel_size, self.width)

    def count_parameters(self, model: ModelSpec) -> int:
        return self.width * (3 * model.hidden_size + 2 * self.width // model.head_count)

    def count_activations(self, model: ModelSpec) -> int:
        return 5 * self.width


class RecurrentState(NamedTuple):
    pool: Tensor
    pages: Pages


@dataclass(frozen=True)
class RecurrentMixer(Mixer[RecurrentSpec, RecurrentState]):
    spec_class = RecurrentSpec

    input_projection: Matrix
    output_gate: Matrix
    gates: tuple[Matrix, ...]  # the input gate and the recurrence gate: block-diagonal, and never quantized
    recurrence: Recurrence
    residual: ResidualConnection
    linear_method: LinearMethod

    @classmethod
    def parse_spec(cls, config: ConfigReader, layer_type: str, layer_index: int) -> RecurrentSpec:
        return RecurrentSpec(layer_type, config.get_value("lru_width"), config.get_value("conv1d_width"))

    @classmethod
    def load_weights(
        cls, loader: WeightLoader, prefix: str, spec: RecurrentSpec, input_size: int, has_pre_norm: bool
    ) -> Self:
        model, width, convert_vector = loader.spec, spec.width, loader.backend.model.convert_vector
        conv_name, lru_name = prefix + model.part_names["convolution"], prefix + model.part_names["lru"]
        block_count, block_size = model.head_count, width // model.head_count

        def pack_gate(name: str) -> Matrix:
            weight = loader.read_tensor(f"{lru_name}.{name}_weight", block_count, block_size, block_size)
            bias = loader.read_tensor(f"{lru_name}.{name}_bias", block_count, block_size)
            epilogue = Epilogue(blocks=block_count)
            return UNQUANTIZED.pack_weight(loader.backend, weight.mT.flatten(0, 1), bias.flatten(), epilogue)

        input_projection = loader.load_matrix(prefix, "recurrent_in", [width], input_size)
        output_gate = loader.load_matrix(prefix, "recurrent_gate", [width], input_size, Epilogue(model.activation))
        gate_names = "input_gate", "recurrent_gate"
        gates = tuple(loader.packed_cache.get_or_pack(partial(pack_gate, name)) for name in gate_names)
        conv_weight = loader.read_tensor(f"{conv_name}.weight", width, 1, spec.kernel_size)
        recurrence = Recurrence(
            convert_vector(conv_weight[:, 0].T.contiguous()),
            convert_vector(loader.read_tensor(f"{conv_name}.bias", width)),
            -8 * F.softplus(convert_vector(loader.read_tensor(f"{lru_name}.recurrent_param", width))),
        )
        residual = ResidualConnection.load_weights(loader, prefix, "mixer", "recurrent_out", width, has_pre_norm)
        return cls(input_projection, output_gate, gates, recurrence, residual, loader.linear_method)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.input_projection, self.output_gate, *self.gates, self.residual.projection

    def bind_state(self, resources: LayerResources) -> RecurrentState:
        assert isinstance(resources.pool, Tensor)
        return RecurrentState(resources.pool, resources.pages)

    def update_state(
        self, workspace: Workspace, state: RecurrentState, x: Tensor, norm: Norm | None, rows: Rows
    ) -> Tensor:
        backend, shape = workspace.backend, (x.shape[0], self.residual.projection.inputs)
        output, conv_input, conv_output = (
            workspace.get_buffer(name, *shape) for name in ("recurrent_output", "conv_input", "conv_output")
        )
        gates = workspace.get_buffer("gates", *shape, copy_count=2).view(2, *shape)
        self.linear_method.multiply_matrix(backend, x, self.output_gate, output, norm)
        self.linear_method.multiply_matrix(backend, x, self.input_projection, conv_input, norm)
        workspace.ops.convolve(conv_input, self.recurrence, *state, rows, conv_output)
        for matrix, gate in zip(self.gates, gates, strict=True):
            UNQUANTIZED.multiply_matrix(backend, conv_output, matrix, gate)
        workspace.ops.scan(conv_output, gates, self.recurrence, *state, rows, output)
        return output
