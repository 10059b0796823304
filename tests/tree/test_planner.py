import random
from itertools import accumulate, product
from types import SimpleNamespace

import pytest

from specpipe.tree.planner import PROBE_TIME_FRACTION, DraftPlanner

PASS_COSTS = [1.0, 1.05, 1.3, 1.7, 2.2]
DRAFT_COST = 0.1


def create_planner():
    return DraftPlanner(SimpleNamespace(pass_costs=PASS_COSTS))


@pytest.mark.parametrize("seed", range(5))
def test_planner_reaches_the_best_long_run_throughput(seed):
    """Rounds cycle through three gain vectors; the reference enumerates every node count for each of them."""
    rng = random.Random(seed)
    gains = [sorted((scale * rng.random() for _ in range(4)), reverse=True) for scale in (0.1, 0.6, 1.0)]
    total_gains = [list(accumulate(round_gains, initial=0.0)) for round_gains in gains]

    def compute_throughput(node_counts):
        tokens = sum(1 + totals[count] for totals, count in zip(total_gains, node_counts, strict=True))
        return tokens / sum(PASS_COSTS[count] + DRAFT_COST * bool(count) for count in node_counts)

    planner, node_counts = create_planner(), []
    for totals in 300 * total_gains:
        count, _ = planner.select_node_count(enumerate(totals[1:], 1), DRAFT_COST)
        planner.record_round(count, totals[count], DRAFT_COST * bool(count))
        node_counts.append(count)
    best_throughput = max(map(compute_throughput, product(range(5), repeat=3)))
    assert compute_throughput(node_counts[-3:]) == pytest.approx(best_throughput, rel=1e-3)
    assert planner.token_rate == pytest.approx(best_throughput, rel=0.02)


@pytest.mark.parametrize(("gains", "expected_count"), [([0.9, 0.8, 0.3], 2), ([0.9, 0.2, 0.2], 1), ([0.1, 0.1], 0)])
def test_stationary_gains_select_the_best_ratio_of_tokens_to_cost(gains, expected_count):
    planner, options = create_planner(), list(enumerate(accumulate(gains), 1))
    planner.set_stationary_rate(options, DRAFT_COST)
    assert planner.select_node_count(options, DRAFT_COST)[0] == expected_count


def test_probes_take_a_fixed_fraction_of_the_time():
    planner = create_planner()
    probe_count = sum(planner.acquire_probe(0.4) for _ in range(1000))
    assert 0.4 * probe_count == pytest.approx(1000 * PROBE_TIME_FRACTION, abs=0.4)
