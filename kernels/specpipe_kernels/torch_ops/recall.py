"""Ops of the recall drafter. None of them synchronizes with the device.

Each *source* is a hash table from a few of the last tokens to a running average of the target's top-k tokens there. A
node's *candidates* are those of every source, and the tokens that followed the longest earlier matches of its context.
A softmax over linear scores of their *features*, and a score of 0 for "no candidate", gives their probabilities.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import allocate_lazy_zeros
from ..tensors import NO_TOKEN, Path, Ranked, Sequences, Tree
from .logits import mix_bits

ENTRY_TOP_K = 8  # tokens per table entry, and candidates from matches
MAX_MATCH_LENGTH = 32

# Feature indexes, after one square-root probability per source:
MATCH_LENGTH = 0  # log(1 + the longest match that the candidate followed)
MATCH_FRACTION = 1  # the candidate's fraction of the tokens that followed the last token
MATCH_GENERATED = 2  # whether that longest match is in generated text, not in the prompt
MATCH_IS_LONGEST = 3  # MATCH_LENGTH again, if no candidate has a longer match
SEEN = 4  # whether the candidate occurs anywhere in the request
CONSTANT = 5
EXTRA_FEATURE_COUNT = 6


class RecallState(NamedTuple):
    """Slots with the same index in `weight_sets` share hash tables and weights."""

    keys: Tensor  # [weight sets, sources, buckets]; 0 if empty
    counts: Tensor  # [weight sets, sources, buckets]: the update count of an entry
    tokens: Tensor  # [weight sets, sources, buckets, ENTRY_TOP_K]
    probs: Tensor  # [weight sets, sources, buckets, ENTRY_TOP_K] float32
    weights: Tensor  # [weight sets, sources + EXTRA_FEATURE_COUNT] float32
    weight_sets: Tensor  # [slots]
    seen: Tensor  # [slots, 1 + vocabulary] bool, at token + 1
    key_masks: Tensor  # [sources, MAX_MATCH_LENGTH] bool: the context tokens in a source's key, newest first
    min_update_rates: Tensor  # [sources] float32: the minimum weight of a new observation
    uses_matches: Tensor  # [1] bool

    @staticmethod
    def empty(
        weight_sets: Tensor,
        bucket_count: int,
        vocabulary_size: int,
        key_masks: Tensor,
        min_update_rates: Tensor,
        weights: Tensor,
    ) -> "RecallState":
        """`bucket_count` is a power of two. An entry's fields are adjacent, so a lookup costs one cache miss."""
        entries = allocate_lazy_zeros(
            (len(weights), len(key_masks), bucket_count, 2 + 2 * ENTRY_TOP_K),
            torch.int32,
            weight_sets.device,
            random_access=True,
        )
        fields = (
            entries[..., 0],
            entries[..., 1],
            entries[..., 2:-ENTRY_TOP_K],
            entries[..., -ENTRY_TOP_K:].view(torch.float32),
        )
        seen = torch.zeros(len(weight_sets), 1 + vocabulary_size, dtype=torch.bool, device=weight_sets.device)
        return RecallState(
            *fields, weights, weight_sets, seen, key_masks, min_update_rates, torch.ones_like(seen[0, :1])
        )


class RecallOps:
    def update_tables(
        self, state: RecallState, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor, target_top_k: Ranked
    ) -> None:
        """Average `target_top_k`, the target's top-k tokens at `nodes`, into every source's table.

        Node -n is the committed token n positions before the root. If rows collide in a bucket, the first is used.
        """
        weight_sets, sources, buckets, keys = _find_entries(
            state, slots, _build_contexts(sequences, tree, slots, nodes)
        )
        entry = weight_sets, sources, buckets
        counts = torch.where(state.keys[entry] == keys, state.counts[entry], 0) + 1
        rate = torch.maximum(1 / counts, state.min_update_rates)[..., None]
        tokens = torch.cat([target_top_k.tokens[:, None].expand(-1, len(sources), -1), state.tokens[entry]], 2)
        probs = torch.cat([target_top_k.probs[:, None] * rate, state.probs[entry] * (1 - rate)], 2)
        is_same_token = tokens[..., None] == tokens[..., None, :]
        probs = (is_same_token * probs[..., None, :]).sum(3) * ~is_same_token.tril(-1).any(3)
        probs, order = (part[..., :ENTRY_TOP_K] for part in probs.sort(descending=True, stable=True))
        tokens = torch.where(probs > 0, tokens.gather(2, order), NO_TOKEN)
        entry_indexes = weight_sets * state.keys.shape[2] + buckets
        first_rows = (entry_indexes[:, None] == entry_indexes).byte().argmax(1), sources
        for field, values in zip(state[:4], (keys, counts, tokens, probs), strict=True):
            field[entry] = values[first_rows]

    def rank_candidates(
        self, state: RecallState, sequences: Sequences, tree: Tree, level: slice, rank_count: int
    ) -> Ranked:
        """Return the `rank_count` most probable candidates for each node of `level`."""
        nodes = torch.arange(level.start, level.stop, device=tree.tokens.device).expand(len(state.weight_sets), -1)
        candidates, _, probs = _score_candidates(state, sequences, tree, nodes)
        probs = probs * (tree.tokens[:, level, None] != NO_TOKEN)
        probs, order = (part[..., :rank_count] for part in probs.sort(descending=True, stable=True))
        return Ranked(torch.where(probs > 0, candidates.gather(2, order), NO_TOKEN), probs)

    def update_weights(
        self, state: RecallState, sequences: Sequences, tree: Tree, path: Path, step_size: float
    ) -> None:
        """Take one gradient step on the log-likelihood of the emitted tokens, then set them in `state.seen`."""
        state.weights.index_add_(
            0, state.weight_sets, self._compute_gradients(state, sequences, tree, path).sum(1), alpha=step_size
        )
        state.seen.scatter_(1, path.tokens.long() + 1, True)

    def _compute_gradients(self, state: RecallState, sequences: Sequences, tree: Tree, path: Path) -> Tensor:
        """Return [slots, steps, features]."""
        candidates, features, probs = _score_candidates(state, sequences, tree, path.nodes.long())
        errors = ((candidates == path.tokens[..., None]).float() - probs) * (path.tokens[..., None] != NO_TOKEN)
        return (errors[..., None] * features).sum(2)


