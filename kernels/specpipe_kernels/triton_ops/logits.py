"""Ops on rows of logits. A row's chunks depend on the vocabulary alone, so no result depends on the number of rows."""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..tensors import History, Ranked
from ..torch_ops import logits as reference
from ..torch_ops.logits import SamplingParams
from .common import NO_TOKEN, get_block_size, mix_bits, select_top_k
from .filters import sampling_params_kernel
from .launch import Kernel, begin_kernel

GREEDY, GOLDEN_GAMMA = tl.constexpr(reference.GREEDY), tl.constexpr(reference.GOLDEN_GAMMA % 2**64)
CHUNK_SIZE = 2048  # vocabulary entries per program
FILTER_BLOCK, HISTORY_BLOCK = 8192, 1024  # tokens per loop iteration over a row of logits, and over a history


def _split_vocabulary(logits: Tensor) -> tuple[int, dict[str, int]]:
    size = logits.shape[1]
    return cdiv(size, CHUNK_SIZE), {"SIZE": size, "BLOCK": min(get_block_size(size), CHUNK_SIZE)}


class TritonLogitsOps(reference.LogitsOps):
    def top_k(self, logits: Tensor, k: int) -> Ranked:
        row_count, (chunk_count, sizes) = len(logits), _split_vocabulary(logits)
        partial_topk, exp_sums = (
            Ranked.allocate_uninitialized(row_count, chunk_count, get_block_size(k), device=logits.device),
            logits.new_empty(row_count, chunk_count),
        )
        ranked, counts = (
            Ranked.allocate_uninitialized(row_count, k, device=logits.device),
            {"K": k, "BLOCK_K": get_block_size(k)},
        )
        partial_top_k_kernel[row_count, chunk_count](logits, partial_topk, exp_sums, **sizes, **counts)
        merge_top_k_kernel[row_count,](
            partial_topk, exp_sums, ranked, **counts, CHUNKS=chunk_count, BLOCK_CHUNKS=get_block_size(chunk_count)
        )
        return ranked

    def apply_penalties(
        self, logits: Tensor, slots: Tensor, history: History, starts: Tensor, penalties: Tensor
    ) -> None:
        counts, shape = torch.empty_like(logits, dtype=torch.int32), {"SIZE": logits.shape[1], "BLOCK": HISTORY_BLOCK}
        penalties_kernel[len(logits),](
            logits, counts, slots, *history, starts, penalties, history.tokens.stride(0), **shape
        )

    def apply_sequence_bias(
        self, logits: Tensor, slots: Tensor, history: History, token_sequences: Tensor, biases: Tensor, limits: Tensor
    ) -> None:
        sizes = history.tokens.stride(0), *token_sequences.shape[1:]
        sequence_bias_kernel[len(logits), cdiv(token_sequences.shape[1], 128)](
            logits, slots, *history, token_sequences, biases, limits, *sizes, SIZE=logits.shape[1], BLOCK=128
        )

    def apply_token_bitmask(self, row: Tensor, bitmask: Tensor) -> None:
        chunk_count, sizes = _split_vocabulary(row[None])
        token_bitmask_kernel[chunk_count,](row, bitmask, **sizes)

    def apply_sampling_params(self, logits: Tensor, slots: Tensor, sampling_params: SamplingParams) -> None:
        sizes = {"SIZE": logits.shape[1], "BLOCK": min(get_block_size(logits.shape[1]), FILTER_BLOCK)}
        sampling_params_kernel[len(logits),](
            logits, torch.empty_like(logits), slots, sampling_params, **sizes, num_warps=16
        )

    def sample_tokens(self, logits: Tensor, slots: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        row_count, (chunk_count, sizes), sampled_tokens = (
            len(logits),
            _split_vocabulary(logits),
            torch.empty_like(slots),
        )
        partial_argmax = (
            logits.new_empty(row_count, chunk_count, dtype=torch.float64),
            slots.new_empty(row_count, chunk_count),
        )
        partial_sample_kernel[row_count, chunk_count](logits, slots, positions, seeds, *partial_argmax, **sizes)
        merge_sample_kernel[row_count,](
            *partial_argmax, sampled_tokens, CHUNKS=chunk_count, BLOCK=get_block_size(chunk_count), num_warps=1
        )
        return sampled_tokens


@Kernel
def partial_top_k_kernel(
    logits_ptr: tl.tensor,
    partial_topk: Ranked,
    exp_sums: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Store a chunk's top-k tokens and logits, and its sum of exponentials relative to its maximum."""
    begin_kernel()
    row, first = tl.program_id(0), tl.program_id(1) * BLOCK
    token, chunk = first + tl.arange(0, BLOCK), row * tl.num_programs(1) + tl.program_id(1)
    logits = tl.load(logits_ptr + row.to(tl.int64) * SIZE + token, token < SIZE, float("-inf"))
    values, indexes = select_top_k(logits, K, BLOCK_K)
    tl.store(partial_topk.tokens + chunk * BLOCK_K + tl.arange(0, BLOCK_K), first + indexes)
    tl.store(partial_topk.probs + chunk * BLOCK_K + tl.arange(0, BLOCK_K), values)
    tl.store(exp_sums + chunk, tl.sum(tl.where(logits > float("-inf"), tl.exp(logits - tl.max(values, 0)), 0.0), 0))


@Kernel
def merge_top_k_kernel(
    partial_topk: Ranked,
    exp_sums: tl.tensor,
    ranked: Ranked,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    begin_kernel()
    row, index, chunk = tl.program_id(0), tl.arange(0, BLOCK_CHUNKS * BLOCK_K), tl.arange(0, BLOCK_CHUNKS)
    first, rank = row * CHUNKS * BLOCK_K, tl.arange(0, BLOCK_K)
    values, indexes = select_top_k(
        tl.load(partial_topk.probs + first + index, index < CHUNKS * BLOCK_K, float("-inf")), K, BLOCK_K
    )
    row_max, chunk_max = (
        tl.max(values, 0),
        tl.load(partial_topk.probs + first + chunk * BLOCK_K, chunk < CHUNKS, float("-inf")),
    )
    total = tl.sum(tl.load(exp_sums + row * CHUNKS + chunk, chunk < CHUNKS, 0.0) * tl.exp(chunk_max - row_max), 0)
    is_used = values - row_max > float("-inf")
    tl.store(
        ranked.tokens + row * K + rank, tl.load(partial_topk.tokens + first + indexes, is_used, NO_TOKEN), rank < K
    )
    tl.store(ranked.probs + row * K + rank, tl.where(is_used, tl.exp(values - row_max) / total, 0.0), rank < K)


@Kernel
def penalties_kernel(
    logits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    slots: tl.tensor,
    history_tokens: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    penalties: tl.tensor,
    history_stride: tl.int32,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make three passes over the history: zero the counts, count, and penalize each distinct token once."""
    begin_kernel()
    row = tl.program_id(0).to(tl.int64)
    slot, length = tl.load(slots + row), tl.load(lengths + row)
    for phase in tl.static_range(3):
        for start in range(tl.load(starts + slot), length, BLOCK):
            index = start + tl.arange(0, BLOCK)
            token = tl.load(history_tokens + row * history_stride + index, index < length, NO_TOKEN)
            element, is_token = row * SIZE + token, token != NO_TOKEN
            if phase == 0:
                tl.store(counts_ptr + element, 0, is_token)
            elif phase == 1:
                tl.atomic_add(counts_ptr + element, 1, is_token)
            else:
                count = tl.atomic_xchg(counts_ptr + element, 0, is_token)
                logit, repetition = (
                    tl.load(logits_ptr + element, is_token & (count > 0), 0.0),
                    tl.load(penalties + 3 * slot),
                )
                additive_penalty = tl.load(penalties + 3 * slot + 1) + tl.load(penalties + 3 * slot + 2) * count
                logit = tl.where(logit < 0, logit * repetition, logit / repetition) - additive_penalty
                tl.store(logits_ptr + element, logit, is_token & (count > 0))
        tl.debug_barrier()


@Kernel
def sequence_bias_kernel(
    logits_ptr: tl.tensor,
    slots: tl.tensor,
    history_tokens: tl.tensor,
    lengths: tl.tensor,
    token_sequences: tl.tensor,
    biases: tl.tensor,
    limits: tl.tensor,
    history_stride: tl.int32,
    sequence_count: tl.int32,
    sequence_length: tl.int32,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row, sequence_index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, length = tl.load(slots + row), tl.load(lengths + row)
    sequence = slot * sequence_count + sequence_index
    active_count = tl.where(length < tl.load(limits + slot), sequence_count, 0)
    last_token = tl.load(token_sequences + sequence * sequence_length, sequence_index < active_count, NO_TOKEN)
    applies = last_token != NO_TOKEN
    for offset in range(1, sequence_length):
        expected = tl.load(token_sequences + sequence * sequence_length + offset, applies, NO_TOKEN)
        applies &= (expected == NO_TOKEN) | (
            expected == tl.load(history_tokens + row * history_stride + length - offset, offset <= length, NO_TOKEN)
        )
    tl.atomic_add(logits_ptr + row * SIZE + last_token, tl.load(biases + sequence, applies, 0.0), applies)


@Kernel
def token_bitmask_kernel(row: tl.tensor, bitmask: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    begin_kernel()
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_masked = (tl.load(bitmask + token // 32, token < SIZE, -1) >> (token % 32)) & 1 == 0
    tl.store(row + token, float("-inf"), is_masked)


@Kernel
def partial_sample_kernel(
    logits_ptr: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    seeds: tl.tensor,
    chunk_max: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row.to(tl.int64) * SIZE + token, token < SIZE, float("-inf"))
    logits, seed = tl.where(logits == logits, logits, float("inf")), tl.load(seeds + tl.load(slots + row))
    max_logit = tl.max(logits, 0)
    if (seed == GREEDY) | (max_logit == float("-inf")):
        max_score, sampled_token = max_logit.to(tl.float64), tl.min(tl.where(logits == max_logit, token, SIZE), 0)
    else:
        stream = mix_bits(mix_bits(seed.to(tl.uint64)) + tl.load(positions + row).to(tl.uint64))
        bits = mix_bits(stream + token.to(tl.uint64) * GOLDEN_GAMMA) >> 32
        values = logits.to(tl.float64) - tl.log(-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-32))
        max_score = tl.max(values, 0)
        sampled_token = tl.min(tl.where(values == max_score, token, SIZE), 0)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(chunk_max + chunk, max_score)
    tl.store(tokens + chunk, sampled_token)


@Kernel
def merge_sample_kernel(
    chunk_max: tl.tensor, tokens: tl.tensor, sampled_tokens: tl.tensor, CHUNKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    begin_kernel()
    row, chunk = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(chunk_max + row * CHUNKS + chunk, chunk < CHUNKS, float("-inf"))
    row_max = tl.max(values, 0)
    sampled_token = tl.load(tokens + row * CHUNKS + tl.min(tl.where(values == row_max, chunk, BLOCK), 0))
    tl.store(sampled_tokens + row, tl.where(tl.abs(row_max) < float("inf"), sampled_token, NO_TOKEN))
