"""A suffix array over reversed text: it finds earlier occurrences of a text's suffix."""

from array import array
from bisect import bisect, insort
from collections.abc import Sequence

import numpy as np

SEPARATOR = -1  # between documents; it matches no token
SEARCH_RADIUS = 24  # occurrences read on each side of the best match


class SuffixIndex:
    """Matches have at most `max_match` tokens. Above `capacity` tokens, the older half is evicted."""

    def __init__(self, max_match: int, capacity: int | None = None) -> None:
        self.max_match, self.capacity = max_match, capacity
        self._padding = max_match + 1
        self._text = array("i", [SEPARATOR] * self._padding)
        self._sorted_positions = array("i")  # sorted by `_get_reversed_context`

    @property
    def tokens(self) -> Sequence[int]:
        return self._text[self._padding :]

    def _get_reversed_context(self, position: int) -> "array[int]":
        return self._text[position - 1 : position - self._padding : -1]

    def add_tokens(self, tokens: Sequence[int]) -> None:
        text, start = self._text, len(self._text)
        text.extend(tokens)
        if self.capacity and len(text) - self._padding > self.capacity:
            del text[self._padding : -max(self.capacity // 2, 1)]
            start, self._sorted_positions = self._padding, array("i")
        added = [index for index in range(start, len(text)) if SEPARATOR not in (text[index], text[index - 1])]
        if len(added) > len(self._sorted_positions) // 8 + 64:
            positions = [*self._sorted_positions, *added]
            self._sorted_positions = array("i", sorted(positions, key=self._get_reversed_context))
        else:
            for position in added:
                insort(self._sorted_positions, position, key=self._get_reversed_context)

    def find_occurrences(self, text: Sequence[int], continuation_length: int) -> list[tuple[int, int, list[int]]]:
        """Return the longest matches of the suffix of `text`, as (match length, end position, continuation)."""
        query = array("i", text[: -self._padding : -1])
        center = bisect(self._sorted_positions, query, key=self._get_reversed_context)
        window = self._sorted_positions[max(center - SEARCH_RADIUS, 0) : center + SEARCH_RADIUS]
        positions = [position for position in window if self._text[position - 1] == query[0]]
        if not positions:
            return []
        contexts = np.frombuffer(self._text, np.int32)[np.subtract.outer(positions, np.arange(1, len(query) + 1))]
        match_lengths = (contexts == query).cumprod(1).sum(1).tolist()
        return [
            (match_length, position, self._text[position : position + continuation_length].tolist())
            for match_length, position in zip(match_lengths, positions, strict=True)
        ]
