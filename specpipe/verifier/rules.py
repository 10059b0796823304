"""The rejection-sampling verifiers, and lossy typical acceptance.

For a greedy request the target's distribution is one-hot, and each of them reduces to token matching.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from .host import HostVerifier, Probs, Walk


def _compute_residual(weight: float, target_probs: Probs, draft_probs: Probs) -> tuple[float, Probs]:
    """Return the mass and the distribution of max(weight * target - draft, 0); `target_probs` if the mass is 0."""
    residual = weight * target_probs - draft_probs
    mass = float(residual.clip(min=0, out=residual).sum())
    return mass, residual / mass if mass > 0 else target_probs


def _compute_likelihood_ratio(walk: Walk, child: int, target_probs: Probs, draft_probs: Probs) -> float:
    return float(target_probs[walk.tokens[child]] / draft_probs[walk.tokens[child]])


class Rejection(HostVerifier):
    """Speculative sampling. In a tree, each child is tested against the residual left by its earlier siblings."""

    name, uses_draft_probs = "rejection", True

    def walk(self, walk: Walk) -> tuple[int, int]:
        node = 0
        while True:
            target_probs = walk.target_probs(node)
            for child in walk.children(node):
                draft_probs = walk.draft_probs(child)
                if walk.flip(_compute_likelihood_ratio(walk, child, target_probs, draft_probs)):
                    node = child
                    break
                target_probs = _compute_residual(1, target_probs, draft_probs)[1]
            else:
                return node, walk.draw(target_probs)


class Block(HostVerifier):
    """Block verification (arXiv 2403.10444): verifies a chain jointly, so a later token can offset an earlier one."""

    name, uses_draft_probs, takes_trees = "block", True, False

    def walk(self, walk: Walk) -> tuple[int, int]:
        chain, weights = [0], [1.0]
        while weights[-1] > 0 and (children := walk.children(chain[-1])):
            ratio = _compute_likelihood_ratio(
                walk, children[0], walk.target_probs(chain[-1]), walk.draft_probs(children[0])
            )
            chain.append(children[0])
            weights.append(min(1.0, weights[-1] * ratio))
        # The longest accepted prefix is used, so the acceptance tests run from the deepest node up.
        if walk.flip(weights[-1]):
            return chain[-1], walk.draw(walk.target_probs(chain[-1]))
        for depth in reversed(range(len(chain) - 1)):
            weight, node = weights[depth], chain[depth]
            mass, residual = _compute_residual(weight, walk.target_probs(node), walk.draft_probs(chain[depth + 1]))
            if weight == 1 or walk.flip(mass / (mass + 1 - weight)):
                break
        return node, walk.draw(residual)


class Traversal(HostVerifier):
    """Traversal verification (arXiv 2505.12398): depth first, with children verified before their parent."""

    name, uses_draft_probs = "traversal", True

    def walk(self, walk: Walk) -> tuple[int, int]:
        def verify_subtree(node: int, weight: float) -> tuple[int, int] | None:
            target_probs = walk.target_probs(node)
            for child in walk.children(node):
                draft_probs = walk.draft_probs(child)
                child_weight = min(1.0, weight * _compute_likelihood_ratio(walk, child, target_probs, draft_probs))
                if child_weight > 0 and (accepted := verify_subtree(child, child_weight)):
                    return accepted
                mass, target_probs = _compute_residual(weight, target_probs, draft_probs)
                if weight < 1 and not (weight := mass / (mass + 1 - weight)):
                    return None
            return (node, walk.draw(target_probs)) if walk.flip(weight) else None

        accepted = verify_subtree(0, 1.0)
        assert accepted is not None  # the root's weight stays 1
        return accepted


class Typical(HostVerifier):
    """Medusa's typical acceptance: accepts any token above an entropy-dependent threshold, then emits the argmax."""

    name, lossy = "typical", True

    def __init__(
        self, epsilon: Annotated[float, Field(ge=0, lt=1)] = 0.09, alpha: Annotated[float, Field(ge=0, le=1e6)] = 0.3
    ) -> None:
        self.epsilon, self.alpha = epsilon, alpha

    def walk(self, walk: Walk) -> tuple[int, int]:
        level = {0: 0.0}  # the deepest accepted nodes, with the log-probability of their paths
        while next_level := {
            child: total + logprob
            for node, total in level.items()
            for child, logprob in self._find_accepted_children(walk, node)
        }:
            level = next_level
        last_node = max(level, key=level.__getitem__)
        probs = walk.target_probs(last_node)
        return last_node, int(probs.argmax()) if probs.any() else walk.draw(probs)

    def _find_accepted_children(self, walk: Walk, node: int) -> list[tuple[int, float]]:
        if not walk.children(node):
            return []
        probs = walk.target_probs(node)
        nonzero_probs = probs[probs > 0]
        threshold = min(self.epsilon, self.alpha * np.exp((nonzero_probs * np.log(nonzero_probs)).sum()))
        child_probs = {child: probs[walk.tokens[child]] for child in walk.children(node)}
        return [
            (child, float(np.log(probability))) for child, probability in child_probs.items() if probability > threshold
        ]
