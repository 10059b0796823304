"""Calibration ops: merge the candidates of several sources into one ranking.

A softmax over the candidates and a "no candidate" class, whose score is 0, gives each acceptance probability. A
candidate's score is linear in two features per source and a constant.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import NO_TOKEN, Path, Ranked, Tree, unpack_mask

MIN_PROB = 1e-3  # probabilities are clamped to at least this
LOG_PROB_RANGE = -math.log(MIN_PROB)

# Feature indexes within a source. Each feature is scaled to [0, 1].
SUPPORT = 0  # the source's log-probability of the candidate, relative to log(MIN_PROB)
COVERAGE = 1  # minus the log of the probability mass outside the source's candidates
FEATURES_PER_SOURCE = 2


class CalibrationState(NamedTuple):
    """Slots with the same index in `weight_sets` share one row of `weights`."""

    tokens: Tensor  # [slots, nodes, sources, k]: each source's candidates for the children of each node
    probs: Tensor  # [slots, nodes, sources, k] float32
    weights: Tensor  # [weight sets, FEATURES_PER_SOURCE * sources + 1] float32
    weight_sets: Tensor  # [slots]


class CalibrationOps:
    def rank_candidates(self, state: CalibrationState, level: slice, rank_count: int) -> Ranked:
        """Return the `rank_count` most probable candidates for each node of `level`."""
        candidates, _, acceptance_probs = _score_candidates(state, level)
        candidates, acceptance_probs = (
            torch.nn.functional.pad(part, (0, rank_count)) for part in (candidates, acceptance_probs)
        )
        acceptance_probs, order = (
            part[..., :rank_count] for part in acceptance_probs.sort(descending=True, stable=True)
        )
        return Ranked(torch.where(acceptance_probs > 0, candidates.gather(2, order), NO_TOKEN), acceptance_probs)

    def update_weights(
        self, state: CalibrationState, tree: Tree, node_count: int, path: Path, step_size: float
    ) -> None:
        """Take a gradient step on the log-likelihood of the tokens that follow the first `node_count` nodes."""
        state.weights.index_add_(
            0, state.weight_sets, self._compute_gradients(state, tree, node_count, path).sum(1), alpha=step_size
        )

    def _compute_gradients(self, state: CalibrationState, tree: Tree, node_count: int, path: Path) -> Tensor:
        """Return [slots, size, features]."""
        depths = tree.depths[:, :node_count].long()
        emitted = torch.nn.functional.pad(path.tokens, (1, 1), value=NO_TOKEN)
        node_tokens, next_tokens = (
            emitted.gather(1, (depths + shift).clamp(max=emitted.shape[1] - 1)) for shift in (0, 1)
        )
        matches_path = (tree.tokens[:, :node_count] != NO_TOKEN) & (
            (tree.tokens[:, :node_count] == node_tokens) | (depths == 0)
        )
        is_on_path = ~(unpack_mask(tree.mask[:, :node_count])[..., :node_count] & ~matches_path[:, None]).any(2) & (
            next_tokens != NO_TOKEN
        )
        candidates, features, acceptance_probs = _score_candidates(state, slice(0, node_count))
        errors = ((candidates == next_tokens[..., None]).float() - acceptance_probs) * is_on_path[..., None]
        return (errors[..., None] * features).sum(2)


def _score_candidates(state: CalibrationState, nodes: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Return the candidates [slots, nodes, sources * k] (NO_TOKEN for a duplicate), features and probabilities."""
    is_valid = (state.probs[:, nodes] > 0) & (state.tokens[:, nodes] != NO_TOKEN)
    tokens, probs = (
        torch.where(is_valid, state.tokens[:, nodes], NO_TOKEN),
        torch.where(is_valid, state.probs[:, nodes], 0),
    )
    flat_tokens = tokens.flatten(2)
    candidates = torch.where(
        (flat_tokens[..., None] == flat_tokens[..., None, :]).tril(-1).any(3), NO_TOKEN, flat_tokens
    )
    support = ((candidates[..., None, None] == tokens[:, :, None]) * probs[:, :, None]).amax(4)
    support = 1 + support.clamp(min=MIN_PROB).log() / LOG_PROB_RANGE
    coverage = -(1 - probs.sum(3)).clamp(min=MIN_PROB).log()[:, :, None] / LOG_PROB_RANGE
    features = torch.stack([support, coverage.expand_as(support)], 4).flatten(3)
    features = torch.nn.functional.pad(features, (0, 1), value=1)
    scores = (
        (features * state.weights[state.weight_sets, None, None]).sum(3).masked_fill(candidates == NO_TOKEN, -torch.inf)
    )
    return candidates, features, torch.nn.functional.pad(scores, (0, 1)).softmax(2)[..., :-1]
