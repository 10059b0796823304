"""The repetition n-gram stop, by exact matching of generated ids."""

from collections import Counter, deque

from ..core.logits_settings import RepetitionNgram


class RepetitionStop:
    """Counts the occurrences of the last n-gram in the window, including itself and overlapping ones."""

    def __init__(self, settings: RepetitionNgram) -> None:
        self._settings = settings
        self._last_ngram: tuple[int, ...] = ()
        self._window_ngrams: deque[tuple[int, ...]] = deque()
        self._counts: Counter[tuple[int, ...]] = Counter()

    def add_token(self, token: int) -> None:
        size, window = self._settings.size, self._settings.window
        if size:
            self._last_ngram = (*self._last_ngram, token)[-size:]
        if size and len(self._last_ngram) == size:
            self._window_ngrams.append(self._last_ngram)
            self._counts[self._last_ngram] += 1
            if len(self._window_ngrams) > window - size + 1:
                oldest = self._window_ngrams.popleft()
                self._counts[oldest] -= 1
                if not self._counts[oldest]:
                    del self._counts[oldest]

    @property
    def count(self) -> int:
        return self._counts[self._last_ngram]

    @property
    def is_triggered(self) -> bool:
        return 0 < self._settings.threshold <= self.count
