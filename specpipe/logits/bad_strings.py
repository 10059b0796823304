"""The strings of `logits.bad_words`. They are matched on bytes, so a ban covers every tokenization.

A token that makes the string part of a longer word by itself, as "category" does for "cat", stays allowed.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, chain

import torch
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN

from ..core.tokenized_request import TokenizedRequest
from ..model.batch import Batch
from ..model.info import ModelInfo
from .nodes import NodeContext
from .processors import Processor

SEPARATOR = b"\xff"  # never occurs in UTF-8


def _is_inside_word(text: bytes, index: int) -> bool:
    """Return whether there is an ASCII letter or digit on both sides of `index`."""
    return 0 < index < len(text) and text[index - 1 : index + 1].isalnum()


class VocabularyIndex:
    """The tokens in the order of their bytes, so that those with a common prefix are adjacent."""

    def __init__(self, model_info: ModelInfo) -> None:
        model_info.tokenizer.require_backend("a string in logits.bad_words")
        self.token_bytes, self._vocab_size = model_info.tokenizer.token_bytes, model_info.spec.vocab_size
        self._tokens = sorted(range(self._vocab_size), key=self.token_bytes.__getitem__)
        self._pieces = [self.token_bytes[token] for token in self._tokens]
        self._joined = SEPARATOR.join(self._pieces)
        self._piece_ends = list(accumulate(len(piece) + 1 for piece in self._pieces))

    def find_starting_with(self, prefix: bytes) -> list[int]:
        start = bisect_left(self._pieces, prefix)
        indexes = range(start, bisect_right(self._pieces, prefix, start, key=lambda piece: piece[: len(prefix)]))
        return [self._tokens[index] for index in indexes if not _is_inside_word(self._pieces[index], len(prefix))]

    def find_containing(self, word: str) -> list[int]:
        """A special token has no text, so it is found only by its whole name."""
        matches, names = re.finditer(re.escape(word.encode()), self._joined), self.token_bytes.special_names
        special_tokens = [token for token, name in names.items() if name == word and token < self._vocab_size]
        return special_tokens + [
            self._tokens[bisect_right(self._piece_ends, match.start())]
            for match in matches
            if not any(_is_inside_word(self._joined, index) for index in match.span())
        ]


class StringBan:
    def __init__(self, words: tuple[str, ...], vocabulary: VocabularyIndex) -> None:
        self._vocabulary, self._remainders = vocabulary, defaultdict[bytes, list[bytes]](list)
        for word in map(str.encode, words):
            for length in range(1, len(word)):
                self._remainders[word[:length]].append(word[length:])
        self._max_prefix_length = max(map(len, self._remainders), default=0)
        self._banned_by_prefix = {b"": self._to_tensor(map(vocabulary.find_containing, words))}

    @staticmethod
    def _to_tensor(token_lists: Iterable[list[int]]) -> Tensor:
        return torch.tensor(list(set(chain.from_iterable(token_lists))), dtype=torch.int64)

    def find_banned_tokens(self, reversed_history: Iterable[int]) -> Tensor:
        """Return the tokens that would complete a word after the history, which is given last token first."""
        tail = b""
        for token in reversed_history:
            if len(tail) >= self._max_prefix_length:
                break
            tail = self._vocabulary.token_bytes[token] + tail
        prefixes = [tail[start:] for start in range(len(tail)) if tail[start:] in self._remainders]
        for prefix in prefixes:
            if prefix not in self._banned_by_prefix:
                completions = map(self._vocabulary.find_starting_with, self._remainders[prefix])
                self._banned_by_prefix[prefix] = self._to_tensor(completions)
        return torch.cat([self._banned_by_prefix[prefix] for prefix in (b"", *prefixes)])


_get_vocabulary_index = lru_cache(maxsize=1)(VocabularyIndex)


@lru_cache(maxsize=16)
def compile_string_ban(words: tuple[str, ...], model_info: ModelInfo) -> StringBan | None:
    return StringBan(words, _get_vocabulary_index(model_info)) if words else None


class BadStringsProcessor(Processor):
    needs_host = True

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name, batch)
        self._bans: dict[int, StringBan | None] = {}

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        words = request.logits.bad_strings
        self._bans[slot] = compile_string_ban(words, self.batch.model.model_info) if words else None

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        for row, (slot, path) in zip(logits, nodes.paths, strict=True):
            if (ban := self._bans.get(slot)) and NO_TOKEN not in path:
                tokens = ban.find_banned_tokens(chain(reversed(path), reversed(self.batch.texts[slot])))
                row.index_fill_(0, tokens.to(row.device, non_blocking=True), -torch.inf)
