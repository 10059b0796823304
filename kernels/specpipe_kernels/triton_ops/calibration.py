"""Calibration ops: merge the candidates of several sources into one ranking. One program handles one node."""

import triton
import triton.language as tl
from torch import Tensor

from ..tensors import Path, Ranked, Tree
from ..torch_ops import calibration as reference
from ..torch_ops.calibration import CalibrationState
from .common import (
    NO_TOKEN,
    compute_acceptance_probs,
    compute_likelihood_gradient,
    get_block_size,
    mask_duplicates,
    store_ranked,
)
from .launch import Kernel, begin_kernel

MIN_PROB, LOG_PROB_RANGE = tl.constexpr(reference.MIN_PROB), tl.constexpr(reference.LOG_PROB_RANGE)
SUPPORT, COVERAGE = tl.constexpr(reference.SUPPORT), tl.constexpr(reference.COVERAGE)
FEATURES_PER_SOURCE = tl.constexpr(reference.FEATURES_PER_SOURCE)


def _get_shape_constants(state: CalibrationState) -> dict[str, int]:
    _, nodes, sources, k = state.tokens.shape
    blocks = {
        "BLOCK": get_block_size(sources * k),
        "BLOCK_FEATURES": get_block_size(state.weights.shape[1]),
        "num_warps": 1,
    }
    return {"NODES": nodes, "SOURCES": sources, "K": k} | blocks


class TritonCalibrationOps(reference.CalibrationOps):
    def rank_candidates(self, state: CalibrationState, level: slice, rank_count: int) -> Ranked:
        grid = len(state.weight_sets), level.stop - level.start
        ranked = Ranked.allocate_uninitialized(*grid, rank_count, device=state.weight_sets.device)
        calibration_rank_kernel[grid](
            state,
            ranked,
            level.start,
            rank_count,
            BLOCK_RANKS=get_block_size(rank_count, 16),
            **_get_shape_constants(state),
        )
        return ranked

    def _compute_gradients(self, state: CalibrationState, tree: Tree, node_count: int, path: Path) -> Tensor:
        gradients = state.weights.new_empty(len(state.weight_sets), node_count, state.weights.shape[1])
        sizes = tree.tokens.shape[1], path.tokens.shape[1]
        calibration_gradient_kernel[len(state.weight_sets), node_count](
            state, tree, path, gradients, *sizes, **_get_shape_constants(state)
        )
        return gradients


@triton.jit
def _score_candidates(
    state: CalibrationState,
    slot: tl.tensor,
    node: tl.tensor,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the node's candidates, their features and their acceptance probabilities."""
    FEATURES: tl.constexpr = FEATURES_PER_SOURCE * SOURCES + 1
    index, column = tl.arange(0, BLOCK), tl.arange(0, BLOCK_FEATURES)
    element = (slot * NODES + node) * SOURCES * K + index
    tokens = tl.load(state.tokens + element, index < SOURCES * K, NO_TOKEN)
    probs = tl.load(state.probs + element, tokens != NO_TOKEN, 0.0)
    tokens, probs = tl.where(probs > 0, tokens, NO_TOKEN), tl.where(probs > 0, probs, 0.0)
    candidates, features = mask_duplicates(tokens), tl.full((BLOCK, BLOCK_FEATURES), 1, tl.float32)
    for source in tl.static_range(SOURCES):
        source_probs, feature_index = (
            tl.where(index // K == source, probs, 0.0),
            column[None, :] - FEATURES_PER_SOURCE * source,
        )
        support = tl.max(tl.where(candidates[:, None] == tokens[None, :], source_probs[None, :], 0.0), 1)
        features = tl.where(
            feature_index == SUPPORT, 1 + tl.log(tl.maximum(support, MIN_PROB))[:, None] / LOG_PROB_RANGE, features
        )
        features = tl.where(
            feature_index == COVERAGE,
            -tl.log(tl.maximum(1 - tl.sum(source_probs, 0), MIN_PROB)) / LOG_PROB_RANGE,
            features,
        )
    weights = tl.load(state.weights + tl.load(state.weight_sets + slot) * FEATURES + column, column < FEATURES, 0.0)
    return candidates, features, compute_acceptance_probs(candidates, features, weights)


@Kernel
def calibration_rank_kernel(
    state: CalibrationState,
    ranked: Ranked,
    start: tl.int32,
    rank_count: tl.int32,
    BLOCK_RANKS: tl.constexpr,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    begin_kernel()
    slot, output_offset = tl.program_id(0), (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * rank_count
    candidates, _, acceptance_probs = _score_candidates(
        state, slot, start + tl.program_id(1), NODES, SOURCES, K, BLOCK, BLOCK_FEATURES
    )
    store_ranked(
        ranked.tokens + output_offset,
        ranked.probs + output_offset,
        candidates,
        acceptance_probs,
        rank_count,
        BLOCK_RANKS,
    )


@Kernel
def calibration_gradient_kernel(
    state: CalibrationState,
    tree: Tree,
    path: Path,
    gradients: tl.tensor,
    tree_node_count: tl.int32,
    step_count: tl.int32,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    begin_kernel()
    FEATURES: tl.constexpr = FEATURES_PER_SOURCE * SOURCES + 1
    slot, node, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_FEATURES)
    root, emitted = slot * tree_node_count, path.tokens + slot * step_count
    depth, ancestor = tl.load(tree.depths + root + node), node
    token = tl.load(emitted + depth, (depth < step_count) & (tl.load(tree.tokens + root + node) != NO_TOKEN), NO_TOKEN)
    while (depth > 0) & (token != NO_TOKEN):
        depth -= 1
        token = tl.where(tl.load(tree.tokens + root + ancestor) == tl.load(emitted + depth), token, NO_TOKEN)
        ancestor = tl.load(tree.parents + root + ancestor)
    gradient = tl.zeros((BLOCK_FEATURES,), tl.float32)
    if token != NO_TOKEN:
        candidates, features, acceptance_probs = _score_candidates(
            state, slot, node, NODES, SOURCES, K, BLOCK, BLOCK_FEATURES
        )
        gradient = compute_likelihood_gradient(candidates, features, acceptance_probs, token)
    tl.store(gradients + (slot * tl.num_programs(1) + node) * FEATURES + column, gradient, column < FEATURES)
