"""Turns the engine's trace records into text, so that a trace can be read without the tokenizer."""

from collections.abc import Sequence

from ..core.request import TracedRound
from ..core.trace import TARGET, TraceRecord
from ..model.tokenizer import Tokenizer
from .detokenizer import Detokenizer


class Tracer:
    def __init__(self, tokenizer: Tokenizer, preceding: list[int]) -> None:
        self._get_piece, self._detokenizer = tokenizer.decode_token, Detokenizer(tokenizer.token_bytes, preceding)

    def describe_round(self, record: TraceRecord, emitted: Sequence[int]) -> TracedRound:
        return {
            "text": list(map(self._detokenizer.add_token, emitted)),
            "sources": [*record.sources, TARGET][: len(emitted)],
            "nodes": list(map(self._get_piece, record.tokens)),
            "parents": record.parents,
            "chances": record.probabilities,
            "path": record.path[: 1 + len(emitted)],
        }
