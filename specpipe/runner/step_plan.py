"""What the scheduler asks of the runner in one step, and what it gets back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.trace import TraceRecord
from ..logits.logprobs import Logprobs


@dataclass(frozen=True)
class StepPlan:
    """One forward pass: a tree for each decoding slot, followed by the prefill chunks."""

    decode_slots: tuple[int, ...]
    prefill_counts: dict[int, int] = field(default_factory=dict)  # tokens by slot; 0 if the prefix cache had them all
    is_draining: bool = False  # whether no request waits for a slot


class SlotOutput(NamedTuple):
    tokens: list[int]  # the accepted draft tokens and the target's own, which is NO_TOKEN if there is a failure
    drafted_count: int
    logprobs: list[Logprobs]
    failure: str | None
    trace: TraceRecord | None


@dataclass
class StepOutput:
    slots: dict[int, SlotOutput] = field(default_factory=dict)  # a prefill slot has one when it samples its first token
    stage_seconds: dict[str, float] = field(default_factory=dict)  # of the round, for all decoding slots together
    prefill_seconds: dict[int, float] = field(default_factory=dict)  # by slot
    prompt_logprobs: dict[int, dict[int, Logprobs]] = field(default_factory=dict)  # by slot and position
