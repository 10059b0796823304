"""Ops on rows of logits, [rows, vocabulary]."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import NO_TOKEN, History, Ranked, unpack_mask

GREEDY = -1
MIN_TEMPERATURE = 1e-30

# SplitMix64, as signed 64-bit integers: the step between counters and the two multipliers.
GOLDEN_GAMMA, MIX_1, MIX_2 = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class SamplingParams(NamedTuple):
    """Each field is [slots]. They apply in this order; None skips a step."""

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None


class LogitsOps:
    def top_k(self, logits: Tensor, k: int) -> Ranked:
        probs, tokens = logits.softmax(-1).topk(k)
        return Ranked(tokens.int(), probs.float())

    def apply_penalties(
        self, logits: Tensor, slots: Tensor, history: History, starts: Tensor, penalties: Tensor
    ) -> None:
        """Penalize each token that occurs in `history` at or after position `starts[slot]`.

        penalties[slot] is (repetition, presence, frequency). A negative logit is multiplied by repetition and any other
        is divided by it; then presence + frequency * count is subtracted.
        """
        is_counted = torch.arange(history.tokens.shape[1], device=slots.device) >= starts[slots, None]
        is_counted &= history.tokens != NO_TOKEN
        counts = torch.zeros_like(logits).scatter_add_(
            1, history.tokens.long().clamp(min=0), is_counted.to(logits.dtype)
        )
        repetition, presence, frequency = penalties[slots].T[..., None]
        penalized = torch.where(logits < 0, logits * repetition, logits / repetition) - (presence + frequency * counts)
        logits.copy_(torch.where(counts > 0, penalized, logits))

    def apply_sequence_bias(
        self, logits: Tensor, slots: Tensor, history: History, token_sequences: Tensor, biases: Tensor, limits: Tensor
    ) -> None:
        """Bias the last token of each sequence whose prefix ends `history`, if its length is below `limits[slot]`.

        `token_sequences` is [slots, sequences, length], last token first and padded with NO_TOKEN; `biases` is [slots,
        sequences].
        """
        token_sequences = token_sequences[slots]
        indexes = history.lengths[:, None] - torch.arange(1, token_sequences.shape[2], device=slots.device)
        suffixes = torch.where(indexes < 0, NO_TOKEN, history.tokens.gather(1, indexes.clamp(min=0)))
        applies = ((token_sequences[..., 1:] == suffixes[:, None]) | (token_sequences[..., 1:] == NO_TOKEN)).all(2)
        applies &= (token_sequences[..., 0] != NO_TOKEN) & (history.lengths < limits[slots])[:, None]
        logits.scatter_add_(
            1, token_sequences[..., 0].long().clamp(min=0), torch.where(applies, biases[slots], 0).to(logits.dtype)
        )

    def apply_token_bitmask(self, row: Tensor, bitmask: Tensor) -> None:
        """Set to -inf the logits of `row` whose bit in `bitmask` is 0."""
        row.masked_fill_(~unpack_mask(bitmask)[: len(row)], -torch.inf)

    def apply_sampling_params(self, logits: Tensor, slots: Tensor, params: SamplingParams) -> None:
        """Apply temperature, top-k, top-p and min-p in place, each with the value of the row's slot."""
        for op, values in zip(
            (self.apply_temperature, self.apply_top_k, self.apply_top_p, self.apply_min_p), params, strict=True
        ):
            if values is not None:
                op(logits, values.index_select(0, slots))

    def apply_temperature(self, logits: Tensor, temperatures: Tensor) -> None:
        """Subtract the row maximum, to prevent overflow, and divide by the temperature. 1 leaves the row unchanged."""
        temperatures = temperatures[:, None].clamp(min=MIN_TEMPERATURE)
        logits.sub_(torch.where(temperatures == 1, 0, logits.amax(1, keepdim=True))).div_(temperatures)

    def apply_min_p(self, logits: Tensor, p: Tensor) -> None:
        """Set to -inf each logit whose probability is below p times the largest."""
        logits.masked_fill_(logits < logits.amax(1, keepdim=True) + p.log()[:, None], -torch.inf)

    def apply_top_k(self, logits: Tensor, k: Tensor) -> None:
        """Set to -inf each logit with at least k larger ones, so ties are kept. k = 0 is a no-op."""
        last = torch.where(k > 0, k, logits.shape[1]).clamp(max=logits.shape[1]) - 1
        threshold = logits.sort(descending=True).values.gather(1, last.long()[:, None])
        logits.masked_fill_(logits < threshold, -torch.inf)

    def apply_top_p(self, logits: Tensor, p: Tensor) -> None:
        """Set to -inf each logit whose larger ones hold more than p of the probability."""
        sorted_logits = logits.sort(descending=True).values
        probs = sorted_logits.double().softmax(-1)
        is_dropped = (probs.cumsum(-1) - probs > p[:, None]) & (p[:, None] < 1)
        logits.masked_fill_(
            logits < sorted_logits.masked_fill(is_dropped, torch.inf).amin(-1, keepdim=True), -torch.inf
        )

    def sample_tokens(self, logits: Tensor, slots: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        """Return the first argmax of each row, after adding Gumbel noise unless the slot's seed is GREEDY.

        The noise depends only on the seed ([slots] int64), the row's position and the token. A row that contains NaN or
        +inf, or no finite logit, gives NO_TOKEN.
        """
        seeds = seeds[slots]
        streams = mix_bits(mix_bits(seeds) + positions)
        tokens = torch.arange(logits.shape[1], device=logits.device)
        uniform = (_shift_right_logical(mix_bits(streams[:, None] + tokens * GOLDEN_GAMMA), 32).double() + 0.5) / 2**32
        row_max, sampled_tokens = (logits + torch.where(seeds[:, None] != GREEDY, -(-uniform.log()).log(), 0)).max(-1)
        return torch.where(row_max.isfinite(), sampled_tokens, NO_TOKEN).int()


def _shift_right_logical(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << 64 - count) - 1)


def mix_bits(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right_logical(bits, 30)) * MIX_1
    bits = (bits ^ _shift_right_logical(bits, 27)) * MIX_2
    return bits ^ _shift_right_logical(bits, 31)
