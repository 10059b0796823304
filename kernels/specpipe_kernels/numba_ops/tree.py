"""Ops that expand a draft tree, prune it and find its accepted path."""

from typing import Any, SupportsInt

import numpy as np
import torch
from torch import Tensor

from ..tensors import NO_TOKEN, History, Path, Ranked, Rows, ScoreThreshold, Sequences, Tree
from ..torch_ops.tree import TreeOps
from .arrays import as_arrays, as_cached_arrays
from .logits import insert_ranked
from .target import jit_helper, jit_kernel


class NumbaTreeOps(TreeOps):
    def init_roots(self, sequences: Sequences, tree: Tree) -> None:
        _init_roots(as_cached_arrays(sequences), as_cached_arrays(tree))

    def expand_level(
        self, sequences: Sequences, tree: Tree, level: slice, candidates: Ranked, width: int, threshold: ScoreThreshold
    ) -> SupportsInt:
        return _expand_level(
            as_cached_arrays(sequences),
            as_cached_arrays(tree),
            level.start,
            level.stop,
            as_arrays(candidates),
            width,
            *threshold,
        )

    def select_top_nodes(self, expanded: Tree, size: int, draft: Tree) -> None:
        _select_top_nodes(as_cached_arrays(expanded), size, as_cached_arrays(draft))

    def build_rows(self, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor) -> Rows:
        fields = _build_rows(sequences.lengths.numpy(), as_cached_arrays(tree), slots.numpy(), nodes.numpy())
        tokens, positions, mask = map(torch.from_numpy, fields)
        return Rows(tokens, positions, slots, mask)

    def build_history(self, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor, width: int) -> History:
        history = _build_history(
            as_cached_arrays(sequences), as_cached_arrays(tree), slots.numpy(), nodes.numpy(), width
        )
        return History(*map(torch.from_numpy, history))

    def find_accepted_path(
        self, draft: Tree, starts: Tensor, sizes: Tensor, sampled_tokens: Tensor, path: Path
    ) -> None:
        _find_accepted_path(
            as_cached_arrays(draft), starts.numpy(), sizes.numpy(), sampled_tokens.numpy(), as_cached_arrays(path)
        )

    def commit_hidden_states(
        self, sequences: Sequences, starts: Tensor, path: Path, hidden_states: Tensor, ring_buffers: Tensor
    ) -> None:
        _commit_hidden_states(
            as_cached_arrays(sequences),
            starts.numpy(),
            as_cached_arrays(path),
            hidden_states.numpy(),
            ring_buffers.numpy(),
        )

    def append_path(self, sequences: Sequences, path: Path) -> None:
        _append_path(as_cached_arrays(sequences), as_cached_arrays(path))


@jit_kernel
def _init_roots(sequences: Any, tree: Any) -> None:
    for slot, length in enumerate(sequences.lengths):
        tree.tokens[slot, 0] = sequences.tokens[slot, length - 1] if length else NO_TOKEN
        tree.scores[slot, 0] = length > 0


