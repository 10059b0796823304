"""The tree that `task=tune` measures with: given the output, it records the ranks at which the drafter proposes it."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from specpipe_kernels.tensors import NO_TOKEN

from ..core.draft import Draft, Tokens
from ..core.tokenized_request import TokenizedRequest
from ..drafter import Drafter
from .choices import Choice
from .fixed import Chain

ReferenceOutputs = Mapping[tuple[int, Tokens], list[int]]  # by `get_request_key`


def get_request_key(request: TokenizedRequest) -> tuple[int, Tokens]:
    return request.seed, tuple(request.prompt)


@dataclass
class AcceptanceStats:
    """A round counts once for each running slot."""

    hits: Counter[Choice] = field(default_factory=Counter)  # rounds in which a choice was correct; () counts all
    draft_depths: Counter[int] = field(default_factory=Counter)  # rounds by the number of levels with a candidate
    level_seconds: dict[int, list[float]] = field(default_factory=dict)  # of each `expand` call, by depth
    total_context_length: int = 0


class Probe(Chain):
    """It drafts only the path that the tree `choices` would accept, so rounds start at the same positions."""

    name = "probe"

    def __init__(self, outputs: ReferenceOutputs, choices: Iterable[Choice], max_depth: int, ranks: int) -> None:
        super().__init__(max_depth)
        self.outputs, self.simulated_choices, self.ranks, self.stats = outputs, set(choices), ranks, AcceptanceStats()

    def fit_to_drafter(self, drafter: Drafter) -> None:
        super().fit_to_drafter(drafter)
        self.ranks = min(self.ranks, drafter.max_ranks)

    def reset_state(self) -> None:
        self.stats = AcceptanceStats()

    @property
    def can_read_draft(self) -> bool:
        return True  # it reads every level in any case

    def build_draft(self) -> Draft:
        batch, tree, stats = self.batch, self._tree, self.stats
        batch.backend.tree.init_roots(batch.sequences, tree)
        tree.tokens[:, 1:], tree.scores[:, 1:] = NO_TOKEN, 0
        expected = {
            slot: self.outputs.get(get_request_key(request), [])[batch.count_generated_tokens(slot) :]
            for slot, request in batch.requests.items()
        }
        paths: dict[int, Choice] = dict.fromkeys(batch.requests, ())  # the ranks of the correct tokens so far
        draft_depths, active_slots = dict.fromkeys(batch.requests, self.max_depth), list(batch.requests)
        for depth in range(self.max_depth):
            # After a miss, only a zero-cost drafter continues, to record the depth at which it stops.
            is_zero_cost = not self.drafter_cost.get_level_cost(depth)
            active_slots = [
                slot
                for slot in active_slots
                if depth < batch.get_max_draft_depth(slot) and (is_zero_cost or len(paths[slot]) == depth)
            ]
            if not active_slots:
                break
            start_time = time.perf_counter()
            candidates, _ = self.get_candidates(tree, slice(depth, depth + 1), self.ranks)
            tokens, probs = (tensor[:, 0].tolist() for tensor in candidates)
            stats.level_seconds.setdefault(depth, []).append(time.perf_counter() - start_time)
            for slot in list(active_slots):
                rank = 0
                if len(paths[slot]) == depth < len(expected[slot]) and expected[slot][depth] in tokens[slot]:
                    paths[slot] += (rank := tokens[slot].index(expected[slot][depth]),)
                tree.tokens[slot, depth + 1] = tokens[slot][rank]
                tree.scores[slot, depth + 1] = tree.scores[slot, depth] * probs[slot][rank]
                if tokens[slot][rank] == NO_TOKEN:
                    draft_depths[slot] = depth
                    active_slots.remove(slot)
        sizes = [0] * batch.slot_count
        for slot, path in paths.items():
            prefixes = [path[:end] for end in range(len(path) + 1)]
            sizes[slot] = 1 + sum(prefix in self.simulated_choices for prefix in prefixes)
            stats.hits.update(prefixes)
            stats.draft_depths[draft_depths[slot]] += 1
            stats.total_context_length += len(batch.texts[slot])
        return Draft(tree, tuple(sizes), tuple(sizes))
