"""The cost of draft nodes for the current batch, in baseline steps: passes over the roots alone."""

import math

import numpy as np

from ..model.batch import Batch
from .cost import CostCurve

CONTEXT_BUCKET = 32  # costs are recomputed when the total context length crosses a multiple of it
MEMORY_BOUND_FACTOR = 1.25  # a pass within this factor of one row's time counts as memory-bound
# In a batch, gains are small and the curve's flat range varies with memory bandwidth, so each node is also charged
# this fraction of the curve's final slope.
BATCH_MARGIN = 0.3
LEAD_SCALE_TOKENS = 2.0  # a lead of this many tokens makes a slot e times less likely to finish last
MIN_TOKEN_VALUE = 0.25  # for a slot that will not finish last, whose own latency still matters


class CostModel:
    def __init__(self, curve: CostCurve, batch: Batch, max_nodes: int) -> None:
        self.curve, self.batch, self.max_nodes = curve, batch, max_nodes
        self.memory_bound_rows = curve.count_memory_bound_rows(MEMORY_BOUND_FACTOR)
        self._row_seconds = curve.interpolate_seconds(batch.slot_count * (1 + max_nodes))
        self._cache_key: tuple[int, int] | None = None

    def update_costs(self) -> None:
        slot_count, context_length = len(self.batch.requests), sum(self.batch.lengths)
        context_length -= context_length % CONTEXT_BUCKET
        if self._cache_key == (slot_count, context_length):
            return
        self._cache_key = slot_count, context_length
        row_counts = np.arange(slot_count, slot_count * (1 + self.max_nodes) + 1)
        seconds = self._row_seconds[row_counts] + self.curve.compute_context_seconds(
            row_counts, slot_count, context_length
        )
        seconds += BATCH_MARGIN * (slot_count > 1) * self.curve.slope * (row_counts - slot_count)
        costs = seconds / seconds[0]
        self.pass_costs: list[float] = costs.tolist()  # indexed by the batch's draft node count
        knee = self.memory_bound_nodes = min(max(self.memory_bound_rows - slot_count, 0), len(costs) - 2)
        mean_marginal_costs = (costs[knee + 1 :] - costs[knee]) / np.arange(1, len(costs) - knee)
        self.compute_bound_node_cost = float(mean_marginal_costs.min())
        seconds_per_row = (self._row_seconds[slot_count] - self._row_seconds[1]) / max(slot_count - 1, 1)
        self._fixed_cost_fraction = float(max(self._row_seconds[1] - seconds_per_row, 0) / seconds[0])

    def get_row_cost(self, row_count: int) -> float:
        """Return the cost of a pass over `row_count` rows with no context."""
        table = self._row_seconds if row_count < len(self._row_seconds) else self.curve.interpolate_seconds(row_count)
        return float(table[row_count] / self._row_seconds[len(self.batch.requests)])

    def get_token_values(self, slots: list[int]) -> list[float]:
        """Return the weight of a token in each slot. With an empty queue, only the last to finish saves passes."""
        if len(slots) == 1 or not self.batch.is_draining:
            return [1.0] * len(slots)
        remaining_counts = list(map(self.batch.get_remaining_tokens, slots))
        max_remaining = max(remaining_counts)
        weights = [math.exp((count - max_remaining) / LEAD_SCALE_TOKENS) for count in remaining_counts]
        scale = self._fixed_cost_fraction * len(slots) / sum(weights)
        return [max(1 - self._fixed_cost_fraction + scale * weight, MIN_TOKEN_VALUE) for weight in weights]
