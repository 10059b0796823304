"""EAGLE: a row pairs a hidden state with the next token, and predicts the hidden state and the token after that.

A committed row takes its hidden state from the target. A draft row takes its parent's output.
"""

from torch import Tensor

from specpipe_kernels.tensors import Ranked, Rows, Tree

from ..cache import CachePlan
from ..core.model_spec import ModelSpec
from ..core.modes import Mode
from ..model.info import ModelInfo
from ..model.loader.config_reader import make_unsupported_error
from .attending import AttendingHead, parse_layer_config
from .spec import AUTOREGRESSIVE_DEPTH, Config, HeadCheckpoint, HeadSpec, get_default_aux_layers

PUBLISHED_VOCABULARY_SIZE = 32000


class Eagle(AttendingHead):
    kinds, mode, speculators_type = ("eagle1", "eagle3"), Mode.EAGLE, "eagle3"

    @classmethod
    def matches_checkpoint(cls, config: Config, tensors: dict[str, Tensor]) -> bool:
        is_speculators = config.get("speculators_model_type") == cls.speculators_type
        return is_speculators or any(name.startswith(("fc.", "midlayer.")) for name in tensors)

    @classmethod
    def parse_checkpoint(cls, config: Config, tensors: dict[str, Tensor], target: ModelInfo) -> Config:
        fields = parse_layer_config(config, tensors, target) | {"depth": AUTOREGRESSIVE_DEPTH}
        if "draft_vocab_size" not in config and not any(name.endswith("hidden_norm.weight") for name in tensors):
            return fields | {"kind": "eagle1", "taps": [target.spec.layer_count], "bias": config.get("bias", True)}
        is_speculators, eagle_config = "speculators_model_type" in config, config.get("eagle_config") or {}
        if not eagle_config.get("use_aux_hidden_state", True):
            raise make_unsupported_error("eagle_config.use_aux_hidden_state", False)
        if not is_speculators and config.get("norm_output") is False:  # in SpecForge: no norm before the output matrix
            raise make_unsupported_error("norm_output", False)
        aux_layers = (
            config.get("eagle_aux_hidden_state_layer_ids")
            # The ids in `eagle_config` refer to a layer's output, not its input.
            or [layer + 1 for layer in eagle_config.get("eagle_aux_hidden_state_layer_ids") or ()]
            or get_default_aux_layers(target.spec.layer_count)
        )
        fields |= {"kind": "eagle3", "taps": aux_layers, "output": "lm_head"}
        fields |= {key: bool(config.get(key)) for key in ("norm_before_residual", "norm_before_fc", "fc_norm")}
        return fields | {"norm_output": is_speculators and bool(config.get("norm_output"))}

    @classmethod
    def create_random_spec(cls, target: ModelSpec) -> HeadSpec:
        return HeadSpec(
            kind="eagle3",
            taps=get_default_aux_layers(target.layer_count),
            depth=AUTOREGRESSIVE_DEPTH,
            width=target.hidden_size,
            vocabulary=min(PUBLISHED_VOCABULARY_SIZE, target.vocab_size),
            output="lm_head",
            transformer={
                "hidden_size": target.hidden_size,
                "intermediate_size": target.mlp_size,
                "num_hidden_layers": 1,
                "num_attention_heads": target.head_count,
                "num_key_value_heads": target.kv_head_count,
                "head_dim": target.head_size,
            },
        )

    @classmethod
    def get_required_width(cls, head: HeadCheckpoint, target: ModelSpec) -> int | None:
        return target.hidden_size if head.spec.kind == "eagle1" else None

    @classmethod
    def count_max_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        return max(super().count_max_rows(spec, plan), cls.count_logit_rows(spec, plan))

    @classmethod
    def count_scratch_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        """Draft rows use the attention mask of the whole expanded tree."""
        return plan.tree_limits.expanded_nodes

    @classmethod
    def count_weight_bytes(cls, head: HeadCheckpoint, plan: CachePlan, weight_size: int) -> int:
        spec, is_eagle3 = head.spec, head.spec.kind == "eagle3"
        fc_bytes = spec.width * (len(spec.taps) if is_eagle3 else 2) * plan.model.hidden_size * plan.dtype.itemsize
        extra_qkv_bytes = is_eagle3 * spec.width * head.layer_spec.qkv_size * weight_size
        return super().count_weight_bytes(head, plan, weight_size) + fc_bytes + extra_qkv_bytes

    @classmethod
    def count_activations(cls, head: HeadCheckpoint, plan: CachePlan) -> int:
        spec = head.spec
        feature_size = (spec.kind == "eagle3") * len(spec.taps) * plan.model.hidden_size
        row_size = feature_size + (3 + spec.norm_output) * spec.width
        node_state_count = plan.slot_count * cls.count_state_nodes(spec, plan) * spec.width
        return cls.count_max_rows(spec, plan) * row_size + node_state_count

    def load_weights(self, head: HeadCheckpoint) -> None:
        spec, hidden_size, width = self.spec, self.batch.model.spec.hidden_size, self.spec.width
        self._is_eagle3, eps = spec.kind == "eagle3", head.layer_spec.norm_eps
        self.load_stack(head, first_input_size=2 * width * self._is_eagle3, first_has_norm=self._is_eagle3)
        self._embedding, self._output_matrix = self.load_embedding(), self.load_output_matrix()
        if self._is_eagle3:
            aux_count = len(spec.taps)
            self._fc = self.load_matrix("fc", width, aux_count * hidden_size, biased=False, exact=True)
            self._fc_norm = self.load_norm("input_norm", aux_count * hidden_size, eps) if spec.norm_before_fc else None
            if spec.fc_norm:
                self.aux_norms = [self.load_norm(f"fc_norm.{index}", hidden_size, eps) for index in range(aux_count)]
            self._state_norm = self.load_norm(f"{spec.first_layer}.hidden_norm", width, eps)
        else:
            self._fc = self.load_matrix("fc", width, 2 * hidden_size, spec.bias, exact=True)
        self._final_norm = self.load_norm("norm", width, eps) if self._is_eagle3 else None
        self._node_count = self.count_state_nodes(spec, self.batch.plan)
        # The output of a node is at slot * node_count + node.
        self._node_states = self.allocate_activations(self.batch.slot_count * self._node_count, width)

    def get_prefix_key(self, slot: int, row_count: int) -> list[int]:
        text = self.batch.texts[slot]
        return [text[0] * self.batch.model.spec.vocab_size + text[1], *text[2 : row_count + 1]] if row_count else []

    def append_rows(self, rows: Rows, ring_indexes: Tensor) -> None:
        self.workspace.run_pass(self._run_committed_rows, *rows, ring_indexes, ring_indexes[:0])

    def offer(self, tree: Tree, level: slice, depth: int, rank_count: int) -> Ranked:
        backlog, candidates = None if depth else self.take_backlog(), None
        if level_nodes := self.get_level_nodes(tree, level):
            slots, nodes, batch = level_nodes.slots, level_nodes.nodes, self.batch
            state_offsets = slots * self._node_count
            if backlog:
                inputs = *backlog.rows, backlog.ring_indexes, backlog.last_rows
                states, logits = self.workspace.run_pass(self._run_committed_rows, *inputs)
            else:
                tokens, positions, _, mask = batch.backend.tree.build_rows(batch.sequences, tree, slots, nodes)
                parents = state_offsets + tree.parents[slots, nodes].clamp(min=0)
                states, logits = self.workspace.run_pass(
                    self._run_draft_rows, tokens, positions - 1, slots, mask, parents
                )
            self._node_states[state_offsets + nodes], candidates = states, self.select_top_tokens(logits, rank_count)
        return self.scatter_candidates(candidates, level_nodes, level.stop - level.start, rank_count)

    def _run_committed_rows(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        *rows, ring_indexes, output_rows = inputs
        state = self.workspace.get_buffer("state", len(ring_indexes), self.spec.width)
        if self._is_eagle3:
            self.ops.linear(self.concatenate_features(ring_indexes), self._fc, state, self._fc_norm)
        else:
            self.gather_features(0, ring_indexes, state)
        return self._run_layers(Rows(*rows), state, output_rows)

    def _run_draft_rows(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        *rows, parents = inputs
        return self._run_layers(Rows(*rows), self.workspace.select_rows(self._node_states, parents, "state"), None)

    def _run_layers(self, rows: Rows, state: Tensor, output_rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the hidden states and the logits of `output_rows`, or of every row if it is None."""
        ops, workspace, stack, (row_count, width) = self.ops, self.workspace, self.stack, state.shape
        hidden, pair = (
            workspace.get_buffer("hidden", row_count, width),
            workspace.get_buffer("pair", row_count, 2 * width),
        )
        if token_norm := stack.layers[0].input_norm:
            ops.embed(self._embedding, rows.tokens, hidden)
            ops.normalize(hidden, token_norm, pair[:, :width])
            ops.normalize(state, self._state_norm, pair[:, width:])
            if self.spec.norm_before_residual:
                ops.normalize(state, self._state_norm, hidden)
            else:
                hidden = state
        else:
            ops.embed(self._embedding, rows.tokens, pair[:, :width])
            workspace.copy_rows(state, pair[:, width:])
            ops.linear(pair, self._fc, hidden)
        for index in range(len(stack.layers)):
            mixer_input, is_last = pair if self._is_eagle3 and not index else None, index == len(stack.layers) - 1
            hidden = stack.run_layer(index, hidden, rows, output_rows if is_last else None, mixer_input)
        logits = self.logits[: len(hidden)]
        if len(hidden):
            ops.linear(hidden, self._output_matrix, logits, self._final_norm)
            if self.spec.norm_output and self._final_norm:
                ops.normalize(hidden, self._final_norm, hidden := workspace.get_buffer("normed", *hidden.shape))
        return hidden, logits
