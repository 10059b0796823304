"""`task=generate`: text on stdout; progress and a summary on stderr."""

import logging
import sys
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TextIO

from pydantic import Field

from ..config.extras import require_ray
from ..config.job import Job
from ..core.files import convert_write_errors
from ..core.request import Result
from ..core.terminal import escape_control_characters
from ..output.directory import OutputDirectory
from ..output.metrics import describe_run, format_number, summarise_results
from ..prompts import count_samples, read_conversations
from ..report.terminal import print_trace
from .base import Task
from .runner import Runner, count_requests, raise_on_errors, validate_conversations, warn_on_full_context, write_on_exit
from .workers import WorkerPool, connect_to_ray

log = logging.getLogger(__name__)


class Generate(Task):
    """With `workers`, prompts are distributed over that many workers of the Ray cluster at `address`."""

    def __init__(self, workers: Annotated[int, Field(ge=1, le=4096)] | None = None, address: str = "auto") -> None:
        if workers:
            require_ray(f"task.workers={workers}")
        self.workers, self.address = workers, address

    def run(self, job: Job, output_dir: Path) -> float | None:
        conversations = read_conversations(job.config)
        directory = OutputDirectory(output_dir, job, conversations)
        job.expected_requests = count_samples(conversations, job.config.n)
        # With workers, validate against the model's context length: each worker plans its own cache.
        samples = validate_conversations(job, conversations, self.workers and job.target.spec.max_positions)
        input_digests = directory.validate_inputs()
        pipeline, request_count = None if self.workers else job.build_pipeline(), count_requests(samples)
        console = _ConsoleWriter(sys.stdout)

        def report_progress(result: Result) -> None:
            if request_count > 1:
                progress = (
                    len(result_store.results),
                    request_count,
                    result.id,
                    len(result.token_ids),
                    result.finish_reason,
                )
                console.print_notices(partial(log.info, "[%d/%d] id %s: %d tokens, %s", *progress))
            console.print_notices(partial(print_trace, result, sys.stderr))

        with connect_to_ray(job, self.address) if self.workers else nullcontext():
            result_store = directory.open_results("results.jsonl")
            if result_store.results:
                log.info(
                    "%s already contains %d of %d results", result_store.path, len(result_store.results), request_count
                )
            worker_pool = WorkerPool(
                job, input_digests, self.workers or 0, result_store, report_progress, console.write_text
            )
            runner = Runner(pipeline, result_store, report_progress, console.write_text) if pipeline else worker_pool
            metrics: dict[str, Any] = {}

            def write_metrics() -> None:
                description = describe_run(job, pipeline) if pipeline else worker_pool.describe_run()
                metrics.update(summarise_results(result_store.results.values()) | description)
                directory.write_metrics(metrics)

            with write_on_exit(write_metrics, *([pipeline.save_memory] if pipeline else [])):
                runner.run(samples)
        warn_on_full_context(result_store)
        _log_summary(metrics, output_dir)
        raise_on_errors(result_store)
        return metrics["decode_tokens_per_second"]


def _log_summary(metrics: dict[str, Any], output_dir: Path) -> None:
    details = [metrics[key] for key in ("mode", "backend", "dtype")] + ["shared cores"] * metrics["shared_cores"]
    if "workers" in metrics:
        details.append(
            f"{format_number(metrics['cluster_tokens_per_second'])} tokens/s from {metrics['workers']} workers"
        )
    log.info(
        "%d tokens at %s tokens/s, %s per round; prefill at %s tokens/s (%s)%s; results in %s",
        metrics["generated_tokens"],
        format_number(metrics["decode_tokens_per_second"]),
        format_number(metrics["tokens_per_round"], 2),
        format_number(metrics["prefill_tokens_per_second"], 0),
        ", ".join(details),
        ", LOSSY verifier" if metrics["lossy"] else "",
        output_dir,
    )


class _ConsoleWriter:
    """On a terminal, defers notices until the streamed output ends, so that the two do not interleave."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal, self._is_writing = stream, stream.isatty(), False
        self._pending_notices: deque[Callable[[], None]] = deque()

    def write_text(self, text: str, is_final: bool) -> None:
        if text or is_final:
            escaped = escape_control_characters(text) if self._is_terminal else text
            with convert_write_errors("standard output"):
                print(escaped, end="\n" if is_final else "", file=self._stream, flush=True)
            self._is_writing = self._is_terminal and not is_final
            self.print_notices()

    def print_notices(self, *notices: Callable[[], None]) -> None:
        self._pending_notices += notices
        while self._pending_notices and not self._is_writing:
            self._pending_notices.popleft()()
