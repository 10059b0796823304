"""`task=tune`: searches for the fastest fixed tree and drafter settings for the prompts on this machine."""

import gc
import logging
import random
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..config.experiment import format_experiment
from ..config.job import Job
from ..config.parts import build_part
from ..core.errors import UserError
from ..core.files import replace_text
from ..core.modes import Mode
from ..core.request import Request
from ..core.terminal import escape_control_characters
from ..drafter import Drafter
from ..output.comparison import compare_with_baseline
from ..output.directory import OutputDirectory
from ..output.metrics import describe_run, summarise_results
from ..output.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, ObjectiveName
from ..output.results import ResultStore
from ..prompts import read_conversations
from ..report.tables import format_speedup
from ..runner.stages import Stages
from ..tree import Choices
from ..tree.choices import Choice
from ..tree.cost import CostCurve, get_machine_curve
from ..tree.fitting import TreeFit, fit_tree
from ..tree.probe import Probe, ReferenceOutputs, get_request_key
from ..verifier import Match
from .base import Task
from .bench import DEFAULT_PROMPTS
from .runner import Runner, Sample, run_interleaved, validate_conversations

log = logging.getLogger(__name__)

FILE_NAME = "tuned.yaml"
HELD_OUT_STRIDE = 4  # prompts
REFERENCE_TIME_FRACTION = 0.12  # of `minutes`; each trial takes about as long as the reference pass
RANK_COUNT, MIN_SPEEDUP, SHRINK_FACTOR = 10, 1.015, 0.85
INITIAL_CHOICES: list[Choice] = [(0,), (0, 0), (0, 0, 0), (1,), (0, 0, 0, 0)]


@dataclass
class TrialRunner:
    """Runs the drafter against the reference outputs, from an empty drafter state in each trial."""

    job: Job
    requests: list[Request]
    outputs: ReferenceOutputs
    curve: CostCurve

    def run_trial(self, settings: dict[str, Any], choices: list[Choice]) -> TreeFit:
        job, limits = self.job, self.job.stages.tree
        probe = Probe(self.outputs, choices, limits.max_depth, RANK_COUNT if job.stages.verifier.takes_trees else 1)
        gc.collect()  # frees the previous trial's KV cache
        pipeline = job.build_pipeline(job.build_stages(_build_drafter(job, settings), Match(), probe))
        metrics, slot_count = summarise_results(pipeline.generate_all(self.requests)), pipeline.max_batch
        if not metrics["rounds"]:
            raise UserError("the outputs are too short to tune on; raise max_new_tokens")
        seconds = sum(metrics["stage_seconds"][stage] for stage in ("verify", "learn", "commit", "emit"))
        fit = fit_tree(probe.stats, self.curve, slot_count, limits.max_nodes, slot_count * seconds / metrics["rounds"])
        log.info(
            "%s: %d nodes, %.2f tokens per round, about %.1f tokens/s",
            _format_overrides(settings) or "as configured",
            *(len(fit.choices), fit.tokens_per_round, fit.tokens_per_second),
        )
        return fit