def _build_contexts(sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor) -> Tensor:
    """Return [rows, MAX_MATCH_LENGTH]: the tokens up to each node, newest first, padded with NO_TOKEN."""
    slots, tree_nodes = slots[:, None], nodes.clamp(min=0)[:, None]
    offset = torch.arange(MAX_MATCH_LENGTH, device=slots.device)
    ancestors, jump = tree_nodes, tree.parents.long().clamp(min=0)
    while ancestors.shape[1] < MAX_MATCH_LENGTH:  # `jump` maps a node to its ancestor ancestors.shape[1] levels up
        ancestors, jump = torch.cat([ancestors, jump[slots, ancestors]], 1), jump.gather(1, jump)
    depths = tree.depths[slots, tree_nodes]
    positions = sequences.lengths[slots] - 1 + depths + nodes.clamp(max=0)[:, None] - offset
    committed = sequences.tokens[slots, positions.clamp(0, sequences.tokens.shape[1] - 1)]
    return torch.where(offset < depths, tree.tokens[slots, ancestors], torch.where(positions < 0, NO_TOKEN, committed))


def _find_entries(state: RecallState, slots: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the weight set, source, bucket and key of each row in each source."""
    offset_salts = torch.arange(MAX_MATCH_LENGTH, device=slots.device) << 32
    hashes = ((mix_bits(contexts + offset_salts + 2) >> 8)[:, None] * state.key_masks).sum(2)
    sources = torch.arange(len(state.key_masks), device=slots.device)
    return (
        state.weight_sets[slots, None].long(),
        sources,
        hashes & (state.keys.shape[2] - 1),
        (hashes >> 24).int() | 1,
    )


def _score_candidates(
    state: RecallState, sequences: Sequences, tree: Tree, nodes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the candidates of `nodes`, [slots, count], with their features and probabilities."""
    slots = torch.arange(len(nodes), device=nodes.device).repeat_interleave(nodes.shape[1])
    contexts = _build_contexts(sequences, tree, slots, nodes.flatten())
    weight_sets, sources, buckets, keys = _find_entries(state, slots, contexts)
    is_hit = (state.keys[weight_sets, sources, buckets] == keys)[..., None]
    stored_tokens = torch.where(is_hit, state.tokens[weight_sets, sources, buckets], NO_TOKEN)

    # match_lengths[row, p]: the length of the common suffix of the row's context and the tokens before position p.
    committed_tokens = sequences.tokens[slots]
    positions = torch.arange(committed_tokens.shape[1], device=committed_tokens.device)
    windows = F.pad(committed_tokens, (MAX_MATCH_LENGTH, -1), value=NO_TOKEN - 1).unfold(1, MAX_MATCH_LENGTH, 1)
    match_lengths = (windows == contexts.flip(1)[:, None]).flip(2).cumprod(2, dtype=torch.uint8).sum(2)
    match_lengths *= (positions < sequences.lengths[slots, None]) & state.uses_matches
    followers = torch.where(match_lengths > 0, committed_tokens + 1, 0).long()
    token_zeros = torch.zeros_like(state.seen[slots], dtype=torch.int64)
    best_matches = token_zeros.scatter_reduce(
        1, followers, (match_lengths << 32 | positions) * (match_lengths > 0), "amax"
    )  # longest, latest
    counts = token_zeros.scatter_add(1, followers, (match_lengths > 0).long())
    top_matches, top_followers = best_matches.topk(ENTRY_TOP_K)

    candidates = torch.cat(
        [stored_tokens.flatten(1), torch.where(top_matches > 0, top_followers - 1, NO_TOKEN).int()], 1
    )
    candidates = candidates.masked_fill((candidates[..., None] == candidates[:, None]).tril(-1).any(2), NO_TOKEN)
    is_in_source = candidates[..., None, None] == stored_tokens[:, None]
    best_matches, column = best_matches.gather(1, candidates.long() + 1), candidates.long() + 1
    extra_features = [
        (best_matches >> 32).log1p(),
        counts.gather(1, column) / counts.sum(1, keepdim=True).clamp(min=1),
        best_matches.int() >= sequences.prompt_lengths[slots, None].clamp(min=1),
        (best_matches >> 32).log1p() * (best_matches >> 32 == top_matches[:, :1] >> 32),
        state.seen[slots[:, None], column],
        torch.ones_like(column),
    ]
    source_features = (is_in_source * state.probs[weight_sets, sources, buckets][:, None]).sum(3).sqrt()
    features = (
        torch.cat([source_features, torch.stack(extra_features, 2).float()], 2) * (candidates != NO_TOKEN)[..., None]
    )
    scores = (features * state.weights[weight_sets]).sum(2).masked_fill(candidates == NO_TOKEN, -torch.inf)
    probs = F.pad(scores, (0, 1)).softmax(1)[:, :-1]
    return candidates.unflatten(0, nodes.shape), features.unflatten(0, nodes.shape), probs.unflatten(0, nodes.shape)
