"""`tree=beam`: a beam search over the drafter's candidates, with each shared prefix scored once."""

from specpipe_kernels.tensors import ScoreThreshold, unpack_mask

from .base import MAX_NODES, DepthLimit, LevelLimit, NodeLimit
from .dynamic import Dynamic


class Beam(Dynamic):
    """`width` beams of `max_depth` tokens. `max_nodes` truncates them, least probable node first."""

    name, chain_override = "beam", "tree=chain or tree.width=1"

    def __init__(self, width: LevelLimit = 4, max_depth: DepthLimit = 4, max_nodes: NodeLimit | None = None) -> None:
        super().__init__(min(width * max_depth, MAX_NODES if max_nodes is None else max_nodes), max_depth, width)

    def _get_score_threshold(self) -> ScoreThreshold:
        return ScoreThreshold(1, max_score=0.0)

    def _prune_nodes(self, node_count: int) -> None:
        """Keep only the nodes of the deepest level and their ancestors."""
        tree = self._expanded_tree
        depths = tree.depths[:, :node_count]
        is_beam_end = (depths == depths.amax(1, keepdim=True)) & (tree.scores[:, :node_count] > 0)
        is_ancestor = unpack_mask(tree.mask[:, :node_count])[..., :node_count]
        tree.scores[:, :node_count] *= (is_ancestor & is_beam_end[..., None]).any(1)
