"""Ops that expand a draft tree, prune it and find the accepted path. One program handles one slot or one row."""

from typing import SupportsInt

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..tensors import History, Path, Ranked, Rows, ScoreThreshold, Sequences, Tree
from ..torch_ops.tree import TreeOps
from .common import COPY_BLOCK, NO_TOKEN, get_block_size, select_top_k
from .launch import Kernel, begin_kernel


def _get_shape_constants(tree: Tree) -> dict[str, int]:
    return {"NODES": tree.tokens.shape[1], "WORDS": tree.mask.shape[2]}


class TritonTreeOps(TreeOps):
    def init_roots(self, sequences: Sequences, tree: Tree) -> None:
        init_roots_kernel[len(tree.tokens),](
            sequences, tree, sequences.tokens.shape[1], tree.tokens.shape[1], num_warps=1
        )

    def expand_level(
        self, sequences: Sequences, tree: Tree, level: slice, candidates: Ranked, width: int, threshold: ScoreThreshold
    ) -> SupportsInt:
        slot_count, parent_count, rank_count = candidates.tokens.shape
        used_counts = tree.tokens.new_empty(slot_count)
        expand_level_kernel[slot_count,](
            *(
                sequences,
                tree,
                *(part.contiguous() for part in candidates),
                used_counts,
                level.start,
                level.stop,
                rank_count,
                width,
            ),
            *(threshold.rank, float(threshold.min_score), float(threshold.max_score)),
            **_get_shape_constants(tree),
            BLOCK_CANDIDATES=get_block_size(parent_count * rank_count, 128),
            BLOCK=get_block_size(width, 16),
            num_warps=1,
        )
        return _LazyMax(used_counts)

    def select_top_nodes(self, expanded: Tree, size: int, draft: Tree) -> None:
        (slot_count, node_count), word_count, expanded_block = (
            draft.tokens.shape,
            draft.mask.shape[2],
            get_block_size(size, 128),
        )
        select_top_nodes_kernel[slot_count,](
            *(expanded, draft, torch.empty_like(expanded.tokens), size, expanded.tokens.shape[1]),
            **_get_shape_constants(draft),
            BLOCK_EXPANDED=expanded_block,
            BLOCK=get_block_size(node_count),
            BLOCK_WORDS=get_block_size(word_count),
            num_warps=1 if expanded_block <= 256 and node_count <= 128 else 8,
        )

    def build_rows(self, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor) -> Rows:
        word_count = tree.mask.shape[2]
        rows = Rows(torch.empty_like(slots), torch.empty_like(slots), slots, slots.new_empty(len(slots), word_count))
        build_rows_kernel[len(slots),](
            sequences, tree, *rows, nodes, **_get_shape_constants(tree), BLOCK=get_block_size(word_count), num_warps=1
        )
        return rows

    def build_history(self, sequences: Sequences, tree: Tree, slots: Tensor, nodes: Tensor, width: int) -> History:
        history, sizes = (
            History(slots.new_empty(len(slots), width), torch.empty_like(slots)),
            (width, sequences.tokens.shape[1]),
        )
        build_history_kernel[len(slots), cdiv(width, COPY_BLOCK)](
            sequences, tree, history, slots, nodes, *sizes, NODES=tree.tokens.shape[1], BLOCK=COPY_BLOCK
        )
        return history

    def find_accepted_path(
        self, draft: Tree, starts: Tensor, sizes: Tensor, sampled_tokens: Tensor, path: Path
    ) -> None:
        (slot_count, node_count), step_count = draft.tokens.shape, path.nodes.shape[1]
        find_accepted_path_kernel[slot_count,](
            draft,
            path,
            starts,
            sizes,
            sampled_tokens,
            step_count,
            **_get_shape_constants(draft),
            BLOCK=get_block_size(max(node_count, step_count)),
        )

    def commit_hidden_states(
        self, sequences: Sequences, starts: Tensor, path: Path, hidden_states: Tensor, ring_buffers: Tensor
    ) -> None:
        (layer_count, slot_count, ring_size, width), step_count = ring_buffers.shape, path.nodes.shape[1]
        commit_hidden_states_kernel[cdiv(width, COPY_BLOCK), layer_count, slot_count](
            sequences,
            path,
            starts,
            hidden_states,
            ring_buffers,
            hidden_states.stride(0),
            step_count,
            ring_size,
            WIDTH=width,
            BLOCK=COPY_BLOCK,
        )

    def append_path(self, sequences: Sequences, path: Path) -> None:
        slot_count, step_count = path.tokens.shape
        append_path_kernel[slot_count,](
            sequences, path, sequences.tokens.shape[1], step_count, BLOCK=get_block_size(step_count), num_warps=1
        )


class _LazyMax:
    """The maximum of `counts`, copied from the device only when it is converted to int."""

    def __init__(self, counts: Tensor) -> None:
        self._counts = counts

    def __int__(self) -> int:
        return int(max(self._counts.tolist()))


