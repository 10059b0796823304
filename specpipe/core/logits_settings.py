"""The schema of the `logits` config group."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, Strict, field_validator, model_validator

from .errors import UserError, convert_validation_errors
from .schema import BoundedCount, Count, Schema, Text

DEFAULT_ORDER = [
    *("grammar", "custom", "logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("bad_words", "min_new_tokens", "ignore_eos", "temperature", "top_k", "top_p", "min_p"),
]
GRAMMAR_KEYS = ("json_schema", "regex", "grammar")
FILTER_KEYS = ("top_k", "top_p", "min_p")
SAMPLING_KEYS = ("temperature", *FILTER_KEYS)
NEUTRAL_VALUES = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# These run first, and `order` does not list them. All but `suppress_tokens` come from the checkpoint only.
LEADING_PROCESSORS = (
    *("sequence_bias", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("min_length", "min_output_length", "no_repeat_ngram_size"),
)

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_WORD_LENGTH = 256  # characters or tokens
MAX_BAD_STRINGS = 10_000
MAX_BAD_WORD_TOKENS = 1 << 20  # the number of id lists times the longest, since they are padded to one length

Temperature = Annotated[float, Field(ge=0, le=1e6)]
Penalty = Annotated[float, Field(ge=1e-6, le=1e6)]
Probability = Annotated[float, Field(ge=0, le=1)]
LogitOffset = Annotated[float, Field(ge=-1e6, le=1e6)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TokenSequence = Annotated[list[Count], Field(min_length=1, max_length=MAX_WORD_LENGTH)]
BadWord = Annotated[Text, Field(min_length=1, max_length=MAX_WORD_LENGTH)] | TokenSequence
LogprobCount = bool | Annotated[int, Field(ge=0, le=100)] | None


def _count_top_logprobs(setting: bool | int | None) -> int | None:
    return {True: 0, False: None}[setting] if isinstance(setting, bool) else setting


class RepetitionNgram(Schema):
    size: BoundedCount = 0
    threshold: BoundedCount = 0
    window: BoundedCount = 1024


class LogitsSettings(Schema):
    """The user's settings. Null means that a key is not set, so that the checkpoint's value can apply."""

    temperature: Temperature | None = None
    top_k: TokenCount | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    model_defaults: bool = False
    ignore_model_keys: bool | list[str] = False
    repetition_penalty: Penalty | None = None
    penalize_prompt: bool | None = None
    presence_penalty: LogitOffset = 0.0
    frequency_penalty: LogitOffset = 0.0
    logit_bias: dict[Annotated[Count, Strict(False)], LogitOffset] | None = None  # JSON's keys are strings
    bad_words: list[BadWord] = []
    suppress_tokens: list[Count] | None = None
    min_new_tokens: TokenCount | None = None
    ignore_eos: bool = False
    json_schema: dict[str, Any] | Text | None = None
    regex: Text | None = None
    grammar: Text | None = None
    repetition_ngram: RepetitionNgram = RepetitionNgram()
    logprobs: LogprobCount = None
    prompt_logprobs: LogprobCount = None
    processed_logprobs: bool = False
    custom: dict[str, Callable[..., Any]] = {}
    order: list[str] = DEFAULT_ORDER

    @field_validator("bad_words")
    @classmethod
    def _validate_bad_words_size(cls, words: list[str | list[int]]) -> list[str | list[int]]:
        lengths = [len(word) for word in words if isinstance(word, list)]
        if len(words) - len(lengths) > MAX_BAD_STRINGS:
            raise ValueError(f"should have at most {MAX_BAD_STRINGS} strings")
        if len(lengths) * max(lengths, default=0) > MAX_BAD_WORD_TOKENS:
            raise ValueError(f"the number of id lists times the longest should be at most {MAX_BAD_WORD_TOKENS}")
        return words

    @field_validator("repetition_ngram")
    @classmethod
    def _validate_repetition_stop(cls, settings: RepetitionNgram) -> RepetitionNgram:
        if bool(settings.size) != bool(settings.threshold):
            raise ValueError("set both size and threshold, or neither")
        if settings.window < (min_window := settings.size + settings.threshold - 1):
            raise ValueError(f"window should be at least size + threshold - 1 = {min_window}")
        return settings

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if (
            self.temperature is None
            and not self.model_defaults
            and (key := next(filter(self.is_enabled, FILTER_KEYS), 0))
        ):
            raise ValueError(f"{key} applies only to sampling, so set logits.temperature too (0 is greedy)")
        if sum(getattr(self, key) is not None for key in GRAMMAR_KEYS) > 1:
            raise ValueError("set only one of json_schema, regex and grammar")
        if self.uses_processor("grammar") and self.ignore_eos:
            raise ValueError("a grammar ends with EOS, so ignore_eos cannot be set with one")
        if reserved := self.custom.keys() & {*DEFAULT_ORDER, *LEADING_PROCESSORS, "bad_strings"}:
            raise ValueError(f"custom.{min(reserved)} has the name of a built-in processor")
        for name in self.order:
            if name not in DEFAULT_ORDER and name not in self.custom:
                raise ValueError(f"order has {name!r}; the processors are {', '.join([*DEFAULT_ORDER, *self.custom])}")
            if self.order.count(name) > 1:
                raise ValueError(f"order has {name} twice")
        for name in DEFAULT_ORDER:
            if self.uses_processor(name) and name not in self.order:
                raise ValueError(f"{name} is set, so order must list it")
        return self

    def uses_processor(self, processor: str) -> bool:
        """Return whether `processor` has an effect. Sampling settings keep the argmax, so greedy requests skip them."""
        if processor == "grammar":
            return any(getattr(self, key) is not None for key in GRAMMAR_KEYS)
        if processor == "custom":
            return bool(self.custom.keys() - set(self.order))
        if processor in self.custom:
            return True
        return (processor not in SAMPLING_KEYS or bool(self.temperature)) and self.is_enabled(processor)

    def is_enabled(self, key: str) -> bool:
        """Return whether `key` is set, to a value other than its neutral one."""
        value = getattr(self, key, None)
        return value not in (None, NEUTRAL_VALUES[key]) if key in NEUTRAL_VALUES else bool(value)

    @property
    def bad_strings(self) -> tuple[str, ...]:
        return tuple(word for word in self.bad_words if isinstance(word, str))

    @property
    def top_logprob_count(self) -> int | None:
        """The number of top tokens reported with each emitted token's logprob; None if logprobs are off."""
        return _count_top_logprobs(self.logprobs)

    @property
    def prompt_top_logprob_count(self) -> int | None:
        return _count_top_logprobs(self.prompt_logprobs)

    def with_overrides(self, overrides: dict[str, Any]) -> "LogitsSettings":
        """Apply a request's `overrides`. Their `custom` accepts only callables, so a prompts file runs no code."""
        if "order" in overrides:
            raise UserError("logits.order applies to the whole run, and a request cannot override it")
        values = dict(self) | {"repetition_ngram": self.repetition_ngram.model_dump()}
        if overrides.keys() & set(GRAMMAR_KEYS):
            values |= dict.fromkeys(GRAMMAR_KEYS)
        for key, value in overrides.items():
            is_merged = key in ("custom", "repetition_ngram") and isinstance(value, dict)
            values[key] = values[key] | value if is_merged else value
        with convert_validation_errors("logits"):
            return self.model_validate(values) if overrides else self


class ResolvedLogits(LogitsSettings):
    """The settings that a request runs with: the user's, completed by the checkpoint's. The chain takes only these."""

    temperature: Temperature = 0.0
    top_k: TokenCount = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Penalty = 1.0
    penalize_prompt: bool = False
    suppress_tokens: list[Count] = []
    min_new_tokens: TokenCount = 0

    begin_suppress_tokens: list[Count] = []  # banned as the first output token
    sequence_bias: list[tuple[TokenSequence, LogitOffset]] = []
    bad_words_ids: list[TokenSequence] = []
    no_repeat_ngram_size: TokenCount = 0
    min_length: TokenCount = 0  # counts the prompt too
    min_output_length: TokenCount = 0  # the checkpoint's min_new_tokens, which bans EOS and suspends no other stop
