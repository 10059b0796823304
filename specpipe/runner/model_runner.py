"""`ModelRunner`: launches a `StepPlan` on the device, and collects its outputs on the host."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from cachetools import LRUCache

from specpipe_kernels.tensors import NO_TOKEN, Path

from ..cache import CachePlan
from ..core.batch import round_up_to_bucket
from ..core.draft import Draft, TargetOutput
from ..core.runtime import MemoryBudget
from ..core.trace import record_trace
from ..drafter import Drafter, SupportsGraphCapture
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from ..model.decoder import Decoder
from ..model.weights import Model
from ..tree.base import Shape
from .captured_round import CapturedRound
from .host_copy import AsyncHostCopy
from .prefill import PrefillChunks
from .round import Round, SlotLogprobs
from .slots import SlotManager
from .stage_timer import StageTimer
from .stages import Stages
from .step_plan import SlotOutput, StepOutput, StepPlan

NO_FINITE_LOGIT = "no token can follow: the logits are not finite, or the processors banned every token"
MAX_CAPTURED_ROUNDS = 256


def count_max_rows(plan: CachePlan) -> int:
    """The most rows in a forward pass: one token budget of prefill, and a full tree for every slot."""
    return plan.chunk + plan.slot_count * plan.scratch_rows


def count_max_logit_rows(plan: CachePlan, drafter: Drafter) -> int:
    """A slot in prefill has no tree, so the logits of its root need no row of their own."""
    return plan.slot_count * plan.scratch_rows + min(plan.slot_count * drafter.prompt_logit_rows, plan.chunk)


@dataclass
class PendingRound:
    target_output: TargetOutput
    logprobs: SlotLogprobs
    host_copy: AsyncHostCopy
    shape: Shape | None
    is_asynchronous: bool  # whether it is one graph, whose launch did not wait for the device


@dataclass
class PendingStep:
    """No slot may be started or released until it has been collected."""

    plan: StepPlan
    prefill: PrefillChunks
    round: PendingRound | None = None
    timer: StageTimer = field(default_factory=StageTimer)

    @property
    def is_asynchronous(self) -> bool:
        return self.round is not None and self.round.is_asynchronous


class ModelRunner:
    def __init__(self, model: Model, stages: Stages, plan: CachePlan) -> None:
        self.stages, self.backend, tree, drafter = stages, model.backend, stages.tree, stages.drafter
        stages.validate_target(model.model_info)
        drafter.configure_for_batch(plan, MemoryBudget.from_backend(model.backend))
        self.cache, self.batch = plan.allocate_cache(model.backend), Batch(model, plan, tree.max_depth)
        self.chain = LogitsChain(stages.logits, self.batch)
        drafts_on_host = not (model.backend.is_host_memory or drafter.uses_device)
        draft_batch = self.batch.create_host_mirror() if drafts_on_host else self.batch
        tree.attach_batch(draft_batch, self.chain)
        drafter.attach(draft_batch, tree.expanded_node_count)
        stages.verifier.attach(self.batch, self.chain)
        self.decoder = Decoder(
            model, self.cache, count_max_rows(plan), drafter.hidden_layers, count_max_logit_rows(plan, drafter)
        )
        self.slots = SlotManager(stages, self.batch, self.chain, self.decoder)
        self._round = Round(stages, self.batch, self.chain, self.cache.commit_path)
        self._prepare_drafter = drafter.prepare if isinstance(drafter, SupportsGraphCapture) else None
        self._captured_rounds: LRUCache[Hashable, CapturedRound] = LRUCache(MAX_CAPTURED_ROUNDS)
        # The tokens after EOS that a discarded round adds would overwrite a recurrent state that is worth caching.
        keeps_recurrent_state = plan.policy.reuse and any(group.recurrence for group in plan.groups)
        self._can_run_ahead = drafter.can_run_ahead and not keeps_recurrent_state

    def execute(self, plan: StepPlan) -> PendingStep:
        """Launch the plan's forward pass. Every decoding slot will advance by at least one token."""
        chunks = PrefillChunks(plan.prefill_counts, self.slots.prefills, self.stages.drafter.prompt_logit_rows)
        step = PendingStep(plan, chunks)
        self.batch.sources.clear()
        self.batch.failures.clear()
        if plan.decode_slots:
            step.round = self._launch_round(step)
        elif chunks.row_count:
            chunks.run_forward(self.decoder, None)
        return step

    def _launch_round(self, step: PendingStep) -> PendingRound:
        stages, round_, start = self.stages, self._round, time.perf_counter()
        stages.tree.batch.is_draining = step.plan.is_draining
        shape = stages.tree.plan_shape()
        drafter_key = self._prepare_drafter(shape.depth if shape else None) if self._prepare_drafter else None
        if self.chain.grammar.guided_slots and not stages.tree.can_read_draft:
            stages.tree.stage_forced_tokens()
        step.timer.add_host_time("draft", start)
        verifies_on_host = self._verifies_on_host()
        is_captured = not (drafter_key is None or step.plan.prefill_counts or self.batch.traced_slots)
        if shape and is_captured:
            target_output, logprobs = self._get_captured_round(shape, drafter_key, verifies_on_host).launch_round(
                shape.sizes
            )
        else:
            forward = (
                partial(step.prefill.run_forward, self.decoder) if step.prefill.row_count else self.decoder.forward
            )
            target_output = round_.score_draft(round_.build_draft(), forward)
            logprobs = round_.verify_draft(target_output)
            round_.commit_path(target_output)
        host_copy = self._copy_to_host(target_output.draft)
        return PendingRound(
            target_output, logprobs, host_copy, shape, bool(shape and is_captured and not verifies_on_host)
        )

    def _verifies_on_host(self) -> bool:
        has_logprobs = any(request.logits.top_logprob_count is not None for request in self.batch.requests.values())
        return has_logprobs or self.chain.needs_host or self.stages.verifier.needs_host

    def _get_captured_round(self, shape: Shape, drafter_key: Hashable, verifies_on_host: bool) -> CapturedRound:
        """The key is all that the launches depend on. It does not say which slots are in use."""
        row_count = self._round.layout_buffer.count_padded_rows(shape.sizes)
        verifier_key = bool(self.chain.grammar.guided_slots) if verifies_on_host else self.chain.get_graph_key()
        key = (
            shape.depth,
            shape.width,
            row_count,
            round_up_to_bucket(len(self.batch.requests)),
            drafter_key,
            verifier_key,
        )
        if key not in self._captured_rounds:
            arguments = self._round, self.decoder, self.backend.graphs, row_count, verifies_on_host
            self._captured_rounds[key] = CapturedRound(*arguments)
        return self._captured_rounds[key]

    def _copy_to_host(self, draft: Draft) -> AsyncHostCopy:
        return AsyncHostCopy(self.backend, self._round.events.timestamps, self._round.path, draft.tree)

    def count_tokens_to_run_ahead(self, step: PendingStep) -> int | None:
        """The most tokens that `step` adds to a slot, if the next round can be launched before they are known."""
        if not (self._can_run_ahead and step.round and step.round.shape and step.is_asynchronous):
            return None
        tree, token_count = self.stages.tree, 1 + step.round.shape.depth
        # A fixed tree is cut to the remaining tokens on the host, and any other tree on the device.
        required_count = token_count + tree.max_depth * tree.has_fixed_shape
        fits = all(self.batch.get_remaining_tokens(slot) >= required_count for slot in step.plan.decode_slots)
        return token_count if fits else None

    def collect_outputs(self, step: PendingStep) -> StepOutput:
        """Wait for the device, and append the new tokens to the host's copy of the batch."""
        output, prefill_seconds = StepOutput(prompt_logprobs=step.prefill.prompt_logprobs), 0.0
        if step.round:
            output.slots = self._collect_round(step.round, step.timer)
            output.stage_seconds = step.timer.stop_timer()
            if not step.plan.prefill_counts:
                return output
            prefill_fraction = step.prefill.row_count / (step.prefill.row_count + len(step.round.target_output.logits))
            prefill_seconds = output.stage_seconds["score"] * prefill_fraction
            output.stage_seconds["score"] -= prefill_seconds
            step.timer.restart_timer()
        output.slots |= self._finish_prefill(step.prefill)
        prefill_seconds += sum(step.timer.stop_timer().values())
        weights = {slot: max(count, 1) for slot, count in step.plan.prefill_counts.items()}
        output.prefill_seconds = {slot: prefill_seconds * it / sum(weights.values()) for slot, it in weights.items()}
        return output

    def _collect_round(self, pending: PendingRound, timer: StageTimer) -> dict[int, SlotOutput]:
        timestamps, path, tree = pending.host_copy.wait_for_results()
        draft, start = replace(pending.target_output.draft, host_copy=tree), time.perf_counter()
        self.stages.tree.observe_draft(tree, pending.shape)
        if self._round.drafts_on_host:
            self.stages.drafter.commit(replace(pending.target_output, draft=draft), path)
        timer.add_host_time("learn", start)
        timer.add_device_times(timestamps)
        return self._read_path(draft, path, pending.logprobs)

    def _finish_prefill(self, chunks: PrefillChunks) -> dict[int, SlotOutput]:
        """Show the chunks to the drafter and the prefix cache. A slot whose prompt is complete starts decoding."""
        batch, states, sampling_outputs = self.batch, self.slots.prefills, {}
        for slot, count in chunks.token_counts.items():
            batch.resume_slot(slot)
            state, start = states[slot], states[slot].computed_count
            state.computed_count += count
            if count:
                self.stages.drafter.prompt(slot, range(start, start + count), chunks.outputs[slot])
            self.decoder.save_prefix(slot, state.prefix.tokens[: state.computed_count])
            if state.remaining_count:
                batch.pause_slot(slot)
                continue
            self.chain.start_request(slot, batch.requests[slot])
            if states.pop(slot).samples_token:
                sampling_outputs[slot] = chunks.outputs[slot]
        if not sampling_outputs:
            self.backend.wait_for_device()  # so that the chunks' time is their own
            return {}
        batch.failures.clear()
        draft, logprobs = self._round.sample_first_tokens(sampling_outputs)
        _, path, tree = self._copy_to_host(draft).wait_for_results()
        return self._read_path(replace(draft, host_copy=tree), path, logprobs)

    def _read_path(self, draft: Draft, path: Path, logprobs: SlotLogprobs) -> dict[int, SlotOutput]:
        if self._round.drafts_on_host:
            mirror = self.stages.tree.batch
            mirror.backend.tree.append_path(mirror.sequences, path)
        batch, path_tokens, outputs = self.batch, path.tokens.tolist(), {}
        for slot, count in enumerate(path.counts.tolist()):
            if not count:
                continue
            tokens, failure, trace = path_tokens[slot][:count], None, None
            if tokens[-1] == NO_TOKEN:
                failure = batch.failures.get((slot, tuple(tokens[:-1])), NO_FINITE_LOGIT)
            if batch.requests[slot].is_traced:
                trace = record_trace(batch, slot, draft, path, self.stages.drafter.name)
            drafted_count = len(draft.on_host.list_used_nodes(slot, range(1, draft.acceptable[slot])))
            outputs[slot] = SlotOutput(tokens, drafted_count, logprobs.get(slot, []), failure, trace)
            batch.texts[slot] += tokens
        return outputs

    def reset_state(self) -> None:
        """Clear the prefix cache, and return the drafter and the tree to their initial state."""
        self.decoder.reset_cache()
        self.stages.drafter.forget()
        self.stages.tree.reset_state()
