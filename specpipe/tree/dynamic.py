"""`tree=dynamic`: expand level by level, then keep the most probable nodes."""

from specpipe_kernels.tensors import Ranked, ScoreThreshold, Tree

from ..core.draft import Draft
from ..drafter import Drafter
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from .base import DepthLimit, LevelLimit, NodeLimit, Shape, TreeSpec


class Dynamic(TreeSpec):
    """`top_k` bounds both the children of a node and the nodes of a level."""

    name, chain_override = "dynamic", "tree=chain or tree.top_k=1"

    def __init__(self, max_nodes: NodeLimit = 16, max_depth: DepthLimit = 16, top_k: LevelLimit = 10) -> None:
        self.max_nodes, self.max_depth, self.top_k = max_nodes, max_depth, top_k

    def fit_to_drafter(self, drafter: Drafter) -> None:
        super().fit_to_drafter(drafter)
        self._width = min(self.top_k if drafter.max_ranks > 1 else 1, self.max_nodes)
        self.is_branching = self._width > 1

    @property
    def expanded_node_count(self) -> int:
        return 1 + self.max_depth * self._width

    @property
    def max_level_width(self) -> int:
        return max(self._width, 1)

    def attach_batch(self, batch: Batch, chain: LogitsChain) -> None:
        super().attach_batch(batch, chain)
        self._expanded_tree = Tree.empty(batch.slot_count, self.expanded_node_count, batch.device)
        self._tree = Tree.empty(batch.slot_count, 1 + self.max_nodes, batch.device)

    def plan_shape(self) -> Shape | None:
        """The shape ignores each slot's remaining tokens, so that it stays constant; nodes past them are unused."""
        self._shape = None
        if not self.can_read_draft:
            depth, node_count = self._plan_depth_and_node_count()
            sizes = tuple(1 + node_count if text else 0 for text in self.batch.texts)
            self._shape = Shape(depth, sizes, self._get_level_width())
        return self._shape

    def _plan_depth_and_node_count(self) -> tuple[int, int]:
        """Return the number of levels to expand, and the number of nodes to score below each root."""
        return self.max_depth, min(self.max_nodes, self.max_depth * self._width)

    def build_draft(self) -> Draft:
        batch, ops, tree, shape = self.batch, self.batch.backend.tree, self._expanded_tree, self._shape
        width, threshold = self._get_level_width(), self._get_score_threshold()
        max_depth = shape.depth if shape else min(self.max_depth, max(map(batch.get_max_draft_depth, batch.requests)))
        ops.init_roots(batch.sequences, tree)
        level = slice(0, 1)
        for depth in range(max_depth):
            if not shape and (level.start == level.stop or not self._should_expand(level, depth)):
                break
            candidates, _ = self.get_candidates(tree, level, min(width, self.drafter.max_ranks))
            self._observe_candidates(candidates)
            used_count = ops.expand_level(batch.sequences, tree, level, candidates, width, threshold)
            level = slice(level.stop, level.stop + (width if shape else int(used_count)))
        self._prune_nodes(level.stop)
        ops.select_top_nodes(tree, level.stop, self._tree)
        sizes = shape.sizes if shape else self._select_sizes(min(level.stop, 1 + self.max_nodes))
        return Draft(self._tree, sizes, sizes)

    def _get_level_width(self) -> int:
        return self._width

    def _get_score_threshold(self) -> ScoreThreshold:
        return ScoreThreshold(self.max_nodes)

    def _should_expand(self, level: slice, depth: int) -> bool:
        return True

    def _observe_candidates(self, candidates: Ranked) -> None:
        pass

    def _prune_nodes(self, node_count: int) -> None:
        """Among the first `node_count` expanded nodes, zero the scores of those that must not be selected."""

    def _select_sizes(self, max_size: int) -> tuple[int, ...]:
        """Return `Draft.sizes`. No slot has more than `max_size` nodes, including its root."""
        if self.max_nodes:
            return tuple((self._tree.scores > 0).sum(1).tolist())
        return tuple(max_size if text else 0 for text in self.batch.texts)
