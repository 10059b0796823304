"""`drafter=suffix`: continuations of earlier occurrences of the text's suffix, by frequency (arXiv 2411.04975)."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ..cache import CachePlan
from ..core.draft import Tokens
from ..core.errors import UserError, prefix_errors
from ..core.files import read_limited_text
from ..core.runtime import MemoryBudget
from ..core.schema import BoundedPositive
from ..model.info import ModelInfo
from .base import Scope
from .host import Candidates, HostDrafter
from .stored import StoredDrafter, TensorSpec
from .suffix_index import SEPARATOR, SuffixIndex

Continuations = list[list[int]]
MAX_CORPUS_TOKENS = 1 << 22
MAX_CORPUS_CHARACTERS = 8 * MAX_CORPUS_TOKENS


class Suffix(StoredDrafter, HostDrafter):
    """A match of length m drafts up to `factor * m + offset` tokens, each with path probability >= `min_prob`.

    Among all match lengths in the request, earlier outputs and the corpus, it uses the one with the highest expected
    acceptance length. With `counts=false` it copies the first of the longest matches, as prompt lookup does.
    """

    isolates_tenants = True
    tuning_grid = {"offset": [2, 6], "factor": [2.0], "min_prob": [0.02, 0.25]}

    def __init__(
        self,
        memory: Scope = "run",
        load_memory: str | None = None,
        save_memory: str | None = None,
        corpus: str | None = None,
        max_match: Annotated[int, Field(ge=1, le=128)] = 64,
        factor: Annotated[float, Field(ge=0, le=128)] = 1.0,
        offset: Annotated[int, Field(ge=-128, le=128)] = 0,
        min_prob: Annotated[float, Field(ge=0, le=1)] = 0.1,
        counts: bool = True,
        max_tokens: BoundedPositive = 1 << 19,
        name: str = "suffix",
    ) -> None:
        super().__init__(memory, load_memory, save_memory)
        self.name, self.max_match, self.factor, self.offset = name, max_match, factor, offset
        self.min_prob, self.uses_counts, self.max_tokens = min_prob, counts, max_tokens
        with prefix_errors("drafter.corpus"):
            self._documents = [] if corpus is None else _read_corpus(Path(corpus))
        self._corpus_index = SuffixIndex(max_match)

    def validate_target(self, target: ModelInfo) -> None:
        super().validate_target(target)
        tokens: list[int] = []
        for document in self._documents:
            tokens += [*target.tokenizer.encode_fragment(document), SEPARATOR]
            if len(tokens) > MAX_CORPUS_TOKENS:
                raise UserError(f"drafter.corpus has more than {MAX_CORPUS_TOKENS} tokens")
        self._corpus_index.add_tokens(tokens)
        self._documents = []

    def forget(self) -> None:
        super().forget()
        self._output_indexes = [
            SuffixIndex(self.max_match, self.max_tokens) for _ in range(self.batch.plan.tenant_count)
        ]
        if self.loaded_tensors:
            for index in self._output_indexes:
                index.add_tokens(self.loaded_tensors["tokens"].tolist())
        self._request_indexes: dict[int, tuple[SuffixIndex, int]] = {}  # with the number of indexed tokens
        self._matches: dict[int, tuple[int, int]] = {}  # this round's match length and maximum depth
        self._branches: dict[tuple[int, Tokens], tuple[float, Continuations]] = {}  # by slot and path

    def start(self, slot: int) -> None:
        super().start(slot)
        self._request_indexes[slot] = SuffixIndex(self.max_match), 0
        self._update_request_index(slot)

    def release(self, slot: int) -> None:
        if self._request_indexes.pop(slot, None) and self.memory == "run":
            output = self.batch.texts[slot][len(self.batch.requests[slot].prompt) :]
            self._get_output_index(slot).add_tokens([*output, SEPARATOR])

    def _get_output_index(self, slot: int) -> SuffixIndex:
        return self._output_indexes[self.batch.requests[slot].tenant]

    def _update_request_index(self, slot: int) -> SuffixIndex:
        (index, indexed_count), text = self._request_indexes[slot], self.batch.texts[slot]
        index.add_tokens(text[indexed_count:])
        self._request_indexes[slot] = index, len(text)
        return index

    def offer(self, slot: int, path: Tokens) -> Candidates:
        if not path:
            self._select_match(slot)
        match_length, max_depth = self._matches[slot]
        path_prob, continuations = self._branches.pop((slot, path), (0.0, []))
        depth, candidates = len(path), []
        if depth < max_depth:
            for token, count in _count_tokens(continuations, depth).most_common():
                if (child_prob := path_prob * count / len(continuations)) >= self.min_prob:
                    self._branches[slot, (*path, token)] = child_prob, _filter_by_token(continuations, depth, token)
                    # The pseudo-count lowers the confidence of few occurrences and of a short match.
                    candidates.append((token, count / (len(continuations) + 4 / (match_length + depth) ** 1.3)))
        return candidates

    def _select_match(self, slot: int) -> None:
        text, best_length = self.batch.texts[slot], 0.0
        self._branches = {key: branch for key, branch in self._branches.items() if key[0] != slot}
        self._matches[slot] = 1, 0
        for index in self._update_request_index(slot), self._get_output_index(slot), self._corpus_index:
            occurrences = index.find_occurrences(text, self.batch.max_depth)
            if occurrences and not self.uses_counts:
                occurrences = [min(occurrences, key=lambda occurrence: (-occurrence[0], occurrence[1]))]
            for match_length in sorted({length for length, _, _ in occurrences}, reverse=True):
                max_depth = min(int(self.factor * match_length + self.offset), self.batch.max_depth)
                if max_depth <= best_length:
                    break
                continuations = [tokens for length, _, tokens in occurrences if length >= match_length]
                if (expected_length := self._estimate_acceptance_length(continuations, max_depth)) > best_length:
                    best_length, self._matches[slot] = expected_length, (match_length, max_depth)
                    self._branches[slot, ()] = 1.0, continuations

    def _estimate_acceptance_length(self, continuations: Continuations, max_depth: int) -> float:
        """Return the sum of the path probabilities along the most frequent chain."""
        length, occurrence_count = 0.0, len(continuations)
        for depth in range(max_depth):
            if len(continuations) == 1:
                remaining_count = [*continuations[0][depth:max_depth], SEPARATOR].index(SEPARATOR)
                return length + (remaining_count / occurrence_count if 1 / occurrence_count >= self.min_prob else 0)
            top = _count_tokens(continuations, depth).most_common(1)
            if not top or (path_prob := top[0][1] / occurrence_count) < self.min_prob:
                break
            length, continuations = length + path_prob, _filter_by_token(continuations, depth, top[0][0])
        return length

    def export_tensors(self) -> dict[str, Tensor]:
        return {"tokens": torch.tensor(self._output_indexes[0].tokens, dtype=torch.int32)}

    def get_tensor_specs(self, vocabulary_size: int) -> dict[str, TensorSpec]:
        return {"tokens": TensorSpec(torch.int32, ("token_count",), SEPARATOR, vocabulary_size)}

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        output_token_count = self.max_tokens * plan.tenant_count if self.memory == "run" else 0
        token_count = len(self._corpus_index.tokens) + plan.slot_count * plan.capacity + output_token_count
        return super().estimate_memory_bytes(plan, budget) + 8 * token_count


def _count_tokens(continuations: Continuations, depth: int) -> Counter[int]:
    return Counter([tokens[depth] for tokens in continuations if depth < len(tokens) and tokens[depth] != SEPARATOR])


def _filter_by_token(continuations: Continuations, depth: int, token: int) -> Continuations:
    return [tokens for tokens in continuations if depth < len(tokens) and tokens[depth] == token]


def _read_corpus(path: Path) -> list[str]:
    """A JSONL file has one document in each line's `text`, like results.jsonl; any other file is one document."""
    text = read_limited_text(path, 4 * MAX_CORPUS_CHARACTERS)  # UTF-8 has up to 4 bytes per character
    if len(text) > MAX_CORPUS_CHARACTERS:
        raise UserError(f"{path} has more than {MAX_CORPUS_CHARACTERS} characters")
    if path.suffix.lower() != ".jsonl":
        return [text]
    documents = []
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            documents += [json.loads(line)["text"] + ""] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            raise UserError(f'{path}, line {line_number}: expected an object with a string in "text"') from None
    return documents
