"""Splits a benchmark's samples into passes, so that no request follows one whose answer it would replay."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_128_digest

from ..core.tokenized_request import TokenizedRequest
from ..prompts import Conversation
from .runner import Sample


@dataclass
class PassPlan:
    """Each pass starts from the pipeline's initial state."""

    passes: list[list[Sample]] = field(default_factory=list)
    original_ids: dict[int | str, int | str] = field(default_factory=dict)  # by the id of a duplicate prompt


def plan_passes(requests: Iterable[tuple[Conversation, TokenizedRequest]], default_sample_count: int) -> PassPlan:
    """Put a prompt's k-th occurrence in pass k. Each greedy sample is an occurrence; sampled ones count as one."""
    plan, occurrence_counts = PassPlan(), Counter[bytes]()
    first_ids: dict[bytes, int | str] = {}
    for conversation, request in requests:
        digest, request_id = xxh3_128_digest(np.array(request.prompt).tobytes()), conversation.first_request.id
        if first_ids.setdefault(digest, request_id) != request_id:
            plan.original_ids[request_id] = first_ids[digest]
        samples = [(conversation, index) for index in range(conversation.sample_count or default_sample_count)]
        for occurrence in [[sample] for sample in samples] if _is_deterministic(request) else [samples]:
            if occurrence_counts[digest] == len(plan.passes):
                plan.passes.append([])
            plan.passes[occurrence_counts[digest]] += occurrence
            occurrence_counts[digest] += 1
    return plan


def _is_deterministic(request: TokenizedRequest) -> bool:
    return not request.is_sampled or request.logits.top_k == 1 or request.logits.min_p == 1
