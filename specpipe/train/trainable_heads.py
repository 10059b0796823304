"""The four heads in differentiable form, teacher-forced at every position in parallel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..head.spec import HeadSpec
from ..head.table import Method
from ..model.layers.attention import AttentionSpec
from .packing import HEAD_WINDOW, MAX_ANSWER_LENGTH, PackedBatch, Teacher

RECURRENT_DEPTH = 6  # EAGLE and ReDrafter draft well for a few levels past those they are trained on
NORM_EPS, HEAD_SIZE = 1e-6, 64
STATE_LOSS_WEIGHT = 12.0  # a hidden state carries more signal than its top-k tokens, and data is scarce


class TrainableHead(ABC):
    """`weights` has the tensor names of the head's file. `sample_batch` gives the scale of the target's features."""

    default_steps, default_learning_rate, is_recurrent = 4, 0.01, False
    state_loss_weight = 0.0  # weight of the squared error from the target's final hidden state

    def __init__(
        self, teacher: Teacher, aux_layers: list[int], steps: int | None, mlp_ratio: float, sample_batch: PackedBatch
    ) -> None:
        self.teacher, self.aux_layers, self.steps = teacher, aux_layers, steps or self.default_steps
        self.hidden_size, self.mlp_ratio = teacher.spec.hidden_size, mlp_ratio
        self.weights: dict[str, Tensor] = {}
        # Scales that bring inputs to unit RMS. `export_tensors` folds each into the matrix that reads that input.
        self.input_scales: dict[str, Tensor] = {}
        self.spec = HeadSpec.model_validate(
            {"width": self.hidden_size, "vocabulary": len(teacher.ids)} | self.build_weights(sample_batch)
        )

    @abstractmethod
    def build_weights(self, sample_batch: PackedBatch) -> dict[str, Any]:
        """Create the weights, and return the fields of the spec."""

    @abstractmethod
    def compute_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        """Yield the input of the output matrix for each step, [anchors, hidden_size]."""

    def get_trained_step_count(self, progress: float) -> int:
        """Return the number of steps to train once the fraction `progress` of the budget is spent.

        In a recurrent head the steps share weights, and a later step learns little from an untrained earlier one.
        """
        return 1 + int(progress * (self.steps - 0.5)) if self.is_recurrent else self.steps

    def export_tensors(self) -> dict[str, Tensor]:
        folded = {name: weight.detach() * self.input_scales.get(name, 1) for name, weight in self.weights.items()}
        return folded | {"token_map": self.teacher.ids}

    def add_weight(self, name: str, values: Tensor) -> None:
        self.weights[name] = values.to(self.teacher.device, copy=True).requires_grad_()

    def add_matrix(self, name: str, outputs: int, inputs: int, init_scale: float = 1.0, has_bias: bool = False) -> None:
        self.add_weight(f"{name}.weight", torch.randn(outputs, inputs) * init_scale * inputs**-0.5)
        if has_bias:
            self.add_weight(f"{name}.bias", torch.zeros(outputs))

    def linear(self, name: str, x: Tensor) -> Tensor:
        scale = self.input_scales.get(f"{name}.weight")
        return F.linear(
            x if scale is None else x * scale, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        )

    def apply_norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weights[f"{name}.weight"], NORM_EPS)


def _compute_inverse_rms(x: Tensor) -> Tensor:
    return x.square().mean().clamp(min=1e-12).rsqrt()


def _compute_column_rms(x: Tensor) -> Tensor:
    """Return the RMS per column: a few of a target's columns are tens of times as large as the others."""
    return x.square().mean(0).clamp(min=1e-8).sqrt()


class Medusa(TrainableHead):
    def build_weights(self, sample_batch: PackedBatch) -> dict[str, Any]:
        for k in range(self.steps):
            self.add_matrix(f"{k}.0.linear", self.hidden_size, self.hidden_size, init_scale=0.1, has_bias=True)
        fields = {"kind": "medusa", "taps": [self.teacher.spec.layer_count], "depth": self.steps}
        return fields | {"blocks": 1, "block_name": "{k}.{j}.linear", "bias": True}

    def compute_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        final = batch.final[batch.anchors]
        for k in range(self.steps):
            yield final + F.silu(self.linear(f"{k}.0.linear", final))


