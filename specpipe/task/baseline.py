"""A benchmark's autoregressive baseline. For output that a sweep already has, only a prefix is timed again."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ..api.generation import Generation
from ..core.errors import UserError
from ..core.files import read_json
from ..core.request import Result
from ..output.directory import OutputDirectory, get_baseline_key
from ..output.results import ResultKey, read_finished_results
from .runner import Runner, Sample

TIMED_FRACTION, MIN_TIMED_TOKENS = 0.25, 16  # the timed prefix of a cached output


def read_sibling_baselines(directory: OutputDirectory) -> dict[ResultKey, Result]:
    """Return the baseline results of the sweep's other jobs that have the same baseline key."""
    cached_results: dict[ResultKey, Result] = {}
    for path in directory.path.parent.glob("*/baseline.jsonl"):
        with suppress(UserError):  # a corrupt directory is reported by its own job
            if get_baseline_key(read_json(path.with_name("config.json"))) == get_baseline_key(directory.record):
                cached_results |= read_finished_results(path)
        if len(cached_results) >= directory.record["requests"]:
            break
    return cached_results


def count_timed_tokens(token_count: int) -> int:
    return max(MIN_TIMED_TOKENS, math.ceil(TIMED_FRACTION * token_count))


@dataclass
class BaselineRunner(Runner):
    """Scales the timed prefix by the cached result's ratio of whole to prefix, since steps slow as the context grows.

    `cached_results` must be empty above batch size 1, where step time depends on the other requests.
    """

    cached_results: dict[ResultKey, Result] = field(default_factory=dict)
    _cumulative_seconds: dict[int, float] = field(default_factory=dict)  # the current request's, by token count

    def get_final_result(self, sample: Sample, generation: Generation) -> Result | None:
        timed, token_count = generation.result, len(generation.result.token_ids)
        if self.pipeline.max_batch == 1:
            self._cumulative_seconds[token_count] = timed.decode_seconds
        if generation.finished:
            timed.prefix_seconds = self._cumulative_seconds.get(count_timed_tokens(token_count))
            self._cumulative_seconds.clear()
            return timed
        cached = self.cached_results.get((timed.id, timed.sample, timed.turn, self.repeat))
        if (
            not (cached and cached.prefix_seconds)
            or timed.turn < len(sample[0].later_turns)  # the next turn reuses this turn's KV cache
            or token_count != count_timed_tokens(len(cached.token_ids))
            or timed.token_ids != cached.token_ids[:token_count]
        ):
            return None
        generation.cancel()
        generation.wait()
        self._cumulative_seconds.clear()
        scale = cached.decode_seconds / cached.prefix_seconds
        return replace(
            cached,
            timed_rounds=timed.rounds,
            prefix_seconds=timed.decode_seconds,
            cached_tokens=timed.cached_tokens,
            prefill_seconds=timed.prefill_seconds,
            decode_seconds=scale * timed.decode_seconds,
            first_token_seconds=timed.first_token_seconds,
            total_seconds=(timed.total_seconds or 0) + (scale - 1) * timed.decode_seconds,
            stage_seconds={stage: scale * seconds for stage, seconds in timed.stage_seconds.items()},
        )
