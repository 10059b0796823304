"""Ops on rows of logits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tensors import NO_TOKEN, History, Ranked
from ..torch_ops.logits import GOLDEN_GAMMA, GREEDY, MIN_TEMPERATURE, MIX_1, MIX_2, LogitsOps
from .arrays import as_arrays
from .simd import (
    LANES,
    as_pointer,
    exp,
    is_any_above,
    load,
    load_masked,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store_masked,
)
from .target import jit_helper, jit_kernel

# Gumbel noise is at most 22.9, and below 5.6 unless the top byte of its bits is 0xFF. Both bounds skip logarithms.
MAX_NOISE, TYPICAL_MAX_NOISE, TYPICAL_BITS_LIMIT = 22.9, 5.6, 0xFF000000
UNROLL_STRIDE = 4 * LANES


class NumbaLogitsOps(LogitsOps):
    def top_k(self, logits: Tensor, k: int) -> Ranked:
        return Ranked(*map(torch.from_numpy, _select_top_k(logits.numpy(), k)))

    def apply_penalties(
        self, logits: Tensor, slots: Tensor, history: History, starts: Tensor, penalties: Tensor
    ) -> None:
        _apply_penalties(logits.numpy(), slots.numpy(), as_arrays(history), starts.numpy(), penalties.numpy())

    def apply_sequence_bias(
        self, logits: Tensor, slots: Tensor, history: History, token_sequences: Tensor, biases: Tensor, limits: Tensor
    ) -> None:
        _apply_sequence_bias(
            logits.numpy(), slots.numpy(), as_arrays(history), token_sequences.numpy(), biases.numpy(), limits.numpy()
        )

    def apply_temperature(self, logits: Tensor, temperatures: Tensor) -> None:
        _apply_temperature(logits.numpy(), temperatures.numpy())

    def apply_token_bitmask(self, row: Tensor, bitmask: Tensor) -> None:
        _apply_token_bitmask(row.numpy(), bitmask.numpy())

    def apply_min_p(self, logits: Tensor, p: Tensor) -> None:
        _apply_min_p(logits.numpy(), p.numpy())

    def apply_top_k(self, logits: Tensor, k: Tensor) -> None:
        _apply_top_k(logits.numpy(), k.numpy())

    def apply_top_p(self, logits: Tensor, p: Tensor) -> None:
        _apply_top_p(logits.numpy(), p.numpy())

    def sample_tokens(self, logits: Tensor, slots: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        return torch.from_numpy(_sample_tokens(logits.numpy(), slots.numpy(), positions.numpy(), seeds.numpy()))


@jit_helper
def _load_logits(row: Any, start: int) -> Any:
    return load_masked(as_pointer(row.ctypes.data, np.float32), start, len(row), splat(-np.inf))


@jit_helper
def _find_row_max(row: Any) -> float:
    base, unrolled_end = as_pointer(row.ctypes.data, np.float32), len(row) - len(row) % UNROLL_STRIDE
    lane_maxima = splat(-np.inf)
    for start in range(0, unrolled_end, UNROLL_STRIDE):
        pairs = maximum(load(base, start), load(base, start + LANES))
        lane_maxima = maximum(
            maximum(pairs, maximum(load(base, start + 2 * LANES), load(base, start + 3 * LANES))), lane_maxima
        )
    for start in range(unrolled_end, len(row), LANES):
        lane_maxima = maximum(_load_logits(row, start), lane_maxima)
    return reduce_max(lane_maxima)


@jit_helper
def _skip_below(row: Any, start: int, threshold: Any) -> int:
    """Return the start of the next vector that may hold NaN or a value above `threshold`."""
    base, thresholds = as_pointer(row.ctypes.data, np.float32), splat(threshold)
    while start + LANES <= len(row) and not is_any_above(load(base, start), thresholds):
        start += LANES
    return start


@jit_helper
def insert_ranked(ids: Any, values: Any, new_id: int, value: float) -> None:
    """Insert `value` into the descending `values`, after equal entries, and drop the last entry."""
    rank = len(ids) - 1
    while rank > 0 and values[rank - 1] < value:
        ids[rank], values[rank] = ids[rank - 1], values[rank - 1]
        rank -= 1
    ids[rank], values[rank] = new_id, value


@jit_kernel
def _select_top_k(logits: Any, k: int) -> tuple[Any, Any]:
    tokens, probs = np.empty((len(logits), k), np.int32), np.empty((len(logits), k), np.float32)
    for index in range(len(logits)):
        row, top_tokens, top_values = logits[index], tokens[index], probs[index]
        for rank in range(k):
            top_tokens[rank], top_values[rank] = NO_TOKEN, -np.inf
        start = 0
        while start < len(row):
            for token in range(start, min(start + LANES, len(row))):
                if row[token] > top_values[k - 1]:
                    insert_ranked(top_tokens, top_values, token, row[token])
            start = _skip_below(row, start + LANES, top_values[k - 1])
        row_max, total = top_values[0], splat(0.0)
        for start in range(0, len(row), LANES):
            total = total + exp(_load_logits(row, start) - splat(row_max))
        for rank in range(k):
            top_values[rank] = np.exp(top_values[rank] - row_max) / reduce_sum(total)
    return tokens, probs


@jit_kernel
def _apply_penalties(logits: Any, slots: Any, history: Any, starts: Any, penalties: Any) -> None:
    counts = np.empty(logits.shape[1], np.float32)  # only the entries of the history's tokens are touched
    for index, slot in enumerate(slots):
        row, tokens = logits[index], history.tokens[index, starts[slot] : history.lengths[index]]
        repetition, presence, frequency = penalties[slot, 0], penalties[slot, 1], penalties[slot, 2]
        for token in tokens:
            counts[token] = 0
        for token in tokens:
            counts[token] += token != NO_TOKEN
        for token in tokens:
            if counts[token]:
                scaled = row[token] * repetition if row[token] < 0 else row[token] / repetition
                row[token], counts[token] = scaled - (presence + frequency * counts[token]), 0


@jit_kernel
def _apply_sequence_bias(logits: Any, slots: Any, history: Any, token_sequences: Any, biases: Any, limits: Any) -> None:
    for index, slot in enumerate(slots):
        length = history.lengths[index]
        for sequence_index, sequence in enumerate(token_sequences[slot]):
            applies = sequence[0] != NO_TOKEN and length < limits[slot]
            for offset in range(1, len(sequence)):
                applies &= sequence[offset] == NO_TOKEN or (
                    offset <= length and history.tokens[index, length - offset] == sequence[offset]
                )
            if applies:
                logits[index, sequence[0]] += biases[slot, sequence_index]


@jit_kernel
def _apply_temperature(logits: Any, temperatures: Any) -> None:
    for index, temperature in enumerate(temperatures):
        if temperature != 1:
            row, divisor = logits[index], max(temperature, np.float32(MIN_TEMPERATURE))
            row_max = _find_row_max(row)
            for token in range(len(row)):
                row[token] = (row[token] - row_max) / divisor


@jit_kernel
def _apply_token_bitmask(row: Any, bitmask: Any) -> None:
    for word in range(-(-len(row) // 32)):
        part = row[32 * word : 32 * word + 32]
        for bit in range(len(part)):
            part[bit] = part[bit] if bitmask[word] >> np.int32(bit) & 1 else -np.inf


@jit_kernel
def _apply_min_p(logits: Any, p: Any) -> None:
    for index, row in enumerate(logits):
        threshold = _find_row_max(row) + np.log(p[index])
        for token in range(len(row)):
            row[token] = np.float32(-np.inf) if row[token] < threshold else row[token]


@jit_helper
def _to_sort_key(bits: Any) -> Any:
    """Map a float32's `bits` to an integer with the same sort order."""
    return np.int32(-(bits & 0x7FFFFFFF) if bits < 0 else bits)


