"""Grouped-query attention, full or with a sliding window."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from specpipe_kernels.tensors import Attention, KeyValues, Matrix, Norm, Pages, Rows

from ...core.model_spec import KVCacheSpec, MixerSpec, ModelSpec, restore_tuples
from ...core.rope import Rope
from ..loader.config_reader import ConfigReader, make_unsupported_error
from ..loader.weight_loader import WeightLoader
from ..workspace import Workspace
from .base import LayerResources, Mixer, ResidualConnection


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    rope: Rope
    scale: float
    window: int  # 0 for full attention
    softcap: float  # of the attention scores; 0 disables it

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return super().from_json(fields | {"rope": Rope(**restore_tuples(fields["rope"]))})

    @property
    def state_spec(self) -> KVCacheSpec:
        return KVCacheSpec(self.window)

    def get_rope(self) -> Rope:
        return self.rope

    def count_parameters(self, model: ModelSpec) -> int:
        return model.hidden_size * (model.qkv_size + model.head_count * model.head_size)

    def count_activations(self, model: ModelSpec) -> int:
        return model.qkv_size + 2 * model.head_count * model.head_size


class AttentionState(NamedTuple):
    """The arguments that both attention ops take, in their order."""

    attention: Attention
    pool: KeyValues
    pages: Pages


@dataclass(frozen=True)
class AttentionMixer(Mixer[AttentionSpec, AttentionState]):
    spec_class = AttentionSpec

    spec: AttentionSpec
    head_size: int
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None
    residual: ResidualConnection

    @classmethod
    def parse_spec(cls, config: ConfigReader, layer_type: str, layer_index: int) -> AttentionSpec:
        window = 0
        if layer_type == "sliding_attention" and (window := config.get_value("sliding_window", 0)) < 1:
            raise make_unsupported_error("sliding_window", config.get_value("sliding_window"))
        scale = 1.0
        if config.get_value("scale_attn_weights", True):
            scale = (config.get_value("query_pre_attn_scalar") or config.head_size) ** -0.5
        if config.get_value("scale_attn_by_inverse_layer_idx"):
            scale /= layer_index + 1
        softcap = float(config.get_value("attn_logit_softcapping", 0))
        return AttentionSpec(layer_type, config.read_rope(layer_type), scale, window, softcap)

    @classmethod
    def load_weights(
        cls, loader: WeightLoader, prefix: str, spec: AttentionSpec, input_size: int, has_pre_norm: bool
    ) -> Self:
        model, head_size, qk_norms = loader.spec, loader.spec.head_size, None
        if "query_norm" in model.part_names:
            query_norm = loader.load_norm(prefix, "query_norm", head_size)
            qk_norms = query_norm, loader.load_norm(prefix, "key_norm", head_size)
        query_size, kv_size = model.head_count * head_size, model.kv_head_count * head_size
        qkv = loader.load_matrix(prefix, "qkv", [query_size, kv_size, kv_size], input_size)
        residual = ResidualConnection.load_weights(loader, prefix, "mixer", "attention_out", query_size, has_pre_norm)
        return cls(spec, head_size, qkv, qk_norms, residual)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.qkv, self.residual.projection

    def bind_state(self, resources: LayerResources) -> AttentionState:
        assert isinstance(resources.pool, KeyValues)
        spec, rope = self.spec, (resources.rope_tables[self.spec.rope], resources.rope_offsets)
        attention = Attention(self.head_size, spec.scale, *rope, spec.window, spec.softcap, self.qk_norms)
        return AttentionState(attention, resources.pool, resources.pages)

    def update_state(
        self, workspace: Workspace, state: AttentionState, x: Tensor, norm: Norm | None, rows: Rows
    ) -> Tensor:
        output = workspace.get_buffer("attn_output", x.shape[0], self.residual.projection.inputs, is_operand=True)
        qkv = workspace.get_buffer("qkv", x.shape[0], self.qkv.outputs)
        workspace.ops.project_qkv(x, self.qkv, norm, qkv, *state, rows, output)
        return output

    def compute_output(self, workspace: Workspace, state: AttentionState, rows: Rows, output: Tensor) -> None:
        workspace.ops.attend(*state, rows, output)
