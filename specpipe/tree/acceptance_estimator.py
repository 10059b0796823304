"""Running estimates of the gains of draft nodes that have not been generated yet."""

import numpy as np

from specpipe_kernels.tensors import Ranked, Tree

GAIN_EMA_DECAY, CHILD_EMA_DECAY = 0.7, 0.85
INITIAL_ACCEPTANCE_PROB = 0.6
INITIAL_CHILD_PROBS = (INITIAL_ACCEPTANCE_PROB, 0.12, 0.05)


class AcceptanceEstimator:
    """Gains are in expected tokens per slot."""

    def __init__(self, max_nodes: int, max_depth: int) -> None:
        self.node_gains = INITIAL_ACCEPTANCE_PROB / np.arange(1, max_nodes + 1)  # of the n-th best node
        self.level_gains = INITIAL_ACCEPTANCE_PROB ** np.arange(1, max_depth + 1)  # of the scored nodes at each depth
        self.child_probs = list(INITIAL_CHILD_PROBS)  # of a node's best candidates

    def observe_candidates(self, candidates: Ranked) -> None:
        """Update `child_probs` from each slot's first node in a level, which is its most probable."""
        for probs in candidates.probs[:, 0].tolist():
            if probs[0]:
                pairs = zip(self.child_probs, [*probs, 0, 0], strict=False)
                self.child_probs = [CHILD_EMA_DECAY * mean + (1 - CHILD_EMA_DECAY) * prob for mean, prob in pairs]

    def observe_draft(self, tree: Tree, slots: list[int], depth: int, node_count: int) -> None:
        """Update the gains from a draft of `depth` levels. Deeper levels are extrapolated geometrically."""
        scores, depths = tree.scores.numpy()[slots], tree.depths.numpy()[slots]
        size = 1 + node_count
        gains = np.bincount(depths[:, :size].ravel(), scores[:, :size].ravel(), 1 + len(self.level_gains))
        ratio = min(gains[depth] / max(gains[depth - 1], 1e-9), 1.0)
        gains[depth:] = gains[depth] * ratio ** np.arange(len(gains) - depth)
        self.level_gains += (1 - GAIN_EMA_DECAY) * (gains[1:] / len(slots) - self.level_gains)
        self.node_gains += (1 - GAIN_EMA_DECAY) * (scores[:, 1:].mean(0) - self.node_gains)
