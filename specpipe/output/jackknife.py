"""Estimates each objective's speed with its sampling error, by a jackknife over independent clusters of results."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..core.request import Result
from .objectives import OBJECTIVES, get_latency_seconds

SIGNIFICANCE_LEVEL = 0.05
ARRIVAL_BATCH_COUNT = 6  # for the method of batch means
BUSY_PERIOD_DEVIATION = 0.05  # of the log latency of requests that overlap in time, which all share each delay
MAX_LOG_MARGIN = 50.0  # prevents overflow

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """The logarithm of a speed, or of a ratio of speeds. Subtraction pairs equal clusters."""

    log_value: float
    deviations: dict[Hashable, float]  # by cluster; their squares sum to the variance
    degrees_of_freedom: int  # 0 if the variance is unknown
    shared_variance: float = 0.0  # of errors that are common to several clusters

    def __sub__(self, other: "Estimate") -> "Estimate":
        deviations = {
            cluster: self.deviations.get(cluster, 0.0) - other.deviations.get(cluster, 0.0)
            for cluster in self.deviations | other.deviations
        }
        degrees_of_freedom = min(self.degrees_of_freedom, other.degrees_of_freedom)
        shared_variance = self.shared_variance + other.shared_variance
        return Estimate(self.log_value - other.log_value, deviations, degrees_of_freedom, shared_variance)

    @property
    def value(self) -> float:
        return float(np.exp(self.log_value))

    def compute_interval(self, known_variance: float = 0.0, comparison_count: int = 1) -> Interval | None:
        """Return a t interval of `value`. `comparison_count` of them hold simultaneously, by Bonferroni's inequality.

        `known_variance` is that of an independent error. It adds degrees of freedom, by Welch-Satterthwaite.
        """
        if not self.degrees_of_freedom:
            return None
        from scipy.special import stdtrit  # its import would slow the start of task=generate

        sampling_variance = max(sum(deviation**2 for deviation in self.deviations.values()), 1e-30)
        variance = sampling_variance + self.shared_variance + known_variance
        degrees_of_freedom = self.degrees_of_freedom * (variance / sampling_variance) ** 2
        quantile = stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / (2 * comparison_count))
        margin = min(quantile * variance**0.5, MAX_LOG_MARGIN)
        return float(np.exp(self.log_value - margin)), float(np.exp(self.log_value + margin))


def estimate_speeds(results: Collection[Result]) -> dict[str, Estimate]:
    """Return an estimate for each objective that `results` measure. A latency's speed is its reciprocal."""
    started = [result for result in results if result.token_ids]
    if not started:
        return {}
    get_cluster, terms = _select_clustering(started), defaultdict(list)
    for result in started:
        terms[get_cluster(result)].append([objective.get_terms(result) for objective in OBJECTIVES.values()])
    totals = np.array([np.sum(cluster_terms, 0) for cluster_terms in terms.values()])  # [clusters, objectives, 2]
    shared_variance = _compute_busy_period_variance(started)
    return {
        name: _compute_estimate(list(terms), totals[:, index, :: objective.sign], shared_variance)
        for index, (name, objective) in enumerate(OBJECTIVES.items())
        if (totals[:, index].sum(0) > 0).all()
    }


def _compute_estimate(clusters: list[Hashable], totals: NDArray[np.float64], shared_variance: float) -> Estimate:
    """`totals` has each cluster's numerator and denominator."""
    sums, count = totals.sum(0), len(clusters)
    log_value, remainders = float(np.log(sums[0] / sums[1])), sums - totals
    if (remainders <= 0).any():
        return Estimate(log_value, {}, 0)
    replicates = np.log(remainders[:, 0] / remainders[:, 1])
    deviations = (replicates - replicates.mean()) * ((count - 1) / count) ** 0.5
    return Estimate(log_value, dict(zip(clusters, deviations.tolist(), strict=True)), count - 1, shared_variance)


def _compute_busy_period_variance(results: list[Result]) -> float:
    """Under overload a repeat is one busy period, and the spread between its requests understates the error."""
    spans = [
        (result.repeat, result.arrival_seconds, get_latency_seconds(result))
        for result in results
        if result.arrival_seconds is not None
    ]
    period_latencies, period_end = [], (-1, 0.0)
    for repeat, arrival, latency in sorted(spans):
        if (repeat, arrival) > period_end:
            period_latencies.append(0.0)
        period_latencies[-1] += latency
        period_end = max(period_end, (repeat, arrival + latency))
    total_latency = sum(period_latencies)
    return sum((BUSY_PERIOD_DEVIATION * latency / total_latency) ** 2 for latency in period_latencies)


def _select_clustering(results: list[Result]) -> Callable[[Result], Hashable]:
    """A prompt's turns, samples, repeats and duplicates are correlated, and so are requests that queue together."""
    prompt_ids = dict.fromkeys(map(get_prompt_id, sorted(results, key=lambda result: result.arrival_seconds or 0)))
    if len(prompt_ids) == 1:
        return lambda result: (result.id, result.sample, result.repeat)
    if results[0].arrival_seconds is None:
        return get_prompt_id
    batches = {prompt_id: index * ARRIVAL_BATCH_COUNT // len(prompt_ids) for index, prompt_id in enumerate(prompt_ids)}
    return lambda result: batches[get_prompt_id(result)]


def get_prompt_id(result: Result) -> int | str:
    return result.id if result.duplicate_of is None else result.duplicate_of
