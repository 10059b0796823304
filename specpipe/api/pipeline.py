"""`Pipeline`: tokenizes requests, submits them to the engine and returns their generations."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ..cache import CachePlan
from ..core.errors import UserError
from ..core.request import Options, Request, Result, derive_seed
from ..core.tokenized_request import TokenizedRequest
from ..drafter import SupportsPersistence
from ..engine.core import EngineCore
from ..logits.grammar import compile_grammar
from ..model.token_bytes import TokenBytes
from ..model.weights import Model
from ..runner.stages import Stages
from .async_generation import AsyncGeneration
from .detokenizer import Detokenizer
from .encoding import apply_options, tokenize_request, uses_chat_template
from .engine_client import EngineClient, EngineThread
from .generation import Generation
from .tracer import Tracer


class Pipeline:
    """Until `use_engine_thread` is called, its caller runs the engine: through `step`, or by waiting for a result."""

    def __init__(self, model: Model, stages: Stages, options: Options, seed: int, plan: CachePlan) -> None:
        self.model, self.stages, self.options, self.seed = model, stages, options, seed
        self.engine = EngineCore(model, stages, plan)
        self.tokenizer, self.mode, self.max_batch = model.model_info.tokenizer, stages.mode, plan.slot_count
        self.capacity = plan.capacity  # tokens a request
        self._client, self._unseeded_numbers = EngineClient(self.engine), count(1)

    def use_engine_thread(self) -> None:
        """The pipeline must be idle. From now on any threads can share it."""
        self._client = EngineThread(self.engine)

    def generate(self, prompt: str | Request | None = None, **fields: Any) -> Result:
        """`fields` are those of a Request."""
        return self.generate_all([prompt], **fields)[0]

    def generate_all(self, prompts: Iterable[str | Request | None], **fields: Any) -> list[Result]:
        """Up to `max_batch` at a time. All are validated before any starts."""
        if isinstance(prompts, str | bytes | Mapping | Request):
            raise UserError(f"generate_all takes a list of prompts, got one {type(prompts).__name__}; use generate")
        generations = [self.create_generation(prompt, **fields) for prompt in prompts]
        self._client.submit_generations(generations)
        try:
            return [generation.wait() for generation in generations]
        finally:
            for generation in generations:
                generation.cancel()  # after an interrupt, the rest must not continue

    def stream(self, prompt: str | Request | None = None, **fields: Any) -> Generation:
        generation = self.create_generation(prompt, **fields)
        self._client.submit_generations([generation])
        return generation

    async def generate_async(self, prompt: str | Request | None = None, **fields: Any) -> Result:
        return await self.stream_async(prompt, **fields).wait()

    def stream_async(self, prompt: str | Request | None = None, **fields: Any) -> AsyncGeneration:
        assert isinstance(self._client, EngineThread), "call use_engine_thread() first"
        return AsyncGeneration(partial(self.create_generation, prompt, **fields), self.submit_generations)

    def submit_generations(self, generations: list[Generation]) -> None:
        self._client.submit_generations(generations)

    def create_generation(self, prompt: str | Request | None = None, **fields: Any) -> Generation:
        """Validate and tokenize a request, without submitting it."""
        return self.create_samples(apply_options(self.options, prompt, **fields))[0]

    def create_samples(
        self, given: Request, sample_count: int = 1, tenant: int = 0, token_bytes: TokenBytes | None = None
    ) -> list[Generation]:
        """`given` has the options applied. `token_bytes` replaces the tokenizer's, to keep some special tokens."""
        seed = self._create_seed() if given.seed is None else given.seed
        request = tokenize_request(given, seed, self.stages, self.model.model_info, self.capacity)
        seeds = [seed, *(derive_seed(seed, given.turn, sample) for sample in range(1, sample_count))]
        token_bytes = self.tokenizer.token_bytes if token_bytes is None else token_bytes
        return [self._build_generation(given, replace(request, seed=it, tenant=tenant), token_bytes) for it in seeds]

    def _build_generation(self, given: Request, request: TokenizedRequest, token_bytes: TokenBytes) -> Generation:
        # A new message is decoded by itself, as in transformers. A grammar describes the tokens' own bytes.
        is_new_message = uses_chat_template(given, self.tokenizer) and not given.continue_final_message
        preceding = [] if is_new_message else request.prompt
        if request.grammar:
            preceding = self.tokenizer.token_bytes.anchor
        stop_strings = given.stop_strings
        if given.stop is None:
            stop_strings = self.model.model_info.generation_config.get_stop_strings(request.logits.ignore_model_keys)
        detokenizer = Detokenizer(token_bytes, preceding, stop_strings)
        tracer = Tracer(self.tokenizer, preceding) if given.trace else None
        generation = Generation(given, request, self._client, detokenizer, tracer)
        generation.result.lossy = self.stages.verifier.lossy
        return generation

    def _create_seed(self) -> int:
        number = next(self._unseeded_numbers)
        return self.seed if number == 1 else derive_seed(self.seed, number)

    def step(self) -> None:
        """Run one forward pass of the target."""
        self._client.step()

    def warm_up(self, **logits: Any) -> None:
        """Compile and load the kernels on synthetic tokens, so that no timing includes it; then reset all state."""
        prompt = [token % self.model.spec.vocab_size for token in (11, 12, 13, 11, 12)][: self.capacity - 1]
        settings = self.model.model_info.generation_config.resolve_settings(self.stages.logits)
        # The user's callables may keep state.
        settings = settings.model_copy(
            update=logits | {"custom": {}, "min_new_tokens": min(settings.min_new_tokens, 3)}
        )
        given = apply_options(self.options, None, token_ids=prompt, max_new_tokens=3)
        grammar = compile_grammar(settings, self.model.model_info) if "regex" in logits else None
        token_count = min(3, self.capacity - len(prompt))
        request = TokenizedRequest(prompt, token_count, 0, settings, (), [], [], grammar, None, None)
        generation = Generation(given, request, self._client, Detokenizer(self.tokenizer.token_bytes, []))
        self._client.submit_generations([generation])
        generation.wait()
        self.forget()

    def forget(self) -> None:
        """Clear the prefix cache, and return the drafter's state to its initial value."""
        self._client.call_between_steps(self.engine.reset_state)

    def save_memory(self, path: str | Path | None = None) -> None:
        """Write a table drafter's state to `path`, or to `drafter.save_memory`."""

        def save_state() -> None:
            self.engine.release_finished()
            if isinstance(drafter := self.stages.drafter, SupportsPersistence):
                drafter.save_state(None if path is None else Path(path))
            elif path is not None:
                raise UserError(f"drafter={drafter.name} has no state to save to path={path}")

        self._client.call_between_steps(save_state)
