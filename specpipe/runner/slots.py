"""Assigns requests to slots: their batch state, KV pages, drafter state and prefill progress."""

from dataclasses import dataclass

from ..cache import Prefix
from ..core.tokenized_request import TokenizedRequest
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from ..model.decoder import Decoder
from .stages import Stages


@dataclass
class PrefillState:
    prefix: Prefix  # every token but the last, which is the root
    root: int
    computed_count: int
    samples_token: bool  # whether prefill also runs the root, and samples the first output token
    top_logprob_count: int | None = None  # if it is not None, prefill returns the logprobs of the prompt's tokens

    @property
    def remaining_count(self) -> int:
        return len(self.prefix.tokens) + self.samples_token - self.computed_count


class SlotManager:
    """A slot is paused in the batch until its prefill ends, so the stages of a round see decoding slots only."""

    def __init__(self, stages: Stages, batch: Batch, chain: LogitsChain, decoder: Decoder) -> None:
        self._stages, self._chain, self._decoder = stages, chain, decoder
        self.batch, self.cache = batch, decoder.cache
        self.prefills: dict[int, PrefillState] = {}

    def create_prefix(self, request: TokenizedRequest, tokens: list[int]) -> Prefix:
        return self._decoder.create_prefix(request.cache_namespace, tokens, len(tokens) - 1)

    def start_request(self, slot: int, request: TokenizedRequest, tokens: list[int]) -> int:
        """Return how many of `tokens` the prefix cache restored. After a preemption they include the output so far."""
        prefix, max_length = self.create_prefix(request, tokens), len(request.prompt) + request.max_new_tokens
        if (rope_switch := self.batch.model.spec.long_rope_threshold) and not prefix.is_long:
            max_length = min(max_length, rope_switch + 1)
        # The first token of a draft that the caller sampled has to be verified too, so a round samples it.
        has_sampled_draft = request.draft_logits is not None and self._stages.tree.samples_children
        samples_token = len(tokens) == len(request.prompt) and not has_sampled_draft
        top_logprob_count = request.logits.prompt_top_logprob_count if len(tokens) == len(request.prompt) else None
        state = self.prefills[slot] = PrefillState(prefix, tokens[-1], 0, samples_token, top_logprob_count)
        self.batch.start_request(slot, request, tokens, max_length)
        self._stages.drafter.start(slot)
        max_cached_length = self._stages.drafter.get_cached_length(slot) if top_logprob_count is None else 0
        restorable = prefix._replace(tokens=prefix.tokens[:max_cached_length])
        state.computed_count = self._decoder.start_sequence(slot, restorable)
        self.batch.pause_slot(slot)
        return state.computed_count

    def needs_recompute(self, slot: int) -> bool:
        """Whether the sequence has passed the model's rope switch, which invalidates its KV cache."""
        return slot not in self.prefills and self.batch.get_remaining_tokens(slot) < 0

    def reserve_prefill(self, slot: int, token_count: int) -> bool:
        start = self.prefills[slot].computed_count
        return self.cache.reserve_pages(slot, start, start + token_count)

    def reserve_round(self, slot: int) -> bool:
        """Reserve KV pages for a round's longest path, after any tokens that are still in flight."""
        batch, length = self.batch, len(self.batch.texts[slot])
        max_depth = min(batch.in_flight_count + batch.max_depth, batch.get_remaining_tokens(slot))
        return self.cache.reserve_pages(slot, length - 1, length + max_depth)

    def release_slot(self, slot: int) -> None:
        self.batch.resume_slot(slot)
        prefill = self.prefills.pop(slot, None)
        self._decoder.release_sequence(slot, self.batch.texts[slot][: prefill.computed_count if prefill else -1])
        self._stages.drafter.release(slot)
        self.batch.release_slot(slot)
        self._chain.release_slot(slot)
