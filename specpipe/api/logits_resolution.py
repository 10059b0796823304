"""Resolves a request's logits settings against the run's settings and the model."""

from collections.abc import Iterable

from ..core.errors import UserError
from ..core.logits_settings import LogitsSettings, ResolvedLogits
from ..core.request import Request
from ..logits.bad_strings import compile_string_ban
from ..model.info import ModelInfo


def validate_token_ids(key: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocab_size:
        raise UserError(f"{key}: {largest} is not in the vocabulary of {vocab_size} tokens")


def resolve_logits(
    request: Request, run_settings: LogitsSettings, model_info: ModelInfo
) -> tuple[ResolvedLogits, list[list[int]]]:
    """Return the request's settings, and the token sequences that they ban."""
    settings = model_info.generation_config.resolve_settings(run_settings.with_overrides(request.logits))
    bad_words = [word for word in settings.bad_words if isinstance(word, list)]
    validate_token_ids("logits.logit_bias", settings.logit_bias or (), model_info.spec.vocab_size)
    validate_token_ids("logits.suppress_tokens", settings.suppress_tokens, model_info.spec.vocab_size)
    validate_token_ids("logits.bad_words", map(max, bad_words), model_info.spec.vocab_size)
    if settings.min_new_tokens > request.max_new_tokens:
        raise UserError(
            f"logits.min_new_tokens={settings.min_new_tokens} is above max_new_tokens={request.max_new_tokens}"
        )
    if settings.uses_processor("grammar") and (eos_ids := model_info.spec.eos_ids):
        banned_tokens = {*settings.suppress_tokens, *(word[0] for word in bad_words if len(word) == 1)}
        if banned_tokens.issuperset(eos_ids):
            raise UserError("a grammar ends with EOS, which logits.suppress_tokens or logits.bad_words bans")
    if settings.bad_strings:
        compile_string_ban(settings.bad_strings, model_info)  # cached, so that no round waits for it
    return settings, bad_words
