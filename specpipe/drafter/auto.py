"""`drafter=auto`: recall combined with a neural drafter: the target's best head, or else a much smaller model."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from specpipe_kernels.tensors import Path, Ranked, Tree

from ..cache import CachePlan
from ..core.draft import TargetOutput
from ..core.errors import UserError
from ..core.runtime import MemoryBudget
from ..core.runtime_settings import WeightFormat
from ..core.schema import BoundedCount
from ..core.trace import record_sources
from ..head.catalog import find_best_installed, find_preset, open_head
from ..model.batch import Batch
from ..model.decoder import DecoderOutput
from ..model.info import ModelInfo
from .base import Scope
from .calibration import SourceCalibrator, count_calibrator_bytes
from .external import find_default_draft_model
from .learned import Learned
from .model import DraftModel
from .neural import STEP_SIZE, TOP_K, NeuralDrafter
from .protocols import SupportsCostModel, SupportsGraphCapture
from .recall import Recall, StepSize

log = logging.getLogger(__name__)

MIN_HEAD_ACCEPTANCE = 0.3  # held-out, at depth 1; a weaker head does not improve on recall
MAX_MODEL_PARAMETER_FRACTION = 0.125  # of the target's parameter count
DEFAULT_NEURAL_DEPTH = 12  # for a neural drafter without a `max_depth`
MAX_CPU_SLOTS = 8  # a larger CPU batch is compute-bound, so a neural drafter costs more than it gains
INITIAL_WEIGHTS = (4.5, 3.8, 3.3, 2.4, -5.3), (4.5, 3.5, 2.5, 2.0, -5.5)  # the neural source's, then recall's


class Auto(Recall, SupportsCostModel):
    """`path` selects a head. Only recall drafts past the neural drafter's depth, or where its cost exceeds its gain."""

    def __init__(
        self,
        memory: Scope = "run",
        load_memory: str | None = None,
        save_memory: str | None = None,
        prompt_rows: BoundedCount = 0,
        step_size: StepSize = 0.02,
        last_token_only: bool = False,
        path: str | None = "auto",
        revision: str | None = None,
        weights: WeightFormat = "int8",
    ) -> None:
        super().__init__(memory, load_memory, save_memory, prompt_rows, step_size, last_token_only)
        self.path, self.revision, self.weights = path, revision, weights
        self._has_searched, self._token_rate = False, 0.0
        self._set_neural_drafter(None)

    def validate_target(self, target: ModelInfo) -> None:
        super().validate_target(target)
        if self._has_searched or self.path is None:
            return
        self._has_searched = True
        with self._fall_back_to_recall():
            path: str | None = self.path
            if path == "auto":
                path = find_best_installed(target, None, MIN_HEAD_ACCEPTANCE) or find_preset(target, None)
            self._set_neural_drafter(self._open_head(path, target) if path else self._open_model(target))

    @contextmanager
    def _fall_back_to_recall(self) -> Iterator[None]:
        """With `path=auto`, a neural drafter that fails to load causes a warning, not an error."""
        try:
            yield
        except UserError as error:
            if self.path != "auto":
                raise
            log.warning("drafting with recall only: %s", error)
            self._set_neural_drafter(None)

    def _open_head(self, path: str, target: ModelInfo) -> Learned:
        head = open_head(path, self.revision, target)
        learned = Learned(head.spec.method, path, self.revision, self.weights, self.memory)
        learned.set_head(head, path)
        return learned

    def _open_model(self, target: ModelInfo) -> DraftModel | None:
        if not (path := find_default_draft_model(target)):
            return None
        model = DraftModel(path, None, self.weights, self.memory)
        if model.model_info.spec.parameter_count > MAX_MODEL_PARAMETER_FRACTION * target.spec.parameter_count:
            return None
        model.validate_target(target)
        return model

    def _set_neural_drafter(self, neural: NeuralDrafter | None) -> None:
        self.neural_drafter, self.name = neural, f"{neural.name}+recall" if neural else "recall"
        self._capturable_drafter = neural if isinstance(neural, SupportsGraphCapture) else None
        source = neural or Recall
        self.mode, self.hidden_layers, self.needs_host = source.mode, source.hidden_layers, source.needs_host

    def configure_for_batch(self, plan: CachePlan, budget: MemoryBudget) -> None:
        if self.path == "auto" and (neural := self.neural_drafter):
            is_large_batch = plan.slot_count > MAX_CPU_SLOTS and not plan.has_variable_load
            if is_large_batch if budget.device.type == "cpu" else neural.is_launch_bound:
                self._set_neural_drafter(None)
            elif self.estimate_memory_bytes(plan, budget) > budget.free_bytes:
                log.warning("drafting with recall only: the %s drafter does not fit in memory", neural.name)
                self._set_neural_drafter(None)

    def attach(self, batch: Batch, node_count: int) -> None:
        self.batch = batch
        if self.neural_drafter:
            with self._fall_back_to_recall():  # a draft model's weights are downloaded here
                self.neural_drafter.attach(batch, node_count)
        if self.neural_drafter:
            self._joint_calibrator = SourceCalibrator(self, INITIAL_WEIGHTS, STEP_SIZE, node_count, TOP_K)
            self.can_run_ahead = self.neural_drafter.can_run_ahead
        super().attach(batch, node_count)

    def forget(self) -> None:
        super().forget()
        self._reset_round()
        if self.neural_drafter:
            self.neural_drafter.forget()
            self._joint_calibrator.reset_weights()

    def _reset_round(self) -> None:
        is_large_batch = self.batch.backend.is_host_memory and len(self.batch.requests) > MAX_CPU_SLOTS
        self._neural_depth = 0
        self._is_recall_only = not self.neural_drafter or (is_large_batch and self.path == "auto")

    def get_level_cost(self, depth: int) -> float:
        return self.neural_drafter.get_level_cost(depth) if self.neural_drafter and not self._is_recall_only else 0.0

    def count_pending_tokens(self) -> int:
        return self.neural_drafter.count_pending_tokens() if self.neural_drafter else 0

    def disable_costly_source(self) -> bool:
        self._is_recall_only = True
        return True

    def set_token_rate(self, token_rate: float) -> None:
        self._token_rate = token_rate

    def start(self, slot: int) -> None:
        super().start(slot)
        if self.neural_drafter:
            self.neural_drafter.start(slot)
            self._joint_calibrator.start_request(slot)

    def get_cached_length(self, slot: int) -> int:
        length = max(len(self.batch.texts[slot]) - self.prompt_logit_rows, 0)
        return min(self.neural_drafter.get_cached_length(slot), length) if self.neural_drafter else length

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        super().prompt(slot, positions, output)
        if self.neural_drafter:
            self.neural_drafter.prompt(slot, positions, output)

    def prepare(self, levels: int | None) -> Hashable | None:
        if not self.neural_drafter:
            return super().prepare(levels)
        return self._capturable_drafter.prepare(levels) if self._capturable_drafter else None

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        if not (neural := self.neural_drafter):
            return super().expand(tree, level, ranks)
        recalled = super().expand(tree, level, ranks if self._is_recall_only else max(ranks, TOP_K))
        if self._is_recall_only or not self._should_run_neural(neural, tree, level, recalled):
            self._is_recall_only = True
            record_sources(self.batch, tree, level, {"recall": recalled})
            return _truncate_ranks(recalled, ranks)
        self._neural_depth += 1
        self._is_recall_only = self._neural_depth == (neural.max_depth or DEFAULT_NEURAL_DEPTH)
        predicted = neural.predict_candidates(tree, level, TOP_K)
        self._joint_calibrator.set_inputs(
            tree, level, {neural.name: predicted, "recall": _truncate_ranks(recalled, TOP_K)}
        )
        return self._joint_calibrator.rank_candidates(tree, level, ranks)

    def _should_run_neural(self, neural: NeuralDrafter, tree: Tree, level: slice, recalled: Ranked) -> bool:
        """Return False where recall is so confident, as in a long copy, that `neural` cannot recover its cost."""
        if not self._token_rate:
            return True
        rows = zip(tree.scores[:, level].tolist(), recalled.probs[..., 0].tolist(), strict=True)
        expected_misses = sum(score * (1 - prob) for row in rows for score, prob in zip(*row, strict=True))
        return neural.recovery_rate * expected_misses >= neural.get_level_cost(self._neural_depth) * self._token_rate

    def commit(self, scored: TargetOutput, path: Path) -> None:
        super().commit(scored, path)
        self._reset_round()
        if self.neural_drafter:
            self._joint_calibrator.update_weights(scored.draft.tree, path)
            self.neural_drafter.commit(scored, path)

    def release(self, slot: int) -> None:
        if self.neural_drafter:
            self.neural_drafter.release(slot)

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        neural_bytes = self.neural_drafter.estimate_memory_bytes(plan, budget) if self.neural_drafter else 0
        calibrator_bytes = count_calibrator_bytes(plan, 2 * TOP_K) if self.neural_drafter else 0
        return super().estimate_memory_bytes(plan, budget) + neural_bytes + calibrator_bytes

    def describe_settings(self) -> dict[str, Any]:
        neural = self.neural_drafter
        return super().describe_settings() | ({neural.settings_key: neural.describe_settings()} if neural else {})


def _truncate_ranks(candidates: Ranked, ranks: int) -> Ranked:
    if candidates.tokens.shape[2] == ranks:
        return candidates
    return Ranked(*(tensor[..., :ranks].contiguous() for tensor in candidates))
