"""Decides which rows of a lookahead draft are worth their cost, when the sizes are `auto`.

A guess is checked against the emitted text whether or not it was scored, so its acceptance probability is known at no
cost. The window's gain cannot be observed in that way, so it gets a fraction of the time that the guesses have saved.
"""

from collections import defaultdict, deque
from itertools import accumulate
from typing import NamedTuple

from ..core.draft import Tokens
from .cost_model import CostModel
from .planner import PROBE_TIME_FRACTION, DraftPlanner

PROBABILITY_EMA_DECAY = 0.98
FIRST_NODE_PRIOR, DEPTH_PRIOR_FACTOR = 0.2, 0.4
WINDOW_GAIN_FRACTION = 0.25  # of the guesses' net gain, which the window may spend
HOST_SECONDS = 2e-4  # to upload a draft, and to verify it or update the window


class _Guesses(NamedTuple):
    text: list[int]  # the slot's own list, which grows while its request runs
    start: int
    ranks: dict[Tokens, int]  # for each path, the index of the first branch that has it


class LookaheadPlanner:
    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model, self._planner, self._batch = cost_model, DraftPlanner(cost_model), cost_model.batch
        self._host_cost = HOST_SECONDS / cost_model.curve.seconds[0]
        self._probabilities: dict[tuple[int, int], float] = {}  # by rank and depth
        self._unchecked: dict[int, deque[_Guesses]] = defaultdict(deque)  # by slot
        self._window_budget = 0.0  # in baseline steps

    def _get_probability(self, rank: int, depth: int) -> float:
        return self._probabilities.get((rank, depth), FIRST_NODE_PRIOR / (1 + rank) * DEPTH_PRIOR_FACTOR ** (depth - 1))

    def _check_guesses(self, slot: int) -> None:
        unchecked, text = self._unchecked[slot], self._batch.texts[slot]
        while unchecked and (unchecked[0].text is not text or unchecked[0].start + self._batch.max_depth <= len(text)):
            own_text, start, ranks = unchecked.popleft()
            for path, rank in ranks.items() if own_text is text else ():
                is_hit, old = tuple(text[start : start + len(path)]) == path, self._get_probability(rank, len(path))
                self._probabilities[rank, len(path)] = old + (1 - PROBABILITY_EMA_DECAY) * (is_hit - old)

    def select_rows(
        self, paths: dict[int, dict[Tokens, int]], window_rows: int
    ) -> tuple[set[tuple[int, Tokens]], bool]:
        """Return the slots and paths to score, and whether to run the windows, which have `window_rows` rows in all.

        `paths` has each slot's ranks, parents first. A rank of -1 is a path that a grammar forces.
        """
        self._cost_model.update_costs()
        gains: dict[tuple[int, Tokens], float] = {}
        for slot, ranks in paths.items():
            self._check_guesses(slot)
            text = self._batch.texts[slot]
            self._unchecked[slot].append(_Guesses(text, len(text), ranks))
            for path, rank in ranks.items():
                probability = 1.0 if rank < 0 else self._get_probability(rank, len(path))
                gains[slot, path] = min(probability, gains.get((slot, path[:-1]), 1.0))
        order = sorted(gains, key=gains.__getitem__, reverse=True)  # stable, so a parent precedes its children
        total_gains = list(accumulate((gains[node] / len(paths) for node in order), initial=0.0))
        node_count, utility = self._planner.select_node_count(enumerate(total_gains), self._host_cost)
        self._planner.record_round(node_count, total_gains[node_count], self._host_cost * bool(node_count))
        pass_costs = self._cost_model.pass_costs
        window_cost = pass_costs[node_count + window_rows] - pass_costs[node_count] + self._host_cost
        self._window_budget += PROBE_TIME_FRACTION / 2 + WINDOW_GAIN_FRACTION * utility
        if runs_windows := self._window_budget >= window_cost:
            self._window_budget = min(self._window_budget - window_cost, 1.0)
        return set(order[:node_count]), runs_windows
