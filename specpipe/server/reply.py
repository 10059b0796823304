"""The JSON of a reply: whole, or as the chunks of a stream."""

import secrets
import time
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import Any

from .choice import Choice
from .fields import Call

PROMPT_KEYS = ("prompt_token_ids", "prompt_logprobs")  # a chat has one prompt, so they are not part of its choices


class Reply:
    def __init__(self, call: Call, choices: list[Choice], model_name: str, max_depth: int) -> None:
        """`choices` has the samples of each prompt in turn. `max_depth` is that of a draft tree."""
        self.call, self.choices, self._max_depth = call, choices, max_depth
        self.generations = [choice.generation for choice in choices]
        kind = "chat.completion" + ".chunk" * call.fields.stream if call.is_chat else "text_completion"
        reply_id = f"{'chatcmpl' if call.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model_name}

    @property
    def is_complete(self) -> bool:
        return all(choice.is_complete for choice in self.choices)

    def _wrap_updates(self, updates: list[dict[str, Any]]) -> dict[str, Any]:
        body = self._header | {"choices": updates}
        for update in updates if self.call.is_chat else ():
            body |= {key: update.pop(key) for key in PROMPT_KEYS if key in update}
        return body

    def build_body(self) -> dict[str, Any]:
        """Every generation must have finished."""
        body = self._wrap_updates([update for choice in self.choices if (update := choice.take_update())])
        return body | {"usage": self._build_usage()} | self._build_metrics()

    def take_chunks(self) -> Iterator[dict[str, Any]]:
        """Yield a chunk for each choice that has advanced. The last chunk of the stream has the metrics."""
        options = self.call.fields.stream_options
        for choice in self.choices:
            if update := choice.take_update():
                chunk = self._wrap_updates([update])
                if options.include_usage:
                    chunk["usage"] = self._build_usage() if options.continuous_usage_stats else None
                elif choice.is_complete and self.is_complete:
                    chunk |= self._build_metrics()
                yield chunk
        if options.include_usage and self.is_complete:
            yield self._wrap_updates([]) | {"usage": self._build_usage()} | self._build_metrics()

    def _build_usage(self) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        first_samples = self.generations[:: len(self.choices) // len(self.call.requests)]
        prompt_count = sum(generation.result.prompt_tokens for generation in first_samples)
        output_count = sum(choice.token_count for choice in self.choices)
        return {
            "prompt_tokens": prompt_count,
            "completion_tokens": output_count,
            "total_tokens": prompt_count + output_count,
            "prompt_tokens_details": {"cached_tokens": sum(it.result.cached_tokens for it in first_samples)},
        }

    def _build_metrics(self) -> dict[str, Any]:
        """`metrics` is in vLLM's layout, and `timings` in llama.cpp's. Both are sums over the choices."""
        results = [generation.result for generation in self.generations]
        rounds, drafted, accepted, prompt_count, cached_count, prefill_seconds, decode_seconds = (
            sum(getattr(result, name) for result in results)
            for name in (
                *("rounds", "drafted", "accepted", "prompt_tokens", "cached_tokens"),
                *("prefill_seconds", "decode_seconds"),
            )
        )
        by_depth = zip_longest([0] * self._max_depth, *(result.accepted_by_depth for result in results), fillvalue=0)
        output_count = sum(choice.token_count for choice in self.choices)
        speculation = {
            "mean_acceptance_length": 1 + accepted / max(rounds, 1),
            "draft_acceptance_rate": accepted / max(drafted, 1),
            "acceptance_histogram": [count - deeper for count, deeper in pairwise([rounds, *map(sum, by_depth), 0])],
            "num_spec_steps": rounds,
            "num_accepted_draft_tokens": accepted,
            "num_draft_tokens": drafted,
            "num_spec_tokens": self._max_depth,
        }
        timings = {
            "cache_n": cached_count,
            "prompt_n": prompt_count - cached_count,
            "prompt_ms": 1000 * prefill_seconds,
            "predicted_n": output_count,
            "predicted_ms": 1000 * decode_seconds,
            "predicted_per_second": (output_count - len(results)) / decode_seconds if decode_seconds else None,
            "draft_n": drafted,
            "draft_n_accepted": accepted,
        }
        return {"metrics": {"speculative_decoding": speculation}, "timings": timings}
