"""Ops of the recall drafter. A program scores one node at a time, and has its own buffer of context matches."""

import triton
import triton.language as tl
from torch import Tensor

from ..tensors import Path, Ranked, Sequences, Tree
from ..torch_ops import recall as reference
from ..torch_ops.recall import RecallState
from .common import (
    NO_TOKEN,
    compute_acceptance_probs,
    compute_likelihood_gradient,
    get_block_size,
    mask_duplicates,
    mix_bits,
    store_ranked,
)
from .launch import Kernel, begin_kernel

ENTRY_TOP_K, MAX_MATCH_LENGTH = tl.constexpr(reference.ENTRY_TOP_K), tl.constexpr(reference.MAX_MATCH_LENGTH)
MATCH_LENGTH, MATCH_FRACTION = tl.constexpr(reference.MATCH_LENGTH), tl.constexpr(reference.MATCH_FRACTION)
MATCH_GENERATED, MATCH_IS_LONGEST = tl.constexpr(reference.MATCH_GENERATED), tl.constexpr(reference.MATCH_IS_LONGEST)
SEEN, CONSTANT = tl.constexpr(reference.SEEN), tl.constexpr(reference.CONSTANT)
EXTRA_FEATURE_COUNT = tl.constexpr(reference.EXTRA_FEATURE_COUNT)
ENTRY_STRIDE = tl.constexpr(2 + 2 * reference.ENTRY_TOP_K)  # int32 elements per hash table entry

# A match is its length << POSITION_BITS | the position of the token that followed it.
POSITION_BITS, POSITION_MASK = tl.constexpr(25), tl.constexpr((1 << 25) - 1)
TEXT_BLOCK, MATCH_BLOCK = tl.constexpr(2048), tl.constexpr(64)
MAX_MATCH_BUFFER_SIZE = 1 << 24  # total capacity of all programs' match buffers


def _get_shape_constants(state: RecallState, tree: Tree) -> dict[str, int]:
    _, sources, buckets = state.keys.shape
    return {
        "NODES": tree.tokens.shape[1],
        "SOURCES": sources,
        "BUCKETS": buckets,
        "BLOCK_SOURCES": get_block_size(sources + 1),
    }


