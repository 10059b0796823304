"""The request and result types of a pipeline."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import ConfigDict, Field, model_validator

from .errors import convert_validation_errors
from .schema import BoundedPositive, Count, JsonObject, Schema, Seed, Text, validate_json_value

MAX_SAMPLE_COUNT = 1024

SampleCount = Annotated[int, Field(ge=1, le=MAX_SAMPLE_COUNT)]
StopString = Annotated[Text, Field(min_length=1, max_length=1024)]
FinishReason = Literal["stop", "length", "repetition", "cancelled", "error"]


class TextPart(Schema):
    model_config = ConfigDict(extra="ignore")  # clients add hints such as cache_control

    type: Literal["text"] = "text"
    text: Text


class Message(Schema):
    """Other keys, such as `tool_calls`, `tool_call_id` and `name`, are passed to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Text
    content: Text | list[TextPart] | None = None

    @model_validator(mode="after")
    def _validate_content(self) -> Self:
        validate_json_value(self.model_extra)
        if self.content is None and self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a message with role={self.role!r} needs content")
        return self

    @property
    def text(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Options(Schema):
    """Generation options with a default per run, which a request can override."""

    system: Text | None = None
    chat_template: bool = True
    tools: list[JsonObject] | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    max_new_tokens: BoundedPositive = 256
    stop: StopString | Annotated[list[StopString], Field(max_length=256)] | None = None
    stop_token_ids: Annotated[list[Count], Field(max_length=4096)] = []
    trace: bool = False

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Request(Options):
    """Options that are not given come from the pipeline's config."""

    prompt: Text | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    token_ids: Annotated[list[Count], Field(min_length=1)] | None = None
    seed: Seed | None = None
    logits: dict[str, Any] = {}
    prediction: Text | None = None
    draft_token_ids: list[Count] | None = None
    draft_logits: Any = None  # [draft tokens, vocabulary]: a tensor, an array or lists
    speculation: bool = True  # if False, the request gets no draft nodes
    cache_salt: Annotated[Text, Field(max_length=1024)] = ""  # the prefix cache is shared only between equal salts
    id: int | Text = 0
    turn: Count = 0
    sample: Count = 0
    category: Text | None = None

    def __init__(self, /, **fields: Any) -> None:
        with convert_validation_errors():
            super().__init__(**fields)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # `model_validate` need not call it

    @model_validator(mode="after")
    def _check_one_prompt(self) -> Self:
        if sum(prompt_field is not None for prompt_field in (self.prompt, self.messages, self.token_ids)) != 1:
            raise ValueError("give exactly one of prompt, messages and token_ids")
        if self.prediction is not None and self.draft_token_ids is not None:
            raise ValueError("give prediction or draft_token_ids, not both")
        return self

    def get_messages(self) -> list[Message]:
        """Return the chat messages. A system message in `messages` takes precedence over `system`."""
        messages = self.messages or [Message(role="user", content=self.prompt or "")]
        if self.system is None or messages[0].role == "system":
            return messages
        return [Message(role="system", content=self.system), *messages]


class TracedRound(TypedDict):
    text: list[str]  # one string per emitted token
    sources: list[str]  # one source name per emitted token
    nodes: list[str]  # the text of the root, then of each draft node
    parents: list[int]
    chances: list[float]  # each node's path probability
    path: list[int]  # the root and the accepted nodes


@dataclass
class Result:
    """A line of results.jsonl; docs/results.md defines the fields."""

    id: int | str
    turn: int
    sample: int
    category: str | None
    seed: int
    prompt_tokens: int
    cached_tokens: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    finish_detail: str | None = None
    lossy: bool = False
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None
    prompt_logprobs: list[float] | None = None  # of each prompt token but the first
    prompt_top_logprobs: list[list[tuple[int, float]]] | None = None
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    accepted_by_depth: list[int] = field(default_factory=list)
    preemptions: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    first_token_seconds: float | None = None
    total_seconds: float | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    shared_cores: bool = False
    timed_rounds: int | None = None
    prefix_seconds: float | None = None
    repeat: int = 0
    duplicate_of: int | str | None = None
    arrival_seconds: float | None = None
    queue_seconds: float | None = None
    trace: list[TracedRound] | None = None


def draw_seed() -> int:
    return secrets.randbits(32)


def derive_seed(seed: int, *labels: object) -> int:
    """Return an independent 48-bit seed for each tuple of `labels`; JSON readers keep it exact."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=6).digest())
