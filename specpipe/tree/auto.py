"""`tree=auto`: a dynamic tree whose depth and node count maximize throughput on this machine.

It passes expected gains to a `DraftPlanner`: this round's scores where they can be read without a device
synchronization, and otherwise running estimates, from which it plans the shape before the round.
"""

from heapq import nlargest
from itertools import accumulate
from pathlib import Path
from typing import Any

from specpipe_kernels.tensors import Ranked, ScoreThreshold, Tree

from ..core.errors import prefix_errors
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from .acceptance_estimator import AcceptanceEstimator
from .base import DepthLimit, LevelLimit, NodeLimit, Shape
from .cost import CostCurve, get_machine_curve, read_curve
from .cost_model import CostModel
from .dynamic import Dynamic
from .planner import PROBE_TIME_FRACTION, DraftPlanner

MIN_SCORE = 0.02  # of a node in a memory-bound row
MAX_SCORE_THRESHOLD = 0.9
MAX_FIRST_NODE_THRESHOLD = 0.5  # without memory-bound rows: a slot's best node is kept above this score
MIN_LEVEL_GAIN = 0.03  # for a planned level, even one without a cost
PROBE_INTERVAL = 4  # the minimum number of rounds between drafts, while no node is profitable
# Planned shapes are bucketed, because each one needs its own graph.
DEPTH_BUCKETS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96
NODE_COUNT_BUCKETS = tuple(2**power - 1 for power in range(1, 11))


