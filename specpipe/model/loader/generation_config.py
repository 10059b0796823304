"""A checkpoint's generation settings. Each key that changes the output of transformers is applied or rejected."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, Strict

from ...core.errors import UserError, convert_validation_errors, prefix_errors
from ...core.logits_settings import (
    FILTER_KEYS,
    LogitOffset,
    LogitsSettings,
    Penalty,
    Probability,
    ResolvedLogits,
    Temperature,
    TokenCount,
    TokenSequence,
)
from ...core.request import StopString
from ...core.schema import Count, Schema
from .checkpoint import Checkpoint

# Each key has its neutral values; null is always neutral.
UNSUPPORTED_KEYS: dict[str, tuple[Any, ...]] = {
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "token_healing": (False,),
    "watermarking_config": (),
}
UNSUPPORTED_SAMPLING_KEYS: dict[str, tuple[Any, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}


class _ModelSchema(Schema):
    model_config = ConfigDict(extra="ignore")


class _SamplingValues(_ModelSchema):
    do_sample: bool = True
    temperature: Temperature = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # vLLM's -1 disables it
    top_p: Probability = 1.0
    min_p: Probability = 0.0


class _ProcessorValues(_ModelSchema):
    repetition_penalty: Penalty = 1.0
    suppress_tokens: list[Count] = []
    begin_suppress_tokens: list[Count] = []
    bad_words_ids: list[TokenSequence] = []
    sequence_bias: list[Annotated[tuple[TokenSequence, LogitOffset], Strict(False)]] = []
    no_repeat_ngram_size: TokenCount = 0
    min_length: TokenCount = 0
    min_new_tokens: TokenCount | None = None
    stop_strings: StopString | list[StopString] = []


KNOWN_KEYS = {
    *UNSUPPORTED_KEYS,
    *UNSUPPORTED_SAMPLING_KEYS,
    *_SamplingValues.model_fields,
    *_ProcessorValues.model_fields,
}


class GenerationConfig:
    """As in transformers, config.json has the settings only if there is no generation_config.json."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        file_name, values = "generation_config.json", checkpoint.read_optional_json("generation_config.json")
        if not checkpoint.find_file(file_name):
            file_name, values = "config.json", checkpoint.config
        self._label, self._vocab_size, self._eos_ids = f"{file_name} of {checkpoint.label}", vocab_size, eos_ids
        self._values = {key: value for key, value in values.items() if key in KNOWN_KEYS and value is not None}

    def _select_values(self, ignored_keys: bool | list[str]) -> dict[str, Any]:
        if isinstance(ignored_keys, bool):
            return {} if ignored_keys else self._values
        if unknown_keys := set(ignored_keys) - KNOWN_KEYS:
            raise UserError(
                f"logits.ignore_model_keys has {min(unknown_keys)!r}; the keys are {', '.join(sorted(KNOWN_KEYS))}"
            )
        return {key: value for key, value in self._values.items() if key not in ignored_keys}

    def _parse_values[Values: Schema](self, schema: type[Values], values: dict[str, Any]) -> Values:
        with prefix_errors(self._label), convert_validation_errors():
            return schema.model_validate(values)

    def _reject_keys(self, neutral_values: dict[str, tuple[Any, ...]], values: dict[str, Any]) -> None:
        if keys := [key for key, neutral in neutral_values.items() if key in values and values[key] not in neutral]:
            assignments = ", ".join(f"{key}={values[key]!s:.60}" for key in keys)
            raise UserError(
                f"{self._label} sets {assignments}, which is not supported; "
                f"to generate without it, set logits.ignore_model_keys=[{','.join(keys)}]"
            )

    def get_stop_strings(self, ignored_keys: bool | list[str] = False) -> list[str]:
        values = {"stop_strings": self._select_values(ignored_keys).get("stop_strings", [])}
        stop_strings = self._parse_values(_ProcessorValues, values).stop_strings
        return [stop_strings] if isinstance(stop_strings, str) else stop_strings

    def resolve_settings(self, settings: LogitsSettings) -> ResolvedLogits:
        """Give each key that the user left unset the checkpoint's value, or else its neutral value."""
        user_values = {key: value for key, value in settings if value is not None}
        values = self._select_values(settings.ignore_model_keys)
        self._reject_keys(UNSUPPORTED_KEYS, values)
        values = {key: value for key, value in values.items() if key not in user_values}
        defaults = self._read_processor_defaults(settings, values)
        if settings.model_defaults and settings.temperature != 0:
            defaults |= self._read_sampling_defaults(settings, values)
        with prefix_errors(f"with the {self._label}"), convert_validation_errors("logits"):
            return ResolvedLogits.model_validate(defaults | user_values)

    def _read_sampling_defaults(self, settings: LogitsSettings, values: dict[str, Any]) -> dict[str, Any]:
        sampling = self._parse_values(_SamplingValues, values)
        user_filters = [key for key in FILTER_KEYS if settings.is_enabled(key)]
        if settings.temperature is None and not (sampling.temperature and sampling.do_sample):
            if not user_filters:
                return {}
            sampling = sampling.model_copy(update={"temperature": sampling.temperature or 1.0})
        self._reject_keys(UNSUPPORTED_SAMPLING_KEYS, values)
        return sampling.model_dump(exclude={"do_sample"}) | {"top_k": max(sampling.top_k, 0)}

    def _read_processor_defaults(self, settings: LogitsSettings, values: dict[str, Any]) -> dict[str, Any]:
        parsed = self._parse_values(_ProcessorValues, values)
        sequences = {"bad_words_ids": parsed.bad_words_ids, "sequence_bias": [ids for ids, _ in parsed.sequence_bias]}
        for key, token_sequences in sequences.items():
            if (token := max(map(max, token_sequences), default=0)) >= self._vocab_size:
                raise UserError(f"{self._label}: {key} has {token}, outside the vocabulary of {self._vocab_size}")
        # As in transformers: bad_words_ids cannot ban EOS, and suppressed ids outside the vocabulary have no effect.
        bans = [ids for ids in parsed.bad_words_ids if len(ids) > 1 or ids[0] not in self._eos_ids]
        has_minimum_override = settings.min_new_tokens is not None or parsed.min_new_tokens is not None
        return {
            "repetition_penalty": parsed.repetition_penalty,
            "penalize_prompt": settings.repetition_penalty is None,
            "suppress_tokens": [token for token in parsed.suppress_tokens if token < self._vocab_size],
            "begin_suppress_tokens": [token for token in parsed.begin_suppress_tokens if token < self._vocab_size],
            "sequence_bias": [*{tuple(ids): (ids, bias) for ids, bias in parsed.sequence_bias}.values()],
            "bad_words_ids": bans,
            "no_repeat_ngram_size": parsed.no_repeat_ngram_size,
            "min_length": 0 if has_minimum_override else parsed.min_length,
            "min_output_length": parsed.min_new_tokens or 0,
        }
