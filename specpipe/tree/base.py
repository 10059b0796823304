"""The base class of draft trees."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN, Ranked, Tree

from ..core.draft import Draft, HostTree, Tokens
from ..core.errors import UserError
from ..core.modes import Mode
from ..drafter import Drafter
from ..drafter.protocols import get_drafter_cost
from ..logits.chain import LogitsChain
from ..model.batch import Batch

MAX_NODES, MAX_DEPTH = 1023, 128
NodeLimit = Annotated[int, Field(ge=0, le=MAX_NODES)]
DepthLimit = Annotated[int, Field(ge=0, le=MAX_DEPTH)]
ChoiceList = Annotated[list[Annotated[list[int], Field(max_length=MAX_DEPTH)]], Field(max_length=MAX_NODES)]
LevelLimit = Annotated[int, Field(ge=1, le=Drafter.max_ranks)]
MIN_GRAMMAR_SCORE = 0.15  # the grammar is not queried for a node with a lower score


class Shape(NamedTuple):
    """A planned draft. Its kernel launches depend only on `depth` and `width`."""

    depth: int  # the number of expanded levels
    sizes: tuple[int, ...]  # as in `Draft`
    width: int = 0  # the nodes per level, if that can vary


class TreeSpec(ABC):
    name: str
    max_nodes: int  # excluding the root
    max_depth: int
    is_branching = False  # whether a node can have two acceptable children
    chain_override = "tree=chain"  # the override that disables branching
    has_fixed_shape = False  # required for sampled children: pruning them by their own probability would bias them
    samples_children = False  # set by `Stages`

    def fit_to_drafter(self, drafter: Drafter) -> None:
        """Reduce the limits to those of `drafter`, or raise UserError. Runs before weights load."""
        if drafter.mode == Mode.LOOKAHEAD_DECODING:
            raise UserError(
                f"drafter=lookahead builds its own tree and cannot use tree={self.name}; use tree=lookahead"
            )
        self.drafter, self.drafter_cost = drafter, get_drafter_cost(drafter)
        self.max_depth = min(self.max_depth, self.max_nodes, drafter.max_depth or MAX_DEPTH)
        if not (drafter.max_ranks and self.max_depth):
            self.max_nodes = self.max_depth = 0

    def attach_batch(self, batch: Batch, chain: LogitsChain) -> None:
        """Allocate state after the target has loaded."""
        self.batch, self.chain = batch, chain
        self._forced_depth = 0  # of the most recent level that was expanded under a grammar
        self._forced_tokens = batch.allocate_integers(self.max_depth, batch.slot_count)

    @property
    def expanded_node_count(self) -> int:
        """The size of the tree that is passed to the drafter."""
        return 1 + self.max_nodes

    @property
    def max_level_width(self) -> int:
        """The maximum number of nodes per slot in one `Drafter.expand` call."""
        return max(self.max_nodes, 1)

    @property
    def can_read_draft(self) -> bool:
        """Whether the host can read a partial draft without an additional device synchronization."""
        return self.batch.backend.is_host_memory or self.drafter.needs_host

    def reset_state(self) -> None:  # noqa: B027
        """Return to the state after `attach_batch`."""

    def plan_shape(self) -> Shape | None:
        """Return the next draft's shape, or None if it depends on reading the draft. Called before each round.

        A replayed round does not call `build_draft`.
        """
        return None

    def observe_draft(self, tree: Tree, shape: Shape | None) -> None:  # noqa: B027
        """Receive the host copy of a round's draft and its planned `shape`. The next round may already be planned."""

    @abstractmethod
    def build_draft(self) -> Draft:
        """Build this round's draft for every running slot, no deeper than the slot's remaining tokens."""

    def get_candidates(self, tree: Tree, level: slice, ranks: int) -> tuple[Ranked, Tensor | None]:
        """Return the drafter's candidates. A token forced by the grammar replaces them, with probability 1."""
        if self.samples_children:
            candidates, draft_probs = self.drafter.sample(tree, level, ranks, self.chain)
        else:
            candidates, draft_probs = self.drafter.expand(tree, level, ranks), None
        if not self.chain.grammar.guided_slots:
            return candidates, draft_probs
        if not self.can_read_draft:
            return self._force_first_node(candidates, level), draft_probs
        for slot, node, path in self._find_forced_children(tree, level):
            index = slot, node - level.start
            candidates.tokens[index], candidates.probs[index] = NO_TOKEN, 0
            candidates.tokens[index][0], candidates.probs[index][0] = path[-1], 1
            self.batch.sources[slot, path] = "grammar"
            if draft_probs is not None:
                draft_probs[index] = 0
        return candidates, draft_probs

    def _find_forced_children(self, tree: Tree, level: slice) -> Iterator[tuple[int, int, Tokens]]:
        """Yield (slot, node, path to its child) for each node in `level` whose next token the grammar forces."""
        host_tree, grammar = HostTree(tree, level.stop), self.chain.grammar
        for slot in grammar.guided_slots:
            scores = tree.scores[slot].tolist()
            for node in host_tree.list_used_nodes(slot, range(level.start, level.stop)):
                if self.has_fixed_shape or scores[node] >= MIN_GRAMMAR_SCORE:
                    path = host_tree.get_path(slot, node)
                    if forced := grammar.get_forced_tokens(slot, path):
                        yield slot, node, (*path, forced[0])

    def stage_forced_tokens(self) -> None:
        """Before a planned round, upload the tokens that each slot's grammar forces after its root."""
        grammar, tokens = self.chain.grammar, torch.full(self._forced_tokens.shape, NO_TOKEN, dtype=torch.int32)
        self._forced_paths = {
            slot: grammar.get_forced_tokens(slot, ())[: self.max_depth] for slot in grammar.guided_slots
        }
        for slot, path in self._forced_paths.items():
            tokens[: len(path), slot] = torch.tensor(path)
        self._forced_tokens.copy_(tokens, non_blocking=True)

    def _force_first_node(self, candidates: Ranked, level: slice) -> Ranked:
        """A forced path consists of the first node of each level, so this does not read the tree."""
        depth = self._forced_depth = self._forced_depth + 1 if level.start else 0
        forced = self._forced_tokens[depth, :, None]
        is_first_rank = torch.arange(candidates.tokens.shape[2], device=forced.device) == 0
        tokens, probs = candidates.tokens[:, 0], candidates.probs[:, 0]
        tokens.copy_(torch.where(forced == NO_TOKEN, tokens, torch.where(is_first_rank, forced, NO_TOKEN)))
        probs.copy_(torch.where(forced == NO_TOKEN, probs, is_first_rank))
        for slot, path in self._forced_paths.items():
            self.batch.sources[slot, tuple(path[: depth + 1])] = "grammar"
        return candidates

    def describe_settings(self) -> dict[str, Any]:
        return {"name": self.name, "max_nodes": self.max_nodes, "max_depth": self.max_depth}
