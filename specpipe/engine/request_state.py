"""A request inside the engine, and what each step returns for it."""

from dataclasses import dataclass, field

from specpipe_kernels.tensors import NO_TOKEN

from ..core.request import FinishReason
from ..core.tokenized_request import TokenizedRequest
from ..logits.logprobs import Logprobs
from ..runner.step_plan import SlotOutput

Finish = tuple[FinishReason, str | None]  # the reason and its detail


@dataclass(eq=False)
class RequestState:
    request: TokenizedRequest
    output_ids: list[int] = field(default_factory=list)
    finish: Finish | None = None
    admission_time: float | None = None  # of its first slot, by `time.perf_counter`
    cached_token_count: int = 0  # at that time
    preemption_count: int = 0

    def append_tokens(self, output: SlotOutput) -> list[int]:
        """Return the tokens that were appended. They end where autoregressive decoding would have ended."""
        request, start = self.request, len(self.output_ids)
        for token in output.tokens:
            if token == NO_TOKEN:
                self.finish = "error", output.failure
                break
            self.output_ids.append(token)
            if token in request.eos_ids:
                self.finish = "stop", "eos"
            elif token in request.stop_ids:
                self.finish = "stop", f"stop token {token}"
            elif len(self.output_ids) == request.max_new_tokens:
                self.finish = "length", None
            if self.finish:
                break
        return self.output_ids[start:]


@dataclass
class RequestOutput:
    state: RequestState
    token_ids: list[int]
    slot_output: SlotOutput | None  # None within a prompt
    prefill_seconds: float
    decode_seconds: float  # of the whole round, or 0 if the request was not in it
    stage_seconds: dict[str, float]  # the request's fraction of each stage
    prompt_logprobs: dict[int, Logprobs] | None = None  # by position; a preemption repeats positions
