"""`cache=contiguous` and `cache=window`: each slot owns a fixed region of pages, so no request is preempted.

Until it is reused, a slot keeps two prefix cache entries: the end of its prompt and the end of its sequence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from specpipe_kernels import Backend
from specpipe_kernels.tensors import PAGE

from .base import Cache, CachePlan, CachePolicy
from .groups import GroupSpec, count_pages
from .prefix_cache import BlockTables, Prefix, PrefixEntry


class Region(NamedTuple):
    """The pages of one slot in one layer group."""

    page_count: int
    has_snapshot: bool  # whether a second region holds a copy, because the group overwrites earlier state

    @property
    def total_pages(self) -> int:
        return self.page_count * (1 + self.has_snapshot)


class SlotCache(Cache):
    """Column c maps to page c % page_count of the slot's region."""

    def __init__(self, plan: CachePlan, backend: Backend) -> None:
        super().__init__(plan, backend)
        assert isinstance(plan.policy, Contiguous)
        self._regions = [plan.policy.plan_region(group, plan) for group in plan.groups]
        for group, (page_count, _) in zip(self.groups, self._regions, strict=True):
            slots, columns = map(torch.arange, group.pages.table.shape)
            group.pages.table.copy_(slots[:, None] * page_count + columns % page_count)

    def reset_cache(self) -> None:
        super().reset_cache()
        self._restored_lengths = [0] * self.slot_count  # pages before the window at this length were not copied
        self._slot_entries: list[list[PrefixEntry]] = [[] for _ in range(self.slot_count)]

    def _build_block_tables(self, slot: int, length: int) -> BlockTables:
        return [
            {
                column: slot * page_count + column % page_count
                for column in group.get_columns(self._restored_lengths[slot], length)[-page_count:]
            }
            for group, (page_count, _) in zip(self.plan.groups, self._regions, strict=True)
        ]

    def choose_slot(self, free_slots: Sequence[int], prefix: Prefix) -> int:
        entry, _ = self.prefix_cache.find_longest_match(prefix)
        return max(free_slots, key=lambda slot: (entry in self._slot_entries[slot], not self._slot_entries[slot]))

    def start_sequence(self, slot: int, prefix: Prefix) -> int:
        entry, length = self.prefix_cache.find_longest_match(prefix)
        self._restored_lengths[slot] = length
        self._remove_entries(slot)
        if entry:
            block_tables = self._build_block_tables(slot, length)
            for group, cached_table, slot_table in zip(self.groups, entry.block_tables, block_tables, strict=True):
                for column in group.spec.get_columns(length, length):
                    group.copy_page(cached_table[column], slot_table[column])
        return length

    def save_prefix(self, slot: int, prefix: Prefix) -> None:
        self._remove_entries(slot)
        block_tables = self._build_block_tables(slot, len(prefix.tokens))
        for group, block_table, region in zip(self.groups, block_tables, self._regions, strict=True):
            for column, page in block_table.items() if region.has_snapshot else ():
                block_table[column] = page + self.slot_count * region.page_count
                group.copy_page(page, block_table[column])
        self._add_entry(slot, PrefixEntry(prefix, block_tables))

    def release_sequence(self, slot: int, prefix: Prefix) -> None:
        self._add_entry(slot, PrefixEntry(prefix, self._build_block_tables(slot, len(prefix.tokens))))

    def _add_entry(self, slot: int, entry: PrefixEntry) -> None:
        if self.plan.policy.reuse and entry.prefix.tokens:
            self._slot_entries[slot].append(entry)
            self.prefix_cache.add_entry(entry)

    def _remove_entries(self, slot: int) -> None:
        while self._slot_entries[slot]:
            self.prefix_cache.remove_entry(self._slot_entries[slot].pop())


class Contiguous(CachePolicy):
    """Every attention layer stores every position. The page limit is the maximum sequence length in pages."""

    name, cache_type = "contiguous", SlotCache

    def plan_region(self, group: GroupSpec, plan: CachePlan) -> Region:
        return Region(len(group.get_columns(0, plan.capacity)), bool(self.reuse and group.recurrence))

    def list_page_limits(self, plan: CachePlan) -> range:
        max_limit = count_pages(plan.capacity)
        return range(max_limit if self.max_length else 1, max_limit + 1)

    def apply_page_limit(self, plan: CachePlan, page_limit: int) -> CachePlan:
        plan = replace(plan, capacity=min(page_limit * PAGE, plan.capacity), page_limit=page_limit)
        regions = (self.plan_region(group, plan) for group in plan.groups)
        return replace(plan, pages=tuple(plan.slot_count * region.total_pages for region in regions))


class Window(Contiguous):
    """A sliding-window layer has a ring buffer that holds the window and one pass."""

    name = "window"

    def plan_region(self, group: GroupSpec, plan: CachePlan) -> Region:
        full = super().plan_region(group, plan)
        ring = Region(group.count_max_columns(plan.capacity, plan.chunk), self.reuse)
        return ring if ring.total_pages < full.page_count else full
