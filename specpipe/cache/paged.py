"""`cache=paged`: running sequences and prefix cache entries share one page pool per layer group.

A page has one writer, which only appends. A sequence that resumes inside a shared page gets a copy of that page.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from specpipe_kernels import Backend
from specpipe_kernels.tensors import PAGE

from ..core.errors import UserError
from ..core.schema import BoundedCount, BoundedPositive
from .base import Cache, CachePlan, CachePolicy
from .groups import GroupSpec, count_pages
from .prefix_cache import BlockTables, Prefix, PrefixEntry

MAX_PREFIX_ENTRIES = 1024


class BlockPool:
    """The reference counts of a group's pages. A page that only prefix cache entries reference is evictable."""

    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self.free_pages = list(reversed(range(page_count)))  # a stack, so that resident pages are reused first
        self.slot_refs: Counter[int] = Counter()
        self.entry_refs: Counter[int] = Counter()

    @property
    def available_count(self) -> int:
        """The number of free or evictable pages."""
        return self.page_count - len(self.slot_refs)

    def release_pages(self, ref_counts: Counter[int], pages: Iterable[int]) -> None:
        """Decrement `ref_counts`, which is `slot_refs` or `entry_refs`, and free the unreferenced pages."""
        for page in reversed(list(pages)):
            ref_counts[page] -= 1
            if not ref_counts[page]:
                del ref_counts[page]
                if page not in self.slot_refs and page not in self.entry_refs:
                    self.free_pages.append(page)