@jit_helper
def _set_node(tree: Any, slot: int, node: int, token: int, parent: int, score: float) -> None:
    tree.tokens[slot, node], tree.parents[slot, node], tree.scores[slot, node] = token, parent, score
    tree.depths[slot, node] = tree.depths[slot, parent] + 1 if parent >= 0 else 0
    for word in range(tree.mask.shape[2]):
        tree.mask[slot, node, word] = tree.mask[slot, parent, word] if parent >= 0 else 0
    tree.mask[slot, node, node // 32] |= 1 << node % 32


@jit_helper
def _select_top_scores(scores: Any, indexes: Any, top_scores: Any) -> None:
    """Fill `top_scores` with the largest `scores`, padded with 0, and `indexes` with their indexes."""
    for rank in range(len(top_scores)):
        top_scores[rank] = 0
    for index in range(len(scores)):
        if scores[index] > top_scores[-1]:
            insert_ranked(indexes, top_scores, index, scores[index])


@jit_kernel
def _expand_level(
    sequences: Any,
    tree: Any,
    start: int,
    stop: int,
    candidates: Any,
    width: int,
    threshold_rank: int,
    min_score: float,
    max_score: float,
) -> int:
    indexes, top_scores = (
        np.empty(max(width, threshold_rank), np.int32),
        np.empty(max(width, threshold_rank), np.float32),
    )
    k, max_width = candidates.tokens.shape[2], 0
    scores = np.empty((stop - start) * k, np.float32)
    for slot in range(len(tree.tokens)):
        _select_top_scores(tree.scores[slot, 1:stop], indexes[:threshold_rank], top_scores[:threshold_rank])
        threshold = max(min(top_scores[threshold_rank - 1], np.float32(max_score)), np.float32(min_score))
        for candidate in range(len(scores)):
            parent = start + candidate // k
            score = tree.scores[slot, parent] * min(
                candidates.probs[slot, candidate // k, candidate % k], np.float32(1)
            )
            is_within_limit = tree.depths[slot, parent] + 1 < sequences.limits[slot] - sequences.lengths[slot]
            scores[candidate] = score if is_within_limit and score > threshold else 0
        _select_top_scores(scores, indexes[:width], top_scores[:width])
        for rank in range(width):
            token, parent = NO_TOKEN, -1
            if top_scores[rank] > 0:
                token, parent = (
                    candidates.tokens[slot, indexes[rank] // k, indexes[rank] % k],
                    start + indexes[rank] // k,
                )
                max_width = max(max_width, rank + 1)
            _set_node(tree, slot, stop + rank, token, parent, top_scores[rank])
    return max_width


@jit_kernel
def _select_top_nodes(expanded: Any, size: int, draft: Any) -> None:
    node_count = draft.tokens.shape[1]
    indexes, top_scores, new_indexes = (
        np.empty(node_count, np.int32),
        np.empty(node_count, np.float32),
        np.empty(size, np.int64),
    )
    for slot in range(len(draft.tokens)):
        _select_top_scores(expanded.scores[slot, :size], indexes, top_scores)
        for node in range(node_count):
            token, parent = NO_TOKEN, -1
            if top_scores[node] > 0:
                token, new_indexes[indexes[node]] = expanded.tokens[slot, indexes[node]], node
                parent = new_indexes[expanded.parents[slot, indexes[node]]] if node else -1
            _set_node(draft, slot, node, token, parent, top_scores[node])


@jit_kernel
def _build_rows(lengths: Any, tree: Any, slots: Any, nodes: Any) -> tuple[Any, Any, Any]:
    tokens, positions = np.empty(len(slots), np.int32), np.empty(len(slots), np.int32)
    mask = np.empty((len(slots), tree.mask.shape[2]), np.int32)
    for row, slot in enumerate(slots):
        tokens[row], positions[row] = tree.tokens[slot, nodes[row]], tree.depths[slot, nodes[row]] + lengths[slot] - 1
        for word in range(mask.shape[1]):
            mask[row, word] = tree.mask[slot, nodes[row], word]
        mask[row, 0] &= ~1
    return tokens, positions, mask


@jit_kernel
def _build_history(sequences: Any, tree: Any, slots: Any, nodes: Any, width: int) -> tuple[Any, Any]:
    tokens, lengths = np.empty((len(slots), width), np.int32), np.empty(len(slots), np.int32)
    for row, slot in enumerate(slots):
        node, length = nodes[row], sequences.lengths[slot]
        lengths[row] = min(length + tree.depths[slot, node], width)
        for position in range(width):
            tokens[row, position] = sequences.tokens[slot, position] if position < length else NO_TOKEN
        while node > 0:
            if length + tree.depths[slot, node] <= width:
                tokens[row, length - 1 + tree.depths[slot, node]] = tree.tokens[slot, node]
            node = tree.parents[slot, node]
    return tokens, lengths


@jit_kernel
def _find_accepted_path(draft: Any, starts: Any, sizes: Any, sampled_tokens: Any, path: Any) -> None:
    is_accepted = np.empty(draft.tokens.shape[1], np.bool_)
    for slot in range(len(sizes)):
        is_accepted[0], last = True, 0
        for node in range(1, sizes[slot]):
            token, parent = draft.tokens[slot, node], draft.parents[slot, node]
            is_accepted[node] = (
                token != NO_TOKEN and is_accepted[parent] and token == sampled_tokens[starts[slot] + parent]
            )
            if is_accepted[node] and draft.depths[slot, node] > draft.depths[slot, last]:
                last = node
        path.counts[slot] = draft.depths[slot, last] + 1 if sizes[slot] else 0
        for step in range(path.nodes.shape[1] - 1, -1, -1):
            path.nodes[slot, step], path.tokens[slot, step] = 0, NO_TOKEN
            if step < path.counts[slot]:
                path.nodes[slot, step], path.tokens[slot, step] = last, sampled_tokens[starts[slot] + last]
                last = draft.parents[slot, last]


@jit_kernel
def _commit_hidden_states(sequences: Any, starts: Any, path: Any, hidden_states: Any, ring_buffers: Any) -> None:
    for layer in range(len(hidden_states)):
        for slot in range(len(path.counts)):
            for step in range(path.counts[slot]):
                row = hidden_states[layer, starts[slot] + path.nodes[slot, step]]
                destination = ring_buffers[layer, slot, (sequences.lengths[slot] - 1 + step) % ring_buffers.shape[2]]
                for i in range(len(row)):
                    destination[i] = row[i]


@jit_kernel
def _append_path(sequences: Any, path: Any) -> None:
    for slot in range(len(path.counts)):
        for step in range(path.tokens.shape[1]):
            sequences.tokens[slot, sequences.lengths[slot] + step] = path.tokens[slot, step]
        sequences.lengths[slot] += path.counts[slot]