class Auto(Dynamic):
    """`cost_curve` pins the costs to a file, so that a run drafts the same trees on any machine."""

    name = "auto"

    def __init__(
        self,
        max_nodes: NodeLimit = 47,
        max_depth: DepthLimit = 47,
        top_k: LevelLimit = 10,
        cost_curve: str | None = None,
    ) -> None:
        super().__init__(max_nodes, max_depth, top_k)
        with prefix_errors("tree.cost_curve"):
            self.curve: CostCurve | None = None if cost_curve is None else read_curve(Path(cost_curve))

    def attach_batch(self, batch: Batch, chain: LogitsChain) -> None:
        super().attach_batch(batch, chain)
        self._depth_buckets = [depth for depth in DEPTH_BUCKETS if depth < self.max_depth] + [self.max_depth]
        self._node_count_buckets = [count for count in NODE_COUNT_BUCKETS if count < self.max_nodes] + [self.max_nodes]
        if self.max_nodes:
            self.curve = self.curve or get_machine_curve(batch.model)
            self._cost_model = CostModel(self.curve, batch, self.max_nodes)
        self.reset_state()

    def reset_state(self) -> None:
        self._level_cost = self._draft_cost = 0.0  # of the current level, and of the round's levels so far
        self._empty_round_count = 0  # consecutive rounds without a profitable node
        if self.max_nodes:
            self._planner = DraftPlanner(self._cost_model)
            self._estimator = AcceptanceEstimator(self.max_nodes, self.max_depth)

    def plan_shape(self) -> Shape | None:
        if self.max_nodes:
            self._cost_model.update_costs()
            if self.can_read_draft:
                self._draft_cost = 0.0
                self.drafter_cost.set_token_rate(len(self.batch.requests) * self._planner.token_rate)
        return super().plan_shape()

    def _get_level_width(self) -> int:
        if self.max_nodes and self.drafter_cost.get_level_cost(1):
            return min(self._width, max(self._cost_model.memory_bound_rows // len(self.batch.requests), 1))
        return self._width

    # Gains from the running estimates.

    def _plan_depth_and_node_count(self) -> tuple[int, int]:
        if not self.max_nodes:
            return 0, 0
        planner, slot_count = self._planner, len(self.batch.requests)
        level_costs, profitable_depth = [], 0
        for depth, gain in enumerate(self._estimator.level_gains.tolist()):
            level_costs.append(self.drafter_cost.get_level_cost(depth))
            if gain < MIN_LEVEL_GAIN or not planner.is_level_profitable(gain, level_costs[-1]):
                break
            profitable_depth += 1
        depth = max(depth for depth in self._depth_buckets if depth <= max(profitable_depth, 1))
        draft_cost, max_count = sum(level_costs[:depth]), depth * self._get_level_width()
        total_gains = list(accumulate(self._estimator.node_gains.tolist(), initial=0.0))
        counts = (min(count, max_count) for count in self._node_count_buckets)
        options = [(slot_count * count, total_gains[count]) for count in counts]
        planner.set_stationary_rate(options, draft_cost)
        node_count, _ = planner.select_node_count(options, draft_cost)
        if node_count:
            return depth, node_count // slot_count
        probe_cost = level_costs[0] + self._cost_model.pass_costs[slot_count] - 1
        return (1, 1) if planner.acquire_probe(max(probe_cost, PROBE_INTERVAL * PROBE_TIME_FRACTION)) else (0, 0)

    def observe_draft(self, tree: Tree, shape: Shape | None) -> None:
        if shape and shape.depth:
            self._estimator.observe_draft(tree, list(self.batch.requests), shape.depth, max(shape.sizes) - 1)

    # Gains from this round's scores.

    def _get_score_threshold(self) -> ScoreThreshold:
        """A node must rank among those that fill the memory-bound rows, or exceed a compute-bound row's cost."""
        if not (self.max_nodes and self.can_read_draft):
            return super()._get_score_threshold()
        cost_model = self._cost_model
        break_even = cost_model.compute_bound_node_cost * len(self.batch.requests) * self._planner.token_rate
        max_score = min(break_even, MAX_SCORE_THRESHOLD)
        if not cost_model.memory_bound_nodes:
            return ScoreThreshold(1, min(break_even, MAX_FIRST_NODE_THRESHOLD), max_score)
        return ScoreThreshold(min(cost_model.memory_bound_nodes, self.max_nodes), MIN_SCORE, max_score)

    def _should_expand(self, level: slice, depth: int) -> bool:
        is_compute_bound = len(self.batch.requests) > 1 and not self._cost_model.memory_bound_nodes
        if is_compute_bound and self._empty_round_count % PROBE_INTERVAL:
            return False
        self._level_cost = self.drafter_cost.get_level_cost(depth)
        if not self._level_cost:
            return True
        scores = self._expanded_tree.scores[:, : level.stop].tolist()
        gains = [score for row in scores for score in row[1:] if score]
        parent_scores = [score for row in scores for score in row[level] if score]
        child_gains = [score * prob for score in parent_scores for prob in self._estimator.child_probs]
        level_gain = self._select_nodes(gains + child_gains)[1] - self._select_nodes(gains)[1]
        cost = self._level_cost * self._cost_model.get_row_cost(len(parent_scores))
        if not self._planner.is_level_profitable(level_gain, cost):
            cost = self._level_cost * self._cost_model.get_row_cost(self.drafter_cost.count_pending_tokens())
            if depth or not self._planner.acquire_probe(cost):
                self._level_cost = 0.0
                return self.drafter_cost.disable_costly_source()
        self._draft_cost += cost
        return True

    def _observe_candidates(self, candidates: Ranked) -> None:
        if self._level_cost:
            self._estimator.observe_candidates(candidates)

    def _select_nodes(self, gains: list[float]) -> tuple[list[int], float]:
        """Return the indices in `gains` of the nodes to score, and their utility."""
        order = nlargest(len(self._cost_model.pass_costs) - 1, range(len(gains)), gains.__getitem__)
        slot_count = len(self.batch.requests)
        total_gains = accumulate([gains[index] / slot_count for index in order])
        node_count, utility = self._planner.select_node_count(enumerate(total_gains, 1))
        return order[:node_count], utility

    def _select_sizes(self, max_size: int) -> tuple[int, ...]:
        if not self.max_nodes:
            return super()._select_sizes(max_size)
        slots, scores = sorted(self.batch.requests), self._tree.scores[:, 1:max_size].tolist()
        token_values = zip(slots, self._cost_model.get_token_values(slots), strict=True)
        gains = [value * score for slot, value in token_values for score in scores[slot] if score]
        node_slots = [slot for slot in slots for score in scores[slot] if score]
        selected, _ = self._select_nodes(gains)
        self._empty_round_count = 0 if selected else self._empty_round_count + 1
        total_gain = sum(gains[index] for index in selected) / len(slots)
        self._planner.record_round(len(selected), total_gain, self._draft_cost)
        sizes = [int(bool(text)) for text in self.batch.texts]
        for index in selected:
            sizes[node_slots[index]] += 1
        return tuple(sizes)

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | {"cost_curve": self.curve and self.curve.model_dump()}
