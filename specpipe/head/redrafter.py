"""ReDrafter: a recurrent state over the draft tokens, concatenated with the target's last hidden state."""

import torch
from torch import Tensor

from specpipe_kernels.tensors import Activation, Epilogue, Ranked, Tree

from ..cache import CachePlan
from ..model.info import ModelInfo
from .base import DraftHead
from .spec import AUTOREGRESSIVE_DEPTH, Config, HeadCheckpoint


class ReDrafter(DraftHead):
    kinds = ("redrafter",)

    @classmethod
    def matches_checkpoint(cls, config: Config, tensors: dict[str, Tensor]) -> bool:
        return config.get("model_type") == "recurrent_drafting_drafter"

    @classmethod
    def parse_checkpoint(cls, config: Config, tensors: dict[str, Tensor], target: ModelInfo) -> Config:
        block_count = config["num_draft_layers"]
        return {
            "kind": "redrafter",
            "taps": [target.spec.layer_count],
            "depth": AUTOREGRESSIVE_DEPTH,
            "width": config["exit_dim"],
            "blocks": block_count,
            "block_name": "lm_head.{j}.linear",
            "output": f"lm_head.{block_count}",
            "bias": True,
            "rnn": config.get("rnn", False),
        }

    @classmethod
    def count_weight_bytes(cls, head: HeadCheckpoint, plan: CachePlan, weight_size: int) -> int:
        spec, pair_size = head.spec, 2 * plan.model.hidden_size
        rnn_count = spec.rnn * plan.model.hidden_size * pair_size
        projection_count = (spec.width != pair_size) * spec.width * pair_size
        return (rnn_count + projection_count + (spec.blocks * spec.width + spec.vocabulary) * spec.width) * weight_size

    @classmethod
    def count_activations(cls, head: HeadCheckpoint, plan: CachePlan) -> int:
        spec, hidden_size = head.spec, plan.model.hidden_size
        row_size = 3 * hidden_size + (1 + (spec.width != 2 * hidden_size)) * spec.width
        node_state_count = plan.slot_count * (1 + cls.count_state_nodes(spec, plan)) * hidden_size
        return cls.count_max_rows(spec, plan) * row_size + node_state_count

    def load_weights(self, head: HeadCheckpoint) -> None:
        spec, read, size = self.spec, self.reader.read_tensor, self.batch.model.spec.hidden_size
        self._rnn = self._projection = None
        if spec.rnn:
            weight = torch.cat([read("rnn_w.weight", size, size), read("rnn_u.weight", size, size)], 1)
            self._rnn = self.reader.linear_method.pack_weight(
                self.batch.backend, weight, read("rnn_u.bias", size), Epilogue(Activation.SILU)
            )
            self.level_bytes += self._rnn.data.nbytes
        if spec.width != 2 * size:
            self._projection = self.load_matrix("input_proj", spec.width, 2 * size, biased=True)
        self._blocks, self._output_matrix = self.load_residual_blocks(), self.load_output_matrix()
        # The state of a node is at slot * state_rows + 1 + node. The row of the root's parent, -1, stays zero.
        self._state_rows = 1 + self.count_state_nodes(spec, self.batch.plan)
        self._node_states = self.allocate_activations(self.batch.slot_count * self._state_rows, size)

    def offer(self, tree: Tree, level: slice, depth: int, rank_count: int) -> Ranked:
        candidates = None
        if level_nodes := self.get_level_nodes(tree, level):
            slots, nodes = level_nodes.slots, level_nodes.nodes
            state_offsets = slots * self._state_rows + 1
            parents = state_offsets + tree.parents[slots, nodes]
            inputs = tree.tokens[slots, nodes], parents, self.get_root_ring_indexes(slots)
            self._node_states[state_offsets + nodes], logits = self.workspace.run_pass(self._run_level, *inputs)
            candidates = self.select_top_tokens(logits, rank_count)
        return self.scatter_candidates(candidates, level_nodes, level.stop - level.start, rank_count)

    def _run_level(self, tokens: Tensor, parents: Tensor, ring_indexes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nodes' recurrent states and logits."""
        ops, workspace, embedding = self.ops, self.workspace, self.batch.model.embedding
        row_count, size = len(tokens), self._node_states.shape[1]
        state, hidden = (
            workspace.get_buffer("state", row_count, size),
            workspace.get_buffer("pair", row_count, 2 * size),
        )
        if self._rnn:
            ops.embed(embedding, tokens, hidden[:, :size])
            ops.select_rows(self._node_states, parents, hidden[:, size:])
            ops.linear(hidden, self._rnn, state)
        else:
            ops.select_rows(self._node_states, parents, state)
            ops.embed(embedding, tokens, state, accumulate=True)
        self.gather_features(0, ring_indexes, hidden[:, :size])
        workspace.copy_rows(state, hidden[:, size:])
        if self._projection:
            ops.linear(
                hidden, self._projection, hidden := workspace.get_buffer("projected", row_count, self.spec.width)
            )
        self.run_residual_blocks(self._blocks, hidden)
        ops.linear(hidden, self._output_matrix, logits := self.logits[:row_count])
        return state, logits