@jit_helper
def _mask_tail(row: Any, bits: Any, sort_keys: Any, weights: Any, max_weight: int) -> None:
    """Set to -inf each logit whose larger candidates' `weights` sum to over `max_weight`. Bisects on sort keys."""
    low, high = -(1 << 31), (1 << 31) - 1
    while low < high:
        middle, weight_above = np.int32((low + high) >> 1), 0
        for i in range(len(sort_keys)):
            weight_above += weights[i] if sort_keys[i] > middle else 0
        low, high = (((low + high) >> 1) + 1, high) if weight_above > max_weight else (low, (low + high) >> 1)
    for token in range(len(row)):
        row[token] = row[token] if _to_sort_key(bits[token]) >= low else -np.inf


@jit_kernel
def _apply_top_k(logits: Any, k: Any) -> None:
    vocabulary_size, bits = logits.shape[1], logits.view(np.int32)
    sort_keys, weights = np.empty(vocabulary_size, np.int32), np.empty(vocabulary_size, np.int64)
    for index in range(len(logits)):
        if 0 < k[index] < vocabulary_size:
            # Each of k parts of the row has a logit >= lower_bound, so the k largest are >= lower_bound too.
            row, lower_bound, count = logits[index], np.float32(np.inf), 0
            for part in range(k[index]):
                lower_bound = min(
                    lower_bound,
                    _find_row_max(row[part * vocabulary_size // k[index] : (part + 1) * vocabulary_size // k[index]]),
                )
            for token in range(vocabulary_size):
                sort_keys[count], weights[count] = _to_sort_key(bits[index, token]), 1
                count += row[token] >= lower_bound
            _mask_tail(row, bits[index], sort_keys[:count], weights[:count], np.int64(k[index] - 1))


@jit_kernel
def _apply_top_p(logits: Any, p: Any) -> None:
    vocabulary_size, bits = logits.shape[1], logits.view(np.int32)
    sort_keys, weights, masses = (
        np.empty(vocabulary_size, np.int32),
        np.empty(vocabulary_size, np.int64),
        np.empty(vocabulary_size, np.float32),
    )
    for index in range(len(logits)):
        if p[index] < 1:
            row = logits[index]
            row_max, total, count = splat(_find_row_max(row)), splat(0.0), 0
            for start in range(0, vocabulary_size, LANES):
                mass = exp(_load_logits(row, start) - row_max) * splat(2.0**40)  # summed as integers below
                store_masked(as_pointer(masses.ctypes.data, np.float32), start, vocabulary_size, mass)
                total = total + mass
            # Tokens below lower_bound cannot sum to 1 - p, so the cutoff is above them.
            lower_bound = np.float32(0.5 * (1 - p[index]) * reduce_sum(total) / vocabulary_size)
            for token in range(vocabulary_size):
                if masses[token] >= lower_bound:
                    sort_keys[count], weights[count] = _to_sort_key(bits[index, token]), masses[token]
                    count += 1
            _mask_tail(
                row, bits[index], sort_keys[:count], weights[:count], np.int64(p[index] * np.float64(reduce_sum(total)))
            )


@jit_helper
def _shift_right(bits: Any, count: int) -> Any:
    return np.int64(np.uint64(bits) >> np.uint64(count))


@jit_helper
def mix_bits(bits: Any) -> Any:
    """Unsigned arithmetic: the compiler may assume that signed products never overflow."""
    bits = np.int64(np.uint64(bits ^ _shift_right(bits, 30)) * np.uint64(MIX_1))
    bits = np.int64(np.uint64(bits ^ _shift_right(bits, 27)) * np.uint64(MIX_2))
    return bits ^ _shift_right(bits, 31)


@jit_helper
def _sample_row(row: Any, seed: int, position: int) -> int:
    row_max, sampled_token, start = _find_row_max(row), NO_TOKEN, 0
    if not np.isfinite(row_max):
        return NO_TOKEN
    stream = np.uint64(mix_bits(np.int64(np.uint64(mix_bits(seed)) + np.uint64(position))))
    max_noise, best_score = (
        (0.0, np.float64(row_max)) if seed == GREEDY else (MAX_NOISE, row_max - 4.0)
    )  # noise is above -3.2
    while start < len(row):
        for token in range(start, min(start + LANES, len(row))):
            value = np.float64(row[token])
            if np.isnan(value):
                return NO_TOKEN
            if seed != GREEDY:
                bits = _shift_right(mix_bits(np.int64(stream + np.uint64(token) * np.uint64(GOLDEN_GAMMA))), 32)
                if value + (TYPICAL_MAX_NOISE if bits < TYPICAL_BITS_LIMIT else MAX_NOISE) < best_score:
                    continue
                value -= np.log(-np.log((bits + 0.5) / 2.0**32))
            if value > best_score or (value == best_score and sampled_token == NO_TOKEN):
                best_score, sampled_token = value, token
        start = _skip_below(row, start + LANES, best_score - max_noise - 0.01 - 1e-6 * abs(best_score))
    return sampled_token


@jit_kernel
def _sample_tokens(logits: Any, slots: Any, positions: Any, seeds: Any) -> Any:
    sampled_tokens = np.empty(len(logits), np.int32)
    for index in range(len(logits)):
        sampled_tokens[index] = _sample_row(logits[index], seeds[slots[index]], positions[index])
    return sampled_tokens
