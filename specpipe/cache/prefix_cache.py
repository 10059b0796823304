"""The prefix cache: an index of cached state by token prefix."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache

from .groups import GroupSpec

BlockTables = list[dict[int, int]]  # for each layer group: the page of each page table column


class Prefix(NamedTuple):
    namespace: str
    is_long: bool  # whether the state was computed with LongRoPE's long-context frequencies
    tokens: list[int]

    def count_shared_tokens(self, other: "Prefix") -> int:
        """Return the length of the common prefix, which is 0 if `namespace` or `is_long` differs."""
        tokens, other_tokens = self.tokens, other.tokens
        is_comparable = self.namespace == other.namespace and self.is_long == other.is_long
        lengths = range(1, 1 + min(len(tokens), len(other_tokens)) * is_comparable)
        return bisect_left(lengths, True, key=lambda length: tokens[:length] != other_tokens[:length])


@dataclass(frozen=True, eq=False)
class PrefixEntry:
    """The pages that hold every layer's state after exactly `prefix`."""

    prefix: Prefix
    block_tables: BlockTables


class PrefixCache:
    """Entries are sorted by prefix, so the longest matches of a query are adjacent to its insertion index."""

    def __init__(self, groups: Sequence[GroupSpec]) -> None:
        self._groups = groups
        self.entries: list[PrefixEntry] = []
        self._lru = LRUCache[PrefixEntry, None](math.inf)  # the owner evicts, by its page usage

    def add_entry(self, entry: PrefixEntry) -> None:
        insort(self.entries, entry, key=attrgetter("prefix"))
        self._lru[entry] = None

    def remove_entry(self, entry: PrefixEntry) -> None:
        self._lru.pop(entry, None)
        del self.entries[self.entries.index(entry, self._find_index(entry.prefix))]

    def pop_lru_entry(self) -> PrefixEntry:
        """Remove and return the least recently used entry."""
        entry, _ = self._lru.popitem()
        self.remove_entry(entry)
        return entry

    def _find_index(self, prefix: Prefix) -> int:
        return bisect_left(self.entries, prefix, key=attrgetter("prefix"))

    def _can_resume(self, entry: PrefixEntry, length: int) -> bool:
        """Return whether every layer group can resume at `length`. A recurrent state cannot be rolled back."""
        return all(
            length == len(entry.prefix.tokens)
            if group.recurrence
            else group.get_columns(length, length).start >= min(block_table, default=length)
            for group, block_table in zip(self._groups, entry.block_tables, strict=True)
        )

    def find_longest_match(self, prefix: Prefix) -> tuple[PrefixEntry | None, int]:
        """Return the entry that restores the most tokens of `prefix`, and their count. Mark it as recently used."""
        index, best_entry, best_length = self._find_index(prefix), None, 0
        for indexes in range(index - 1, -1, -1), range(index, len(self.entries)):
            for entry in map(self.entries.__getitem__, indexes):
                if (shared_length := prefix.count_shared_tokens(entry.prefix)) <= best_length:
                    break
                if self._can_resume(entry, shared_length):
                    best_entry, best_length = entry, shared_length
        if best_entry:
            self._lru[best_entry] = None
        return best_entry, best_length
