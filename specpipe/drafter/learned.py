"""`drafter=medusa`, `redrafter`, `eagle` and `dflash`: a learned draft head, calibrated online."""

from collections.abc import Hashable
from typing import Any

from specpipe_kernels.tensors import Path, Ranked, Tree

from ..cache import CachePlan
from ..core.draft import TargetOutput
from ..core.errors import MissingDrafterError, UserError
from ..core.runtime import MemoryBudget
from ..core.runtime_settings import WeightFormat
from ..head.base import BlockHead
from ..head.catalog import find_best_installed, find_preset, open_head
from ..head.spec import HeadCheckpoint
from ..head.table import HEAD_CLASSES, Method
from ..model.batch import Batch
from ..model.decoder import DecoderOutput
from ..model.info import ModelInfo
from ..model.quantization import LINEAR_METHODS
from .base import Drafter, Scope
from .neural import TOP_K, NeuralDrafter
from .protocols import SupportsGraphCapture

LEVEL_OVERHEAD_BYTES = 12e6


class Learned(NeuralDrafter, SupportsGraphCapture):
    """`path` is a file, a directory or a hub id; `auto` selects the best known `method` head for the target."""

    max_ranks, settings_key, recovery_rate = TOP_K, "head", 0.3
    initial_weights = (6.2, 5.7, -6.2), (6.0, 5.0, -6.5)
    tuning_grid = {"weights": ["int8", "native"]}

    def __init__(
        self,
        method: Method,
        path: str = "auto",
        revision: str | None = None,
        weights: WeightFormat = "int8",
        memory: Scope = "run",
    ) -> None:
        super().__init__(memory)
        self.method, self.path, self.revision, self.weights = method, path, revision, weights
        self.name, self.mode = method, HEAD_CLASSES[method].mode
        self.head: HeadCheckpoint | None = None

    def validate_target(self, target: ModelInfo) -> None:
        if self.head:
            return
        path = (
            find_best_installed(target, self.method) or find_preset(target, self.method)
            if self.path == "auto"
            else self.path
        )
        if path is None:
            raise MissingDrafterError(
                f"no {self.method} head is known for {target.checkpoint.label}; set drafter.path, "
                f"or train one with task=train mode={self.method}"
            )
        head = open_head(path, self.revision, target)
        if head.spec.method != self.method:
            raise UserError(f"{head.label} is a head for mode={head.spec.method}, not for mode={self.method}")
        self.set_head(head, path)

    def set_head(self, head: HeadCheckpoint, path: str) -> None:
        self.head, self.path = head, path
        self.max_depth, self.hidden_layers = head.spec.depth, head.spec.aux_layers

    def attach(self, batch: Batch, node_count: int) -> None:
        assert self.head is not None
        assert node_count == batch.plan.tree_limits.expanded_nodes, "the plan sizes the head's buffers"
        self.draft_head = HEAD_CLASSES[self.method](self.head, batch, LINEAR_METHODS[self.weights])
        self.head.tensors.clear()
        self.batch, self.can_run_ahead = batch, self.draft_head.can_run_ahead
        self.relative_cost = self._estimate_relative_cost(self.draft_head.level_bytes, 1.5, LEVEL_OVERHEAD_BYTES)
        self._depth = 0  # of the most recently expanded level
        self._cached_lengths: dict[int, int] = {}
        super().attach(batch, node_count)

    def forget(self) -> None:
        super().forget()
        self.draft_head.forget()

    def get_level_cost(self, depth: int) -> float:
        costly_depth = 1 if isinstance(self.draft_head, BlockHead) else self.draft_head.spec.depth
        return self.relative_cost * (depth < costly_depth)

    def start(self, slot: int) -> None:
        super().start(slot)
        self._cached_lengths[slot] = self.draft_head.start(slot)

    def get_cached_length(self, slot: int) -> int:
        return self._cached_lengths[slot]

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        self.draft_head.store_prompt_features(slot, positions, output.hidden)

    def prepare(self, levels: int | None) -> Hashable | None:
        return self.draft_head.prepare(levels)

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        if level.start and self._depth + 1 >= self.draft_head.spec.depth:  # merged with a deeper source
            return Drafter.expand(self, tree, level, ranks)
        return super().expand(tree, level, ranks)

    def predict_candidates(self, tree: Tree, level: slice, top_k: int) -> Ranked:
        self._depth = self._depth + 1 if level.start else 0
        return self.draft_head.offer(tree, level, self._depth, top_k)

    def commit(self, scored: TargetOutput, path: Path) -> None:
        super().commit(scored, path)
        self.draft_head.store_path_features(scored, path)

    def release(self, slot: int) -> None:
        self.draft_head.release(slot)

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        assert self.head is not None
        head_bytes = HEAD_CLASSES[self.method].estimate_memory_bytes(self.head, plan, LINEAR_METHODS[self.weights])
        return super().estimate_memory_bytes(plan, budget) + head_bytes

    def describe_settings(self) -> dict[str, Any]:
        head_settings = {"kind": self.head.spec.kind, "depth": self.head.spec.depth} if self.head else {}
        return super().describe_settings() | {"path": self.path, "weights": self.weights} | head_settings
