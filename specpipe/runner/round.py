"""The device work of the one round: draft, score, process logits and verify, commit."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from specpipe_kernels.tensors import NO_TOKEN, Layout, Path, Rows, Tree

from ..core.draft import Draft, TargetOutput, create_layout
from ..logits.chain import LogitsChain
from ..logits.logprobs import Logprobs
from ..model.batch import Batch
from ..model.decoder import DecoderOutput
from .layout_buffer import LayoutBuffer
from .stage_timer import StageEvents
from .stages import Stages

SlotLogprobs = dict[int, list[Logprobs]]


class DraftRows(NamedTuple):
    draft: Draft
    layout: Layout
    rows: Rows


class Round:
    """Each method only launches work, unless a stage declares that it needs the host. The result is in `path`."""

    def __init__(self, stages: Stages, batch: Batch, chain: LogitsChain, commit_cache: Callable[..., None]) -> None:
        self._stages, self._batch, self._chain, self._commit_cache = stages, batch, chain, commit_cache
        self._backend, self.events = batch.backend, StageEvents(batch.backend)
        self.layout_buffer = LayoutBuffer(batch, batch.slot_count * (1 + stages.tree.max_nodes))
        self.path = Path.empty(batch.slot_count, 1 + stages.tree.max_depth, batch.device)
        self.drafts_on_host = stages.tree.batch is not batch
        self._roots = Tree.empty(batch.slot_count, 1, batch.device)

    def build_draft(self, padded_row_count: int | None = None) -> DraftRows:
        """With `padded_row_count`, the layout is the one that was uploaded to `layout_buffer`."""
        self.events.record_start()
        draft, device = self._stages.tree.build_draft(), self._backend.device
        if self.drafts_on_host:
            uploaded = Tree(*(part.to(device, non_blocking=True) for part in draft.tree))
            draft = replace(draft, tree=uploaded, host_copy=draft.tree)
        self.events.record_end("draft")
        if padded_row_count is None:
            return self._build_rows(draft, create_layout(draft.sizes, device))
        layout, is_padding = self.layout_buffer.get_layout(padded_row_count)
        drafted = self._build_rows(draft, layout)
        if padded_row_count > 1:
            drafted.rows.mask[:, 0].bitwise_or_(is_padding)
        return drafted

    def _build_rows(self, draft: Draft, layout: Layout) -> DraftRows:
        rows = self._backend.tree.build_rows(self._batch.sequences, draft.tree, layout.slots, layout.nodes)
        return DraftRows(draft, layout, rows)

    def score_draft(self, drafted: DraftRows, forward: Callable[[Rows], DecoderOutput]) -> TargetOutput:
        if self._chain.needs_host:
            _ = drafted.draft.on_host  # read now, so that the host can process the nodes while the device scores them
        target_output = TargetOutput(*drafted, *forward(drafted.rows))
        self.events.record_end("score")
        return target_output

    def verify_draft(self, target_output: TargetOutput) -> SlotLogprobs:
        """Fill `path`, and return its logprobs for the slots that request them."""
        self._stages.verifier.verify(target_output, self.path)
        logprobs = {}
        for slot, request in self._batch.requests.items():
            if request.logits.top_logprob_count is not None:
                steps = zip(self.path.nodes[slot].tolist(), self.path.tokens[slot].tolist(), strict=True)
                logprobs[slot] = [
                    self._chain.compute_logprobs(target_output, slot, *it) for it in steps if it[1] != NO_TOKEN
                ]
        self.events.record_end("verify")
        return logprobs

    def commit_path(self, target_output: TargetOutput) -> None:
        if not self.drafts_on_host:
            self._stages.drafter.commit(target_output, self.path)
        self.events.record_end("learn")
        self._append_path(first_step=1)
        self.events.record_end("commit")

    def _append_path(self, first_step: int) -> None:
        self._commit_cache(self._batch.sequences.lengths, self.path, first_step)
        self._backend.tree.append_path(self._batch.sequences, self.path)

    def sample_first_tokens(self, outputs: dict[int, DecoderOutput]) -> tuple[Draft, SlotLogprobs]:
        """Verify and commit a draft of roots alone, which prefill has scored. `outputs` is in slot order."""
        sizes = tuple(int(slot in outputs) for slot in range(self._batch.slot_count))
        self._backend.tree.init_roots(self._batch.sequences, self._roots)
        drafted = self._build_rows(Draft(self._roots, sizes, sizes), create_layout(sizes, self._backend.device))
        logits = torch.stack([output.logits[-1] for output in outputs.values()])
        hidden = torch.stack([output.hidden[:, -1] for output in outputs.values()], 1)
        logprobs = self.verify_draft(TargetOutput(*drafted, logits, hidden))
        self._append_path(first_step=0)
        return drafted.draft, logprobs
