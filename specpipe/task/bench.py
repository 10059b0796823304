"""`task=bench`: compares the configured pipeline with autoregressive decoding, interleaved by prompt."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..api.pipeline import Pipeline
from ..config.job import Job
from ..core.errors import UserError, prefix_errors
from ..drafter import NoDrafter
from ..output import TRACE_FILE_NAME
from ..output.comparison import compare_with_baseline
from ..output.directory import OutputDirectory
from ..output.metrics import describe_run
from ..output.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, ObjectiveName
from ..output.results import ResultsFile, ResultStore, read_results
from ..prompts import Conversation, count_samples, read_conversations
from ..report.tables import format_speedup
from ..report.terminal import print_benchmark, print_trace
from ..verifier import Match
from .arrivals import ArrivalRunner, discard_incomplete_repeats, draw_arrival_times, run_with_arrivals
from .base import Task
from .baseline import BaselineRunner, read_sibling_baselines
from .passes import PassPlan, plan_passes
from .runner import (
    Runner,
    Sample,
    raise_on_errors,
    run_interleaved,
    tokenize_conversations,
    warn_on_full_context,
    write_on_exit,
)

log = logging.getLogger(__name__)

DEFAULT_PROMPTS = "builtin:bench"
TRACED_TOKEN_COUNT = 48


class Bench(Task):
    def __init__(
        self,
        objective: ObjectiveName = DEFAULT_OBJECTIVE,
        repeats: Annotated[int, Field(ge=1, le=1000)] = 1,
        request_rate: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None,
    ) -> None:
        self.objective, self.repeat_count, self.request_rate = OBJECTIVES[objective], repeats, request_rate

    def run(self, job: Job, output_dir: Path) -> float | None:
        """Return the objective's value."""
        job.concurrent_stages = [baseline_stages := job.build_stages(NoDrafter(), Match())]
        conversations = read_conversations(job.config, DEFAULT_PROMPTS)
        directory = OutputDirectory(output_dir, job, conversations)
        directory.record["requests"] *= self.repeat_count
        if self.request_rate:
            job.expected_requests = count_samples(conversations, job.config.n)
        plan = plan_passes(tokenize_conversations(job, conversations), job.config.n)
        self._validate_initial_state(job, plan)
        self._validate_repeat_count(output_dir)
        directory.validate_inputs()
        pipeline, baseline = job.build_pipeline(), job.build_pipeline(baseline_stages)
        result_store, baseline_store = directory.open_results("results.jsonl"), directory.open_results("baseline.jsonl")
        runners = self._create_runners(job, directory, plan, (pipeline, result_store), (baseline, baseline_store))
        metrics: dict[str, Any] = {}

        def write_metrics() -> None:
            metrics.update(compare_with_baseline(result_store.results, baseline_store.results))
            metrics.update(describe_run(job, pipeline), objective=self.objective.name)
            directory.write_metrics(metrics)

        with write_on_exit(write_metrics):
            for index, (repeat, samples) in enumerate(product(range(self.repeat_count), plan.passes)):
                if index:
                    pipeline.forget()
                    baseline.forget()
                with nullcontext() if index else write_on_exit(pipeline.save_memory):  # pass 0 has every prompt
                    for _ in self._run_pass(runners, samples, repeat, job.seed):
                        if not job.origin.sweep_directory:
                            log.info("[%d/%d]", len(result_store.results), directory.record["requests"])
        if not any(result.trace for result in result_store.results.values()):
            _record_short_trace(pipeline, conversations[0], directory.open_results(TRACE_FILE_NAME))
        for result in result_store.results.values() if job.config.trace else ():
            print_trace(result, sys.stdout)
        if job.origin.sweep_directory:
            log.info("job %s: %s", output_dir.name, format_speedup(metrics, self.objective.name))
        else:
            print_benchmark(metrics, sys.stdout)
            log.info("results in %s", output_dir)
        warn_on_full_context(result_store)
        raise_on_errors(result_store)
        with prefix_errors("baseline"):
            raise_on_errors(baseline_store)
        return self.objective.get_value(metrics)

    def _validate_initial_state(self, job: Job, plan: PassPlan) -> None:
        if len(plan.passes) > 1:
            log.info("the prompts run in %d passes, so that no drafter replays a repeated answer", len(plan.passes))
        if job.origin.sweep_directory or self.repeat_count * len(plan.passes) > 1:
            _reject_rewritten_state("drafter", job.composed["drafter"])

    def _validate_repeat_count(self, output_dir: Path) -> None:
        stored_count = 1 + max((key[-1] for key in read_results(output_dir / "results.jsonl")), default=0)
        if stored_count > self.repeat_count:
            raise UserError(
                f"output_dir={output_dir} contains {stored_count} repeats, more than task.repeats={self.repeat_count}; "
                "raise task.repeats, or choose a new directory"
            )

    def _create_runners(
        self,
        job: Job,
        directory: OutputDirectory,
        plan: PassPlan,
        tested: tuple[Pipeline, ResultsFile],
        baseline: tuple[Pipeline, ResultsFile],
    ) -> list[Runner]:
        """Return the tested pipeline's runner, then the baseline's."""
        if self.request_rate:
            samples = [sample for pass_samples in plan.passes for sample in pass_samples]
            discard_incomplete_repeats([tested[1], baseline[1]], samples)
            return [ArrivalRunner(*parts, original_ids=plan.original_ids) for parts in (tested, baseline)]
        can_reuse_tokens = job.origin.sweep_directory and baseline[0].max_batch == 1
        cached_results = read_sibling_baselines(directory) if can_reuse_tokens else {}
        return [
            Runner(*tested, original_ids=plan.original_ids),
            BaselineRunner(*baseline, original_ids=plan.original_ids, cached_results=cached_results),
        ]

    def _run_pass(self, runners: list[Runner], samples: list[Sample], repeat: int, seed: int) -> Iterator[None]:
        """Yield after each interval."""
        baseline_samples = [(_disable_trace(conversation), sample_index) for conversation, sample_index in samples]
        workloads: list[tuple[Any, list[Sample]]] = list(zip(runners, (samples, baseline_samples), strict=True))
        for runner in runners:
            runner.start_repeat(repeat)
        if self.request_rate:
            return run_with_arrivals(workloads, draw_arrival_times(seed, self.request_rate, len(samples)))
        return run_interleaved(workloads)


