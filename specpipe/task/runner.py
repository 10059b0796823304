"""Runs multi-turn conversations through a pipeline, and stores each result as it finishes."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from ..api.encoding import apply_options, tokenize_request
from ..api.generation import CONTEXT_FULL_DETAIL, Generation
from ..api.pipeline import Pipeline
from ..config.job import Job
from ..core.errors import UserError, prefix_errors
from ..core.files import WriteError
from ..core.request import Result
from ..core.tokenized_request import TokenizedRequest
from ..drafter import SupportsPersistence
from ..output.results import ResultStore
from ..prompts import Conversation
from .contention import CpuContentionMonitor

log = logging.getLogger(__name__)

Sample = tuple[Conversation, int]  # with the sample index, below `n`

BATCHES_PER_INTERVAL = 4  # so that slots refill and the batch is rarely draining


def validate_conversations(
    job: Job, conversations: list[Conversation], context_length: int | None = None
) -> list[Sample]:
    """Validate each first turn before weights load, and list the samples. The default limit is the plan's."""
    return [
        (conversation, sample_index)
        for conversation, _ in tokenize_conversations(job, conversations, context_length)
        for sample_index in range(conversation.sample_count or job.config.n)
    ]


def tokenize_conversations(
    job: Job, conversations: list[Conversation], context_length: int | None = None
) -> Iterator[tuple[Conversation, TokenizedRequest]]:
    """Yield each conversation with its first turn."""
    target, context_length = job.target, context_length or job.plan.capacity
    for conversation in conversations:
        with prefix_errors(conversation.location):
            request = apply_options(job.options, conversation.first_request)
            tokenized = tokenize_request(request, 0, job.stages, target, context_length)
        yield conversation, tokenized


def get_stored_turns(sample: Sample, result_store: ResultStore, repeat: int = 0) -> tuple[list[Result], bool]:
    """Return the stored results of `sample`'s turns, and whether the conversation is complete."""
    conversation, sample_index = sample
    turns: list[Result] = []
    while result := result_store.results.get((conversation.first_request.id, sample_index, len(turns), repeat)):
        turns.append(result)
        if result.finish_reason == "error" or len(turns) > len(conversation.later_turns):
            return turns, True
    return turns, False


def count_requests(samples: list[Sample]) -> int:
    return sum(1 + len(conversation.later_turns) for conversation, _ in samples)


@dataclass
class ActiveSample:
    """The turns of one sample."""

    sample: Sample
    stored_texts: list[str]  # of the turns that an earlier run finished, until they are emitted
    generation: Generation | None = None  # None once the last turn has been stored
    unprinted: deque[Generation] = field(default_factory=deque)


