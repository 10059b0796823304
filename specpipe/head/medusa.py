"""Medusa: head k predicts the token k + 1 positions after the root, from the target's last hidden state."""

import re

import torch
from torch import Tensor

from specpipe_kernels.tensors import Ranked, Tree

from ..cache import CachePlan
from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..core.modes import Mode
from ..model.info import ModelInfo
from .base import BlockHead
from .spec import Config, HeadCheckpoint, HeadSpec

BLOCK_WEIGHT_PATTERN = re.compile(
    r"(?P<prefix>medusa_heads?\.)?(?P<vllm>blocks\.)?(?P<head_index>\d+)\.(?:layers\.\d+|\d+\.linear)\.weight"
)


class Medusa(BlockHead):
    kinds, mode = ("medusa",), Mode.MEDUSA
    accepts_full_output = True  # as in vLLM's format

    @classmethod
    def matches_checkpoint(cls, config: Config, tensors: dict[str, Tensor]) -> bool:
        return any(map(BLOCK_WEIGHT_PATTERN.fullmatch, tensors))

    @classmethod
    def parse_checkpoint(cls, config: Config, tensors: dict[str, Tensor], target: ModelInfo) -> Config:
        """The number of heads comes from the tensor names, because published configs understate it."""
        matches = [match for name in tensors if (match := BLOCK_WEIGHT_PATTERN.fullmatch(name))]
        prefix, depth = matches[0]["prefix"] or "", 1 + max(int(match["head_index"]) for match in matches)
        fields = {"kind": "medusa", "taps": [target.spec.layer_count], "width": target.spec.hidden_size, "depth": depth}
        if "model.norm.weight" in tensors:  # a Medusa-2 checkpoint includes the target that was fine-tuned with it
            if not torch.equal(tensors["model.norm.weight"].bfloat16(), target.final_norm_weight.bfloat16()):
                raise UserError(f"its heads require the model in the same checkpoint, not {target.checkpoint.label}")
            for name in [name for name in tensors if name.startswith(("model.", "lm_head."))]:
                del tensors[name]
        if not matches[0]["vllm"]:
            block_count = config.get("medusa_num_layers", 1)
            output = None if str(config.get("version")) == "2" else f"{prefix}{{k}}.{block_count}"
            fields |= {"blocks": block_count, "block_name": prefix + "{k}.{j}.linear"}
            return fields | {"bias": True, "output": output}
        output = f"{prefix}lm_heads.{{k}}"
        if config.get("original_lm_head"):
            names = f"{prefix}lm_head", f"{prefix}lm_heads.0"
            output = next((name for name in names if f"{name}.weight" in tensors), None)
        if "token_map" in tensors:
            fields["vocabulary"] = len(tensors["token_map"])
        fields |= {"blocks": config.get("num_hidden_layers", 1), "block_name": prefix + "blocks.{k}.layers.{j}"}
        return fields | {"bias": config.get("medusa_fc_bias", False), "output": output}

    @classmethod
    def create_random_spec(cls, target: ModelSpec) -> HeadSpec:
        return HeadSpec(
            kind="medusa",
            taps=[target.layer_count],
            depth=5,
            width=target.hidden_size,
            vocabulary=target.vocab_size,
            output="lm_head.{k}",
            bias=True,
            blocks=1,
            block_name="{k}.{j}",
        )

    @classmethod
    def get_required_width(cls, head: HeadCheckpoint, target: ModelSpec) -> int:
        return target.hidden_size

    @classmethod
    def count_weight_bytes(cls, head: HeadCheckpoint, plan: CachePlan, weight_size: int) -> int:
        spec = head.spec
        output_count = spec.depth if "{k}" in (spec.output or "") else 1
        return (spec.depth * spec.blocks * spec.width + output_count * spec.vocabulary) * spec.width * weight_size

    @classmethod
    def count_activations(cls, head: HeadCheckpoint, plan: CachePlan) -> int:
        return cls.count_max_rows(head.spec, plan) * 2 * head.spec.width

    def load_weights(self, head: HeadCheckpoint) -> None:
        self._blocks = [self.load_residual_blocks(index) for index in range(self.spec.depth)]
        self._output_matrices = [self.load_output_matrix(index) for index in range(self.spec.depth)]

    def predict_block(self, slots: Tensor, tree: Tree, rank_count: int) -> Ranked:
        logits = self.workspace.run_pass(self._run_heads, self.get_root_ring_indexes(slots))
        candidates, shape = self.select_top_tokens(logits, rank_count), (self.spec.depth, len(slots), rank_count)
        return Ranked(*(part.view(shape).transpose(0, 1).contiguous() for part in candidates))

    def _run_heads(self, ring_indexes: Tensor) -> Tensor:
        """Return the logits, [depth * roots, vocabulary]."""
        spec, matrices, row_count = self.spec, self._output_matrices, self.spec.depth * len(ring_indexes)
        states = self.workspace.get_buffer("states", row_count, spec.width)
        logits = self.logits[:row_count]
        for hidden, blocks in zip(states.split(len(ring_indexes)), self._blocks, strict=True):
            self.gather_features(0, ring_indexes, hidden)
            self.run_residual_blocks(blocks, hidden)
        matmul_count = 1 if matrices[0] is matrices[-1] else spec.depth  # a shared matrix is read once
        for hidden, matrix, out in zip(states.chunk(matmul_count), matrices, logits.chunk(matmul_count), strict=False):
            self.ops.linear(hidden, matrix, out)
        return logits
