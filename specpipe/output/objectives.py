"""The objectives that a ranking or a search can optimize. Each is a ratio of two sums over the results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..core.request import Result

ObjectiveName = Literal["end_to_end", "decode", "ttft", "tpot"]
Terms = tuple[float, float]  # one result's contribution to the numerator and to the denominator

DEFAULT_OBJECTIVE: ObjectiveName = "end_to_end"


@dataclass(frozen=True)
class Objective:
    name: ObjectiveName
    title: str
    direction: Literal["maximize", "minimize"]  # tokens per second are maximized, and seconds are minimized
    get_terms: Callable[[Result], Terms]  # of a result with at least one token

    def get_value(self, metrics: dict[str, Any]) -> float | None:
        """`metrics` are those of `summarise_results`. Return None if the run measured nothing."""
        return metrics.get("objectives", {}).get(self.name)

    def compute_value(self, results: Iterable[Result]) -> float | None:
        terms = [self.get_terms(result) for result in results if result.token_ids]
        numerator, denominator = (sum(pair[index] for pair in terms) for index in range(2))
        return numerator / denominator if numerator and denominator else None

    @property
    def sign(self) -> int:
        """The exponent that turns a value into a speed."""
        return 1 if self.direction == "maximize" else -1

    def convert_for_display(self, value: float) -> float:
        """Return `value` in the unit of `title`."""
        return value if self.direction == "maximize" else 1e3 * value


def get_ttft_seconds(result: Result) -> float:
    """Latencies count from arrival. Format 1 results have no wall-clock times, so their compute times are used."""
    return (result.queue_seconds or 0) + (result.first_token_seconds or result.prefill_seconds)


def get_latency_seconds(result: Result) -> float:
    return (result.queue_seconds or 0) + (result.total_seconds or result.prefill_seconds + result.decode_seconds)


def get_tpot_seconds(result: Result) -> float | None:
    step_count = len(result.token_ids) - 1
    return (get_latency_seconds(result) - get_ttft_seconds(result)) / step_count if step_count else None


def _get_end_to_end_terms(result: Result) -> Terms:
    """With a request rate, the rate determines the throughput, so speed is measured as each client sees it."""
    if result.arrival_seconds is not None:
        return len(result.token_ids), get_latency_seconds(result)
    return len(result.token_ids), result.prefill_seconds + sum(result.stage_seconds.values())


def _get_decode_terms(result: Result) -> Terms:
    if result.arrival_seconds is not None:
        return len(result.token_ids) - 1, get_latency_seconds(result) - get_ttft_seconds(result)
    return len(result.token_ids) - 1, sum(result.stage_seconds.values())


def _get_tpot_terms(result: Result) -> Terms:
    tpot = get_tpot_seconds(result)
    return (0, 0) if tpot is None else (tpot, 1)


OBJECTIVES: dict[str, Objective] = {
    objective.name: objective
    for objective in (
        Objective("end_to_end", "end-to-end tokens/s", "maximize", _get_end_to_end_terms),
        Objective("decode", "decode tokens/s", "maximize", _get_decode_terms),
        Objective("ttft", "mean TTFT (ms)", "minimize", lambda result: (get_ttft_seconds(result), 1)),
        Objective("tpot", "mean TPOT (ms)", "minimize", _get_tpot_terms),
    )
}
