"""Runs the logits processors on any nodes of a draft, and samples the target's token at each."""

from collections.abc import Hashable

import torch
from torch import Tensor

from specpipe_kernels.torch_ops.logits import GREEDY

from ..core.draft import TargetOutput
from ..core.logits_settings import LEADING_PROCESSORS, LogitsSettings
from ..core.tokenized_request import TokenizedRequest
from ..model.batch import Batch
from .bad_strings import BadStringsProcessor
from .custom import CustomProcessor
from .grammar import GrammarProcessor
from .logprobs import Logprobs, compute_row_logprobs
from .no_repeat import NoRepeatNgramProcessor
from .nodes import NodeContext
from .processors import DEVICE_PROCESSORS, Processor, SamplingProcessor

PROCESSOR_CLASSES = DEVICE_PROCESSORS | {
    "no_repeat_ngram_size": NoRepeatNgramProcessor,
    "bad_strings": BadStringsProcessor,
}


class LogitsChain:
    def __init__(self, settings: LogitsSettings, batch: Batch) -> None:
        self.batch, self.grammar = batch, GrammarProcessor("grammar", batch)
        self._processors: list[Processor] = []
        names = [*LEADING_PROCESSORS, *settings.order]
        if "bad_words" in names:
            names.insert(names.index("bad_words"), "bad_strings")
        for name in names:
            previous = self._processors[-1] if self._processors else None
            if not (isinstance(previous, SamplingProcessor) and previous.try_fuse(name)):
                self._processors.append(
                    self.grammar if name == "grammar" else PROCESSOR_CLASSES.get(name, CustomProcessor)(name, batch)
                )
        self._seeds = torch.zeros(batch.slot_count, dtype=torch.int64, device=batch.device)
        self._buffer = torch.empty(0)
        self._refresh_active_processors()

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        self._seeds[slot] = request.seed if request.is_sampled else GREEDY
        for processor in self._processors:
            processor.start_request(slot, request)
        self._refresh_active_processors()

    def release_slot(self, slot: int) -> None:
        self.grammar.release_slot(slot)
        self._refresh_active_processors()

    def _refresh_active_processors(self) -> None:
        requests = self.batch.requests.values()
        self._active_processors = [processor for processor in self._processors if processor.refresh_active()]
        self.needs_host = any(processor.needs_host for processor in self._active_processors)
        self.has_callables = any(isinstance(processor, CustomProcessor) for processor in self._active_processors)
        self.is_argmax = not self._active_processors and not any(request.is_sampled for request in requests)

    def get_graph_key(self) -> Hashable:
        """Return everything except the rows that the kernel launches of `sample_tokens` depend on."""
        return tuple(processor.get_graph_key() for processor in self._active_processors)

    def process_logits(self, target_output: TargetOutput, rows: slice) -> Tensor:
        """Return the processed logits of `rows`. The result is valid until the next call."""
        raw_logits = target_output.logits[rows]
        if not self._active_processors:
            return raw_logits
        logits, nodes = self._copy_logits(raw_logits), NodeContext(self.batch, target_output, rows)
        for processor in self._active_processors:
            processor.process_rows(logits, nodes)
        return logits

    def _copy_logits(self, raw_logits: Tensor) -> Tensor:
        """Reuse one buffer on a CPU, where a new one page-faults every round. A graph needs its own allocation."""
        if not self.batch.backend.is_host_memory:
            return raw_logits.clone()
        if len(raw_logits) > len(self._buffer):
            self._buffer = torch.empty_like(raw_logits)
        return self._buffer[: len(raw_logits)].copy_(raw_logits)

    def sample_tokens(self, target_output: TargetOutput, rows: slice) -> Tensor:
        """Return the token that autoregressive decoding emits after each row's node: noise is keyed by position."""
        slots, positions = target_output.rows.slots[rows], target_output.rows.positions[rows]
        return self.batch.backend.logits.sample_tokens(
            self.process_logits(target_output, rows), slots, positions, self._seeds
        )

    def apply_sampling_params(self, logits: Tensor, slots: Tensor) -> None:
        """Apply the slots' temperature and filters to a drafter's logits, in place."""
        for processor in self._active_processors:
            if isinstance(processor, SamplingProcessor):
                processor.apply_sampling_params(logits, slots)

    def compute_logprobs(self, target_output: TargetOutput, slot: int, node: int, token: int) -> Logprobs:
        settings, row = self.batch.requests[slot].logits, target_output.draft.get_row_index(slot, node)
        logits = (
            self.process_logits(target_output, slice(row, row + 1))[0]
            if settings.processed_logprobs
            else target_output.logits[row]
        )
        return compute_row_logprobs(logits, token, settings.top_logprob_count or 0)
