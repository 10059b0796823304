"""`Service`: turns calls into generations of one pipeline, within the server's limits."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..api.encoding import apply_options
from ..api.generation import Generation
from ..api.pipeline import Pipeline
from ..core.errors import UserError
from ..core.request import Request
from .choice import Choice
from .errors import ApiError
from .fields import Call
from .message_parser import ForcedCallParser, MessageParser, TemplateParser
from .metrics import GenerationObserver, ServerMetrics
from .reply import Reply
from .response_formats import ResponseFormat

log = logging.getLogger(__name__)

WORKER_COUNT = 32  # so that a few slow grammars or long prompts do not delay other new requests
UNLIMITED_TOKENS = 1_000_000  # the default `max_new_tokens` of task=serve: the context is then the limit
DEFAULT_COMPLETION_TOKENS = 16  # the API's default in /v1/completions


class Service:
    """Only the event loop's thread reserves and submits. `build_reply` runs in a worker thread."""

    def __init__(self, pipeline: Pipeline, model_name: str, sample_count: int, max_queue: int) -> None:
        self.pipeline, self.model_name, self._sample_count = pipeline, model_name, sample_count
        self.metrics = ServerMetrics(pipeline.engine, model_name)
        self.failure: BaseException | None = None  # the engine's first exception
        self.failure_listeners: list[Callable[[], None]] = []  # the engine's thread calls them
        self._response_format = ResponseFormat(pipeline.tokenizer)
        self._max_sequence_count, self._sequence_count = pipeline.max_batch + max_queue, 0
        self._executor = ThreadPoolExecutor(WORKER_COUNT, "specpipe-request")

    async def run_in_worker[ResultT](self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    def validate_health(self) -> None:
        if self.failure:
            raise ApiError(503, "the engine failed")

    def validate_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise ApiError(404, f"the model {name!r:.80} does not exist; this server has {self.model_name!r}", "model")

    def count_sequences(self, call: Call) -> int:
        count = len(call.requests) * (call.sample_count or self._sample_count)
        if count > self._max_sequence_count:
            raise UserError(f"the prompts times n are {count} sequences; the limit is {self._max_sequence_count}")
        return count

    @contextmanager
    def reserve_sequences(self, count: int) -> Iterator[None]:
        """A sequence counts from the arrival of its call until its reply has been sent."""
        if self._sequence_count + count > self._max_sequence_count:
            raise ApiError(429, f"the queue is full, with {self._sequence_count} sequences; see task.max_queue")
        self._sequence_count += count
        try:
            yield
        finally:
            self._sequence_count -= count

    def resolve_request(self, call: Call, request: Request) -> Request:
        """Apply the config's options. Its chat options do not apply to a raw prompt."""
        options, fields = self.pipeline.options, dict[str, Any](trace=False)
        if not call.is_chat:
            fields |= {"system": None, "tools": None}
            if "max_new_tokens" not in request.model_fields_set and options.max_new_tokens == UNLIMITED_TOKENS:
                fields["max_new_tokens"] = DEFAULT_COMPLETION_TOKENS
        return apply_options(options, request, **fields)

    def build_reply(self, call: Call, tenant: int) -> Reply:
        pipeline, choices = self.pipeline, list[Choice]()
        for request in map(partial(self.resolve_request, call), call.requests):
            parses_tools = bool(request.tools) and not call.forces_tool_call
            if parses_tools and not self._response_format.reads_tools:
                raise UserError(
                    "tools: the model's chat template does not show tools to it; "
                    "set tool_choice to required, a function or none"
                )
            is_parsed = call.is_chat and not call.forces_tool_call
            template = self._response_format.get_template(parses_tools) if is_parsed else None
            token_bytes = self._response_format.get_token_bytes(parses_tools) if template else None
            generations = pipeline.create_samples(request, call.sample_count or self._sample_count, tenant, token_bytes)
            prompt = generations[0].request.prompt
            echo = (request.prompt or pipeline.tokenizer.decode(prompt)) if call.fields.echo else ""
            # Under a grammar the output is not reasoning, even if the chat template has opened it.
            prefix = self._response_format.get_prefix(prompt) if template and not generations[0].request.grammar else ""
            for generation in generations:
                parser = ForcedCallParser(request.tools or []) if call.forces_tool_call else MessageParser()
                if template:
                    parser = TemplateParser(template, prefix, request.tools or [])
                choices.append(Choice(call, len(choices), generation, pipeline.tokenizer, parser, echo))
        return Reply(call, choices, self.model_name, pipeline.stages.tree.max_depth)

    @contextmanager
    def run_generations(self, generations: list[Generation]) -> Iterator[None]:
        """Those that are still running on exit are cancelled."""
        self.validate_health()
        for generation in generations:
            observers: list[Callable[[], None]] = [
                GenerationObserver(self.metrics, generation),
                partial(self._detect_failure, generation),
            ]
            generation.listeners[:0] = observers  # a client that has its reply sees it in the metrics
        self.pipeline.submit_generations(generations)
        try:
            yield
        finally:
            for generation in generations:
                generation.cancel()

    def _detect_failure(self, generation: Generation) -> None:
        if generation.error and not self.failure:
            self.failure = generation.error
            log.error("the engine failed", exc_info=generation.error)
            for listener in self.failure_listeners:
                listener()
