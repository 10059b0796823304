"""Finds stop strings in a stream of text and special tokens."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence

# A special token is represented by a lone surrogate, which decoded text cannot contain.
FIRST_SENTINEL = 0xD800
SENTINELS = re.compile("[\ud800-\udfff]")


class _Matcher:
    """`tail` is the longest suffix of the stream that starts a pattern, or the stream from the start of a match."""

    def __init__(self, stop_of_pattern: dict[str, str]) -> None:
        self._stop_of_pattern, self._patterns, self.tail = stop_of_pattern, sorted(stop_of_pattern), ""

    def find_stop(self, text: str, may_stop: bool) -> str | None:
        stream, earlier_length = self.tail + text, len(self.tail)
        starts = ((stream.find(p, max(earlier_length - len(p) + 1, 0)), p) for p in self._patterns)
        if may_stop and (matches := [(start, pattern) for start, pattern in starts if start >= 0]):
            start, pattern = min(matches)
            self.tail = stream[start:]
            return self._stop_of_pattern[pattern]
        self.tail = next(filter(self._starts_pattern, (stream[start:] for start in range(len(stream)))), "")
        return None

    def _starts_pattern(self, text: str) -> bool:
        index = bisect_right(self._patterns, text)
        return index < len(self._patterns) and self._patterns[index].startswith(text)


class StopStringFilter:
    """Withholds text that could be the start of a stop string. A stop string that spells a special token matches both
    that token and its spelling."""

    def __init__(self, stop_strings: Sequence[str], special_names: Mapping[int, str]) -> None:
        self.stop_found: str | None = None
        self.withheld_text = ""
        all_stops = "\0".join(stop_strings)
        spelled = {name: token for token, name in special_names.items() if name in all_stops}
        self._sentinels = {token: chr(FIRST_SENTINEL + index % 0x800) for index, token in enumerate(spelled.values())}
        self._text_matcher, self._token_matcher = _Matcher({stop: stop for stop in stop_strings}), None
        if spelled:
            names = re.compile("|".join(map(re.escape, sorted(spelled, key=len, reverse=True))))
            self._token_matcher = _Matcher(
                {names.sub(lambda name: self._sentinels[spelled[name[0]]], stop): stop for stop in stop_strings}
            )

    def filter_text(self, token: int, text: str, may_stop: bool) -> str:
        """Return the text that is final after `token`, which adds `text`."""
        candidates = [(self._text_matcher.find_stop(text, may_stop), len(self._text_matcher.tail))]
        if matcher := self._token_matcher:
            stop = matcher.find_stop(text + self._sentinels.get(token, ""), may_stop)
            candidates.append((stop, len(SENTINELS.sub("", matcher.tail))))
        matches = [candidate for candidate in candidates if candidate[0]]
        self.stop_found, tail_length = max(matches or candidates, key=lambda candidate: candidate[1])
        text = self.withheld_text + text
        self.withheld_text = text[len(text) - tail_length :]
        return text[: len(text) - tail_length]
