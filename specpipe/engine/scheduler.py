"""Continuous batching with chunked prefill: decides which requests each forward pass serves."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ..cache import Prefix
from ..runner.slots import SlotManager
from ..runner.step_plan import StepPlan
from .request_state import RequestState

MIN_REUSE_TO_DEFER = 16  # tokens that a request must gain from the prefix cache to wait for another's prefill
MAX_DECODE_FRACTION = 0.5  # of the token budget; trees beyond it are run on top, so that prefill always advances


class Scheduler:
    """First come, first served. When KV pages run out, the newest running request is preempted."""

    def __init__(self, slots: SlotManager) -> None:
        self._slots, self._batch, self._cache = slots, slots.batch, slots.cache
        self.token_budget = slots.cache.plan.chunk
        self.waiting: deque[RequestState] = deque()
        self.running: dict[int, RequestState] = {}  # by slot, oldest first

    def schedule(self, rows_per_tree: float) -> StepPlan | None:
        """Every decoding request gets a tree, and prefill the rest of the token budget. No step may be pending."""
        self.release_finished()
        for slot in [slot for slot in self.running if slot not in self._slots.prefills]:
            self._reserve_or_preempt(slot, self._slots.reserve_round)
        decode_rows = min(rows_per_tree * len(self._batch.requests), MAX_DECODE_FRACTION * self.token_budget)
        prefill_counts = self._schedule_prefill(self.token_budget - round(decode_rows))
        plan = StepPlan(tuple(sorted(self._batch.requests)), prefill_counts, not self.waiting)
        return plan if plan.decode_slots or prefill_counts else None

    def schedule_same_batch(self, in_flight_count: int) -> StepPlan | None:
        """Another round for the same slots, or None if the batch has to change first.

        A pending step may still add `in_flight_count` tokens to each slot.
        """
        if self._slots.prefills or (self.waiting and len(self.running) < self._batch.slot_count):
            return None
        self._batch.in_flight_count = in_flight_count
        for slot, state in self.running.items():
            if state.finish or self._slots.needs_recompute(slot) or not self._slots.reserve_round(slot):
                return None
        return StepPlan(tuple(sorted(self.running)), is_draining=not self.waiting)

    def release_finished(self) -> None:
        self._batch.in_flight_count = 0
        for slot, state in reversed(list(self.running.items())):
            if state.finish:
                del self.running[slot]
                self._slots.release_slot(slot)
            elif self._slots.needs_recompute(slot):
                self._requeue_request(slot)

    def _requeue_request(self, slot: int) -> None:
        self.waiting.appendleft(self.running.pop(slot))
        self._slots.release_slot(slot)

    def _reserve_or_preempt(self, slot: int, reserve_pages: Callable[[int], bool]) -> bool:
        """Reserve KV pages for `slot`; return False if `slot` was preempted."""
        while slot in self.running and not reserve_pages(slot):
            newest_slot = next(reversed(self.running))
            self.running[newest_slot].preemption_count += 1
            self._requeue_request(newest_slot)
        return slot in self.running

    def _schedule_prefill(self, token_budget: int) -> dict[int, int]:
        """Tokens by slot: for the incomplete prefill, if there is one, and then for new requests."""
        prefills, counts = self._slots.prefills, dict[int, int]()
        slot = next(iter(prefills), None)
        while spare_count := token_budget - sum(counts.values()):
            if slot is None and (slot := self._admit_request([prefills[other].prefix for other in counts])) is None:
                break
            count = min(prefills[slot].remaining_count, spare_count)
            if not self._reserve_or_preempt(slot, partial(self._slots.reserve_prefill, token_count=count)):
                break
            counts[slot], slot = count, None
        return counts

    def _admit_request(self, scheduled_prefixes: list[Prefix]) -> int | None:
        """Give the next request a slot, unless it has to wait for KV pages or gains from a prefill in this pass."""
        while self.waiting and self.waiting[0].finish:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._batch.slot_count:
            return None
        state = self.waiting[0]
        prefix = self._slots.create_prefix(state.request, tokens := state.request.prompt + state.output_ids)
        shared_count = (
            max(map(prefix.count_shared_tokens, scheduled_prefixes), default=0) * self._cache.plan.policy.reuse
        )
        gained_count = shared_count and shared_count - self._cache.prefix_cache.find_longest_match(prefix)[1]
        if gained_count >= (1 if shared_count == len(prefix.tokens) else MIN_REUSE_TO_DEFER):
            return None
        free_slots = [slot for slot in range(self._batch.slot_count) if slot not in self.running]
        if (slot := self._cache.choose_slot(free_slots, prefix)) is not None:
            self.running[slot], now = self.waiting.popleft(), time.perf_counter()
            cached_count = self._slots.start_request(slot, state.request, tokens)
            if state.admission_time is None:
                state.admission_time, state.cached_token_count = now, cached_count
        return slot
