"""`drafter=recall`: drafts from tables of the target's earlier predictions, with no training."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN, Path, Ranked, Tree
from specpipe_kernels.torch_ops.recall import ENTRY_TOP_K, EXTRA_FEATURE_COUNT, MAX_MATCH_LENGTH, RecallState

from ..cache import CachePlan
from ..core.draft import TargetOutput
from ..core.runtime import MemoryBudget
from ..core.schema import BoundedCount
from ..model.batch import Batch
from ..model.decoder import DecoderOutput
from .base import Drafter, Scope
from .calibration import CalibratedDrafter, Calibrator
from .protocols import SupportsGraphCapture
from .stored import StoredDrafter, TensorSpec

StepSize = Annotated[float, Field(ge=0, le=1)]


class TableSpec(NamedTuple):
    key_offsets: tuple[int, ...]  # the distances of the key's tokens from the end of the text
    min_update_rate: float  # the minimum EMA weight of a new observation; 1 keeps only the latest
    initial_weight: float  # in the calibrator


TABLE_SPECS = (
    TableSpec((0,), 0.08, 1.7),
    TableSpec((0,), 1.0, 1.8),
    TableSpec((0, 1), 0.25, 1.7),
    TableSpec((0, 1, 2), 0.4, -1.0),
    # Skip-gram keys: the prediction after a rejected token often also holds after the correct token.
    TableSpec((1,), 0.15, 0.5),
    TableSpec((1, 2), 0.4, 1.9),
    TableSpec((0, 2), 0.4, 1.5),
)
TOKEN_RECYCLING_SPECS = (TableSpec((0,), 1.0, 4.0),)
EXTRA_FEATURE_WEIGHTS = (1.0, 0.7, -1.8, 1.0, 0.9, -3.7)  # in the order of torch_ops/recall.py; the last is the bias
# Averaged with the target's probabilities, because a greedy request takes rank 0 however low its probability is.
RANK_PRIOR = (0.6, 0.2, 0.08, 0.04, 0.03, 0.02, 0.02, 0.01)
BUCKET_COUNTS = {"run": 1 << 17, "request": 1 << 13}  # per table
BUCKET_BYTES = 8 * (1 + ENTRY_TOP_K)
ENTRY_FIELDS = ("keys", "counts", "tokens", "probs")


class RecallCalibrator(Calibrator):
    """Its features come from the tables in `state` and from matches in the text, in the same kernel as the look-up."""

    def __init__(self, drafter: Drafter, specs: Sequence[TableSpec], uses_matches: bool, step_size: float) -> None:
        *match_weights, bias = EXTRA_FEATURE_WEIGHTS
        weights = [*(spec.initial_weight for spec in specs), *(weight * uses_matches for weight in match_weights), bias]
        super().__init__(drafter, [weights], step_size)
        key_masks = [[offset in spec.key_offsets for offset in range(MAX_MATCH_LENGTH)] for spec in specs]
        self.state = RecallState.empty(
            weight_sets=self.weight_sets,
            bucket_count=BUCKET_COUNTS[drafter.memory],
            vocabulary_size=self.batch.model.spec.vocab_size,
            key_masks=torch.tensor(key_masks, device=self.batch.device),
            min_update_rates=torch.tensor([spec.min_update_rate for spec in specs], device=self.batch.device),
            weights=self.weights,
        )
        self.state.uses_matches.fill_(uses_matches)

    def rank_candidates(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        return self.batch.backend.recall.rank_candidates(self.state, self.batch.sequences, tree, level, ranks)

    def _apply_gradient(self, draft_tree: Tree, path: Path, step_size: float) -> None:
        self.batch.backend.recall.update_weights(self.state, self.batch.sequences, draft_tree, path, step_size)


class Recall(StoredDrafter, CalibratedDrafter[RecallCalibrator], SupportsGraphCapture):
    """Learns from every scored node, including rejected ones, and from a prompt's last `prompt_rows` positions.

    `last_token_only` keeps one table, of the target's latest top tokens after each token: Token Recycling.
    """

    stored_name, can_run_ahead, isolates_tenants = "Recall", True, True
    tuning_grid = {"prompt_rows": [32], "step_size": [0.005, 0.06]}

    def __init__(
        self,
        memory: Scope = "run",
        load_memory: str | None = None,
        save_memory: str | None = None,
        prompt_rows: BoundedCount = 0,
        step_size: StepSize = 0.02,
        last_token_only: bool = False,
        name: str = "recall",
    ) -> None:
        super().__init__(memory, load_memory, save_memory)
        self.name, self.prompt_logit_rows, self.step_size = name, prompt_rows, step_size
        self.last_token_only = last_token_only
        self._table_specs = TOKEN_RECYCLING_SPECS if last_token_only else TABLE_SPECS

    def _create_calibrator(self, node_count: int) -> RecallCalibrator:
        return RecallCalibrator(self, self._table_specs, not self.last_token_only, self.step_size)

    def attach(self, batch: Batch, node_count: int) -> None:
        self._rank_prior = torch.tensor(RANK_PRIOR[: batch.model.spec.vocab_size], device=batch.device)
        self._root_tree = Tree.empty(batch.slot_count, 1, batch.device)
        super().attach(batch, node_count)

    def forget(self) -> None:
        super().forget()
        state = self.calibrator.state
        state.keys.zero_()  # the first call also takes the page faults that would slow the first rounds
        if loaded := self.loaded_tensors:
            state.weights[:] = loaded["weights"]
            for name in ENTRY_FIELDS:
                getattr(state, name)[:, *loaded["places"].unbind(1)] = loaded[name].to(self.batch.device)

    def start(self, slot: int) -> None:
        super().start(slot)
        state = self.calibrator.state
        if self.memory == "request":
            state.keys[slot] = 0
        state.seen[slot] = False
        state.seen[slot, self.batch.sequences.tokens[slot, : self.batch.lengths[slot]] + 1] = True

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        if row_count := len(output.logits):
            last_node = positions.stop - self.batch.lengths[slot]  # node -n is n positions before the root
            nodes = torch.arange(last_node - row_count + 1, last_node + 1, dtype=torch.int32, device=self.batch.device)
            self._update_tables(self._root_tree, torch.full_like(nodes, slot), nodes, output.logits)

    def prepare(self, levels: int | None) -> Hashable | None:
        return ()

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        return self.calibrator.rank_candidates(tree, level, ranks)

    def commit(self, scored: TargetOutput, path: Path) -> None:
        super().commit(scored, path)  # first, because the gradient must use the tables that produced the draft
        self._update_tables(scored.draft.tree, scored.layout.slots, scored.layout.nodes, scored.logits)

    def _update_tables(self, tree: Tree, slots: Tensor, nodes: Tensor, logits: Tensor) -> None:
        top = self.batch.backend.logits.top_k(logits, len(self._rank_prior))
        top.probs.lerp_(self._rank_prior, 0.5)
        self.batch.backend.recall.update_tables(self.calibrator.state, self.batch.sequences, tree, slots, nodes, top)

    def get_layout(self) -> dict[str, Any]:
        return {"keys": [list(spec.key_offsets) for spec in self._table_specs], "slots": BUCKET_COUNTS["run"]}

    def export_tensors(self) -> dict[str, Tensor]:
        """The file's `places` tensor holds each entry's table index and bucket index."""
        state = self.calibrator.state
        is_used = state.keys[0] != 0
        entries = {name: getattr(state, name)[0][is_used] for name in ENTRY_FIELDS}
        return entries | {"places": is_used.nonzero(), "weights": state.weights[0]}

    def get_tensor_specs(self, vocabulary_size: int) -> dict[str, TensorSpec]:
        table_count = len(self._table_specs)
        return {
            "places": TensorSpec(torch.int64, ("entry_count", 2), 0, torch.tensor([table_count, BUCKET_COUNTS["run"]])),
            "keys": TensorSpec(torch.int32, ("entry_count",)),
            "counts": TensorSpec(torch.int32, ("entry_count",), 0, 2**31 - 1),
            "tokens": TensorSpec(torch.int32, ("entry_count", ENTRY_TOP_K), NO_TOKEN, vocabulary_size),
            "probs": TensorSpec(torch.float32, ("entry_count", ENTRY_TOP_K), 0, 2),
            "weights": TensorSpec(torch.float32, (table_count + EXTRA_FEATURE_COUNT,), -1e3, 1e3),
        }

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        table_count = len(self._table_specs) * (plan.tenant_count if self.memory == "run" else plan.slot_count)
        seen_mask_bytes = plan.slot_count * plan.model.vocab_size
        return table_count * BUCKET_COUNTS[self.memory] * BUCKET_BYTES + seen_mask_bytes
