"""Ops that expand a draft tree, prune it and find the accepted path. None of them synchronizes with the device."""

from typing import SupportsInt

import torch
from torch import Tensor

from ..tensors import NO_TOKEN, History, Path, Ranked, Rows, ScoreThreshold, Sequences, Tree, pack_mask, unpack_mask


class TreeOps:
    def init_roots(self, sequences: Sequences, tree: Tree) -> None:
        """Set the root of each active slot to its last committed token."""
        is_active = sequences.lengths > 0
        last_tokens = sequences.tokens.gather(1, (sequences.lengths.long() - 1).clamp(min=0)[:, None])[:, 0]
        tree.tokens[:, 0], tree.scores[:, 0] = torch.where(is_active, last_tokens, NO_TOKEN), is_active

    def expand_level(
        self, sequences: Sequences, tree: Tree, level: slice, candidates: Ranked, width: int, threshold: ScoreThreshold
    ) -> SupportsInt:
        """Append the `width` most probable candidates of `level`, and return the maximum count that a slot used.

        A candidate is dropped if its score does not exceed `threshold`, or if it is so deep that the request would end
        before the token after it.
        """
        existing_scores = torch.nn.functional.pad(tree.scores[:, 1 : level.stop], (0, threshold.rank))
        min_scores = (
            existing_scores.topk(threshold.rank)
            .values[:, -1:]
            .clamp(max=threshold.max_score)
            .clamp(min=threshold.min_score)
        )
        fits = tree.depths[:, level] + 1 < (sequences.limits - sequences.lengths)[:, None]
        scores = (tree.scores[:, level, None] * candidates.probs.clamp(max=1) * fits[..., None]).flatten(1)
        scores, order = _select_top_scores(torch.where(scores > min_scores, scores, 0), width)
        is_used, parents = scores > 0, level.start + order // candidates.probs.shape[2]
        new_nodes = slice(level.stop, level.stop + width)
        tree.tokens[:, new_nodes] = torch.where(is_used, candidates.tokens.flatten(1).gather(1, order), NO_TOKEN)
        tree.parents[:, new_nodes] = torch.where(is_used, parents, -1)
        tree.depths[:, new_nodes] = torch.where(is_used, tree.depths.gather(1, parents) + 1, 0)
        tree.scores[:, new_nodes] = scores
        parent_masks = tree.mask.take_along_dim(parents[..., None], 1) * is_used[..., None]
        tree.mask[:, new_nodes] = parent_masks | pack_mask(
            torch.eye(tree.tokens.shape[1], device=is_used.device)[new_nodes].bool()
        )
        return is_used.sum(1).max()

    def select_top_nodes(self, expanded: Tree, size: int, draft: Tree) -> None:
        """Fill `draft` with the top nodes among the first `size`, by descending score, so that any prefix is a tree."""
        node_count = draft.tokens.shape[1]
        scores, order = _select_top_scores(expanded.scores[:, :size], node_count)
        is_used = scores > 0
        is_ancestor = unpack_mask(expanded.mask.take_along_dim(order[..., None], 1)).take_along_dim(order[:, None], 2)
        identity = torch.eye(node_count, dtype=torch.bool, device=is_used.device)
        is_ancestor &= is_used[:, :, None] & is_used[:, None] & ~identity
        draft.tokens.copy_(torch.where(is_used, expanded.tokens.gather(1, order), NO_TOKEN))
        draft.parents.copy_(torch.where(is_ancestor, torch.arange(node_count, device=is_used.device), -1).amax(2))
        draft.depths.copy_(is_ancestor.sum(2))
        draft.scores.copy_(scores)
        draft.mask.copy_(pack_mask(is_ancestor | identity))

    def build_rows(self, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor) -> Rows:
        """Return the forward-pass rows of `nodes`. A node's scratch row is its index.

        The root is a committed token, not a draft, so it runs as a prompt row and is never copied.
        """
        positions, mask = tree.depths[slots, nodes] + sequences.lengths[slots] - 1, tree.mask[slots, nodes]
        mask[:, 0] &= ~1
        return Rows(tree.tokens[slots, nodes], positions, slots, mask)

    def build_history(self, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor, width: int) -> History:
        """Return the committed tokens, then each node's ancestors and itself. `width` must cover the deepest node."""
        lengths, indexes = sequences.lengths[slots, None], torch.arange(width + 1, device=slots.device)
        tokens = torch.where(indexes < lengths, sequences.tokens[slots, : width + 1], NO_TOKEN)
        is_ancestor = unpack_mask(tree.mask[slots, nodes])[:, : tree.tokens.shape[1]] & (tree.depths[slots] > 0)
        indexes = torch.where(is_ancestor, lengths - 1 + tree.depths[slots], width).clamp(max=width)
        tokens.scatter_(1, indexes.long(), tree.tokens[slots])
        return History(tokens[:, :width], (lengths[:, 0] + tree.depths[slots, nodes]).clamp(max=width))

    def find_accepted_path(
        self, draft: Tree, starts: Tensor, sizes: Tensor, sampled_tokens: Tensor, path: Path
    ) -> None:
        """Descend while a child equals its parent's sampled token, and also emit the last node's sampled token.

        A node's sampled token is sampled_tokens[starts[slot] + node]. Only a slot's first `sizes` nodes can be
        accepted. Among equal siblings, the first deepest path is chosen.
        """
        nodes = torch.arange(draft.tokens.shape[1], device=sampled_tokens.device)
        sampled_tokens = sampled_tokens[(starts[:, None] + nodes).clamp(max=len(sampled_tokens) - 1)]
        is_match = (draft.tokens == sampled_tokens.gather(1, draft.parents.long().clamp(min=0))) & (
            draft.tokens != NO_TOKEN
        )
        is_match = (is_match | (nodes == 0)) & (nodes < sizes[:, None])
        is_ancestor = unpack_mask(draft.mask)[..., : len(nodes)]
        depth, last = torch.where((is_ancestor & ~is_match[:, None]).any(2), -1, draft.depths).max(1)
        steps = torch.arange(path.nodes.shape[1], device=sampled_tokens.device)
        on_path = is_ancestor.take_along_dim(last[:, None, None], 1) & (draft.depths[:, None] == steps[:, None])
        is_accepted = steps <= depth[:, None]
        path.nodes.copy_((on_path * nodes).amax(2) * is_accepted)
        path.tokens.copy_(torch.where(is_accepted, sampled_tokens.gather(1, path.nodes.long()), NO_TOKEN))
        path.counts.copy_(depth + 1)

    def commit_hidden_states(
        self, sequences: Sequences, starts: Tensor, path: Path, hidden_states: Tensor, ring_buffers: Tensor
    ) -> None:
        """Copy the path's `hidden_states`, [layers, rows, width], to ring_buffers[:, slot, position % ring size].

        Call it before `append_path`.
        """
        steps, slots = (torch.arange(size, device=hidden_states.device) for size in (path.nodes.shape[1], len(starts)))
        indexes = slice(None), slots[:, None], (sequences.lengths[:, None] - 1 + steps) % ring_buffers.shape[2]
        path_states = hidden_states[:, (starts[:, None] + path.nodes).clamp(max=hidden_states.shape[1] - 1)]
        ring_buffers[indexes] = torch.where(
            (steps < path.counts[:, None])[..., None], path_states, ring_buffers[indexes]
        )

    def append_path(self, sequences: Sequences, path: Path) -> None:
        """Append the path's tokens. Each slot needs spare capacity for a path of full length."""
        steps = torch.arange(path.tokens.shape[1], device=path.tokens.device)
        sequences.tokens.scatter_(1, sequences.lengths[:, None] + steps, path.tokens)
        sequences.lengths.add_(path.counts)


def _select_top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each slot's `count` highest scores, padded with 0, and their indexes. Ties go to the lower index."""
    sorted_scores, order = torch.nn.functional.pad(scores, (0, count)).sort(descending=True, stable=True)
    return sorted_scores[:, :count], order[:, :count].clamp(max=scores.shape[1] - 1)
