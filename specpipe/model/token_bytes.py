"""The bytes of each token. Text is decoded from them, since a tokenizer's own decoder replaces every byte of a run of
byte tokens that starts or ends inside a character."""

import re
from collections.abc import Container, Iterable
from typing import Any

# A byte-level vocabulary writes the printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)).difference(_PRINTABLE_BYTES))
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}


class TokenBytes(dict[int, bytes]):
    """Maps a token to its bytes in the middle of a text, computed on first use. A special token has none."""

    def __init__(self, backend: Any, visible_names: Container[str] = ()) -> None:
        """`backend` is a `tokenizers.Tokenizer` or None. Special tokens in `visible_names` decode to their names."""
        self._backend = backend
        self._added_tokens = backend.get_added_tokens_decoder() if backend else {}
        # A token of ordinary text: the tokens after it are in the middle of a text.
        self.anchor: list[int] = backend.encode("a", add_special_tokens=False).ids[-1:] if backend else []
        self.special_names: dict[int, str] = {
            token: added.content
            for token, added in self._added_tokens.items()
            if added.special and added.content not in visible_names
        }

    def _decode(self, *tokens: int) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def __missing__(self, token: int) -> bytes:
        self[token] = self._compute_bytes(token)
        return self[token]

    def _compute_bytes(self, token: int) -> bytes:
        name: str | None = self._backend and self._backend.id_to_token(token)
        if name is None or token in self.special_names:
            return b""
        text = self._decode(*self.anchor, token)[len(self._decode(*self.anchor)) :]
        if name not in text and (match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", name)):
            return bytes.fromhex(match[1])
        if "\ufffd" in text and "\ufffd" not in name:  # part of a character, in a byte-level vocabulary
            return name.encode() if token in self._added_tokens else bytes(map(BYTE_OF_CHARACTER.__getitem__, name))
        return text.encode()

    def get_initial_bytes(self, token: int) -> bytes:
        """Return the bytes of `token` at the start of a text, where SentencePiece drops the space marker."""
        data = self[token]
        if data.startswith(b" ") and "\ufffd" not in (text := self._decode(token)):
            return text.encode()
        return data

    def decode_text(self, token_ids: Iterable[int]) -> str:
        tokens = list(filter(self.__getitem__, token_ids))
        pieces = [*map(self.get_initial_bytes, tokens[:1]), *map(self.__getitem__, tokens[1:])]
        return b"".join(pieces).decode(errors="replace")
