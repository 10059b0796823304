"""Base class of the drafters that run a network: draft heads and draft models."""

from abc import abstractmethod

from specpipe_kernels.tensors import Ranked, Tree

from ..cache import CachePlan
from ..core.runtime import MemoryBudget
from .calibration import IDENTITY_WEIGHTS, CalibratedDrafter, SourceCalibrator, count_calibrator_bytes
from .protocols import SupportsCostModel

TOP_K = 10  # candidates per node of a head, and of each source in `drafter=auto`
STEP_SIZE = 0.3


class NeuralDrafter(CalibratedDrafter[SourceCalibrator], SupportsCostModel):
    initial_weights, isolates_tenants = IDENTITY_WEIGHTS, True
    # For `drafter=auto`, which combines it with recall:
    settings_key: str  # its key in `describe_settings`
    recovery_rate: float  # the approximate fraction of recall's misses that it predicts
    is_launch_bound = False  # whether a GPU level takes about as long as a target pass

    @abstractmethod
    def predict_candidates(self, tree: Tree, level: slice, top_k: int) -> Ranked:
        """Return `top_k` candidates for each node in `level`, with the network's uncalibrated probabilities."""

    def _create_calibrator(self, node_count: int) -> SourceCalibrator:
        return SourceCalibrator(self, self.initial_weights, STEP_SIZE, node_count, self.max_ranks)

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        return self._calibrate_level(tree, level, ranks, self.predict_candidates(tree, level, self.max_ranks))

    def _calibrate_level(self, tree: Tree, level: slice, ranks: int, predicted: Ranked) -> Ranked:
        self.calibrator.set_inputs(tree, level, {self.name: predicted})
        return self.calibrator.rank_candidates(tree, level, ranks)

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        return count_calibrator_bytes(plan, self.max_ranks)

    def _estimate_relative_cost(self, weight_bytes: float, layer_count: float, overhead_bytes: float) -> float:
        """A level costs its weight reads, plus kernel launches on a GPU or `overhead_bytes` of host time on a CPU."""
        model = self.batch.model
        target_bytes = model.spec.parameter_count * model.weight_dtype.itemsize
        is_gpu = self.batch.device.type == "cuda"
        overhead = layer_count / model.spec.layer_count if is_gpu else overhead_bytes / target_bytes
        return weight_bytes / target_bytes + overhead
