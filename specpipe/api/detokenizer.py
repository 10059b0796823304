"""Incremental detokenization."""

import codecs
from collections.abc import Sequence

from ..model.token_bytes import TokenBytes
from .stop_strings import StopStringFilter

MAX_INCOMPLETE_BYTES = 3


class Detokenizer:
    """Text is withheld while it ends in part of a character, or could be the start of a stop string."""

    def __init__(self, token_bytes: TokenBytes, preceding: Sequence[int], stop_strings: Sequence[str] = ()) -> None:
        """`preceding` is the text that the output continues. It is empty if the output starts a text."""
        self._token_bytes, self._decoder = token_bytes, codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_filter = StopStringFilter(stop_strings, token_bytes.special_names) if stop_strings else None
        self._preceding_bytes: bytes | None = b""  # None after the output's first byte
        for token in reversed(preceding):
            self._preceding_bytes = token_bytes[token] + self._preceding_bytes
            if len(self._preceding_bytes) >= MAX_INCOMPLETE_BYTES:
                break

    @property
    def stop_found(self) -> str | None:
        return self._stop_filter.stop_found if self._stop_filter else None

    def add_token(self, token: int, may_stop: bool = True) -> str:
        """Only a stop string that ends in this token counts, and only if it `may_stop`."""
        data = self._token_bytes[token]
        if self._preceding_bytes is not None and data:
            if self._preceding_bytes:
                self._continue_character(self._preceding_bytes, data[:1])
            else:
                data = self._token_bytes.get_initial_bytes(token)
            self._preceding_bytes = None
        text = self._decoder.decode(data)
        return self._stop_filter.filter_text(token, text, may_stop) if self._stop_filter else text

    def _continue_character(self, preceding_bytes: bytes, first_byte: bytes) -> None:
        """A character that the prompt starts belongs to the output only if `first_byte` continues it."""
        self._decoder.decode(preceding_bytes)
        try:
            codecs.utf_8_decode(self._decoder.getstate()[0] + first_byte, "strict", False)
        except UnicodeDecodeError:
            self._decoder.reset()

    def flush_text(self) -> str:
        """Return the rest, once the output has ended."""
        if self.stop_found:
            return ""
        return (self._stop_filter.withheld_text if self._stop_filter else "") + self._decoder.decode(b"", final=True)
