"""`task=chat`: a conversation in the terminal. Each turn reuses the earlier ones from the prefix cache."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ..api.pipeline import Pipeline
from ..config.job import Job
from ..core.errors import UserError
from ..core.request import Result
from ..core.terminal import escape_control_characters
from ..output.metrics import format_number, summarise_results
from .base import Task

log = logging.getLogger(__name__)


class Chat(Task):
    def run(self, job: Job, output_dir: Path) -> None:
        if job.config.prompts is not None:
            raise UserError("task=chat reads its messages from the terminal; run prompts with task=generate")
        pipeline, is_interactive = job.build_pipeline(), sys.stdin.isatty()
        pipeline.use_engine_thread()
        if is_interactive:
            with suppress(ImportError):
                import_module("readline")  # gives `input` line editing and history
            log.info("/reset starts a new conversation, Ctrl-C stops an answer, and /exit or Ctrl-D quits.")
        messages: list[dict[str, str]] = []
        try:
            for text in _read_messages(job.config.prompt, is_interactive):
                if text.strip() == "/reset":
                    messages = []
                    continue
                question = {"role": "user", "content": text}
                try:
                    result = _print_answer(pipeline, [*messages, question], is_interactive)
                except UserError as error:
                    if not is_interactive:
                        raise
                    log.error("error: %s; /reset starts a new conversation", error)
                    continue
                messages += question, {"role": "assistant", "content": result.text}
                _log_turn(result)
        finally:
            pipeline.save_memory()


def _read_messages(first_message: str | None, is_interactive: bool) -> Iterator[str]:
    """Each line is a message. A line that ends in a backslash continues on the next."""
    if first_message not in (None, "-"):
        yield str(first_message)
    text = ""
    with suppress(EOFError):
        while (line := input(("... " if text else "> ") * is_interactive).removesuffix("\r")).strip() != "/exit":
            if line.endswith("\\"):
                text += f"{line[:-1]}\n"
            elif text or line.strip():
                yield text + line
                text = ""
        return
    if text:
        yield text


def _print_answer(pipeline: Pipeline, messages: list[dict[str, str]], is_interactive: bool) -> Result:
    stream = pipeline.stream(messages=messages)
    try:
        for piece in stream:
            print(escape_control_characters(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    except KeyboardInterrupt:
        stream.cancel()
        if not is_interactive:
            raise
    print(flush=True)
    if (result := stream.wait()).finish_reason == "error":
        raise UserError(result.finish_detail)
    return result


def _log_turn(result: Result) -> None:
    metrics = summarise_results([result])
    log.info(
        "[%d tokens at %s tokens/s, %s per round; %d of %d prompt tokens cached%s]",
        len(result.token_ids),
        format_number(metrics["decode_tokens_per_second"]),
        format_number(metrics["tokens_per_round"], 2),
        result.cached_tokens,
        result.prompt_tokens,
        "" if result.finish_reason == "stop" else f"; stopped: {result.finish_detail or result.finish_reason}",
    )
