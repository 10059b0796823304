"""Generates training data with the batched engine: the target answers its own prompts, or the user's."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from ..api.generation import Generation
from ..api.pipeline import Pipeline
from ..core.errors import UserError
from ..core.request import Request, derive_seed
from .corpus import Corpus, TrainingSample
from .prompt_prefixes import sample_context_task, sample_prompt_prefix
from .recorder import HiddenStateRecorder

log = logging.getLogger(__name__)

SHARD_SECONDS, SHARD_BYTES = 60, 5e8  # a kill loses at most one shard, and the requests that are running
MAX_PROMPT_TOKENS = 48
PROMPT_LOGITS = {"temperature": 1.0, "top_p": 0.95}
REPETITION_STOP = {"repetition_ngram": {"size": 12, "threshold": 3}}
TEMPERATURES = 0.0, 0.7, 0.7  # of the answers, round-robin
MAX_CONSECUTIVE_FAILURES = 200


class DataGenerator:
    """Answers each of `prompts` once per entry of TEMPERATURES. Without any, it generates prompts indefinitely."""

    def __init__(self, pipeline: Pipeline, corpus: Corpus, prompts: Sequence[Request]) -> None:
        assert isinstance(pipeline.stages.drafter, HiddenStateRecorder)
        self.pipeline, self.recorder, self.corpus, self.prompts = pipeline, pipeline.stages.drafter, corpus, prompts
        self._words = pipeline.tokenizer.list_word_tokens()
        self._running: dict[Generation, Callable[[Generation], None]] = {}  # each with its completion callback
        self._unsaved_samples: list[TrainingSample] = []
        self._last_answer, self._failure_count = "", 0

    def generate_samples(self, max_seconds: float, max_tokens: float, has_disk_space: Callable[[], bool]) -> None:
        """Generate until the corpus has taken `max_seconds` in total, or has `max_tokens` answer tokens."""
        self._prompts_used, self._shard_start_time = self.corpus.prompts_used, time.monotonic()
        deadline = self._shard_start_time + max_seconds - self.corpus.seconds
        try:
            while time.monotonic() < deadline and self.corpus.answer_tokens + self._count_unsaved_tokens() < max_tokens:
                while len(self._running) < self.pipeline.max_batch and self._has_prompts():
                    self._prompts_used += 1
                    self._start_prompt(self._prompts_used - 1)
                if not self._running:
                    break
                self.pipeline.step()
                self._collect_finished()
                unsaved_bytes = sum(sample.features.nbytes for sample in self._unsaved_samples)
                if time.monotonic() - self._shard_start_time > SHARD_SECONDS or unsaved_bytes > SHARD_BYTES:
                    self._save_shard()
                    if not has_disk_space():
                        log.warning("the disk is nearly full, so data generation stops")
                        break
        finally:
            self._cancel_running()
            self._save_shard()

    def _count_unsaved_tokens(self) -> int:
        return sum(sample.answer_length for sample in self._unsaved_samples)

    def _has_prompts(self) -> bool:
        return not self.prompts or self._prompts_used < len(TEMPERATURES) * len(self.prompts)

    def _start_prompt(self, prompt_index: int) -> None:
        seed = derive_seed(self.pipeline.seed, "text", prompt_index)
        rng, tokenizer = random.Random(seed), self.pipeline.tokenizer
        if self.prompts:
            repeat, index = divmod(prompt_index, len(self.prompts))
            return self._submit_answer(self.prompts[index], seed, TEMPERATURES[repeat])
        temperature, prefix = TEMPERATURES[prompt_index % len(TEMPERATURES)], sample_prompt_prefix(rng, self._words)
        prefix_token_ids = (
            tokenizer.encode_partial_turn(prefix, self.pipeline.options.system)
            if self.pipeline.options.chat_template
            else None
        )
        if prompt := sample_context_task(rng, self._last_answer):
            self._submit_answer(Request(prompt=prompt), seed, temperature)
        elif prefix_token_ids is None:  # without a chat template, the prefix starts a document
            self._submit_answer(Request(prompt=prefix or "The"), seed, max(TEMPERATURES))
        else:
            request = Request(
                token_ids=prefix_token_ids, seed=seed, logits=PROMPT_LOGITS, max_new_tokens=MAX_PROMPT_TOKENS
            )
            self._submit_request(request, partial(self._answer_generated_prompt, prefix, seed, temperature))

    def _answer_generated_prompt(
        self, prefix: str, seed: int, temperature: float, prompt_generation: Generation
    ) -> None:
        prompt_sample = self.recorder.pop_sample(prompt_generation.request, prompt_generation.result.token_ids)
        self._submit_answer(Request(prompt=prefix + prompt_generation.result.text), seed, temperature, prompt_sample)

    def _submit_answer(
        self, request: Request, seed: int, temperature: float, prefix_sample: TrainingSample | None = None
    ) -> None:
        logits = REPETITION_STOP | request.logits | {"temperature": temperature}
        self._submit_request(
            request.model_copy(update={"seed": seed, "logits": logits}), self._store_sample, prefix_sample
        )

    def _submit_request(
        self, request: Request, on_finish: Callable[[Generation], None], prefix_sample: TrainingSample | None = None
    ) -> None:
        try:
            generation = self.pipeline.stream(request)
        except UserError as error:  # a generated prompt can exceed a short context
            return self._record_failure(str(error))
        self.recorder.track_request(generation.request, prefix_sample)
        self._running[generation] = on_finish

    def _record_failure(self, reason: str) -> None:
        self._failure_count += 1
        if self._failure_count > MAX_CONSECUTIVE_FAILURES:
            raise UserError(f"the model gave no usable answer to {MAX_CONSECUTIVE_FAILURES} prompts in a row: {reason}")

    def _store_sample(self, generation: Generation) -> None:
        result = generation.result
        sample = self.recorder.pop_sample(generation.request, result.token_ids)
        if sample and result.finish_reason != "error":
            self._unsaved_samples.append(sample)
            self._last_answer, self._failure_count = result.text, 0
        elif result.finish_reason != "cancelled":
            self._record_failure(result.finish_detail or "")

    def _collect_finished(self) -> None:
        for generation in [generation for generation in self._running if generation.finished]:
            self._running.pop(generation)(generation)

    def _cancel_running(self) -> None:
        """Cancel the running requests, and keep their partial answers."""
        for generation, on_finish in self._running.items():
            generation.cancel()
            generation.wait()
            if on_finish == self._store_sample:
                on_finish(generation)
        self._running.clear()

    def _save_shard(self) -> None:
        if self._unsaved_samples:
            now, samples, self._unsaved_samples = time.monotonic(), self._unsaved_samples, []
            self.corpus.add_shard(samples, now - self._shard_start_time, self._prompts_used)
            self._shard_start_time = now
            log.info("data generation: %d tokens in %.1f min", self.corpus.answer_tokens, self.corpus.seconds / 60)
