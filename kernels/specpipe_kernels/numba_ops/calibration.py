"""Ops that merge the candidates of several sources into one calibrated ranking."""

from typing import Any

import numpy as np
import torch

from ..tensors import NO_TOKEN, Path, Ranked, Tree
from ..torch_ops.calibration import (
    COVERAGE,
    FEATURES_PER_SOURCE,
    LOG_PROB_RANGE,
    MIN_PROB,
    SUPPORT,
    CalibrationOps,
    CalibrationState,
)
from .arrays import as_cached_arrays
from .logits import insert_ranked
from .target import jit_helper, jit_kernel


class NumbaCalibrationOps(CalibrationOps):
    def rank_candidates(self, state: CalibrationState, level: slice, rank_count: int) -> Ranked:
        return Ranked(
            *map(torch.from_numpy, _rank_candidates(as_cached_arrays(state), level.start, level.stop, rank_count))
        )

    def update_weights(
        self, state: CalibrationState, tree: Tree, node_count: int, path: Path, step_size: float
    ) -> None:
        _update_weights(as_cached_arrays(state), as_cached_arrays(tree), node_count, as_cached_arrays(path), step_size)


@jit_kernel
def _allocate_workspace(state: Any) -> tuple[Any, Any, Any]:
    """Return buffers for the candidates, their features and their acceptance probabilities."""
    max_candidates = state.tokens.shape[2] * state.tokens.shape[3]
    return (
        np.empty(max_candidates, np.int32),
        np.empty((max_candidates, state.weights.shape[1]), np.float32),
        np.empty(max_candidates, np.float32),
    )


@jit_helper
def _score_candidates(state: Any, slot: int, node: int, workspace: Any) -> int:
    """Fill `workspace` for `node`, and return its candidate count."""
    candidates, features, acceptance_probs = workspace
    count = 0
    for source in range(state.tokens.shape[2]):
        column, remaining_prob = FEATURES_PER_SOURCE * source, 1.0
        for index in range(len(candidates)):
            features[index, column + SUPPORT] = 0
        for rank in range(state.tokens.shape[3]):
            token, prob = state.tokens[slot, node, source, rank], state.probs[slot, node, source, rank]
            if prob > 0 and token != NO_TOKEN:
                index = 0
                while index < count and candidates[index] != token:
                    index += 1
                candidates[index], count, remaining_prob = token, max(count, index + 1), remaining_prob - prob
                features[index, column + SUPPORT] = 1 + np.log(max(prob, MIN_PROB)) / LOG_PROB_RANGE
        coverage = -np.log(max(remaining_prob, MIN_PROB)) / LOG_PROB_RANGE
        for index in range(len(candidates)):
            features[index, column + COVERAGE], features[index, -1] = coverage, 1
    max_score = 0.0
    for index in range(count):
        acceptance_probs[index] = 0
        for feature in range(features.shape[1]):
            acceptance_probs[index] += features[index, feature] * state.weights[state.weight_sets[slot], feature]
        max_score = max(max_score, acceptance_probs[index])
    total = np.exp(-max_score)
    for index in range(count):
        acceptance_probs[index] = np.exp(acceptance_probs[index] - max_score)
        total += acceptance_probs[index]
    for index in range(count):
        acceptance_probs[index] /= total
    return count


@jit_kernel
def _rank_candidates(state: Any, start: int, stop: int, rank_count: int) -> tuple[Any, Any]:
    shape, workspace = (len(state.weight_sets), stop - start, rank_count), _allocate_workspace(state)
    tokens, probs = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for slot in range(len(tokens)):
        for node in range(start, stop):
            top_tokens, top_probs = tokens[slot, node - start], probs[slot, node - start]
            for rank in range(rank_count):
                top_tokens[rank], top_probs[rank] = NO_TOKEN, 0
            for index in range(_score_candidates(state, slot, node, workspace)):
                if workspace[2][index] > top_probs[-1]:
                    insert_ranked(top_tokens, top_probs, workspace[0][index], workspace[2][index])
    return tokens, probs


@jit_kernel
def _update_weights(state: Any, tree: Any, node_count: int, path: Any, step_size: float) -> None:
    workspace, gradients = _allocate_workspace(state), np.zeros(state.weights.shape, np.float32)
    for slot in range(len(path.counts)):
        node = np.int64(0)
        for emitted_token in path.tokens[slot]:
            if emitted_token == NO_TOKEN or node == node_count:
                break
            for index in range(_score_candidates(state, slot, node, workspace)):
                error = (workspace[0][index] == emitted_token) - workspace[2][index]
                for feature in range(gradients.shape[1]):
                    gradients[state.weight_sets[slot], feature] += error * workspace[1][index, feature]
            parent = node
            while node < node_count and (
                tree.parents[slot, node] != parent or tree.tokens[slot, node] != emitted_token
            ):
                node += 1
    for weight_set in range(len(gradients)):
        for feature in range(gradients.shape[1]):
            state.weights[weight_set, feature] += step_size * gradients[weight_set, feature]
