"""Prometheus metrics, under vLLM's names."""

import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..api.generation import Generation
from ..engine.core import EngineCore

SECONDS_BUCKETS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 1.5, 2.5, 4, 6)] + [1000]
TOKEN_BUCKETS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
COUNTERS = {
    "prompt_tokens": "Prompt tokens.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that the prefix cache restored.",
    "num_preemptions": "Preemptions of running requests.",
    "spec_decode_num_drafts": "Rounds of finished requests with speculation.",
    "spec_decode_num_draft_tokens": "Draft tokens that were scored.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From submission to the first token.",
    "inter_token_latency_seconds": "Between two rounds of a request.",
    "request_time_per_output_token_seconds": "A request's mean time per token after the first.",
    "e2e_request_latency_seconds": "From submission to the last token.",
    "request_queue_time_seconds": "From submission to admission.",
    "request_prefill_time_seconds": "From admission to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}


class ServerMetrics:
    def __init__(self, engine: EngineCore, model_name: str) -> None:
        self.registry, self._labels = CollectorRegistry(), {"model_name": model_name, "engine": "0"}
        self.is_speculative = bool(engine.runner.stages.tree.max_nodes)
        ProcessCollector(registry=self.registry)
        self.counters = {name: self._create_metric(Counter, name, text)() for name, text in COUNTERS.items()}
        self.histograms = {
            name: self._create_metric(
                Histogram, name, text, buckets=SECONDS_BUCKETS if name.endswith("seconds") else TOKEN_BUCKETS
            )()
            for name, text in HISTOGRAMS.items()
        }
        self.get_success_counter = self._create_metric(
            Counter, "request_success", "Finished requests.", "finished_reason"
        )
        self.get_position_counter = self._create_metric(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "Accepted draft tokens by depth, from 0.", "position"
        )
        scheduler, cache = engine.scheduler, engine.runner.cache
        for name, text, get_value in (
            ("num_requests_running", "Requests in the batch.", lambda: len(scheduler.running)),
            ("num_requests_waiting", "Requests in the queue.", lambda: len(scheduler.waiting)),
            (
                "kv_cache_usage_perc",
                "The KV cache in use, from 0 to 1.",
                lambda: cache.get_usage(len(scheduler.running)),
            ),
        ):
            self._create_metric(Gauge, name, text)().set_function(get_value)

    def _create_metric(self, kind: Any, name: str, text: str, *label_names: str, **options: Any) -> Callable[..., Any]:
        """Return a function from the values of `label_names` to the metric."""
        metric = kind(f"vllm:{name}", text, [*self._labels, *label_names], registry=self.registry, **options)
        return lambda *values: metric.labels(*self._labels.values(), *values)


class GenerationObserver:
    """A listener of one generation, created when it is submitted."""

    def __init__(self, metrics: ServerMetrics, generation: Generation) -> None:
        self._metrics, self._generation, self._token_count = metrics, generation, 0
        self._submission_time = self._first_token_time = self._last_token_time = time.perf_counter()

    def __call__(self) -> None:
        counters, histograms, now = self._metrics.counters, self._metrics.histograms, time.perf_counter()
        if new_count := self._generation.progress.token_count - self._token_count:
            if self._token_count:
                histograms["inter_token_latency_seconds"].observe(now - self._last_token_time)
            else:
                self._observe_first_token(now)
            counters["generation_tokens"].inc(new_count)
            self._token_count, self._last_token_time = self._token_count + new_count, now
        if self._generation.finished:
            self._observe_result(now)

    def _observe_first_token(self, now: float) -> None:
        counters, histograms, result = self._metrics.counters, self._metrics.histograms, self._generation.result
        self._first_token_time, admission_time = now, self._generation.state.admission_time or now
        histograms["time_to_first_token_seconds"].observe(now - self._submission_time)
        histograms["request_queue_time_seconds"].observe(admission_time - self._submission_time)
        histograms["request_prefill_time_seconds"].observe(now - admission_time)
        counters["prompt_tokens"].inc(result.prompt_tokens)
        counters["prefix_cache_queries"].inc(result.prompt_tokens)
        counters["prefix_cache_hits"].inc(result.cached_tokens)

    def _observe_result(self, now: float) -> None:
        metrics, result = self._metrics, self._generation.result
        counters, histograms = metrics.counters, metrics.histograms
        metrics.get_success_counter("abort" if result.finish_reason == "cancelled" else result.finish_reason).inc()
        counters["num_preemptions"].inc(result.preemptions)
        if metrics.is_speculative and self._generation.request.uses_speculation:
            counters["spec_decode_num_drafts"].inc(result.rounds)
            counters["spec_decode_num_draft_tokens"].inc(result.drafted)
            counters["spec_decode_num_accepted_tokens"].inc(result.accepted)
            for depth, count in enumerate(result.accepted_by_depth):
                metrics.get_position_counter(depth).inc(count)
        histograms["e2e_request_latency_seconds"].observe(now - self._submission_time)
        histograms["request_prompt_tokens"].observe(result.prompt_tokens)
        histograms["request_generation_tokens"].observe(self._token_count)
        if self._token_count > 1:
            decode_seconds = self._last_token_time - self._first_token_time
            histograms["request_decode_time_seconds"].observe(decode_seconds)
            histograms["request_time_per_output_token_seconds"].observe(decode_seconds / (self._token_count - 1))
