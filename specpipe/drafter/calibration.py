"""Online calibration: it maps a drafter's evidence to acceptance probabilities.

Every calibrator is a multinomial logistic regression over a node's candidates and a "no candidate" class, trained by
one SGD step per round on the log-likelihood of the emitted tokens. Subclasses differ only in their features.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from specpipe_kernels.tensors import Path, Ranked, Tree
from specpipe_kernels.torch_ops.calibration import FEATURES_PER_SOURCE, LOG_PROB_RANGE, CalibrationState

from ..cache import CachePlan
from ..core.batch import round_up_to_bucket
from ..core.draft import TargetOutput
from ..core.trace import record_sources
from ..model.batch import Batch
from .base import Drafter

InitialWeights = Sequence[Sequence[float]]  # one row for all requests, or a greedy row and a sampled row
# With these, a `SourceCalibrator` with one source returns that source's probabilities unchanged.
IDENTITY_WEIGHTS: InitialWeights = 2 * [(LOG_PROB_RANGE, LOG_PROB_RANGE, -LOG_PROB_RANGE)]
MAX_SUMMED_GRADIENTS = 8  # a larger batch scales the step size down, to prevent overshoot


class Calibrator(ABC):
    """With `drafter.memory=run` it has a weight set per tenant and row of `initial_weights`, or else per slot."""

    def __init__(self, drafter: Drafter, initial_weights: InitialWeights, step_size: float) -> None:
        self.batch, self.step_size, self.is_shared = drafter.batch, step_size, drafter.memory == "run"
        self._initial_weights = torch.tensor(initial_weights, device=self.batch.device)
        set_count = len(initial_weights) * self.batch.plan.tenant_count if self.is_shared else self.batch.slot_count
        self.weights = self._initial_weights[0].repeat(set_count, 1)  # [weight sets, features]
        slots = torch.arange(self.batch.slot_count, dtype=torch.int32, device=self.batch.device)
        self.weight_sets = slots * (not self.is_shared)  # [slots]: indices into `weights`

    def reset_weights(self) -> None:
        initial_weights = self._initial_weights if self.is_shared else self._initial_weights[:1]
        self.weights.view(-1, *initial_weights.shape)[:] = initial_weights

    def start_request(self, slot: int) -> None:
        request, row_count = self.batch.requests[slot], len(self._initial_weights)
        row = row_count - 1 if request.is_sampled else 0
        if self.is_shared:
            self.weight_sets[slot] = request.tenant * row_count + row
        else:
            self.weights[slot] = self._initial_weights[row]

    @abstractmethod
    def rank_candidates(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        """Return the `ranks` most probable candidates of each node in `level`, as `Drafter.expand` does."""

    def update_weights(self, draft_tree: Tree, path: Path) -> None:
        """Take one SGD step on the tokens of `path`, the accepted path through `draft_tree`."""
        gradient_count = len(self.batch.requests) if self.is_shared else 1
        if not self.batch.backend.is_host_memory:  # a captured graph holds the step size and serves a whole bucket
            gradient_count = round_up_to_bucket(gradient_count)
        self._apply_gradient(draft_tree, path, self.step_size * min(MAX_SUMMED_GRADIENTS / gradient_count, 1))

    @abstractmethod
    def _apply_gradient(self, draft_tree: Tree, path: Path, step_size: float) -> None: ...


class SourceCalibrator(Calibrator):
    """Its features come from the top `top_k` probabilities of one or more sources.

    A row of `initial_weights` holds each source's support and coverage weights, and then the bias.
    """

    def __init__(
        self, drafter: Drafter, initial_weights: InitialWeights, step_size: float, node_count: int, top_k: int
    ) -> None:
        super().__init__(drafter, initial_weights, step_size)
        source_count = len(initial_weights[0]) // FEATURES_PER_SOURCE
        # [slots, nodes, sources, top_k]. Fill a level before `rank_candidates`; it must stay until `update_weights`.
        self.inputs = Ranked.empty(self.batch.slot_count, node_count, source_count, top_k, device=self.batch.device)
        self._state = CalibrationState(*self.inputs, self.weights, self.weight_sets)
        self._expanded: tuple[Tree, int] | None = None  # this round's unpruned tree, and its expanded node count

    def reset_weights(self) -> None:
        super().reset_weights()
        self._expanded = None

    def set_inputs(self, tree: Tree, level: slice, by_source: Mapping[str, Ranked]) -> None:
        record_sources(self.batch, tree, level, by_source)
        for index, candidates in enumerate(by_source.values()):
            self.inputs.tokens[:, level, index], self.inputs.probs[:, level, index] = candidates

    def rank_candidates(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        self._expanded = tree, level.stop
        return self.batch.backend.calibration.rank_candidates(self._state, level, ranks)

    def _apply_gradient(self, draft_tree: Tree, path: Path, step_size: float) -> None:
        if self._expanded:  # `inputs` is indexed by the nodes of that tree, not by those of `draft_tree`
            self.batch.backend.calibration.update_weights(self._state, *self._expanded, path, step_size)
        self._expanded = None


def count_calibrator_bytes(plan: CachePlan, candidate_count: int) -> int:
    """Count a `SourceCalibrator`'s inputs: a token id and a probability for each of a node's candidates."""
    return 8 * candidate_count * plan.slot_count * plan.tree_limits.expanded_nodes


class CalibratedDrafter[CalibratorType: Calibrator](Drafter, ABC):
    """Runs the lifecycle of its `calibrator`."""

    calibrator: CalibratorType

    @abstractmethod
    def _create_calibrator(self, node_count: int) -> CalibratorType: ...

    def attach(self, batch: Batch, node_count: int) -> None:
        self.batch = batch
        self.calibrator = self._create_calibrator(node_count)
        super().attach(batch, node_count)

    def forget(self) -> None:
        self.calibrator.reset_weights()

    def start(self, slot: int) -> None:
        self.calibrator.start_request(slot)

    def commit(self, scored: TargetOutput, path: Path) -> None:
        self.calibrator.update_weights(scored.draft.tree, path)
