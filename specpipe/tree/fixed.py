"""`tree=choices` and `tree=chain`: the same shape in every round."""

from itertools import accumulate, pairwise

import torch

from specpipe_kernels.tensors import NO_TOKEN, Tree

from ..core.draft import Draft
from ..core.errors import UserError, prefix_errors
from ..drafter import Drafter
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from .base import MAX_DEPTH, MAX_NODES, ChoiceList, DepthLimit, NodeLimit, Shape, TreeSpec
from .choices import compile_choices, truncate_choices, validate_choices
from .presets import PRESETS


class Choices(TreeSpec):
    """`choices` is a list of Medusa choices or the name of a preset."""

    name, has_fixed_shape = "choices", True

    def __init__(
        self, choices: ChoiceList | str, max_nodes: NodeLimit | None = None, max_depth: DepthLimit | None = None
    ) -> None:
        with prefix_errors("tree.choices"):
            if isinstance(choices, str) and choices not in PRESETS:
                raise UserError(f"{choices!r} is not a list of choices or one of {', '.join(PRESETS)}")
            validated = validate_choices(PRESETS[choices] if isinstance(choices, str) else choices)
            limits = (len(validated) if limit is None else limit for limit in (max_nodes, max_depth))
            self.choices = truncate_choices(validated, *limits)
            self.max_nodes, self.max_depth = len(self.choices), max(map(len, self.choices), default=0)
            if self.max_nodes > MAX_NODES or self.max_depth > MAX_DEPTH:
                raise UserError(
                    f"has {self.max_nodes} nodes and depth {self.max_depth}; the maxima are {MAX_NODES} and {MAX_DEPTH}"
                )

    def fit_to_drafter(self, drafter: Drafter) -> None:
        super().fit_to_drafter(drafter)
        if not self.max_nodes:
            self.choices = []
        for choice in self.choices:
            if choice[-1] >= drafter.max_ranks:
                raise UserError(
                    f"tree.choices: {list(choice)} is too wide for drafter={drafter.name}, whose last rank is "
                    f"{drafter.max_ranks - 1}; use tree=chain or tree=auto"
                )
            if len(choice) > self.max_depth:
                raise UserError(f"tree.choices: {list(choice)} is too deep; set tree.max_depth={self.max_depth}")
        self.compiled = compile_choices(self.choices)
        self.is_branching = self.compiled.total_paths > 1

    @property
    def max_level_width(self) -> int:
        return int(self.compiled.position_offsets.bincount().max())

    def attach_batch(self, batch: Batch, chain: LogitsChain) -> None:
        super().attach_batch(batch, chain)
        compiled = self.compiled
        self._tree = Tree.empty(batch.slot_count, self.max_nodes + 1, batch.device)
        self._tree.parents[:], self._tree.depths[:] = compiled.parents, compiled.position_offsets
        self._tree.mask[:] = compiled.packed_mask
        self._level_ends = compiled.position_offsets.bincount().cumsum(0).tolist()  # the node count up to each depth
        levels = [slice(start, stop) for start, stop in pairwise([0, *self._level_ends])]
        top_ks = compiled.top_ks.tolist()
        inner_node_count, vocabulary_size = levels[-1].start, batch.model.spec.vocab_size
        self._draft_probs = (
            torch.zeros(batch.slot_count, inner_node_count, vocabulary_size, device=batch.device)
            if self.samples_children
            else None
        )
        self._level_plans = []
        for (level, children), ranks, start in zip(pairwise(levels), top_ks, accumulate([0, *top_ks]), strict=False):
            parents = compiled.parents[children].long()
            child_ranks = compiled.tree_ids[children.start - 1 : children.stop - 1] - start
            if self.samples_children:  # siblings are successive samples, so a gap in their ranks would skip one
                child_ranks = (parents[:, None] == parents).tril(-1).sum(1)
            candidate_indices = (parents - level.start) * ranks + child_ranks
            self._level_plans.append(
                (level, children, ranks, parents.to(batch.device), candidate_indices.to(batch.device))
            )

    def _get_depths(self) -> list[int]:
        """Return each slot's draft depth, limited by its remaining tokens; -1 for an idle slot."""
        return [
            min(self.max_depth, self.batch.get_max_draft_depth(slot)) if text else -1
            for slot, text in enumerate(self.batch.texts)
        ]

    def _get_sizes(self, depths: list[int]) -> tuple[int, ...]:
        return tuple(self._level_ends[depth] if depth >= 0 else 0 for depth in depths)

    def plan_shape(self) -> Shape | None:
        return None if self.can_read_draft else Shape(max(depths := self._get_depths()), self._get_sizes(depths))

    def build_draft(self) -> Draft:
        batch, tree = self.batch, self._tree
        batch.backend.tree.init_roots(batch.sequences, tree)
        depths = self._get_depths()
        for depth, (level, children, ranks, parents, candidate_indices) in enumerate(self._level_plans[: max(depths)]):
            candidates, draft_probs = self.get_candidates(tree, level, ranks)
            if self._draft_probs is not None:
                self._draft_probs[:, level] = 0 if draft_probs is None else draft_probs
            tokens = torch.where(
                tree.tokens[:, parents] == NO_TOKEN, NO_TOKEN, candidates.tokens.flatten(1)[:, candidate_indices]
            )
            tree.tokens[:, children] = tokens
            tree.scores[:, children] = tree.scores[:, parents] * candidates.probs.flatten(1)[:, candidate_indices]
            if self.can_read_draft and tokens.max() == NO_TOKEN:
                depths = [min(limit, depth) for limit in depths]
                break
        sizes = self._get_sizes(depths)
        return Draft(tree, sizes, sizes, self._draft_probs)


class Chain(Choices):
    """The drafter's top token at each depth. Its length is the minimum of `max_nodes` and `max_depth`, where set."""

    name = "chain"
    DEFAULT_LENGTH = 4

    def __init__(self, max_nodes: NodeLimit | None = None, max_depth: DepthLimit | None = None) -> None:
        length = min((limit for limit in (max_nodes, max_depth) if limit is not None), default=self.DEFAULT_LENGTH)
        super().__init__([[0] * (depth + 1) for depth in range(min(length, MAX_DEPTH))])

    def fit_to_drafter(self, drafter: Drafter) -> None:
        self.choices = self.choices[: drafter.max_depth]
        self.max_nodes = len(self.choices)
        super().fit_to_drafter(drafter)
