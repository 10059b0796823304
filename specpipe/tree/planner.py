"""The planner of `tree=auto`: it chooses draft depths and node counts from expected gains.

A gain is in expected tokens per slot, and a cost is in baseline steps. A plan's utility is
`tokens - token_rate * cost`, where `token_rate` is the running throughput. Maximizing it maximizes long-run
throughput, which maximizing each round's ratio of tokens to cost does not.
"""

from collections.abc import Iterable

from .cost_model import CostModel

RATE_EMA_DECAY = 0.98
PROBE_TIME_FRACTION = 0.015  # spent on testing whether an unprofitable drafter has become profitable


class DraftPlanner:
    """Gains may come from this round's scores or from an `AcceptanceEstimator`."""

    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._mean_tokens = self._mean_cost = 1.0  # per round
        self.token_rate = 1.0  # tokens per slot per baseline step
        self._probe_budget = 0.0

    def is_level_profitable(self, gain: float, cost: float) -> bool:
        return gain >= cost * self.token_rate

    def select_node_count(self, options: Iterable[tuple[int, float]], draft_cost: float = 0.0) -> tuple[int, float]:
        """Return the node count with the highest utility, which may be 0, and that utility above a baseline step's.

        Each option is a node count for the whole batch and the total gain of those nodes. Any count above 0 also
        incurs `draft_cost`. This is plain Python: after a forward pass has evicted the CPU caches, one NumPy call
        takes longer than the loop.
        """
        pass_costs, token_rate = self._cost_model.pass_costs, self.token_rate
        best_count, best_utility = 0, 0.0
        for node_count, gain in options:
            if (utility := gain - token_rate * (pass_costs[node_count] + draft_cost - 1)) > best_utility:
                best_count, best_utility = node_count, utility
        return best_count, best_utility

    def acquire_probe(self, cost: float) -> bool:
        """Call once per unprofitable round. Return True, and charge `cost`, if the probe budget covers it."""
        self._probe_budget += PROBE_TIME_FRACTION
        if self._probe_budget < cost:
            return False
        self._probe_budget -= cost
        return True

    def set_stationary_rate(self, options: Iterable[tuple[int, float]], draft_cost: float) -> None:
        """Set `token_rate` to the best throughput among `options`, for gains that are already moving averages."""
        pass_costs = self._cost_model.pass_costs
        self.token_rate = max(1.0, *((1 + gain) / (pass_costs[count] + draft_cost) for count, gain in options))

    def record_round(self, node_count: int, gain: float, draft_cost: float) -> None:
        """Update `token_rate` with the chosen plan, for gains that vary from round to round."""
        weight = 1 - RATE_EMA_DECAY
        self._mean_tokens += weight * (1 + gain - self._mean_tokens)
        self._mean_cost += weight * (self._cost_model.pass_costs[node_count] + draft_cost - self._mean_cost)
        self.token_rate = self._mean_tokens / self._mean_cost