class Tune(Task):
    """`settings` lists candidate values for drafter keys; the default is the drafter's `tuning_grid`."""

    def __init__(
        self,
        minutes: Annotated[float, Field(gt=0, le=1e6)] = 10,
        settings: dict[str, list[Any]] | None = None,
        objective: ObjectiveName = DEFAULT_OBJECTIVE,
    ) -> None:
        self.seconds, self.settings, self.objective = 60 * minutes, settings, OBJECTIVES[objective]

    def run(self, job: Job, output_dir: Path) -> float | None:
        job.concurrent_stages = [job.build_stages()]  # a comparison holds two pipelines
        conversations = read_conversations(job.config, DEFAULT_PROMPTS)
        directory, samples = OutputDirectory(output_dir, job, conversations), validate_conversations(job, conversations)
        drafter = job.stages.drafter
        if job.stages.mode in (Mode.NONE, Mode.LOOKAHEAD_DECODING):
            raise UserError(
                f"task=tune needs ranked candidates; mode={job.stages.describe_settings()['mode']} has none"
            )
        candidates = [
            (key, value)
            for key, values in (drafter.tuning_grid if self.settings is None else self.settings).items()
            for value in values
            if job.config.drafter.get(key) != value
        ]
        for key, value in candidates:
            _build_drafter(job, {key: value})  # validates the candidate before any trial
        directory.write_config()
        random.Random(job.seed).shuffle(samples)  # files are often sorted by category
        held_out = samples[HELD_OUT_STRIDE - 1 :: HELD_OUT_STRIDE]
        del samples[HELD_OUT_STRIDE - 1 :: HELD_OUT_STRIDE]
        curve = getattr(job.stages.tree, "curve", None) or get_machine_curve(job.model)

        start = time.monotonic()
        trial_runner = TrialRunner(job, *self._generate_references(job, samples), curve)
        pass_seconds, settings = time.monotonic() - start, dict[str, Any]()
        best = trial_runner.run_trial({}, trial_runner.run_trial({}, INITIAL_CHOICES).choices)
        for key, value in candidates:
            if time.monotonic() + 2 * pass_seconds > start + self.seconds:
                log.info("task.minutes leaves no time for more settings")
                break
            fit = trial_runner.run_trial(settings | {key: value}, best.choices)
            if fit.tokens_per_second > MIN_SPEEDUP * best.tokens_per_second:
                best, settings = fit, settings | {key: value}

        path, choices = output_dir / FILE_NAME, [list(choice) for choice in best.choices]
        sample_count = -(-len(trial_runner.requests) // (HELD_OUT_STRIDE - 1))

        def build_tuned_stages(nodes: list[list[int]]) -> Stages:
            return job.build_stages(_build_drafter(job, settings), tree=Choices(nodes))

        # The curve has each size's minimum time, so it underestimates rows near the compute-bound threshold.
        while (smaller := choices[: int(SHRINK_FACTOR * len(choices))]) and time.monotonic() < start + self.seconds:
            metrics = _compare_stages(
                job, build_tuned_stages(smaller), build_tuned_stages(choices), samples[:sample_count]
            )
            if (metrics["speedup"] or 0) <= 1:
                break
            choices = smaller
        evaluation_samples = held_out[:sample_count] or samples
        metrics = _compare_stages(job, build_tuned_stages(choices), job.build_stages(), evaluation_samples)
        fitted = {"choices": choices, "settings": settings, "fitted_prompts": len(trial_runner.requests)}
        is_recommended = is_clear_gain(metrics["speedups"][self.objective.name])
        replace_text(path, _format_tuned_experiment(job, settings, choices if is_recommended else None))
        verdict = {"is_held_out": bool(held_out), "is_recommended": is_recommended, "objective": self.objective.name}
        directory.write_metrics(metrics | fitted | verdict)
        print(f"tree.choices={choices}".replace(" ", ""), _format_overrides(settings))
        kind = "held-out" if held_out else "fitted"
        print(
            f"Against tree={job.stages.tree.name}, on {len(evaluation_samples)} {kind} prompts:",
            format_speedup(metrics, self.objective.name),
            f"({self.objective.name})",
        )
        if not is_recommended:
            print(f"That is no clear gain, so {FILE_NAME} keeps the given config.")
        print(escape_control_characters(shlex.join(["specpipe", f"experiment={path}"])))
        return self.objective.get_value(metrics if is_recommended else metrics["baseline"])

    def _generate_references(self, job: Job, samples: list[Sample]) -> tuple[list[Request], ReferenceOutputs]:
        """Generate first turns until the time budget ends; return the requests and their output tokens."""
        pipeline = job.build_pipeline(job.build_stages(None, Match()))
        job.model.backend.model.autotune()  # the warm-up has run every matmul shape
        deadline = time.monotonic() + REFERENCE_TIME_FRACTION * self.seconds
        requests: list[Request] = []
        outputs = {}
        while len(requests) < len(samples) and (time.monotonic() < deadline or not requests):
            batch = samples[len(requests) : len(requests) + pipeline.max_batch]
            requests += (conversation.build_request(job.seed, sample_index, []) for conversation, sample_index in batch)
            for generation in [pipeline.stream(request) for request in requests[-len(batch) :]]:
                outputs[get_request_key(generation.request)] = generation.wait().token_ids
        log.info("fitting to %d prompts, with %d tokens", len(requests), sum(map(len, outputs.values())))
        return requests, outputs


def _build_drafter(job: Job, settings: dict[str, Any]) -> Drafter:
    return build_part("drafter", job.config.drafter | settings, Drafter)


def _format_overrides(settings: dict[str, Any]) -> str:
    return " ".join(f"drafter.{key}={value}" for key, value in settings.items())


def is_clear_gain(speedup: dict[str, Any]) -> bool:
    """`speedup` has no interval if there are too few prompts for one."""
    return (speedup["value"] or 0) > MIN_SPEEDUP and (speedup["interval"] is None or speedup["interval"][0] > 1)


def _format_tuned_experiment(job: Job, settings: dict[str, Any], choices: list[list[int]] | None) -> str:
    """Without `choices`, it is the given config."""
    has_prompts = job.config.prompt is not None or job.config.prompts is not None
    options = dict(job.origin.options) | {"task": "generate" if has_prompts else "bench"}
    given = {key: value for key, value in job.composed.items() if key != "task"}
    if choices is None:
        return format_experiment(given, options, "The config given to task=tune, which found none that is faster.")
    tuned = given | {"drafter": job.config.drafter | settings, "tree": {"choices": choices}}
    comment = "Fitted by task=tune, to its prompts and the machine that it ran on."
    return format_experiment(tuned, options | {"tree": "choices"}, comment)


def _compare_stages(job: Job, candidate: Stages, baseline: Stages, samples: list[Sample]) -> dict[str, Any]:
    """Run `candidate` and `baseline` interleaved, and return the metrics of `task=bench`."""
    gc.collect()  # the memory plan covers two KV caches
    first, second = (Runner(job.build_pipeline(stages), ResultStore()) for stages in (candidate, baseline))
    for _ in run_interleaved([(first, samples), (second, samples)]):
        pass
    return compare_with_baseline(first.result_store.results, second.result_store.results) | describe_run(
        job, first.pipeline
    )