class ReDrafter(TrainableHead):
    BLOCKS = 2
    default_steps, default_learning_rate, is_recurrent, state_loss_weight = 3, 0.005, True, STATE_LOSS_WEIGHT

    def build_weights(self, sample_batch: PackedBatch) -> dict[str, Any]:
        hidden_size = self.hidden_size
        self.add_matrix("rnn_w", hidden_size, hidden_size)
        self.add_matrix("rnn_u", hidden_size, hidden_size, init_scale=0.3, has_bias=True)
        self.add_matrix("input_proj", hidden_size, 2 * hidden_size, init_scale=0.3, has_bias=True)
        for j in range(self.BLOCKS):
            self.add_matrix(f"blocks.{j}", hidden_size, hidden_size, init_scale=0.3, has_bias=True)
        self.input_scales["rnn_w.weight"] = _compute_inverse_rms(self.teacher.embed(sample_batch.next_tokens))
        self.input_scales["input_proj.weight"] = F.pad(
            _compute_inverse_rms(sample_batch.final).expand(hidden_size), (0, hidden_size), value=1.0
        )
        fields = {
            "kind": "redrafter",
            "taps": [self.teacher.spec.layer_count],
            "depth": max(RECURRENT_DEPTH, self.steps),
        }
        return fields | {"blocks": self.BLOCKS, "block_name": "blocks.{j}", "bias": True, "rnn": True}

    def compute_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        final = batch.final[batch.anchors]
        state = torch.zeros_like(final)
        for step in range(self.steps):
            token = self.teacher.embed(batch.gather_shifted(batch.next_tokens, step))
            state = F.silu(self.linear("rnn_w", token) + self.linear("rnn_u", state))
            z = self.linear("input_proj", torch.cat([final, state], 1))
            for j in range(self.BLOCKS):
                z = z + F.silu(self.linear(f"blocks.{j}", z))
            yield z


