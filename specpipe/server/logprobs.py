"""Logprobs in the three layouts of the API."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..core.request import Result
from ..model.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no infinity


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float]]


def list_output_tokens(result: Result, span: slice) -> list[ScoredToken]:
    assert result.logprobs is not None and result.top_logprobs is not None
    return _zip_tokens(result.token_ids[span], result.logprobs[span], result.top_logprobs[span])


def list_prompt_tokens(result: Result, prompt: list[int]) -> list[ScoredToken]:
    assert result.prompt_logprobs is not None and result.prompt_top_logprobs is not None
    return [
        ScoredToken(prompt[0], None, []),
        *_zip_tokens(prompt[1:], result.prompt_logprobs, result.prompt_top_logprobs),
    ]


def _zip_tokens(tokens: list[int], logprobs: list[float], tops: list[list[tuple[int, float]]]) -> list[ScoredToken]:
    rows = zip(tokens, logprobs, tops, strict=True)
    return [ScoredToken(token, max(logprob, MIN_LOGPROB), top) for token, logprob, top in rows]


class LogprobsFormatter:
    """It formats the consecutive tokens of one choice."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._text_offset = tokenizer, 0

    def _get_token_name(self, token: int) -> str:
        """A token that holds part of a character is named by its bytes, so that names stay distinct."""
        name, data = self._tokenizer.decode_token(token), self._tokenizer.token_bytes[token]
        return name if not data or name.encode() == data else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def format_for_chat(self, tokens: Iterable[ScoredToken]) -> dict[str, Any]:
        def describe_token(token: int, logprob: float | None) -> dict[str, Any]:
            data = self._tokenizer.token_bytes[token]
            return {"token": self._get_token_name(token), "logprob": logprob, "bytes": list(data) or None}

        content = [
            describe_token(token, logprob) | {"top_logprobs": [describe_token(*pair) for pair in top]}
            for token, logprob, top in tokens
        ]
        return {"content": content}

    def format_for_completions(self, tokens: Iterable[ScoredToken]) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in tokens:
            alternatives: dict[str, float] = {}
            for other_token, other_logprob in () if logprob is None else (*top, (token, logprob)):
                alternatives.setdefault(self._get_token_name(other_token), other_logprob)
            values = self._get_token_name(token), logprob, alternatives or None, self._text_offset
            for column, value in zip(columns.values(), values, strict=True):
                column.append(value)
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes[token])
        return columns

    def format_prompt_logprobs(self, tokens: Iterable[ScoredToken]) -> list[dict[str, Any] | None]:
        """In vLLM's layout. A token outside the top ones has no rank."""
        entries: list[dict[str, Any] | None] = []
        for token, logprob, top in tokens:
            ranked = [(token, logprob, None), *((*pair, rank) for rank, pair in enumerate(top, 1))]
            entry = {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._get_token_name(token)}
                for token, logprob, rank in ranked
            }
            entries.append(None if logprob is None else entry)
        return entries