def _get_shareable_columns(group: GroupSpec, length: int) -> range:
    """Return the columns that are needed to resume at `length` and are never written again."""
    return range(0) if group.recurrence else range(group.get_columns(length, length).start, length // PAGE)


class PagedCache(Cache):
    def __init__(self, plan: CachePlan, backend: Backend) -> None:
        super().__init__(plan, backend)
        assert isinstance(plan.policy, Paged)
        self._max_evictable_bytes = plan.policy.max_evictable_bytes

    def reset_cache(self) -> None:
        super().reset_cache()
        self.block_pools = list(map(BlockPool, self.plan.pages))
        self._block_tables: dict[int, BlockTables] = {}  # by running slot

    def get_usage(self, running_count: int) -> float:
        return max(len(pool.slot_refs) / pool.page_count for pool in self.block_pools)

    def choose_slot(self, free_slots: Sequence[int], prefix: Prefix) -> int | None:
        """One page per running slot stays available, or its growth would soon preempt the new sequence."""
        entry, length = self.prefix_cache.find_longest_match(prefix)
        running_count = len(self._block_tables)
        for index, (group, pool) in enumerate(zip(self.plan.groups, self.block_pools, strict=True)):
            needed_count = group.count_max_columns(len(prefix.tokens) + 1, self.plan.chunk)
            if entry:
                columns = _get_shareable_columns(group, length)
                needed_count -= sum(entry.block_tables[index][column] in pool.slot_refs for column in columns)
            if running_count and not group.recurrence and needed_count + running_count > pool.available_count:
                return None
        return free_slots[0]

    def start_sequence(self, slot: int, prefix: Prefix) -> int:
        entry, length = self.prefix_cache.find_longest_match(prefix)
        self._block_tables[slot] = [{} for _ in self.groups]
        if entry is None:
            return 0
        for index, (spec, cached_table) in enumerate(zip(self.plan.groups, entry.block_tables, strict=True)):
            columns = _get_shareable_columns(spec, length)
            self._map_pages(slot, index, {column: cached_table[column] for column in columns})
        if not self.reserve_pages(slot, length, length):
            self.release_sequence(slot, prefix._replace(tokens=[]))
            self._block_tables[slot] = [{} for _ in self.groups]
            return 0
        # `reserve_pages` may have evicted the entry, but nothing has written to its pages since.
        for index, group in enumerate(self.groups):
            for column, page in self._block_tables[slot][index].items():
                group.copy_page(entry.block_tables[index][column], page)
        return length

    def reserve_pages(self, slot: int, start: int, stop: int) -> bool:
        for index, (group, block_table) in enumerate(zip(self.plan.groups, self._block_tables[slot], strict=True)):
            columns, pool = group.get_columns(start, stop), self.block_pools[index]
            if columns.start - 1 in block_table:
                expired_pages = [block_table.pop(column) for column in list(block_table) if column < columns.start]
                pool.release_pages(pool.slot_refs, expired_pages)
            if missing_columns := columns[len(block_table) :]:
                if len(missing_columns) > pool.available_count:
                    return False
                self._map_pages(slot, index, {column: self._allocate_page(pool) for column in missing_columns})
        return True

    def _map_pages(self, slot: int, group_index: int, pages: dict[int, int]) -> None:
        """The keys of `pages` are consecutive columns."""
        self._block_tables[slot][group_index] |= pages
        self.block_pools[group_index].slot_refs.update(pages.values())
        if pages:
            columns = self.groups[group_index].pages.table[slot, min(pages) : max(pages) + 1]
            columns.copy_(torch.tensor(list(pages.values()), dtype=torch.int32), non_blocking=True)

    def _allocate_page(self, pool: BlockPool) -> int:
        while not pool.free_pages:
            self._release_entry_pages(self.prefix_cache.pop_lru_entry())
        return pool.free_pages.pop()

    def save_prefix(self, slot: int, prefix: Prefix) -> None:
        length = len(prefix.tokens)
        match, cached_length = self.prefix_cache.find_longest_match(prefix)
        if cached_length == length or not self.plan.policy.reuse:
            return
        entry = PrefixEntry(prefix, [])
        for group, pool, slot_table in zip(self.groups, self.block_pools, self._block_tables[slot], strict=True):
            columns = group.spec.get_columns(0, length)
            block_table = {column: page for column, page in slot_table.items() if column in columns}
            if group.spec.recurrence:  # the slot overwrites its own page in the next pass
                block_table[0] = self._allocate_page(pool)
                group.copy_page(slot_table[0], block_table[0])
            pool.entry_refs.update(block_table.values())
            entry.block_tables.append(block_table)
        self.prefix_cache.add_entry(entry)
        if match and cached_length == len(match.prefix.tokens) and self._is_superseded(match, entry):
            self.prefix_cache.remove_entry(match)
            self._release_entry_pages(match)
        self._evict_excess_entries()

    def _is_superseded(self, entry: PrefixEntry, longer_entry: PrefixEntry) -> bool:
        """Return whether `longer_entry` can restore every length that `entry` can."""
        tables = zip(self.plan.groups, entry.block_tables, longer_entry.block_tables, strict=True)
        return all(not group.recurrence and longer.keys() >= shorter.keys() for group, shorter, longer in tables)

    def release_sequence(self, slot: int, prefix: Prefix) -> None:
        self.save_prefix(slot, prefix)
        for pool, block_table in zip(self.block_pools, self._block_tables.pop(slot), strict=True):
            pool.release_pages(pool.slot_refs, block_table.values())
        self._evict_excess_entries()

    def _evict_excess_entries(self) -> None:
        """The newest `slot_count + 1` entries are exempt: another sample or turn is likely to hit them."""
        entries = self.prefix_cache.entries
        while len(entries) > self.slot_count + 1 and (
            len(entries) > MAX_PREFIX_ENTRIES or self.evictable_bytes > self._max_evictable_bytes
        ):
            self._release_entry_pages(self.prefix_cache.pop_lru_entry())

    @property
    def evictable_bytes(self) -> int:
        """The size of the pages that only prefix cache entries reference."""
        pairs = zip(self.plan.groups, self.block_pools, strict=True)
        return sum(group.page_bytes * (pool.available_count - len(pool.free_pages)) for group, pool in pairs)

    def _release_entry_pages(self, entry: PrefixEntry) -> None:
        for pool, block_table in zip(self.block_pools, entry.block_tables, strict=True):
            pool.release_pages(pool.entry_refs, block_table.values())


class Paged(CachePolicy):
    """`max_tokens` is the pool size, and `keep_mb` bounds its evictable pages. The page limit is the pool size."""

    name, cache_type = "paged", PagedCache

    def __init__(
        self,
        max_length: BoundedPositive | None = None,
        reuse: bool = True,
        max_tokens: BoundedPositive | None = None,
        keep_mb: BoundedCount = 512,
    ) -> None:
        super().__init__(max_length, reuse)
        self.max_tokens, self.max_evictable_bytes = max_tokens, keep_mb * 10**6

    def _count_sequence_pages(self, plan: CachePlan) -> int:
        """Return the pool size that one sequence of `plan.capacity` tokens needs."""
        return max(group.count_max_columns(plan.capacity, plan.chunk) for group in plan.groups)

    def _count_evictable_pages(self, plan: CachePlan) -> int:
        budgeted_count = self.max_evictable_bytes // sum(group.page_bytes for group in plan.groups)
        return self.reuse * min(budgeted_count, MAX_PREFIX_ENTRIES * self._count_sequence_pages(plan))

    def _count_usable_pages(self, group: GroupSpec, plan: CachePlan) -> int:
        # A group that discards earlier state holds the newest prefix cache entries beside the running sequences.
        entry_count = plan.slot_count + 1 if self.reuse and (group.window or group.recurrence) else 0
        column_count = group.count_max_columns(plan.capacity, plan.chunk)
        return column_count * (plan.slot_count + entry_count) + self._count_evictable_pages(plan)

    def list_page_limits(self, plan: CachePlan) -> range:
        min_limit = self._count_sequence_pages(plan) if self.max_length else 1
        if self.max_tokens:
            if (page_limit := count_pages(self.max_tokens)) < min_limit:
                raise UserError(
                    f"cache.max_tokens={self.max_tokens} cannot hold one request of cache.max_length={self.max_length}"
                )
            return range(page_limit, page_limit + 1)
        # A drafter's cache shares the limit, and may have full attention where the target has none.
        full_attention_limit = plan.slot_count * count_pages(plan.capacity) + self._count_evictable_pages(plan)
        max_limit = max(full_attention_limit, *(self._count_usable_pages(group, plan) for group in plan.groups))
        return range(min_limit, max_limit + 1)

    def apply_page_limit(self, plan: CachePlan, page_limit: int) -> CachePlan:
        pages = tuple(
            min(page_limit + plan.slot_count * bool(group.recurrence), self._count_usable_pages(group, plan))
            for group in plan.groups
        )
        capacity = plan.capacity if page_limit >= self._count_sequence_pages(plan) else page_limit * PAGE
        return replace(plan, capacity=capacity, pages=pages, page_limit=page_limit)

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | {"max_tokens": self.max_tokens}