def _allocate_match_buffers(sequences: Sequences, node_count: int) -> Tensor:
    """Return [programs, capacity]."""
    capacity = sequences.tokens.shape[1]
    return sequences.tokens.new_empty(max(min(node_count, MAX_MATCH_BUFFER_SIZE // capacity), 1), capacity)


class TritonRecallOps(reference.RecallOps):
    def update_tables(
        self, state: RecallState, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor, target_top_k: Ranked
    ) -> None:
        row_count, source_count, capacity = len(slots), len(state.key_masks), sequences.tokens.shape[1]
        entries_and_keys = slots.new_empty(source_count, row_count), slots.new_empty(source_count, row_count)
        find_entries_kernel[row_count,](
            state,
            sequences,
            tree,
            slots,
            nodes,
            *entries_and_keys,
            capacity,
            **_get_shape_constants(state, tree),
            num_warps=1,
        )
        update_tables_kernel[row_count, source_count](
            state, *target_top_k, *entries_and_keys, target_top_k.tokens.shape[1], num_warps=1
        )

    def rank_candidates(
        self, state: RecallState, sequences: Sequences, tree: Tree, level: slice, rank_count: int
    ) -> Ranked:
        slot_count, width = len(state.weight_sets), level.stop - level.start
        ranked, match_buffers = (
            Ranked.allocate_uninitialized(slot_count, width, rank_count, device=tree.tokens.device),
            _allocate_match_buffers(sequences, slot_count * width),
        )
        recall_rank_kernel[len(match_buffers),](
            *(state, sequences, tree, match_buffers, ranked, slot_count, level.start, width, rank_count),
            *(match_buffers.shape[1], state.seen.shape[1]),
            **_get_shape_constants(state, tree),
            BLOCK_FEATURES=get_block_size(state.weights.shape[1]),
            BLOCK_RANKS=get_block_size(rank_count, 16),
        )
        return ranked

    def _compute_gradients(self, state: RecallState, sequences: Sequences, tree: Tree, path: Path) -> Tensor:
        match_buffers = _allocate_match_buffers(sequences, path.nodes.numel())
        gradients = state.weights.new_empty(*path.nodes.shape, state.weights.shape[1])
        recall_gradient_kernel[len(match_buffers),](
            *(state, sequences, tree, match_buffers, path, gradients, *path.nodes.shape),
            *(match_buffers.shape[1], state.seen.shape[1]),
            **_get_shape_constants(state, tree),
            BLOCK_FEATURES=get_block_size(state.weights.shape[1]),
        )
        return gradients


@triton.jit
def _load_context(
    sequences: Sequences, tree: Tree, slot: tl.tensor, node: tl.tensor, capacity: tl.int32, NODES: tl.constexpr
) -> tl.tensor:
    """Return the tokens up to `node`, newest first."""
    offset, depth = tl.arange(0, MAX_MATCH_LENGTH), tl.load(tree.depths + slot * NODES + tl.maximum(node, 0))
    position = tl.load(sequences.lengths + slot) - 1 + depth + tl.minimum(node, 0) - offset
    context = tl.load(sequences.tokens + slot * capacity + position, (offset >= depth) & (position >= 0), NO_TOKEN)
    for step in range(tl.minimum(depth, MAX_MATCH_LENGTH)):
        context = tl.where(offset == step, tl.load(tree.tokens + slot * NODES + node), context)
        node = tl.load(tree.parents + slot * NODES + node)
    return context


@triton.jit
def _find_entries(
    state: RecallState,
    slot: tl.tensor,
    context: tl.tensor,
    source: tl.tensor,
    SOURCES: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index and the key of the context's entry in each of the tables in `source`."""
    offset = tl.arange(0, MAX_MATCH_LENGTH)
    terms = mix_bits((context + (offset.to(tl.int64) << 32) + 2).to(tl.uint64)).to(tl.int64) >> 8
    key_masks = tl.load(
        state.key_masks + source[:, None] * MAX_MATCH_LENGTH + offset[None, :], source[:, None] < SOURCES, 0
    )
    hashes = tl.sum(tl.where(key_masks != 0, terms[None, :], 0), 1)
    table = tl.load(state.weight_sets + slot) * SOURCES + source
    return table * BUCKETS + (hashes & (BUCKETS - 1)).to(tl.int32), (hashes >> 24).to(tl.int32) | 1


@Kernel
def find_entries_kernel(
    state: RecallState,
    sequences: Sequences,
    tree: Tree,
    slots: tl.tensor,
    nodes: tl.tensor,
    entries: tl.tensor,
    keys: tl.tensor,
    capacity: tl.int32,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    BUCKETS: tl.constexpr,
    BLOCK_SOURCES: tl.constexpr,
) -> None:
    begin_kernel()
    row, source = tl.program_id(0), tl.arange(0, BLOCK_SOURCES)
    slot = tl.load(slots + row)
    entry, key = _find_entries(
        state,
        slot,
        _load_context(sequences, tree, slot, tl.load(nodes + row), capacity, NODES),
        source,
        SOURCES,
        BUCKETS,
    )
    tl.store(entries + source * tl.num_programs(0) + row, entry, source < SOURCES)
    tl.store(keys + source * tl.num_programs(0) + row, key, source < SOURCES)


@Kernel
def update_tables_kernel(
    state: RecallState, top_tokens: tl.tensor, top_probs: tl.tensor, entries: tl.tensor, keys: tl.tensor, k: tl.int32
) -> None:
    begin_kernel()
    row, source = tl.program_id(0), tl.program_id(1)
    first = source * tl.num_programs(0)
    entry, key, collision_count = tl.load(entries + first + row), tl.load(keys + first + row), tl.zeros((), tl.int32)
    for start in range(0, row, 256):
        earlier_rows = start + tl.arange(0, 256)
        collision_count += tl.sum(
            (tl.load(entries + first + earlier_rows, earlier_rows < row, -1) == entry).to(tl.int32), 0
        )
    if collision_count == 0:
        entry_offset, index = entry.to(tl.int64) * ENTRY_STRIDE, tl.arange(0, 2 * ENTRY_TOP_K)
        count = tl.where(tl.load(state.keys + entry_offset) == key, tl.load(state.counts + entry_offset), 0) + 1
        rate, is_old = (
            tl.maximum(1 / count.to(tl.float32), tl.load(state.min_update_rates + source)),
            index >= ENTRY_TOP_K,
        )
        tokens = tl.load(top_tokens + row * k + index, index < k, NO_TOKEN)
        tokens = tl.where(is_old, tl.load(state.tokens + entry_offset + index - ENTRY_TOP_K, is_old, 0), tokens)
        probs = tl.load(top_probs + row * k + index, index < k, 0.0) * rate
        probs += tl.load(state.probs + entry_offset + index - ENTRY_TOP_K, is_old, 0.0) * (1 - rate)
        unique_tokens = mask_duplicates(tokens)
        probs = tl.sum(
            tl.where((unique_tokens[:, None] == tokens[None, :]) & (tokens[None, :] != NO_TOKEN), probs[None, :], 0.0),
            1,
        )
        tl.debug_barrier()
        tl.store(state.keys + entry_offset, key)
        tl.store(state.counts + entry_offset, count)
        store_ranked(
            state.tokens + entry_offset, state.probs + entry_offset, unique_tokens, probs, ENTRY_TOP_K, ENTRY_TOP_K
        )


@triton.jit
def _find_matches(text: tl.tensor, length: tl.tensor, context: tl.tensor, matches: tl.tensor) -> tl.tensor:
    """Store in `matches` every occurrence of the context's newest token in `text`, and return their count."""
    offset, count = tl.arange(0, MAX_MATCH_LENGTH), tl.zeros((), tl.int32)
    newest = tl.sum(tl.where(offset == 0, context, 0), 0)
    for start in range(1, length, TEXT_BLOCK):
        position = start + tl.arange(0, TEXT_BLOCK)
        follows = (tl.load(text + position - 1, position < length, NO_TOKEN - 1) == newest).to(tl.int32)
        tl.store(matches + count + tl.cumsum(follows, 0) - 1, position, follows == 1)
        count += tl.sum(follows, 0)
    tl.debug_barrier()
    for start in range(0, count, MATCH_BLOCK):
        index = start + tl.arange(0, MATCH_BLOCK)
        next_position = tl.load(matches + index, index < count, 0) & POSITION_MASK
        window_positions = next_position[:, None] - 1 - offset[None, :]
        is_equal = tl.load(text + window_positions, window_positions >= 0, NO_TOKEN - 1) == context[None, :]
        tl.store(
            matches + index,
            tl.min(tl.where(is_equal, MAX_MATCH_LENGTH, offset[None, :]), 1) << POSITION_BITS | next_position,
            index < count,
        )
    tl.debug_barrier()
    return count


@triton.jit
def _read_matches(
    text: tl.tensor, matches: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block of matches, padded with 0, and the tokens that followed them."""
    index = start + tl.arange(0, MATCH_BLOCK)
    match_block = tl.load(matches + index, index < count, 0)
    return match_block, tl.load(text + (match_block & POSITION_MASK), index < count, NO_TOKEN - 1)


@triton.jit
def _score_candidates(
    state: RecallState,
    sequences: Sequences,
    tree: Tree,
    matches: tl.tensor,
    slot: tl.tensor,
    node: tl.tensor,
    capacity: tl.int32,
    seen_width: tl.int32,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    BUCKETS: tl.constexpr,
    BLOCK_SOURCES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the candidates, their features and their probabilities. Match candidates follow those of the tables."""
    index, column = tl.arange(0, BLOCK_SOURCES * ENTRY_TOP_K), tl.arange(0, BLOCK_FEATURES)
    source, text = index // ENTRY_TOP_K, sequences.tokens + slot * capacity
    context = _load_context(sequences, tree, slot, node, capacity, NODES)
    entry, key = _find_entries(state, slot, context, source, SOURCES, BUCKETS)
    entry_offset = entry.to(tl.int64) * ENTRY_STRIDE
    is_hit = tl.load(state.keys + entry_offset, source < SOURCES, 0) == key
    stored_tokens = tl.load(state.tokens + entry_offset + index % ENTRY_TOP_K, is_hit, NO_TOKEN)
    stored_probs = tl.load(state.probs + entry_offset + index % ENTRY_TOP_K, is_hit, 0.0)

    length = tl.where(tl.load(state.uses_matches) != 0, tl.load(sequences.lengths + slot), 0)
    count, candidates = _find_matches(text, length, context, matches), stored_tokens
    top_followers = tl.full((ENTRY_TOP_K,), NO_TOKEN, tl.int32)
    for rank in range(tl.minimum(count, ENTRY_TOP_K)):
        best_match = tl.zeros((), tl.int32)
        for start in range(0, count, MATCH_BLOCK):
            match_block, followers = _read_matches(text, matches, start, count)
            is_taken = tl.sum((followers[:, None] == top_followers[None, :]).to(tl.int32), 1) > 0
            best_match = tl.maximum(best_match, tl.max(tl.where(is_taken, 0, match_block), 0))
        follower = tl.load(text + (best_match & POSITION_MASK), best_match > 0, NO_TOKEN)
        top_followers = tl.where(tl.arange(0, ENTRY_TOP_K) == rank, follower, top_followers)
        candidates = tl.where(index == SOURCES * ENTRY_TOP_K + rank, follower, candidates)
    candidates, best_matches, follower_counts = mask_duplicates(candidates), index * 0, index * 0
    for start in range(0, count, MATCH_BLOCK):
        match_block, followers = _read_matches(text, matches, start, count)
        is_follower = candidates[:, None] == followers[None, :]
        best_matches = tl.maximum(best_matches, tl.max(tl.where(is_follower, match_block[None, :], 0), 1))
        follower_counts += tl.sum(is_follower.to(tl.int32), 1)
    tl.debug_barrier()  # the next node's matches overwrite these

    features, extra_index = (
        tl.zeros((BLOCK_SOURCES * ENTRY_TOP_K, BLOCK_FEATURES), tl.float32),
        column[None, :] - SOURCES,
    )
    source_probs = tl.where(candidates[:, None] == stored_tokens[None, :], stored_probs[None, :], 0.0)
    for source_index in range(SOURCES):
        source_feature = tl.sqrt(tl.sum(tl.where(source[None, :] == source_index, source_probs, 0.0), 1))
        features = tl.where(column[None, :] == source_index, source_feature[:, None], features)
    match_length = best_matches >> POSITION_BITS
    log_length = tl.log(1 + match_length.to(tl.float32))
    is_generated = (best_matches & POSITION_MASK) >= tl.maximum(tl.load(sequences.prompt_lengths + slot), 1)
    features = tl.where(extra_index == MATCH_LENGTH, log_length[:, None], features)
    features = tl.where(extra_index == MATCH_FRACTION, (follower_counts / tl.maximum(count, 1))[:, None], features)
    features = tl.where(extra_index == MATCH_GENERATED, is_generated.to(tl.float32)[:, None], features)
    features = tl.where(
        extra_index == MATCH_IS_LONGEST,
        tl.where(match_length == tl.max(match_length, 0), log_length, 0.0)[:, None],
        features,
    )
    features = tl.where(
        extra_index == SEEN, tl.load(state.seen + slot * seen_width + candidates + 1).to(tl.float32)[:, None], features
    )
    features = tl.where(extra_index == CONSTANT, 1.0, features)
    FEATURES: tl.constexpr = SOURCES + EXTRA_FEATURE_COUNT
    weights = tl.load(state.weights + tl.load(state.weight_sets + slot) * FEATURES + column, column < FEATURES, 0.0)
    return candidates, features, compute_acceptance_probs(candidates, features, weights)


@Kernel
def recall_rank_kernel(
    state: RecallState,
    sequences: Sequences,
    tree: Tree,
    match_buffers: tl.tensor,
    ranked: Ranked,
    slot_count: tl.int32,
    first_node: tl.int32,
    width: tl.int32,
    rank_count: tl.int32,
    capacity: tl.int32,
    seen_width: tl.int32,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    BUCKETS: tl.constexpr,
    BLOCK_SOURCES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    begin_kernel()
    matches, rank = match_buffers + tl.program_id(0) * capacity, tl.arange(0, BLOCK_RANKS)
    for element in range(tl.program_id(0), slot_count * width, tl.num_programs(0)):
        slot, node = element // width, first_node + element % width
        tokens, probs = ranked.tokens + element * rank_count, ranked.probs + element * rank_count
        if tl.load(tree.tokens + slot * NODES + node) == NO_TOKEN:
            tl.store(tokens + rank, NO_TOKEN, rank < rank_count)
            tl.store(probs + rank, 0.0, rank < rank_count)
        else:
            candidates, _, acceptance_probs = _score_candidates(
                state,
                sequences,
                tree,
                matches,
                slot,
                node,
                capacity,
                seen_width,
                NODES,
                SOURCES,
                BUCKETS,
                BLOCK_SOURCES,
                BLOCK_FEATURES,
            )
            store_ranked(tokens, probs, candidates, acceptance_probs, rank_count, BLOCK_RANKS)


@Kernel
def recall_gradient_kernel(
    state: RecallState,
    sequences: Sequences,
    tree: Tree,
    match_buffers: tl.tensor,
    path: Path,
    gradients: tl.tensor,
    slot_count: tl.int32,
    step_count: tl.int32,
    capacity: tl.int32,
    seen_width: tl.int32,
    NODES: tl.constexpr,
    SOURCES: tl.constexpr,
    BUCKETS: tl.constexpr,
    BLOCK_SOURCES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    begin_kernel()
    FEATURES: tl.constexpr = SOURCES + EXTRA_FEATURE_COUNT
    matches, column = match_buffers + tl.program_id(0) * capacity, tl.arange(0, BLOCK_FEATURES)
    for element in range(tl.program_id(0), slot_count * step_count, tl.num_programs(0)):
        token, gradient = tl.load(path.tokens + element), tl.zeros((BLOCK_FEATURES,), tl.float32)
        if token != NO_TOKEN:
            slot, node = element // step_count, tl.load(path.nodes + element)
            candidates, features, acceptance_probs = _score_candidates(
                state,
                sequences,
                tree,
                matches,
                slot,
                node,
                capacity,
                seen_width,
                NODES,
                SOURCES,
                BUCKETS,
                BLOCK_SOURCES,
                BLOCK_FEATURES,
            )
            gradient = compute_likelihood_gradient(candidates, features, acceptance_probs, token)
        tl.store(gradients + element * FEATURES + column, gradient, column < FEATURES)
