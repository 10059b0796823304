"""DFlash: one pass over the root and a block of mask tokens, which attend to the target's features and each other."""

import torch
from torch import Tensor

from specpipe_kernels.tensors import Ranked, Rows, Tree, pack_mask

from ..cache import CachePlan
from ..core.errors import UserError
from ..model.info import ModelInfo
from ..model.loader.config_reader import make_unsupported_error
from .attending import AttendingHead, parse_layer_config
from .base import BlockHead
from .spec import Config, HeadCheckpoint, HeadSpec

SUPPORTED_KEYS = {"block_size", "mask_token_id", "target_layer_ids", "input_embedding_scale"}  # of `dflash_config`


def _get_default_layer_ids(layer_count: int, target_layer_count: int) -> list[int]:
    """Return one evenly spaced target layer for each layer of the head."""
    if layer_count == 1:
        return [target_layer_count // 2]
    return [round(1 + index * (target_layer_count - 4) / (layer_count - 1)) for index in range(layer_count)]


class DFlash(BlockHead, AttendingHead):
    kinds, speculators_type = ("dflash",), "dflash"

    @classmethod
    def matches_checkpoint(cls, config: Config, tensors: dict[str, Tensor]) -> bool:
        is_speculators = config.get("speculators_model_type") == cls.speculators_type
        return is_speculators or "dflash_config" in config or "hidden_norm.weight" in tensors

    @classmethod
    def parse_checkpoint(cls, config: Config, tensors: dict[str, Tensor], target: ModelInfo) -> Config:
        dflash_config, fields = config.get("dflash_config", {}), parse_layer_config(config, tensors, target)
        if unknown_keys := dflash_config.keys() - SUPPORTED_KEYS:
            raise make_unsupported_error(f"dflash_config.{min(unknown_keys)}", dflash_config[min(unknown_keys)])
        settings, layer_count = config | dflash_config, fields["transformer"]["num_hidden_layers"]
        layer_ids = settings.get("target_layer_ids") or _get_default_layer_ids(layer_count, target.spec.layer_count)
        layer_types = fields["transformer"].get("layer_types") or ["full_attention"] * layer_count
        has_window = [layer_type == "sliding_attention" for layer_type in layer_types]
        if any(has_window) and (settings.get("sliding_window_non_causal") or settings.get("is_causal") is False):
            raise UserError("non-causal sliding-window layers are not supported")
        from_anchor = bool(settings.get("sample_from_anchor"))
        return fields | {
            "kind": "dflash",
            "taps": settings.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in layer_ids],
            "depth": settings["block_size"] - 1 + from_anchor,
            "from_anchor": from_anchor,
            "mask_token": settings["mask_token_id"],
            "embedding_scale": float(settings.get("input_embedding_scale", 1)),
            "causal": [is_sliding or bool(settings.get("is_causal")) for is_sliding in has_window],
            "output": "lm_head" if "lm_head.weight" in tensors else None,
        }

    @classmethod
    def count_scratch_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        return spec.depth + 1

    @classmethod
    def count_weight_bytes(cls, head: HeadCheckpoint, plan: CachePlan, weight_size: int) -> int:
        fc_bytes = head.spec.width * len(head.spec.taps) * plan.model.hidden_size * plan.dtype.itemsize
        return super().count_weight_bytes(head, plan, weight_size) + fc_bytes

    @classmethod
    def count_activations(cls, head: HeadCheckpoint, plan: CachePlan) -> int:
        spec = head.spec
        return cls.count_max_rows(spec, plan) * (len(spec.taps) * plan.model.hidden_size + spec.width)

    def load_weights(self, head: HeadCheckpoint) -> None:
        spec, eps = self.spec, head.layer_spec.norm_eps
        self.load_stack(head)
        if len(spec.causal) != len(self.stack.layers):
            raise UserError(
                f"{head.label}: layer_types has {len(spec.causal)} items, expected {len(self.stack.layers)}"
            )
        self._embedding, self._output_matrix = self.load_embedding(), self.load_output_matrix()
        feature_size = len(spec.taps) * self.batch.model.spec.hidden_size
        self._fc = self.load_matrix("fc", spec.width, feature_size, biased=False, exact=True)
        self._context_norm = self.load_norm("hidden_norm", spec.width, eps)
        self._final_norm = self.load_norm("norm", spec.width, eps)
        self.min_lookahead = spec.depth - spec.from_anchor
        self._offsets = torch.arange(self.min_lookahead + 1, dtype=torch.int32, device=self.batch.device)
        self._causal_mask = pack_mask(self._offsets[:, None] >= self._offsets)  # block offset j is scratch row j

    def append_rows(self, rows: Rows, ring_indexes: Tensor) -> None:
        self.workspace.run_pass(self._run_context, *rows, ring_indexes)

    def _run_context(self, *inputs: Tensor) -> None:
        *rows, ring_indexes = inputs
        context = self.workspace.get_buffer("context", len(ring_indexes), self.spec.width)
        self.ops.linear(self.concatenate_features(ring_indexes), self._fc, context)
        for index in range(len(self.stack.layers)):
            self.stack.update_layer_state(index, context, self._context_norm, Rows(*rows))

    def offer(self, tree: Tree, level: slice, depth: int, rank_count: int) -> Ranked:
        if not depth and (backlog := self.take_backlog()):
            self.append_rows(backlog.rows, backlog.ring_indexes)
        return super().offer(tree, level, depth, rank_count)

    def predict_block(self, slots: Tensor, tree: Tree, rank_count: int) -> Ranked:
        root_count, block_size, depth = len(slots), len(self._offsets), self.spec.depth
        row_count = root_count * block_size
        tokens = torch.where(self._offsets == 0, tree.tokens[slots, :1], self.spec.mask_token).flatten()
        root_positions = self.batch.sequences.lengths[slots, None] - 1
        positions, causal_mask = (root_positions + self._offsets).flatten(), self._causal_mask.repeat(root_count, 1)
        rows = Rows(tokens, positions, slots.repeat_interleave(block_size), causal_mask)
        # In a non-causal layer, every row attends with the position and mask of the block's last row.
        last_positions = (root_positions + self.min_lookahead).repeat(1, block_size).flatten()
        full_mask = self._causal_mask[-1].expand(row_count, -1)
        logit_rows = self.workspace.row_indexes[:row_count].view(root_count, block_size)[:, -depth:].flatten()
        logits = self.workspace.run_pass(self._run_block, *rows, last_positions, full_mask, logit_rows)
        return Ranked(*(part.view(-1, depth, rank_count) for part in self.select_top_tokens(logits, rank_count)))

    def _run_block(self, *inputs: Tensor) -> Tensor:
        *row_fields, last_positions, full_mask, logit_rows = inputs
        rows, stack = Rows(*row_fields), self.stack
        non_causal_rows = rows._replace(positions=last_positions, mask=full_mask)
        hidden = self.workspace.get_buffer("hidden", len(rows.tokens), self.spec.width)
        self.ops.embed(self._embedding, rows.tokens, hidden, self.spec.embedding_scale)
        for index, (layer, is_causal) in enumerate(zip(stack.layers, self.spec.causal, strict=True)):
            attn_output = stack.update_layer_state(index, hidden, layer.input_norm, rows)
            stack.compute_mixer_output(index, attn_output, rows if is_causal else non_causal_rows)
            stack.finish_layer(index, attn_output, hidden)
        logits = self.logits[: len(logit_rows)]
        hidden = self.workspace.select_rows(hidden, logit_rows, "selected_hidden")
        self.ops.linear(hidden, self._output_matrix, logits, self._final_norm)
        return logits
