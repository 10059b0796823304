"""A request as the engine takes it: validated, and in token ids."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .logits_settings import ResolvedLogits


@dataclass(frozen=True)
class TokenizedRequest:
    prompt: list[int]
    max_new_tokens: int  # already limited by the context length
    seed: int
    logits: ResolvedLogits
    eos_ids: tuple[int, ...]
    stop_ids: list[int]  # the request's own
    bad_words: list[list[int]]
    grammar: Any  # an llguidance matcher in its initial state, which requests share, or None
    draft_tokens: list[int] | None  # the caller's predicted output
    draft_logits: Tensor | None  # [draft tokens, vocabulary]: the distributions that they were sampled from
    is_traced: bool = False
    uses_speculation: bool = True
    cache_salt: str = ""
    tenant: int = 0  # below `CachePlan.tenant_count`; tenants share no prefix cache entries and no drafter state

    @property
    def cache_namespace(self) -> str:
        return f"{self.tenant}:{self.cache_salt}"

    @property
    def is_sampled(self) -> bool:
        return self.logits.temperature > 0
