"""The prefill chunks of one forward pass."""

from itertools import chain

import torch

from specpipe_kernels.tensors import Rows

from ..logits.logprobs import Logprobs, compute_row_logprobs
from ..model.decoder import Decoder, DecoderOutput
from .slots import PrefillState


class PrefillChunks:
    """A root that prefill runs goes to a scratch row, so that the state before it can enter the prefix cache."""

    def __init__(self, token_counts: dict[int, int], states: dict[int, PrefillState], min_logit_rows: int) -> None:
        """`min_logit_rows` is how many of a prompt's last positions need logits for the drafter."""
        self.token_counts, self._states = dict(sorted(token_counts.items())), states
        self.row_count = 0
        self._logit_rows: list[int] = []
        self._spans: dict[int, tuple[slice, slice]] = {}  # each slot's logits and rows
        for slot, count in self.token_counts.items():
            state, first_logit, end = states[slot], len(self._logit_rows), self.row_count + count
            logit_count = max(min_logit_rows, state.samples_token) - (state.remaining_count - count)
            self._logit_rows += range(end - min(logit_count, count), end)
            self._spans[slot] = slice(first_logit, len(self._logit_rows)), slice(self.row_count, end)
            self.row_count = end
        self.outputs: dict[int, DecoderOutput] = {}
        self.prompt_logprobs: dict[int, dict[int, Logprobs]] = {}  # by slot and position

    def run_forward(self, decoder: Decoder, tree_rows: Rows | None) -> DecoderOutput:
        """Run the chunks in one pass behind `tree_rows`, fill `outputs`, and return the output of `tree_rows`."""
        parts, offset = ([tree_rows], len(tree_rows.tokens)) if tree_rows else ([], 0)
        parts += (self._build_rows(decoder, slot, count) for slot, count in self.token_counts.items() if count)
        logit_rows = torch.tensor([*range(offset), *(offset + row for row in self._logit_rows)], dtype=torch.int32)
        scored_slots = [slot for slot in self.token_counts if self._states[slot].top_logprob_count is not None]
        forward = decoder.forward_keeping_hidden if scored_slots else decoder.forward
        logits, hidden = forward(Rows.concatenate(parts), logit_rows)
        for slot in scored_slots:
            self._score_prompt(decoder, slot, offset + self._spans[slot][1].start)
        for slot, (logit_span, row_span) in self._spans.items():
            self.outputs[slot] = DecoderOutput(logits[offset:][logit_span], hidden[:, offset:][:, row_span])
        return DecoderOutput(logits[:offset], hidden[:, :offset].contiguous())

    def _score_prompt(self, decoder: Decoder, slot: int, first_row: int) -> None:
        """A row predicts the token after its own."""
        state, first_position = self._states[slot], self._states[slot].computed_count + 1
        tokens = [*state.prefix.tokens, state.root][first_position : first_position + self.token_counts[slot]]
        rows = chain.from_iterable(decoder.iterate_logits(range(first_row, first_row + len(tokens))))
        self.prompt_logprobs[slot] = {
            position: compute_row_logprobs(logits, token, state.top_logprob_count or 0)
            for position, (logits, token) in enumerate(zip(rows, tokens, strict=True), first_position)
        }

    def _build_rows(self, decoder: Decoder, slot: int, count: int) -> Rows:
        state = self._states[slot]
        tokens = state.prefix.tokens[state.computed_count : state.computed_count + count]
        has_root = len(tokens) < count
        tokens_on_device = torch.tensor(tokens + [state.root] * has_root, dtype=torch.int32, device=decoder.ops.device)
        rows = decoder.build_prefill_rows(slot, state.computed_count, tokens_on_device)
        rows.mask[-1, 0] = has_root
        return rows
