"""Distributes samples over Ray workers. Only the driver writes results, so a worker failure duplicates none."""

import logging
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..config.job import Job
from ..core.errors import UserError
from ..core.request import Result
from ..output.inputs import InputDigests, JobInputs, describe_changed_inputs
from ..output.metrics import compute_ratio, describe_run
from ..output.results import ResultStore
from .runner import Runner, Sample, get_stored_turns

log = logging.getLogger(__name__)

REPORT_SECONDS, IDLE_SECONDS = 1.0, 0.1
MAX_WORKER_FAILURES = 3  # per worker, with no result in between


class WorkerReply(NamedTuple):
    results: list[Result]
    requested_count: int  # the number of additional samples that the worker can take
    description: dict[str, Any]


class Worker:
    """A Ray actor whose batch persists between calls. The first call loads the model, so it can report errors."""

    def __init__(
        self, composed: dict[str, Any], seed: int, directory: str, request_count: int, input_digests: InputDigests
    ) -> None:
        self.input_digests = input_digests  # the driver's
        self.composed, self.seed, self.directory, self.request_count = composed, seed, directory, request_count
        self.runner: Runner | None = None
        self.finished: list[Result] = []

    def _build_runner(self) -> Runner:
        if Path(self.directory).is_dir():  # for relative paths, and for a _target_ of the user's
            os.chdir(self.directory)
            sys.path.append(self.directory)
        job = Job(self.composed, self.seed)
        if job.config.drafter.get("path") == "auto":  # each machine selects among its own installed heads
            self.input_digests.pop("drafter.path", None)
        if changes := describe_changed_inputs(self.input_digests, JobInputs(job).compute_digests()):
            raise UserError(f"the content of {changes} on the worker {socket.gethostname()} differs from the driver's")
        job.expected_requests = self.request_count
        self.description = describe_run(job, pipeline := job.build_pipeline())
        return Runner(pipeline, ResultStore(), self.finished.append)

    def process_samples(self, samples: list[Sample], earlier_turns: list[Result]) -> WorkerReply:
        runner = self.runner = self.runner or self._build_runner()
        self.finished.clear()
        runner.pending.extend(samples)
        for result in earlier_turns:
            runner.result_store.add_result(result)
        if not runner.is_busy:
            time.sleep(IDLE_SECONDS)
        deadline = time.monotonic() + REPORT_SECONDS
        while runner.is_busy and not (self.finished and (time.monotonic() > deadline or not runner.pending)):
            runner.step()
        requested_count = min(runner.pipeline.max_batch + 1, self.request_count) - len(runner.pending)
        return WorkerReply(self.finished, max(requested_count, 0), self.description)


@contextmanager
def connect_to_ray(job: Job, address: str) -> Iterator[None]:
    if job.config.drafter.get("save_memory"):
        raise UserError(
            "drafter.save_memory cannot be used with task.workers, since each worker has its own drafter state"
        )
    import ray

    if ray.is_initialized():  # in a job of the Ray launcher
        yield
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"task.address={address}: {reason} Start a cluster with `ray start --head`.") from None
    try:
        with redirect_stdout(sys.stderr):  # Ray logs to stdout
            yield
    finally:
        ray.shutdown()


