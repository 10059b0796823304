"""Ops of the recall drafter."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tensors import NO_TOKEN, Path, Ranked, Sequences, Tree
from ..torch_ops.recall import (
    CONSTANT,
    ENTRY_TOP_K,
    MATCH_FRACTION,
    MATCH_GENERATED,
    MATCH_IS_LONGEST,
    MATCH_LENGTH,
    MAX_MATCH_LENGTH,
    SEEN,
    RecallOps,
    RecallState,
)
from .arrays import as_arrays, as_cached_arrays
from .logits import insert_ranked, mix_bits
from .target import jit_helper, jit_kernel


class Workspace(NamedTuple):
    """The arrays indexed by token are all zero between nodes."""

    context: Any  # [MAX_MATCH_LENGTH], newest first
    best_matches: Any  # [vocabulary]: the longest, latest match before a token, as length << 32 | position
    counts: Any  # [vocabulary]: the number of matches that the token followed
    candidate_indexes: Any  # [vocabulary]: 1 + the token's index in `candidates`
    next_tokens: Any  # [vocabulary]: the tokens with a nonzero count, unordered
    top_tokens: Any  # [ENTRY_TOP_K]
    top_matches: Any  # [ENTRY_TOP_K]
    candidates: Any  # [candidates]
    features: Any  # [candidates, features]
    probs: Any  # [candidates]


class NumbaRecallOps(RecallOps):
    def __init__(self) -> None:
        self._state: RecallState | None = None

    def _bind_state(self, state: RecallState) -> tuple[Any, Workspace]:
        if state is not self._state:
            vocabulary_size, max_candidates = state.seen.shape[1], ENTRY_TOP_K * (len(state.key_masks) + 1)
            sizes = MAX_MATCH_LENGTH, *[vocabulary_size] * 4, ENTRY_TOP_K, ENTRY_TOP_K, max_candidates
            features = np.zeros((max_candidates, state.weights.shape[1]), np.float32)
            workspace = Workspace._make(
                [*(np.zeros(size, np.int64) for size in sizes), features, features[:, 0].copy()]
            )
            self._state, self._bound_arrays = state, (as_arrays(state), workspace)
        return self._bound_arrays

    def update_tables(
        self, state: RecallState, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor, target_top_k: Ranked
    ) -> None:
        _update_tables(
            *self._bind_state(state),
            as_cached_arrays(sequences),
            as_cached_arrays(tree),
            slots.numpy(),
            nodes.numpy(),
            as_arrays(target_top_k),
        )

    def rank_candidates(
        self, state: RecallState, sequences: Sequences, tree: Tree, level: slice, rank_count: int
    ) -> Ranked:
        candidates = _rank_candidates(
            *self._bind_state(state),
            as_cached_arrays(sequences),
            as_cached_arrays(tree),
            level.start,
            level.stop,
            rank_count,
        )
        return Ranked(*map(torch.from_numpy, candidates))

    def update_weights(
        self, state: RecallState, sequences: Sequences, tree: Tree, path: Path, step_size: float
    ) -> None:
        _update_weights(
            *self._bind_state(state),
            as_cached_arrays(sequences),
            as_cached_arrays(tree),
            as_cached_arrays(path),
            step_size,
        )


@jit_helper
def _read_context(sequences: Any, tree: Any, slot: int, node: int, context: Any) -> None:
    position = sequences.lengths[slot] - 1 + min(node, 0)
    for offset in range(MAX_MATCH_LENGTH):
        if node > 0:
            context[offset], node = tree.tokens[slot, node], tree.parents[slot, node]
        else:
            context[offset] = sequences.tokens[slot, position] if position >= 0 else NO_TOKEN
            position -= 1


@jit_helper
def _hash_context(state: Any, source: int, context: Any) -> tuple[int, Any]:
    hashed = 0
    for offset in range(MAX_MATCH_LENGTH):
        if state.key_masks[source, offset]:
            hashed += mix_bits(context[offset] + (offset << 32) + 2) >> 8
    return hashed & (state.keys.shape[2] - 1), np.int32(hashed >> 24 | 1)


@jit_kernel
def _update_tables(
    state: Any, workspace: Any, sequences: Any, tree: Any, slots: Any, nodes: Any, target_top_k: Any
) -> None:
    source_count, new_count = len(state.key_masks), target_top_k.tokens.shape[1]
    written_buckets = np.empty((source_count, len(slots)), np.int64)
    tokens, probs = np.empty(new_count + ENTRY_TOP_K, np.int32), np.empty(new_count + ENTRY_TOP_K, np.float32)
    for row, slot in enumerate(slots):
        weight_set = state.weight_sets[slot]
        _read_context(sequences, tree, slot, np.int64(nodes[row]), workspace.context)
        for source in range(source_count):
            bucket, key = _hash_context(state, source, workspace.context)
            written_buckets[source, row], duplicate_count = weight_set * state.keys.shape[2] + bucket, 0
            for earlier_row in range(row):
                duplicate_count += written_buckets[source, earlier_row] == written_buckets[source, row]
            if duplicate_count:
                continue
            count = (
                state.counts[weight_set, source, bucket] if state.keys[weight_set, source, bucket] == key else 0
            ) + 1
            state.keys[weight_set, source, bucket], state.counts[weight_set, source, bucket] = key, count
            rate = max(np.float32(1 / count), state.min_update_rates[source])
            entry_tokens, entry_probs = (
                state.tokens[weight_set, source, bucket],
                state.probs[weight_set, source, bucket],
            )
            for index in range(new_count):
                tokens[index], probs[index] = target_top_k.tokens[row, index], target_top_k.probs[row, index] * rate
            for old_rank in range(ENTRY_TOP_K):
                tokens[new_count + old_rank], probs[new_count + old_rank], index = entry_tokens[old_rank], 0, 0
                while tokens[index] != entry_tokens[old_rank]:
                    index += 1
                probs[index] += entry_probs[old_rank] * (np.float32(1) - rate)
                entry_tokens[old_rank], entry_probs[old_rank] = NO_TOKEN, 0
            for index in range(new_count + ENTRY_TOP_K):
                if probs[index] > entry_probs[-1]:
                    insert_ranked(entry_tokens, entry_probs, tokens[index], probs[index])


@jit_helper
def _find_matches(workspace: Any, tokens: Any, length: int) -> tuple[int, int]:
    """Fill `best_matches`, `counts` and `next_tokens`. Return the counts of distinct next tokens and of matches."""
    distinct_count = match_count = 0
    last_token = workspace.context[0]
    for position in range(1, length):
        if tokens[np.uint64(position - 1)] == last_token:
            token, match_length = tokens[position], 1
            while (
                match_length < min(position, MAX_MATCH_LENGTH)
                and tokens[position - 1 - match_length] == workspace.context[match_length]
            ):
                match_length += 1
            if not workspace.counts[token]:
                workspace.next_tokens[distinct_count] = token
                distinct_count += 1
            workspace.best_matches[token] = max(workspace.best_matches[token], match_length << 32 | position)
            workspace.counts[token] += 1
            match_count += 1
    return distinct_count, match_count


@jit_helper
def _add_candidate(workspace: Any, token: int, count: int) -> int:
    """Add `token` to the candidates if it is absent, and return the new candidate count."""
    if workspace.candidate_indexes[token]:
        return count
    workspace.candidates[count], workspace.candidate_indexes[token] = token, count + 1
    for feature in range(workspace.features.shape[1]):
        workspace.features[count, feature] = 0
    return count + 1


@jit_helper
def _score_candidates(state: Any, workspace: Any, sequences: Any, tree: Any, slot: int, node: int) -> Any:
    """Fill `candidates`, `features` and `probs` for `node`, and return its candidate count."""
    weight_set, source_count, count = state.weight_sets[slot], len(state.key_masks), np.int64(0)
    _read_context(sequences, tree, slot, node, workspace.context)
    for source in range(source_count):
        bucket, key = _hash_context(state, source, workspace.context)
        for index in range(ENTRY_TOP_K if state.keys[weight_set, source, bucket] == key else 0):
            token = np.int64(state.tokens[weight_set, source, bucket, index])
            if token != NO_TOKEN:
                count = _add_candidate(workspace, token, count)
                workspace.features[workspace.candidate_indexes[token] - 1, source] = np.sqrt(
                    state.probs[weight_set, source, bucket, index]
                )

    distinct_count, match_count = _find_matches(
        workspace, sequences.tokens[slot], sequences.lengths[slot] * state.uses_matches[0]
    )
    for index in range(ENTRY_TOP_K):
        workspace.top_matches[index] = 0
    for token in workspace.next_tokens[:distinct_count]:
        if workspace.best_matches[token] > workspace.top_matches[-1]:
            insert_ranked(workspace.top_tokens, workspace.top_matches, token, workspace.best_matches[token])
    for index in range(min(distinct_count, ENTRY_TOP_K)):
        count = _add_candidate(workspace, workspace.top_tokens[index], count)

    max_score = np.float32(0)
    for index in range(count):
        token, features, score = workspace.candidates[index], workspace.features[index], np.float32(0)
        if workspace.counts[token]:
            features[source_count + MATCH_LENGTH] = np.log1p(workspace.best_matches[token] >> 32)
            if workspace.best_matches[token] >> 32 == workspace.top_matches[0] >> 32:
                features[source_count + MATCH_IS_LONGEST] = features[source_count + MATCH_LENGTH]
            features[source_count + MATCH_FRACTION] = workspace.counts[token] / match_count
            features[source_count + MATCH_GENERATED] = (
                workspace.best_matches[token] & 0xFFFFFFFF >= sequences.prompt_lengths[slot]
            )
        features[source_count + SEEN], features[source_count + CONSTANT] = state.seen[slot, token + 1], 1
        for feature in range(len(features)):
            score += features[feature] * state.weights[weight_set, feature]
        workspace.probs[index], max_score, workspace.candidate_indexes[token] = score, max(max_score, score), 0
    for token in workspace.next_tokens[:distinct_count]:
        workspace.best_matches[token] = workspace.counts[token] = 0
    total = np.exp(-max_score)
    for index in range(count):
        workspace.probs[index] = np.exp(workspace.probs[index] - max_score)
        total += workspace.probs[index]
    for index in range(count):
        workspace.probs[index] /= total
    return count


@jit_kernel
def _rank_candidates(
    state: Any, workspace: Any, sequences: Any, tree: Any, start: int, stop: int, rank_count: int
) -> tuple[Any, Any]:
    shape = len(tree.tokens), stop - start, rank_count
    tokens, probs = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for slot in range(len(tokens)):
        for node in range(start, stop):
            top_tokens, top_probs = tokens[slot, node - start], probs[slot, node - start]
            for rank in range(rank_count):
                top_tokens[rank], top_probs[rank] = NO_TOKEN, 0
            if tree.tokens[slot, node] != NO_TOKEN:
                for index in range(_score_candidates(state, workspace, sequences, tree, slot, node)):
                    if workspace.probs[index] > top_probs[-1]:
                        insert_ranked(
                            top_tokens, top_probs, np.int32(workspace.candidates[index]), workspace.probs[index]
                        )
    return tokens, probs


@jit_kernel
def _update_weights(state: Any, workspace: Any, sequences: Any, tree: Any, path: Any, step_size: float) -> None:
    gradients = np.zeros((len(path.counts), state.weights.shape[1]), np.float32)
    for slot in range(len(path.counts)):
        for step in range(path.counts[slot]):
            emitted_token = path.tokens[slot, step]
            if emitted_token != NO_TOKEN:
                for index in range(
                    _score_candidates(state, workspace, sequences, tree, slot, np.int64(path.nodes[slot, step]))
                ):
                    error = (workspace.candidates[index] == emitted_token) - workspace.probs[index]
                    for feature in range(gradients.shape[1]):
                        gradients[slot, feature] += error * workspace.features[index, feature]
    for slot in range(len(path.counts)):
        for feature in range(gradients.shape[1]):
            state.weights[state.weight_sets[slot], feature] += step_size * gradients[slot, feature]
        for token in path.tokens[slot]:
            state.seen[slot, token + 1] = True
