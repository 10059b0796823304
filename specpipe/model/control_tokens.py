"""Keeps a control token that a message spells as text, while those that the chat template writes remain tokens.

`mask_value` hides each spelling before the template is rendered. `rename_tokens` then renames the template's control
tokens for `backend`, a copy of the tokenizer that knows only the new names, and `unmask_text` restores the spellings.
"""

import json
import re
import secrets
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers


class ControlTokens:
    def __init__(self, backend: Any, names: Collection[str]) -> None:
        self._original_backend, self._nonce = backend, f"q{secrets.token_hex(12)}"  # unchanged by `tojson` and `trim`
        self._new_names = {name: f"{self._nonce}t{index}t" for index, name in enumerate(names)}
        alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        self._names, self._name_starts = re.compile(alternatives), re.compile(f"(?={alternatives})")

    def mask_texts(self, texts: list[str]) -> list[str]:
        """Hide the first character of each control token in the concatenation of `texts`."""
        joined = "".join(texts)
        if not self._names.search(joined):
            return texts
        characters = list(joined)
        for match in self._name_starts.finditer(joined):
            characters[match.start()] = f"{self._nonce}c{ord(joined[match.start()]):06x}"
        ends = list(accumulate(map(len, texts)))
        return ["".join(characters[start:end]) for start, end in zip([0, *ends], ends, strict=False)]

    def mask_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.mask_value(key): self.mask_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.mask_value, value))
        return self.mask_texts([value])[0] if isinstance(value, str) else value

    def is_masked(self, text: str) -> bool:
        return self._nonce in text

    def rename_tokens(self, text: str) -> str:
        return self._names.sub(lambda match: self._new_names[match[0]], text)

    def unmask_text(self, text: str) -> str:
        return re.sub(f"{self._nonce}c([0-9a-f]{{6}})", lambda match: chr(int(match[1], 16)), text)

    @cached_property
    def backend(self) -> Any:
        """The model's vocabulary is renamed too, since a unigram model would find the tokens there."""
        description, new_names = json.loads(self._original_backend.to_str()), self._new_names
        for added_token in description["added_tokens"]:
            if added_token["content"] in new_names:
                added_token["content"] = new_names[added_token["content"]]
        model = description["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {new_names.get(name, name): token for name, token in model["vocab"].items()}
        else:
            model["vocab"] = [[new_names.get(name, name), score] for name, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if new_names.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in new_names:
            model["unk_token"] = new_names[model["unk_token"]]
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        backend.encode_special_tokens = self._original_backend.encode_special_tokens
        return backend