@dataclass
class WorkerPool:
    """Runs samples like a `Runner`. A failed worker is replaced, and its samples are reassigned."""

    job: Job
    input_digests: InputDigests
    worker_count: int
    result_store: ResultStore
    on_result: Callable[[Result], None]
    on_text: Callable[[str, bool], None]
    _description: dict[str, Any] = field(default_factory=dict)
    _calls: dict[Any, tuple[Any, list[Sample]]] = field(default_factory=dict)  # call -> worker, samples
    _token_count: int = 0
    _start_time: float = 0.0
    _failure_count: int = 0  # since the last result

    def run(self, samples: list[Sample]) -> None:
        import ray

        pending = deque(sample for sample in samples if not get_stored_turns(sample, self.result_store)[1])
        unprinted, samples_per_worker = deque(samples), -(-len(pending) // self.worker_count)
        actor_class = ray.remote(Worker).options(**self._get_worker_resources(ray.nodes()))

        def start_worker() -> None:
            worker = actor_class.remote(
                self.job.composed, self.job.seed, os.getcwd(), samples_per_worker, self.input_digests
            )
            self._calls[worker.process_samples.remote([], [])] = worker, []

        try:
            for _ in range(min(self.worker_count, max(len(pending), 1))):
                start_worker()
            while unprinted or not self._description:
                (call,), _ = ray.wait(list(self._calls))
                worker, assigned = self._calls.pop(call)
                try:
                    reply: WorkerReply = ray.get(call)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from error
                except ray.exceptions.RayError as error:
                    self._record_failure(error, len(assigned))
                    ray.kill(worker)
                    pending.extendleft(reversed(assigned))
                    start_worker()
                    continue
                self._store_reply(reply)
                newly_assigned = [pending.popleft() for _ in range(min(reply.requested_count, len(pending)))]
                earlier_turns = [
                    turn for sample in newly_assigned for turn in get_stored_turns(sample, self.result_store)[0]
                ]
                assigned = [sample for sample in assigned if not get_stored_turns(sample, self.result_store)[1]]
                next_call = worker.process_samples.remote(newly_assigned, earlier_turns)
                self._calls[next_call] = worker, assigned + newly_assigned
                while unprinted and (stored := get_stored_turns(unprinted[0], self.result_store))[1]:
                    unprinted.popleft()
                    for turn in stored[0]:
                        self.on_text(turn.text, True)
        finally:
            for worker, _ in self._calls.values():
                ray.kill(worker)

    def _get_worker_resources(self, nodes: list[dict[str, Any]]) -> dict[str, int]:
        """Request one GPU per worker if the cluster has any, or else an equal fraction of its cores."""
        runtime, machines = self.job.config.runtime, [node["Resources"] for node in nodes if node["Alive"]]
        has_gpus = any(machine.get("GPU") for machine in machines)
        uses_gpus = runtime.device.startswith("cuda") or (runtime.device == "auto" and has_gpus)
        cores = [int(machine.get("CPU", 0)) for machine in machines]
        feasible_counts = (
            thread_count
            for thread_count in range(max(cores), 0, -1)
            if sum(count // thread_count for count in cores) >= self.worker_count
        )
        threads = runtime.threads if runtime.threads != "auto" else 1 if uses_gpus else next(feasible_counts, 1)
        if threads > max(cores) or (uses_gpus and not has_gpus):
            raise UserError(f"no node of the Ray cluster has {threads} cores{' and a GPU' * uses_gpus} for a worker")
        return {"num_cpus": threads, "num_gpus": int(uses_gpus)}

    def _store_reply(self, reply: WorkerReply) -> None:
        self._description, self._start_time = reply.description, self._start_time or time.monotonic()
        for result in reply.results:
            self.result_store.add_result(result)
            self.on_result(result)
            self._token_count, self._failure_count = self._token_count + len(result.token_ids), 0

    def _record_failure(self, error: Exception, sample_count: int) -> None:
        self._failure_count += 1
        if self._failure_count > MAX_WORKER_FAILURES * self.worker_count:
            raise UserError(
                f"{self._failure_count} consecutive worker failures; the last: {' '.join(str(error).split()):.400}"
            ) from None
        log.warning("a worker was lost; its %d unfinished prompts are reassigned", sample_count)

    def describe_run(self) -> dict[str, Any]:
        """Return a worker's run description, with the cluster's throughput."""
        seconds = self._start_time and time.monotonic() - self._start_time
        return self._description | {
            "workers": self.worker_count,
            "cluster_tokens_per_second": compute_ratio(self._token_count, seconds),
        }
