"""Fits the fixed tree with the highest throughput to a probe's acceptance statistics and a cost curve."""

from statistics import median
from typing import NamedTuple

import numpy as np

from .choices import Choice
from .cost import CostCurve
from .probe import AcceptanceStats

MIN_HIT_COUNT = 3  # a choice with fewer hits does not generalize to other prompts
LEVEL_OVERHEAD_SECONDS = 1e-4  # a fixed tree's own time per level


class TreeFit(NamedTuple):
    choices: list[Choice]  # by descending gain, so that every prefix is the best tree of its size
    tokens_per_round: float
    tokens_per_second: float  # of the whole batch


def fit_tree(
    stats: AcceptanceStats, curve: CostCurve, slot_count: int, max_nodes: int, overhead_seconds: float
) -> TreeFit:
    """`overhead_seconds` is the time per round outside drafting and scoring.

    A node's gain is its acceptance probability, which never exceeds its parent's, so the best nodes form a tree.
    """
    round_count, probed_depth = stats.hits[()], len(stats.level_seconds)
    ranked_choices = sorted(
        (choice for choice, hit_count in stats.hits.items() if choice and hit_count >= MIN_HIT_COUNT),
        key=lambda choice: (-stats.hits[choice], len(choice), choice),
    )
    row_counts = slot_count * np.arange(1, max_nodes + 2)
    context_length = slot_count * stats.total_context_length // round_count
    pass_seconds = curve.interpolate_seconds(row_counts[-1])[row_counts]
    pass_seconds += curve.compute_context_seconds(row_counts, slot_count, context_length)
    level_seconds = (median(stats.level_seconds[depth]) + LEVEL_OVERHEAD_SECONDS for depth in range(probed_depth))
    draft_seconds = np.cumsum([0, *level_seconds])
    draft_depths, depth_counts = np.array(list(stats.draft_depths.items())).T
    best = TreeFit([], 1.0, slot_count / (pass_seconds[0] + overhead_seconds))
    for max_depth in range(1, probed_depth + 1):
        choices = [choice for choice in ranked_choices if len(choice) <= max_depth][:max_nodes]
        cumulative_node_counts, tokens_per_round, depth = np.zeros(max_depth + 1, int), 1.0, 0
        for node_count, choice in enumerate(choices, 1):
            cumulative_node_counts[len(choice) :] += 1
            tokens_per_round, depth = tokens_per_round + stats.hits[choice] / round_count, max(depth, len(choice))
            # A draft ends at the first level without a candidate, which is rare in a batch.
            end_depths = draft_depths.clip(max=depth) if slot_count == 1 else np.full_like(draft_depths, depth)
            seconds = pass_seconds[cumulative_node_counts[end_depths]] + draft_seconds[(end_depths + 1).clip(max=depth)]
            tokens_per_second = (
                slot_count * tokens_per_round / (seconds @ depth_counts / round_count + overhead_seconds)
            )
            if tokens_per_second > best.tokens_per_second:
                best = TreeFit(choices[:node_count], tokens_per_round, float(tokens_per_second))
    return best
