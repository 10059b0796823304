"""Constants, top-k selection and hashing, shared by the kernels that work on tokens and scores."""

import triton
import triton.language as tl

from .. import tensors
from ..torch_ops import logits

COPY_BLOCK = 1024  # elements that one program copies
NO_TOKEN = tl.constexpr(tensors.NO_TOKEN)
MIX_1, MIX_2 = (tl.constexpr(n % 2**64) for n in (logits.MIX_1, logits.MIX_2))
MIN_SORT_KEY = tl.constexpr(-0x7F800000 << 32)  # the sort key of -inf at the last index


def get_block_size(size: int, min_size: int = 2) -> int:
    return max(triton.next_power_of_2(size), min_size)


@triton.constexpr_function
def round_up_to_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def to_ordinal(values: tl.tensor) -> tl.tensor:
    """Map float32 values to int32 values with the same order."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(bits: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(bits).to(tl.float32, bitcast=True)
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def select_top_k(values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the `count` largest values, padded with -inf, and their indexes.

    Ties go to the lower index, and NaN counts as -inf.
    """
    last_index: tl.constexpr = values.shape[0] - 1
    values = tl.where(values == values, values, float("-inf"))
    keys = (to_ordinal(values).to(tl.int64) << 32) - tl.arange(0, last_index + 1) + last_index
    top_keys = tl.full((BLOCK,), MIN_SORT_KEY, tl.int64)
    for rank in range(count):
        max_key = tl.max(keys, 0)
        top_keys, keys = (
            tl.where(tl.arange(0, BLOCK) == rank, max_key, top_keys),
            tl.where(keys == max_key, MIN_SORT_KEY, keys),
        )
    return from_ordinal((top_keys >> 32).to(tl.int32)), -top_keys.to(tl.int32) + last_index


@triton.jit
def mask_duplicates(tokens: tl.tensor) -> tl.tensor:
    """Replace every occurrence of a token but the first with NO_TOKEN."""
    index = tl.arange(0, tokens.shape[0])
    is_duplicate = (tokens[:, None] == tokens[None, :]) & (index[None, :] < index[:, None])
    return tl.where(tl.sum(is_duplicate.to(tl.int32), 1) > 0, NO_TOKEN, tokens)


@triton.jit
def compute_acceptance_probs(candidates: tl.tensor, features: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Return a softmax over the candidates' linear scores and a score of 0 for "no candidate"."""
    scores = tl.where(candidates != NO_TOKEN, tl.sum(features * weights[None, :], 1), float("-inf"))
    max_score = tl.maximum(tl.max(scores, 0), 0.0)
    exponentials = tl.exp(scores - max_score)
    return exponentials / (tl.sum(exponentials, 0) + tl.exp(-max_score))


@triton.jit
def compute_likelihood_gradient(
    candidates: tl.tensor, features: tl.tensor, probs: tl.tensor, token: tl.tensor
) -> tl.tensor:
    errors = (candidates == token).to(tl.float32) - probs
    return tl.sum(tl.where(candidates[:, None] != NO_TOKEN, errors[:, None] * features, 0.0), 0)


@triton.jit
def store_ranked(
    tokens_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    candidates: tl.tensor,
    probs: tl.tensor,
    rank_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Store the top `rank_count` candidates at `tokens_ptr` and `probs_ptr`, in the layout of `Ranked`."""
    top_probs, indexes = select_top_k(probs, rank_count, BLOCK)
    is_selected = indexes[:, None] == tl.arange(0, candidates.shape[0])[None, :]
    top_tokens, rank = tl.sum(tl.where(is_selected, candidates[None, :], 0), 1), tl.arange(0, BLOCK)
    tl.store(tokens_ptr + rank, tl.where(top_probs > 0, top_tokens, NO_TOKEN), rank < rank_count)
    tl.store(probs_ptr + rank, tl.maximum(top_probs, 0.0), rank < rank_count)


@triton.jit
def mix_bits(bits: tl.tensor) -> tl.tensor:
    """Apply the SplitMix64 finalizer to uint64 `bits`."""
    bits = (bits ^ (bits >> 30)) * MIX_1
    bits = (bits ^ (bits >> 27)) * MIX_2
    return bits ^ (bits >> 31)