@Kernel
def init_roots_kernel(sequences: Sequences, tree: Tree, capacity: tl.int32, node_count: tl.int32) -> None:
    begin_kernel()
    slot = tl.program_id(0)
    length = tl.load(sequences.lengths + slot)
    tl.store(
        tree.tokens + slot * node_count, tl.load(sequences.tokens + slot * capacity + length - 1, length > 0, NO_TOKEN)
    )
    tl.store(tree.scores + slot * node_count, (length > 0).to(tl.float32))


@triton.jit
def _get_mask_bit(node: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Return the bit of `node` in mask word `word`, or 0 if it belongs to another word."""
    return tl.where(node // 32 == word, 1 << (node % 32), 0)


@Kernel
def expand_level_kernel(
    sequences: Sequences,
    tree: Tree,
    tokens: tl.tensor,
    probs: tl.tensor,
    used_counts: tl.tensor,
    start: tl.int32,
    stop: tl.int32,
    rank_count: tl.int32,
    width: tl.int32,
    threshold_rank: tl.int32,
    min_score: tl.float32,
    max_score: tl.float32,
    NODES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    slot, candidate, count = tl.program_id(0), tl.arange(0, BLOCK_CANDIDATES), (stop - start) * rank_count
    root, remaining_tokens = slot * NODES, tl.load(sequences.limits + slot) - tl.load(sequences.lengths + slot)
    candidate_parent = root + start + candidate // rank_count
    fits = (candidate < count) & (tl.load(tree.depths + candidate_parent, candidate < count, 0) + 1 < remaining_tokens)
    candidate_probs = tl.load(probs + slot * count + candidate, fits, 0.0)
    scores, indexes = select_top_k(
        tl.load(tree.scores + candidate_parent, fits, 0.0) * tl.where(candidate_probs > 1, 1.0, candidate_probs),
        width,
        BLOCK,
    )

    better_or_equal_count = tl.zeros((BLOCK,), tl.int32)
    for first in range(1, stop, 64):
        existing_node = first + tl.arange(0, 64)
        better_or_equal_count += tl.sum(
            (tl.load(tree.scores + root + existing_node, existing_node < stop, 0.0)[None, :] >= scores[:, None]).to(
                tl.int32
            ),
            1,
        )
    is_used = (scores > min_score) & ((scores > max_score) | (better_or_equal_count < threshold_rank))

    node, is_node, parent = stop + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width, start + indexes // rank_count
    tl.store(tree.tokens + root + node, tl.load(tokens + slot * count + indexes, is_used, NO_TOKEN), is_node)
    tl.store(tree.parents + root + node, tl.where(is_used, parent, -1), is_node)
    tl.store(tree.depths + root + node, tl.load(tree.depths + root + parent, is_used, -1) + 1, is_node)
    tl.store(tree.scores + root + node, tl.where(is_used, scores, 0.0), is_node)
    for word in range(WORDS):
        parent_mask = tl.load(tree.mask + (root + parent) * WORDS + word, is_used, 0)
        tl.store(tree.mask + (root + node) * WORDS + word, parent_mask | _get_mask_bit(node, word), is_node)
    tl.store(used_counts + slot, tl.sum(is_used.to(tl.int32), 0))


@Kernel
def select_top_nodes_kernel(
    expanded: Tree,
    draft: Tree,
    draft_indexes: tl.tensor,
    size: tl.int32,
    expanded_node_count: tl.int32,
    NODES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_EXPANDED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    """`draft_indexes` is scratch space that maps each node of `expanded` to its index in `draft`."""
    begin_kernel()
    slot, node, word = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BLOCK_WORDS)[None, :]
    root, expanded_node = slot * expanded_node_count, tl.arange(0, BLOCK_EXPANDED)
    scores, indexes = select_top_k(
        tl.load(expanded.scores + root + expanded_node, expanded_node < size, 0.0), tl.minimum(size, NODES), BLOCK
    )
    is_used, is_node, draft_offset = scores > 0, node < NODES, slot * NODES + node
    tl.store(draft_indexes + root + indexes, node, is_used)
    tl.debug_barrier()
    depths, ancestors = (
        tl.load(expanded.depths + root + indexes, is_used, 0),
        tl.load(expanded.parents + root + indexes, is_used, -1),
    )
    tl.store(draft.tokens + draft_offset, tl.load(expanded.tokens + root + indexes, is_used, NO_TOKEN), is_node)
    tl.store(draft.parents + draft_offset, tl.load(draft_indexes + root + ancestors, ancestors >= 0, -1), is_node)
    tl.store(draft.depths + draft_offset, depths, is_node)
    tl.store(draft.scores + draft_offset, tl.maximum(scores, 0.0), is_node)
    mask = _get_mask_bit(node[:, None], word)
    for _ in range(tl.max(depths, 0)):
        mask |= tl.where(
            ancestors[:, None] >= 0,
            _get_mask_bit(tl.load(draft_indexes + root + ancestors, ancestors >= 0, 0)[:, None], word),
            0,
        )
        ancestors = tl.load(expanded.parents + root + ancestors, ancestors >= 0, -1)
    tl.store(draft.mask + draft_offset[:, None] * WORDS + word, mask, is_node[:, None] & (word < WORDS))


@Kernel
def build_rows_kernel(
    sequences: Sequences,
    tree: Tree,
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    nodes: tl.tensor,
    NODES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row, word = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    node = slot * NODES + tl.load(nodes + row)
    tl.store(tokens + row, tl.load(tree.tokens + node))
    tl.store(positions + row, tl.load(tree.depths + node) + tl.load(sequences.lengths + slot) - 1)
    mask_words = tl.load(tree.mask + node * WORDS + word, word < WORDS, 0)
    tl.store(mask + row * WORDS + word, tl.where(word == 0, mask_words & -2, mask_words), word < WORDS)


@Kernel
def build_history_kernel(
    sequences: Sequences,
    tree: Tree,
    history: History,
    slots: tl.tensor,
    nodes: tl.tensor,
    width: tl.int32,
    capacity: tl.int32,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row, index = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, node = tl.load(slots + row), tl.load(nodes + row)
    length, depth = tl.load(sequences.lengths + slot), tl.load(tree.depths + slot * NODES + node)
    tokens = tl.load(sequences.tokens + slot * capacity + index, index < length, NO_TOKEN)
    for offset in range(depth):
        tokens = tl.where(index == length - 1 + depth - offset, tl.load(tree.tokens + slot * NODES + node), tokens)
        node = tl.load(tree.parents + slot * NODES + node)
    tl.store(history.tokens + row.to(tl.int64) * width + index, tokens, index < width)
    tl.store(history.lengths + row, tl.minimum(length + depth, width), tl.program_id(1) == 0)


@Kernel
def find_accepted_path_kernel(
    draft: Tree,
    path: Path,
    starts: tl.tensor,
    sizes: tl.tensor,
    sampled_tokens: tl.tensor,
    step_count: tl.int32,
    NODES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    slot, node = tl.program_id(0), tl.arange(0, BLOCK)
    root, sampled_tokens, is_acceptable = (
        slot * NODES,
        sampled_tokens + tl.load(starts + slot),
        node < tl.load(sizes + slot),
    )
    tokens, parents = (
        tl.load(draft.tokens + root + node, is_acceptable, NO_TOKEN),
        tl.load(draft.parents + root + node, is_acceptable, -1),
    )
    is_match = is_acceptable & (
        (node == 0) | ((tokens != NO_TOKEN) & (tokens == tl.load(sampled_tokens + parents, parents >= 0, NO_TOKEN)))
    )
    is_reached = is_match
    for word in range(WORDS):
        mismatch_bits = tl.sum(tl.where(is_match, 0, _get_mask_bit(node, word)), 0)
        is_reached &= tl.load(draft.mask + (root + node) * WORDS + word, is_acceptable, 0) & mismatch_bits == 0
    depths = tl.load(draft.depths + root + node, is_reached, -1)
    count = tl.max(depths, 0) + 1
    last_node = tl.min(tl.where(depths == count - 1, node, BLOCK), 0)
    on_path = is_reached & (
        (tl.load(draft.mask + (root + last_node) * WORDS + node // 32, is_reached, 0) >> (node % 32)) & 1 == 1
    )
    tl.store(path.nodes + slot * step_count + depths, node, on_path)
    tl.store(path.tokens + slot * step_count + depths, tl.load(sampled_tokens + node, on_path, 0), on_path)
    tl.store(path.nodes + slot * step_count + node, 0, (count <= node) & (node < step_count))
    tl.store(path.tokens + slot * step_count + node, NO_TOKEN, (count <= node) & (node < step_count))
    tl.store(path.counts + slot, count)


@Kernel
def commit_hidden_states_kernel(
    sequences: Sequences,
    path: Path,
    starts: tl.tensor,
    hidden_states_ptr: tl.tensor,
    ring_buffers_ptr: tl.tensor,
    layer_stride: tl.int32,
    step_count: tl.int32,
    ring_size: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    column, layer, slot = (
        tl.program_id(0) * BLOCK + tl.arange(0, BLOCK),
        tl.program_id(1).to(tl.int64),
        tl.program_id(2),
    )
    for step in range(tl.load(path.counts + slot)):
        row = tl.load(starts + slot) + tl.load(path.nodes + slot * step_count + step)
        ring_index = (layer * tl.num_programs(2) + slot) * ring_size + (
            tl.load(sequences.lengths + slot) - 1 + step
        ) % ring_size
        tl.store(
            ring_buffers_ptr + ring_index * WIDTH + column,
            tl.load(hidden_states_ptr + layer * layer_stride + row * WIDTH + column, column < WIDTH),
            column < WIDTH,
        )


@Kernel
def append_path_kernel(
    sequences: Sequences, path: Path, capacity: tl.int32, step_count: tl.int32, BLOCK: tl.constexpr
) -> None:
    begin_kernel()
    slot, step = tl.program_id(0), tl.arange(0, BLOCK)
    length, tokens = (
        tl.load(sequences.lengths + slot),
        tl.load(path.tokens + slot * step_count + step, step < step_count),
    )
    tl.store(sequences.tokens + slot * capacity + length + step, tokens, step < step_count)
    tl.debug_barrier()
    tl.store(sequences.lengths + slot, length + tl.load(path.counts + slot))
