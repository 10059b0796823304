"""Runs a benchmark as an open loop: requests arrive at their own times, whether or not the engine keeps up."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..api.generation import Generation
from ..core.request import Result, derive_seed
from ..output.objectives import get_latency_seconds
from ..output.results import ResultsFile
from .runner import Runner, Sample, get_stored_turns

TIME_SLICE_SECONDS = 0.25  # of computation, before the other runner may run


def draw_arrival_times(seed: int, request_rate: float, count: int) -> list[float]:
    """Return the first `count` times of a Poisson process, from 0. One seed gives all rates the same pattern."""
    gaps = np.random.default_rng(derive_seed(seed, "arrivals")).standard_exponential(count) / request_rate
    return (gaps.cumsum() - gaps[0]).tolist()


def discard_incomplete_repeats(result_stores: Sequence[ResultsFile], samples: list[Sample]) -> None:
    """Latencies depend on the queue, which a resumed run cannot restore, so an incomplete repeat starts again."""
    for repeat in {result.repeat for store in result_stores for result in store.results.values()}:
        if not all(get_stored_turns(sample, store, repeat)[1] for store in result_stores for sample in samples):
            for store in result_stores:
                store.discard_repeat(repeat)


@dataclass
class RequestTimes:
    """On the runner's clock."""

    admission: float | None = None
    first_token: float | None = None


@dataclass
class ArrivalRunner(Runner):
    """Its clock advances with real time while it runs, skips idle periods, and stops while another runner runs."""

    clock_seconds: float = 0.0
    _clock_offset: float = 0.0  # from `time.perf_counter`, during `run_time_slice`
    _future_arrivals: deque[tuple[float, Sample]] = field(default_factory=deque)
    _arrival_times: dict[tuple[int | str, int], float] = field(default_factory=dict)  # of each sample's current turn
    _request_times: defaultdict[Generation, RequestTimes] = field(default_factory=lambda: defaultdict(RequestTimes))

    @property
    def has_work(self) -> bool:
        return self.is_busy or bool(self._future_arrivals)

    def start_repeat(self, repeat: int) -> None:
        if repeat != self.repeat:
            self.repeat, self.clock_seconds = repeat, 0.0

    def schedule_arrivals(self, samples: list[Sample], delays: list[float]) -> None:
        self._future_arrivals += zip((self.clock_seconds + delay for delay in delays), samples, strict=True)

    def run_time_slice(self) -> None:
        """Run until a request finishes, for at most about TIME_SLICE_SECONDS."""
        result_count, deadline = len(self.result_store.results), time.perf_counter() + TIME_SLICE_SECONDS
        self._clock_offset = self.clock_seconds - time.perf_counter()
        while self.has_work and len(self.result_store.results) == result_count and time.perf_counter() < deadline:
            now = time.perf_counter() + self._clock_offset
            if not self.is_busy and (next_arrival := self._future_arrivals[0][0]) > now:
                now, self._clock_offset = next_arrival, self._clock_offset + next_arrival - now
            while self._future_arrivals and self._future_arrivals[0][0] <= now:
                arrival_time, (conversation, sample_index) = self._future_arrivals.popleft()
                self._arrival_times[conversation.first_request.id, sample_index] = arrival_time
                self.pending.append((conversation, sample_index))
            self.step()
        self.clock_seconds = time.perf_counter() + self._clock_offset

    def get_final_result(self, sample: Sample, generation: Generation) -> Result | None:
        """Convert each event to this runner's clock in the step in which it occurs."""
        if generation.state.admission_time is None:
            return super().get_final_result(sample, generation)
        result, times = generation.result, self._request_times[generation]
        origin = generation.state.admission_time + self._clock_offset  # of the durations in `result`
        if times.admission is None:
            times.admission = origin
        if times.first_token is None and result.first_token_seconds is not None:
            times.first_token = origin + result.first_token_seconds
        if not generation.finished:
            return None
        del self._request_times[generation]
        result.arrival_seconds = self._arrival_times[result.id, result.sample]
        result.queue_seconds = times.admission - result.arrival_seconds
        result.first_token_seconds = None if times.first_token is None else times.first_token - times.admission
        result.total_seconds = origin + (result.total_seconds or 0) - times.admission
        self._arrival_times[result.id, result.sample] += get_latency_seconds(result)  # the next turn arrives now
        return result


def run_with_arrivals(workloads: list[tuple[ArrivalRunner, list[Sample]]], delays: list[float]) -> Iterator[None]:
    """Keep the runners' progress equal, so that timing drift affects all equally. Yield at each result of the first."""
    for runner, samples in workloads:
        runner.schedule_arrivals(samples, delays)
    while unfinished := [runner for runner, _ in workloads if runner.has_work]:
        result_count = len(workloads[0][0].result_store.results)
        min(unfinished, key=lambda runner: (len(runner.result_store.results), runner.clock_seconds)).run_time_slice()
        if len(workloads[0][0].result_store.results) > result_count:
            yield