def _reject_rewritten_state(key: str, node: Mapping[str, Any]) -> None:
    """A later job or a resumed run would start from a state that contains the answers."""
    paths = [Path(node[name]).expanduser().resolve() for name in ("load_memory", "save_memory") if node.get(name)]
    if len(paths) == 2 and paths[0] == paths[1]:
        raise UserError(
            f"{key}.save_memory={node['save_memory']} would overwrite {key}.load_memory, the initial state of the "
            "benchmark's other jobs and passes; choose another file"
        )
    for name, source in (node.get("sources") or {}).items():
        _reject_rewritten_state(f"{key}.sources.{name}", source)


def _disable_trace(conversation: Conversation) -> Conversation:
    return replace(conversation, first_request=conversation.first_request.model_copy(update={"trace": False}))


def _record_short_trace(pipeline: Pipeline, conversation: Conversation, result_store: ResultStore) -> None:
    """Trace the first rounds for the report, in a separate run because tracing distorts the timing."""
    if not result_store.results:
        pipeline.forget()
        generation = pipeline.stream(conversation.build_request(pipeline.seed, 0, []), trace=True)
        while not generation.finished and len(generation.result.token_ids) < TRACED_TOKEN_COUNT:
            pipeline.step()
        if not generation.finished:
            generation.cancel()
            generation.wait().finish_reason = "length"
        result_store.add_result(generation.result)
