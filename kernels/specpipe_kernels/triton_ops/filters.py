"""Temperature, top-k, top-p and min-p in one kernel, with no sort. Each filter only raises the row's threshold.

A cheap lower bound leaves few candidates, and the threshold is found by bisection on their ordinals. Probability masses
are integers, so their sums do not depend on the order of summation.
"""

import triton
import triton.language as tl

from ..torch_ops import logits as reference
from ..torch_ops.logits import SamplingParams
from .common import from_ordinal, to_ordinal
from .launch import Kernel, begin_kernel

MIN_TEMPERATURE = tl.constexpr(reference.MIN_TEMPERATURE)
MIN_ORDINAL = tl.constexpr(-0x7F800000)  # the ordinal of -inf
MASS_SCALE = tl.constexpr(2.0**40)  # the mass of the most probable token
CANDIDATE_BLOCK = tl.constexpr(2048)


@triton.jit
def _load_scaled_logits(
    row_ptr: tl.tensor, token: tl.tensor, shift: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return (tl.load(row_ptr + token, token < SIZE, float("-inf")) - shift) / temperature


@triton.jit
def _compute_mass(logits: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    return (tl.exp(logits - row_max) * MASS_SCALE).to(tl.int64)


@triton.jit
def _gather_candidates(
    row_ptr: tl.tensor,
    row_candidates_ptr: tl.tensor,
    lower_bound: tl.tensor,
    shift: tl.tensor,
    temperature: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copy the finite logits that are at least `lower_bound`, and return their count."""
    count = tl.zeros((), tl.int32)
    for start in range(0, SIZE, BLOCK):
        logits = _load_scaled_logits(row_ptr, start + tl.arange(0, BLOCK), shift, temperature, SIZE)
        is_candidate = ((logits >= lower_bound) & (logits > float("-inf"))).to(tl.int32)
        tl.store(row_candidates_ptr + count + tl.cumsum(is_candidate, 0) - 1, logits, is_candidate == 1)
        count += tl.sum(is_candidate, 0)
    tl.debug_barrier()
    return count


@triton.jit
def _sum_weight_above(
    row_candidates_ptr: tl.tensor,
    count: tl.tensor,
    threshold_ordinal: tl.tensor,
    row_max: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((CANDIDATE_BLOCK,), tl.int64)
    for start in range(0, count, CANDIDATE_BLOCK):
        index = start + tl.arange(0, CANDIDATE_BLOCK)
        logits = tl.load(row_candidates_ptr + index, index < count, float("-inf"))
        total += tl.where(to_ordinal(logits) > threshold_ordinal, _compute_mass(logits, row_max) if BY_MASS else 1, 0)
    return tl.sum(total, 0)


@triton.jit
def _bisect_threshold(
    row_candidates_ptr: tl.tensor,
    count: tl.tensor,
    lower_bound: tl.tensor,
    row_max: tl.tensor,
    max_weight: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Return the smallest value >= `lower_bound` such that larger candidates weigh at most `max_weight` in total."""
    low, high = to_ordinal(lower_bound).to(tl.int64), to_ordinal(row_max).to(tl.int64)
    while low < high:
        middle = (low + high) >> 1
        too_low = _sum_weight_above(row_candidates_ptr, count, middle, row_max, BY_MASS) > max_weight
        low, high = tl.where(too_low, middle + 1, low), tl.where(too_low, high, middle)
    return from_ordinal(low.to(tl.int32))


@triton.jit
def _find_top_k_lower_bound(partial_max: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Return a bound, with 16 significant bits, that k entries of `partial_max` reach; -inf if there are fewer."""
    bits, lower_bound = to_ordinal(partial_max) >> 16, tl.full((), MIN_ORDINAL >> 16, tl.int32)
    for power in range(16):
        next_bound = lower_bound + (0x8000 >> power)
        lower_bound = tl.where(tl.sum((bits >= next_bound).to(tl.int32), 0) >= k, next_bound, lower_bound)
    return from_ordinal(lower_bound << 16)


@Kernel
def sampling_params_kernel(
    logits_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    slots: tl.tensor,
    sampling_params: SamplingParams,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin_kernel()
    row_offset, slot = tl.program_id(0).to(tl.int64) * SIZE, tl.load(slots + tl.program_id(0))
    row_ptr, row_candidates_ptr = logits_ptr + row_offset, candidates_ptr + row_offset
    partial_max = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        partial_max = tl.maximum(partial_max, _load_scaled_logits(row_ptr, start + tl.arange(0, BLOCK), 0.0, 1.0, SIZE))
    row_max, temperature = tl.max(partial_max, 0), tl.full((), 1, tl.float32)
    if tl.abs(row_max) == float("inf"):
        return  # `sample_tokens` returns NO_TOKEN for such a row
    if sampling_params.temperature is not None:
        temperature = tl.maximum(tl.load(sampling_params.temperature + slot), MIN_TEMPERATURE)
    shift = tl.where(temperature == 1, 0.0, row_max)
    row_max -= shift
    threshold, count = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32)

    if sampling_params.top_k is not None:
        k = tl.load(sampling_params.top_k + slot)
        if (k > 0) & (k < SIZE):
            threshold = _find_top_k_lower_bound((partial_max - shift) / temperature, k)
            count = _gather_candidates(row_ptr, row_candidates_ptr, threshold, shift, temperature, SIZE, BLOCK)
            threshold = _bisect_threshold(row_candidates_ptr, count, threshold, row_max, k - 1, False)
    if sampling_params.top_p is not None:
        p = tl.load(sampling_params.top_p + slot)
        if p < 1:
            if count > 0:
                total = _sum_weight_above(row_candidates_ptr, count, to_ordinal(threshold) - 1, row_max, True)
            else:
                masses = tl.zeros((BLOCK,), tl.int64)
                for start in range(0, SIZE, BLOCK):
                    masses += _compute_mass(
                        _load_scaled_logits(row_ptr, start + tl.arange(0, BLOCK), shift, temperature, SIZE), row_max
                    )
                total = tl.sum(masses, 0)
                # Tokens below this bound sum to less than 1 - p, so the top-p threshold is above it.
                threshold = row_max + tl.log(0.5 * (1 - p) * total.to(tl.float32) / (MASS_SCALE * SIZE))
                count = _gather_candidates(row_ptr, row_candidates_ptr, threshold, shift, temperature, SIZE, BLOCK)
            threshold = _bisect_threshold(
                row_candidates_ptr, count, threshold, row_max, (total.to(tl.float64) * p).to(tl.int64), True
            )
    if sampling_params.min_p is not None:
        threshold = tl.maximum(threshold, row_max + tl.log(tl.load(sampling_params.min_p + slot)))

    for start in range(0, SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logits = _load_scaled_logits(row_ptr, token, shift, temperature, SIZE)
        tl.debug_barrier()  # in a short row, several threads hold one token
        tl.store(row_ptr + token, tl.where(logits < threshold, float("-inf"), logits), token < SIZE)