class AttentionHead(TrainableHead):
    def build_layers(
        self, sample_batch: PackedBatch, layer_count: int, first_inputs: int, **config: Any
    ) -> dict[str, Any]:
        hidden_size, self.head_size = self.hidden_size, min(HEAD_SIZE, self.hidden_size // 4 * 2)
        # Attention is half as wide as the hidden size. Other engines expect a head count that divides it.
        self.head_count = max(
            head_count
            for head_count in range(1, max(hidden_size // 2 // self.head_size, 1) + 2)
            if hidden_size % head_count == 0
        )
        attention_size = self.head_count * self.head_size
        mlp_size = -(-int(self.mlp_ratio * hidden_size / layer_count) // 64) * 64
        self.add_matrix("fc", hidden_size, len(self.aux_layers) * hidden_size)
        self.input_scales["fc.weight"] = _compute_column_rms(
            sample_batch.features[sample_batch.anchors].flatten(1)
        ).reciprocal()
        self.add_weight("norm.weight", self.teacher.norm_weight)
        for index in range(layer_count):
            for name in "qkv":
                self.add_matrix(
                    f"layers.{index}.self_attn.{name}_proj", attention_size, hidden_size if index else first_inputs
                )
            for name, shape in {
                "self_attn.o": (hidden_size, attention_size),
                "mlp.gate": (mlp_size, hidden_size),
                "mlp.up": (mlp_size, hidden_size),
                "mlp.down": (hidden_size, mlp_size),
            }.items():
                self.add_matrix(f"layers.{index}.{name}_proj", *shape)
            for name in "input_layernorm", "post_attention_layernorm":
                self.add_weight(f"layers.{index}.{name}.weight", torch.ones(hidden_size))
        config |= {
            "hidden_size": hidden_size,
            "intermediate_size": mlp_size,
            "num_hidden_layers": layer_count,
            "head_dim": self.head_size,
        }
        config |= {
            "num_attention_heads": self.head_count,
            "num_key_value_heads": self.head_count,
            "rms_norm_eps": NORM_EPS,
        }
        config |= {
            "vocab_size": self.teacher.spec.vocab_size,
            "max_position_embeddings": self.teacher.spec.max_positions,
        }
        return {"taps": self.aux_layers, "transformer": config | {"sliding_window": HEAD_WINDOW, "rope_theta": 10000.0}}

    @cached_property
    def _rope_table(self) -> Tensor:
        mixer = self.spec.parse_layer_spec().mixers[0]
        assert isinstance(mixer, AttentionSpec)
        return mixer.rope.build_table(HEAD_WINDOW + MAX_ANSWER_LENGTH + self.steps + 2).to(self.teacher.device)

    def project_heads(self, layer: str, name: str, x: Tensor, positions: Tensor) -> Tensor:
        """Return the queries, keys or values, by `name`: [..., heads, head size]."""
        x = self.linear(f"{layer}.self_attn.{name}_proj", x).unflatten(-1, (self.head_count, -1))
        if name == "v":
            return x
        if f"{layer}.self_attn.{name}_norm.weight" in self.weights:
            x = self.apply_norm(f"{layer}.self_attn.{name}_norm", x)
        (first_half, second_half), (cos, sin) = x.chunk(2, -1), self._rope_table[positions][..., None, :].chunk(2, -1)
        return torch.cat([first_half * cos - second_half * sin, second_half * cos + first_half * sin], -1)

    def attend(self, queries: Tensor, context_kv: list[Tensor], distances: Tensor, draft_kv: list[Tensor]) -> Tensor:
        """Attend with one query per anchor, over the context rows in its window and its own draft nodes.

        `context_kv` is keys and values of [rows, heads, size]; `draft_kv` is those of [anchors, nodes, heads, size].
        """
        node_count, queries = draft_kv[0].shape[1], queries * self.head_size**-0.5
        is_masked = (distances < 0) | (distances + node_count >= HEAD_WINDOW)
        context_scores = torch.einsum("ahi,rhi->har", queries, context_kv[0]).masked_fill(is_masked, -torch.inf)
        weights = torch.cat([context_scores, (queries[:, None] * draft_kv[0]).sum(3).permute(2, 0, 1)], 2).softmax(2)
        context_weights, draft_weights = weights.split([len(context_kv[0]), node_count], 2)
        return (
            torch.einsum("har,rhi->ahi", context_weights, context_kv[1])
            + (draft_weights.permute(1, 2, 0)[..., None] * draft_kv[1]).sum(1)
        ).flatten(1)

    def finish_layer(self, layer: str, hidden: Tensor, attn_output: Tensor) -> Tensor:
        hidden = hidden + self.linear(f"{layer}.self_attn.o_proj", attn_output)
        x = self.apply_norm(f"{layer}.post_attention_layernorm", hidden)
        gated = F.silu(self.linear(f"{layer}.mlp.gate_proj", x)) * self.linear(f"{layer}.mlp.up_proj", x)
        return hidden + self.linear(f"{layer}.mlp.down_proj", gated)


class Eagle(AttentionHead):
    """EAGLE-3. From its second step on it reads its own output, as it does when it drafts."""

    default_steps, default_learning_rate, is_recurrent, state_loss_weight = 3, 0.005, True, STATE_LOSS_WEIGHT

    def build_weights(self, sample_batch: PackedBatch) -> dict[str, Any]:
        fields = self.build_layers(sample_batch, 1, 2 * self.hidden_size, model_type="mistral")
        self.add_weight("layers.0.hidden_norm.weight", torch.ones(self.hidden_size))
        # A row's token reaches its hidden state only through self-attention; equal keys and queries favor that.
        queries, keys = (self.weights[f"layers.0.self_attn.{name}_proj.weight"].detach() for name in "qk")
        keys[self.head_count // 3 * self.head_size :] = queries[self.head_count // 3 * self.head_size :]
        # Small initial weights leave less noise to unlearn, and a small final norm gives low initial confidence.
        for name, init_scale in {"fc": 0.3, "layers.0.self_attn.o_proj": 0.2, "layers.0.mlp.down_proj": 0.05}.items():
            self.weights[f"{name}.weight"].detach().mul_(init_scale)
        self.add_weight("norm.weight", 0.6 * _compute_column_rms(sample_batch.final[sample_batch.anchors]))
        return fields | {"kind": "eagle3", "depth": max(RECURRENT_DEPTH, self.steps)}

    def compute_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        layer, hidden = "layers.0", self.linear("fc", batch.features.flatten(1))

        def concatenate_inputs(tokens: Tensor, state: Tensor) -> Tensor:
            token = self.apply_norm(f"{layer}.input_layernorm", self.teacher.embed(tokens))
            return torch.cat([token, self.apply_norm(f"{layer}.hidden_norm", state)], 1)

        x = concatenate_inputs(batch.next_tokens, hidden)
        context_kv = [self.project_heads(layer, name, x, batch.positions) for name in "kv"]
        x, hidden, positions = x[batch.anchors], hidden[batch.anchors], batch.positions[batch.anchors]
        draft_kv = [part.new_zeros(len(x), 0, *part.shape[1:]) for part in context_kv]
        for step in range(self.steps):
            if step:
                x = concatenate_inputs(batch.gather_shifted(batch.next_tokens, step), hidden)
                new_kv = (self.project_heads(layer, name, x, positions + step)[:, None] for name in "kv")
                draft_kv = [torch.cat(parts, 1) for parts in zip(draft_kv, new_kv, strict=True)]
            attn_output = self.attend(
                self.project_heads(layer, "q", x, positions + step), context_kv, batch.distances, draft_kv
            )
            hidden = self.finish_layer(layer, hidden, attn_output)
            yield self.apply_norm("norm", hidden)


class DFlash(AttentionHead):
    """Its layers have a sliding window, so attention within a block is causal. The root's position predicts too."""

    LAYERS = 2

    def build_weights(self, sample_batch: PackedBatch) -> dict[str, Any]:
        windows = {"use_sliding_window": True, "layer_types": ["sliding_attention"] * self.LAYERS}
        fields = self.build_layers(sample_batch, self.LAYERS, self.hidden_size, model_type="qwen3", **windows)
        self.add_weight("hidden_norm.weight", torch.ones(self.hidden_size))
        for index, name in product(range(self.LAYERS), "qk"):
            self.add_weight(f"layers.{index}.self_attn.{name}_norm.weight", torch.ones(self.head_size))
        fields |= {"kind": "dflash", "depth": self.steps, "from_anchor": True, "causal": [True] * self.LAYERS}
        scale = float(f"{_compute_inverse_rms(self.teacher.embed(sample_batch.next_tokens)):.3g}")
        return fields | {"mask_token": self.teacher.spec.vocab_size - 1, "embedding_scale": scale}

    def compute_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        features = self.apply_norm("hidden_norm", self.linear("fc", batch.features.flatten(1)))
        tokens = F.pad(batch.next_tokens[batch.anchors, None], (0, self.steps - 1), value=self.spec.mask_token)
        positions = batch.positions[batch.anchors, None] + torch.arange(1, self.steps + 1, device=tokens.device)
        hidden = self.teacher.embed(tokens) * self.spec.embedding_scale
        for layer in (f"layers.{index}" for index in range(self.LAYERS)):
            context_kv = [self.project_heads(layer, name, features, batch.positions) for name in "kv"]
            x = self.apply_norm(f"{layer}.input_layernorm", hidden)
            queries, *block = (self.project_heads(layer, name, x, positions) for name in "qkv")
            attn_output = [
                self.attend(
                    queries[:, block_position],
                    context_kv,
                    batch.distances,
                    [part[:, : block_position + 1] for part in block],
                )
                for block_position in range(self.steps)
            ]
            hidden = self.finish_layer(layer, hidden, torch.stack(attn_output, 1))
        yield from self.apply_norm("norm", hidden).unbind(1)


TRAINABLE_HEADS: dict[Method, type[TrainableHead]] = {
    "medusa": Medusa,
    "redrafter": ReDrafter,
    "eagle": Eagle,
    "dflash": DFlash,
}
