"""A checkpoint's `no_repeat_ngram_size`: bans each token that would repeat an n-gram of the prompt or the output."""

from collections import defaultdict

import torch
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN

from ..core.tokenized_request import TokenizedRequest
from ..model.batch import Batch
from .nodes import NodeContext
from .processors import Processor


class NgramIndex:
    """Maps each sequence of `size - 1` committed tokens to the tokens that have followed it."""

    def __init__(self, size: int) -> None:
        self._prefix_length = self._indexed_length = size - 1
        self._successors: dict[tuple[int, ...], set[int]] = defaultdict(set)

    def find_banned_tokens(self, committed: list[int], path: tuple[int, ...]) -> set[int]:
        length = self._prefix_length
        for position in range(self._indexed_length, len(committed)):
            self._successors[tuple(committed[position - length : position])].add(committed[position])
        self._indexed_length = max(self._indexed_length, len(committed))
        tail = (*committed[max(len(committed) - length, 0) :], *path)
        if len(tail) < length:
            return set()
        prefix = tail[len(tail) - length :]
        in_path = {tail[end] for end in range(length, len(tail)) if tail[end - length : end] == prefix}
        return in_path.union(self._successors.get(prefix, ()))


class NoRepeatNgramProcessor(Processor):
    needs_host = True

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name, batch)
        self._indexes: dict[int, NgramIndex | None] = {}

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        size = request.logits.no_repeat_ngram_size
        self._indexes[slot] = NgramIndex(size) if size else None

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        for row, (slot, path) in zip(logits, nodes.paths, strict=True):
            if (index := self._indexes.get(slot)) and NO_TOKEN not in path:
                row[list(index.find_banned_tokens(self.batch.texts[slot], path))] = -torch.inf
