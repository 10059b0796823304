"""Multi-turn conversations, and the validation of a prompts file."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.settings import Settings
from ..core.errors import UserError, convert_validation_errors, prefix_errors
from ..core.files import read_text
from ..core.request import Message, Request, derive_seed
from .files import read_records
from .keys import FALLBACK_ID_KEYS, PROMPT_KEYS
from .limits import MAX_PROMPT_COUNT
from .records import RecordParser, SkippedRecord
from .template import PromptTemplate

log = logging.getLogger(__name__)

BUILT_IN_FILES = {f"builtin:{path.stem}": path for path in Path(__file__).parent.glob("*.jsonl")}


@dataclass(frozen=True)
class Conversation:
    location: str  # for error messages
    first_request: Request
    later_turns: list[str]
    uses_run_seed: bool = False  # so that a recorded seed reproduces a single prompt
    sample_count: int | None = None  # the record's `n`, which overrides the run's

    def dump_content(self) -> list[Any]:
        """Return what the record set. Output directories store its hash, so its layout must not change."""
        content = [self.first_request.model_dump(exclude_unset=True), self.later_turns]
        return content if self.sample_count is None else [*content, self.sample_count]

    def build_request(self, run_seed: int, sample: int, answers: Sequence[str]) -> Request:
        """Return the request for the turn after `answers`. An explicit seed is used unchanged for the first request."""
        first_request, turn = self.first_request, len(answers)
        seed = first_request.seed
        if seed is None:
            seed = run_seed if self.uses_run_seed else derive_seed(run_seed, first_request.id)
        updates: dict[str, Any] = {"turn": turn, "sample": sample}
        updates["seed"] = derive_seed(seed, turn, sample) if turn or sample else seed
        if answers:
            messages = [Message(role="user", content=first_request.prompt or "")]
            for answer, question in zip(answers, self.later_turns, strict=False):
                messages += [Message(role="assistant", content=answer), Message(role="user", content=question)]
            updates |= {"messages": messages} | dict.fromkeys(
                ("prompt", "prediction", "draft_token_ids", "draft_logits")
            )
        return first_request.model_copy(update=updates)


def validate_prompt_source(config: Settings, has_default: bool) -> None:
    """An existing file is not read: it may be a pipe, which can be read only once."""
    if config.prompt is not None and config.prompts is not None:
        raise UserError("give prompt or prompts, not both")
    if config.prediction is not None and config.prompt is None:
        raise UserError("prediction requires prompt; in a prompts file, set it in each record")
    if config.prompt is not None and not config.prompt.strip():
        raise UserError("prompt is empty")
    if config.prompt is None and config.prompts is None and not has_default:
        raise UserError('no prompt: set prompt="..." or prompts=FILE')
    if config.prompt_template is not None:
        PromptTemplate(config.prompt_template)
    if (
        config.prompts is not None
        and config.prompts not in BUILT_IN_FILES
        and not Path(config.prompts).expanduser().exists()
    ):
        read_text(Path(config.prompts))  # raises the UserError that gives the reason


def read_conversations(config: Settings, default: str | None = None) -> list[Conversation]:
    validate_prompt_source(config, has_default=default is not None)
    template = None if config.prompt_template is None else PromptTemplate(config.prompt_template)
    if config.prompt is not None:
        prompt = template.render({"prompt": config.prompt}) if template else config.prompt
        return [Conversation("prompt", Request(prompt=prompt, prediction=config.prediction), [], uses_run_seed=True)]
    name = str(default) if config.prompts is None else config.prompts
    parser = RecordParser(template, config.max_turns, config.continue_final_message)
    with _pause_garbage_collection():
        return read_file(BUILT_IN_FILES.get(name) or Path(name), parser, config.limit)


def count_samples(conversations: list[Conversation], default_sample_count: int) -> int:
    return sum(conversation.sample_count or default_sample_count for conversation in conversations)


def read_file(path: Path, parser: RecordParser, limit: int | None = None) -> list[Conversation]:
    conversations: list[Conversation] = []
    id_locations: dict[int | str, str] = {}
    fallback_ids: dict[str, list[Any]] = {key: [] for key in FALLBACK_ID_KEYS}
    for location, record in read_records(path, parser.template.keys if parser.template else PROMPT_KEYS, limit):
        full_location = f"{path}, {location}"
        with prefix_errors(full_location), convert_validation_errors():
            try:
                parsed = parser.parse(record, default_id=len(conversations))
            except SkippedRecord as reason:
                log.warning("%s: %s", full_location, reason)
                continue
            for request in parsed.requests:
                if id_locations.setdefault(request.id, location) != location:
                    raise UserError(f"id {request.id!r:.80} is also on {id_locations[request.id]}")
                conversations.append(
                    Conversation(full_location, request, parsed.later_turns, sample_count=parsed.sample_count)
                )
            if len(conversations) > MAX_PROMPT_COUNT:
                raise UserError(f"the file exceeds the limit of {MAX_PROMPT_COUNT} prompts; split it, or set limit")
        for key, value in parsed.fallback_ids.items():
            fallback_ids[key].append(value)
        if limit is not None and len(conversations) >= limit:
            break
    if not conversations:
        raise UserError(f"{path} contains no prompts")
    id_key = next((key for key, ids in fallback_ids.items() if len(set(ids)) == len(conversations)), None)
    if id_key:
        conversations = list(map(_replace_id, conversations, fallback_ids[id_key]))
    if ignored_keys := parser.ignored_keys - {id_key}:
        log.warning("%s: ignoring the keys %.200s", path, ", ".join(sorted(ignored_keys)))
    if parser.removed_answer_count:
        message = "%s: ignoring the final assistant message of %d chats; continue_final_message=true continues it"
        log.warning(message, path, parser.removed_answer_count)
    return conversations[:limit]


def _replace_id(conversation: Conversation, request_id: int | str) -> Conversation:
    return replace(conversation, first_request=conversation.first_request.model_copy(update={"id": request_id}))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Reading creates no reference cycles, and each collection would traverse all the records read so far."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
