"""`EngineCore`: the loop of schedule, execute and collect."""

import time

from ..cache import CachePlan
from ..core.errors import UserError
from ..model.weights import Model
from ..runner.model_runner import ModelRunner, PendingStep
from ..runner.stages import Stages
from .request_state import RequestOutput, RequestState
from .scheduler import Scheduler


class EngineCore:
    """It is not thread-safe: one thread owns it."""

    def __init__(self, model: Model, stages: Stages, plan: CachePlan) -> None:
        self.runner = ModelRunner(model, stages, plan)
        self.scheduler = Scheduler(self.runner.slots)
        self.pending_step: PendingStep | None = None  # a round that a GPU runs between two calls of `step`
        self._rows_per_tree = 1.0  # in the last round

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add_request(self, state: RequestState) -> None:
        self.scheduler.waiting.append(state)

    def abort_request(self, state: RequestState) -> None:
        """It gets no more outputs, and its slot is released before the next plan."""
        if not state.finish and state in self.scheduler.waiting:
            self.scheduler.waiting.remove(state)
        state.finish = state.finish or ("cancelled", None)

    def step(self) -> list[RequestOutput]:
        """Run one forward pass of the target, and return the outputs of the requests that it served.

        While the batch does not change, a GPU gets its next round before the host has read this one's tokens or,
        if the drafter needs those, before the caller processes them.
        """
        start = time.perf_counter()
        step, self.pending_step = self.pending_step, None
        if step:
            step.timer.resume_timer()
        elif plan := self.scheduler.schedule(self._rows_per_tree):
            step = self.runner.execute(plan)
            step.timer.include_time_since(start)
        else:
            return []
        if in_flight_count := self.runner.count_tokens_to_run_ahead(step):
            self._launch_same_batch(in_flight_count)
        outputs = self._collect_outputs(step)
        if self.pending_step:
            self.pending_step.timer.restart_timer()
        elif step.is_asynchronous:
            self._launch_same_batch(0)
        if self.pending_step:
            self.pending_step.timer.suspend_timer()
        return outputs

    def _launch_same_batch(self, in_flight_count: int) -> None:
        if plan := self.scheduler.schedule_same_batch(in_flight_count):
            self.pending_step = self.runner.execute(plan)

    def _collect_outputs(self, step: PendingStep) -> list[RequestOutput]:
        step_output, decode_slots, outputs = self.runner.collect_outputs(step), step.plan.decode_slots, []
        if step.round:
            self._rows_per_tree = sum(step.round.target_output.draft.sizes) / len(decode_slots)
        round_seconds = sum(step_output.stage_seconds.values())
        stage_seconds = {stage: seconds / len(decode_slots) for stage, seconds in step_output.stage_seconds.items()}
        for slot in (*decode_slots, *step.plan.prefill_counts):
            state, slot_output = self.scheduler.running[slot], step_output.slots.get(slot)
            if not state.finish:
                token_ids = state.append_tokens(slot_output) if slot_output else []
                prefill_seconds = step_output.prefill_seconds.get(slot)
                times = (0.0, round_seconds, stage_seconds) if prefill_seconds is None else (prefill_seconds, 0.0, {})
                prompt_logprobs = step_output.prompt_logprobs.get(slot)
                outputs.append(RequestOutput(state, token_ids, slot_output, *times, prompt_logprobs))
        return outputs

    def release_finished(self) -> None:
        """Release slots now, without a step. A pending round that serves only finished requests is discarded."""
        if self.pending_step and all(state.finish for state in self.scheduler.running.values()):
            step, self.pending_step = self.pending_step, None
            self.runner.collect_outputs(step)
        if not self.pending_step:
            self.scheduler.release_finished()

    def abort_running(self) -> None:
        """After an exception the running slots are in no known state, so nothing may continue from them."""
        self.pending_step = None
        for state in self.scheduler.running.values():
            self.abort_request(state)
        self.runner.decoder.reset_cache()
        self.scheduler.release_finished()

    def reset_state(self) -> None:
        self.release_finished()
        if running_count := len(self.scheduler.running):
            raise UserError(f"forget() requires an idle pipeline; running_count={running_count}")
        self.runner.reset_state()