@dataclass
class Runner:
    pipeline: Pipeline
    result_store: ResultStore
    on_result: Callable[[Result], None] = lambda result: None
    on_text: Callable[[str, bool], None] = lambda text, is_final: None  # called in sample order at any batch size
    repeat: int = 0  # this and `original_ids` label a benchmark's results
    original_ids: dict[int | str, int | str] = field(default_factory=dict)  # by the id of a duplicate prompt
    pending: deque[Sample] = field(default_factory=deque)
    _active: list[ActiveSample] = field(default_factory=list)
    _unprinted: deque[ActiveSample] = field(default_factory=deque)
    _contention_monitor: CpuContentionMonitor = field(default_factory=CpuContentionMonitor)

    def __post_init__(self) -> None:
        is_resumed = any(result.repeat == 0 for result in self.result_store.results.values())
        if is_resumed and isinstance(drafter := self.pipeline.stages.drafter, SupportsPersistence):
            drafter.resume_state()

    @property
    def is_busy(self) -> bool:
        return bool(self.pending or self._active)

    def start_repeat(self, repeat: int) -> None:
        self.repeat = repeat

    def run(self, samples: Iterable[Sample]) -> None:
        """Run `samples` to completion, and only emit the text of the turns that `result_store` already contains."""
        self.pending.extend(samples)
        try:
            while self.is_busy:
                self.step()
        except BaseException:
            for generation in filter(None, (active.generation for active in self._active)):
                generation.cancel()
                with suppress(WriteError):  # the request runs again on resume
                    self.result_store.add_result(replace(generation.wait(), repeat=self.repeat))
            raise

    def step(self) -> None:
        """Submit pending samples, run one engine step, and store the finished results."""
        slot_count = self.pipeline.max_batch
        max_active = slot_count + (slot_count > 1)  # a waiting request signals that the batch is not draining
        while self.pending and len(self._active) < max_active:
            sample = self.pending.popleft()
            stored_turns, _ = get_stored_turns(sample, self.result_store, self.repeat)
            active = ActiveSample(sample, [turn.text for turn in stored_turns])
            self._start_next_turn(active)
            self._unprinted.append(active)
            if active.generation:
                self._active.append(active)
        self.pipeline.step()
        self._emit_text()
        for active in self._active:
            if active.generation and (result := self.get_final_result(active.sample, active.generation)):
                active.generation = None
                self._store_result(result)
                self._start_next_turn(active)
        self._active = [active for active in self._active if active.generation]
        self._emit_text()

    def get_final_result(self, sample: Sample, generation: Generation) -> Result | None:
        """Return the result to store, or None while `generation` must continue."""
        return generation.result if generation.finished else None

    def _start_next_turn(self, active: ActiveSample) -> None:
        conversation, sample_index = active.sample
        turns, has_ended = get_stored_turns(active.sample, self.result_store, self.repeat)
        if has_ended:
            return
        answers = [turn.text for turn in turns]
        request = conversation.build_request(self.pipeline.seed, sample_index, answers)
        try:
            active.generation = self.pipeline.stream(request)
        except UserError as error:  # a later turn can exceed the context length
            failed = Result(
                request.id, request.turn, sample_index, request.category, request.seed or 0, prompt_tokens=0
            )
            failed.finish_reason, failed.finish_detail = "error", str(error)
            return self._store_result(failed)
        active.unprinted.append(active.generation)

    def _store_result(self, result: Result) -> None:
        result.repeat, result.duplicate_of = self.repeat, self.original_ids.get(result.id)
        result.shared_cores = self._contention_monitor.detect_contention()
        self.result_store.add_result(result)
        self.on_result(result)

    def _emit_text(self) -> None:
        while self._unprinted:
            active = self._unprinted[0]
            while active.stored_texts:
                self.on_text(active.stored_texts.pop(0), True)
            while active.unprinted:
                first = active.unprinted[0]
                self.on_text(first.take_text(), first.finished)
                if not first.finished:
                    return
                active.unprinted.popleft()
            if active.generation:
                return
            self._unprinted.popleft()


@contextmanager
def write_on_exit(*writers: Callable[[], object]) -> Iterator[None]:
    """Call every writer, even after an exception. The first exception is raised, and later write errors are logged."""
    first_error: BaseException | None = None
    try:
        yield
    except BaseException as error:
        first_error = error
    for write in writers:
        try:
            write()
        except WriteError as error:
            if first_error:
                log.error("error: %s", error)
            first_error = first_error or error
    if first_error:
        raise first_error


def warn_on_full_context(result_store: ResultStore) -> None:
    if truncated := [result for result in result_store.results.values() if result.finish_detail == CONTEXT_FULL_DETAIL]:
        first = truncated[0]
        log.warning(
            "the context was full before max_new_tokens in %d of %d requests: id %r has %d prompt tokens and ends "
            "after %d new tokens; shorten the prompt, or raise cache.max_length if the model's context is longer",
            *(len(truncated), len(result_store.results), first.id, first.prompt_tokens, len(first.token_ids)),
        )


def raise_on_errors(result_store: ResultStore) -> None:
    if failed := [result for result in result_store.results.values() if result.finish_reason == "error"]:
        first = failed[0]
        raise UserError(f"{len(failed)} failed, first id {first.id!r}, turn {first.turn}: {first.finish_detail}")


def run_interleaved(workloads: list[tuple[Runner, list[Sample]]]) -> Iterator[None]:
    """Alternate between `workloads`, so that timing drift affects all equally. Yield after each interval."""
    slot_count = workloads[0][0].pipeline.max_batch
    interval_size = 1 if slot_count == 1 else BATCHES_PER_INTERVAL * slot_count
    for start in range(0, len(workloads[0][1]), interval_size):
        for runner, samples in workloads:
            runner.run(samples[start : start + interval_size])
        workloads = workloads[::-1]  # reverse the order to cancel CPU cache effects
        yield
