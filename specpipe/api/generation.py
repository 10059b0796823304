"""One request as its caller sees it: a stream of text, and a `Result`."""

import time
from collections.abc import Callable, Iterator
from threading import Event
from typing import NamedTuple, Protocol

from ..core.request import FinishReason, Request, Result
from ..core.tokenized_request import TokenizedRequest
from ..engine.request_state import Finish, RequestOutput, RequestState
from ..logits.repetition import RepetitionStop
from .detokenizer import Detokenizer
from .tracer import Tracer

CONTEXT_FULL_DETAIL = "the context is full"


class Client(Protocol):
    def cancel_generation(self, generation: "Generation") -> None: ...
    def step_until(self, is_ready: Callable[[], bool]) -> None: ...


class Progress(NamedTuple):
    """How much of `result` is complete. Another thread may read that much while the request runs."""

    text_length: int = 0
    token_count: int = 0


class Generation:
    """Iterate over it for pieces of text, or call `wait`. Only the thread that owns the engine writes `result`."""

    def __init__(
        self,
        given: Request,
        request: TokenizedRequest,
        client: Client,
        detokenizer: Detokenizer,
        tracer: Tracer | None = None,
    ) -> None:
        self.request, self.state = request, RequestState(request)
        self.result = Result(given.id, given.turn, given.sample, given.category, request.seed, len(request.prompt))
        if request.logits.top_logprob_count is not None:
            self.result.logprobs, self.result.top_logprobs = [], []
        if request.logits.prompt_top_logprob_count is not None:
            self.result.prompt_logprobs, self.result.prompt_top_logprobs = [], []
        is_truncated = request.max_new_tokens < given.max_new_tokens
        self._length_detail = CONTEXT_FULL_DETAIL if is_truncated else "max_new_tokens"
        self._repetition = RepetitionStop(request.logits.repetition_ngram)
        self._client, self._detokenizer, self._tracer = client, detokenizer, tracer
        self.progress, self._taken_length = Progress(), 0
        self.listeners: list[Callable[[], None]] = []  # the engine's thread calls them after new tokens and at the end
        self.error: BaseException | None = None  # the exception of a failed step
        self._updated, self._published = Event(), Event()  # the second is set once `result` is final

    @property
    def finished(self) -> bool:
        return self._published.is_set()

    def cancel(self) -> None:
        """End before the next round and keep what was generated. Any thread may call it."""
        if not self.finished:
            self._client.cancel_generation(self)

    def wait(self) -> Result:
        self._client.step_until(self._published.is_set)
        self._published.wait()
        if self.error:
            raise self.error
        return self.result

    def __iter__(self) -> Iterator[str]:
        """Leaving the loop early cancels the request."""
        try:
            is_finished = False
            while not is_finished:
                if not self.finished:
                    self._client.step_until(self._updated.is_set)
                    self._updated.wait()
                self._updated.clear()
                is_finished = self.finished
                if text := self.take_text():
                    yield text
            self.wait()
        finally:
            self.cancel()

    def take_text(self) -> str:
        """The text since the last call, without waiting."""
        start, self._taken_length = self._taken_length, self.progress.text_length
        return self.result.text[start : self._taken_length]

    def process_output(self, output: RequestOutput) -> None:
        result, slot_output, earlier_count = self.result, output.slot_output, len(self.result.token_ids)
        result.prefill_seconds += output.prefill_seconds
        result.rounds += bool(output.stage_seconds)
        self.add_decode_time(output.decode_seconds, output.stage_seconds)
        result.cached_tokens, result.preemptions = self.state.cached_token_count, self.state.preemption_count
        if result.prompt_logprobs is not None and result.prompt_top_logprobs is not None:
            for position, logprobs in (output.prompt_logprobs or {}).items():
                if position > len(result.prompt_logprobs):
                    result.prompt_logprobs.append(logprobs.emitted)
                    result.prompt_top_logprobs.append(logprobs.top)
        if slot_output is None:
            return
        if not earlier_count:
            result.first_token_seconds = self._get_elapsed_seconds()
        result.drafted += slot_output.drafted_count
        finish = None
        for depth, token in enumerate(output.token_ids):
            result.token_ids.append(token)
            if result.logprobs is not None and result.top_logprobs is not None:
                result.logprobs.append(slot_output.logprobs[depth].emitted)
                result.top_logprobs.append(slot_output.logprobs[depth].top)
            if depth < len(slot_output.tokens) - 1:
                result.accepted_by_depth += [0] * (depth == len(result.accepted_by_depth))
                result.accepted_by_depth[depth] += 1
                result.accepted += 1
            if finish := self._detokenize_token(token):
                break
        if self._tracer and slot_output.trace:
            result.trace = result.trace or []
            result.trace.append(self._tracer.describe_round(slot_output.trace, result.token_ids[earlier_count:]))
        if finish := finish or self.state.finish:
            self.set_finish_reason(finish[0], self._length_detail if finish[0] == "length" else finish[1])

    def add_decode_time(self, seconds: float, stage_seconds: dict[str, float]) -> None:
        self.result.decode_seconds += seconds
        for stage, own_seconds in stage_seconds.items():
            self.result.stage_seconds[stage] = self.result.stage_seconds.get(stage, 0.0) + own_seconds

    def _detokenize_token(self, token: int) -> Finish | None:
        """Return the stop string or repetition that `token` completes, if any."""
        request, settings, count = self.request, self.request.logits, len(self.result.token_ids)
        if token in request.eos_ids or token in request.stop_ids:
            return None
        self.result.text += self._detokenizer.add_token(token, may_stop=count > settings.min_new_tokens)
        if self._detokenizer.stop_found:
            return "stop", f"stop string {self._detokenizer.stop_found!r}"
        self._repetition.add_token(token)
        if self._repetition.is_triggered and count >= settings.min_new_tokens:
            return (
                "repetition",
                f"the last {settings.repetition_ngram.size} tokens occur {self._repetition.count} times",
            )
        return None

    def set_finish_reason(self, reason: FinishReason, detail: str | None = None) -> None:
        self.result.text += self._detokenizer.flush_text()
        self.result.total_seconds, self.result.preemptions = self._get_elapsed_seconds(), self.state.preemption_count
        self.result.finish_detail, self.result.finish_reason = detail, reason

    def publish_progress(self) -> None:
        if (progress := Progress(len(self.result.text), len(self.result.token_ids))) != self.progress:
            self.progress = progress
            self._wake_readers()

    def publish_result(self, error: BaseException | None = None) -> None:
        """`wait` raises `error`."""
        self.error, self.progress = error, Progress(len(self.result.text), len(self.result.token_ids))
        self._published.set()
        self._wake_readers()
        self.listeners = []  # they refer to this generation, which could then be freed only by the garbage collector

    def _wake_readers(self) -> None:
        self._updated.set()
        for listener in self.listeners:
            listener()

    def _get_elapsed_seconds(self) -> float | None:
        return None if self.state.admission_time is None else time.perf_counter() - self.state.admission_time
