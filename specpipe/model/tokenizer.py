"""Tokenization and detokenization with the model's own tokenizer and chat template.

transformers interprets the checkpoint's files. The resulting `tokenizers` pipeline and template are stored in the disk
cache, so that later starts do not import transformers.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from ..core.disk_cache import get_or_compute_json, hash_files, make_entry_name
from ..core.errors import UserError
from .chat import Chat, ChatRenderer, describe_templates
from .loader.checkpoint import Checkpoint
from .token_bytes import TokenBytes

VOCABULARY_FILES = ("tokenizer.json", "tekken.json")  # the first that exists is used
# transformers reads these from the directory, so the result must not depend on which of them were downloaded before.
OPTIONAL_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
CONTENT_PLACEHOLDER = "\ue000"  # a private-use character, to locate the user's text in a template

# The files and libraries that determine what AutoTokenizer loads.
FILE_PATTERNS = ("*.json", "*.jinja", "*.model*", "merges.txt", "vocab.txt", "additional_chat_templates/*")
LIBRARIES = ("transformers", "tokenizers", "jinja2", "sentencepiece", "tiktoken", "mistral-common")

# Tokenization takes hundreds of bytes of memory for each token, so a long text is first counted in chunks.
CHUNK_CHARACTERS = 16384
MAX_BOUNDARY_TOKENS = 64  # more than a cut between two chunks can add
MAX_TOKEN_CHARACTERS = 16  # on average


def validate_text_length(key: str, character_count: int, context_length: int) -> None:
    if character_count > (limit := MAX_TOKEN_CHARACTERS * context_length + 65536):
        raise UserError(
            f"the {key} has {character_count} characters; the limit is {limit} for a context of {context_length} tokens"
        )


def make_byte_tokenizer() -> Any:
    """Return a tokenizer with one token per byte."""
    ids = {char: index for index, char in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _describe_tokenizer(reference: Any) -> dict[str, Any]:
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer.from_str(reference.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    methods = "encode", "_encode_plus"  # Code Llama's class, for example, rewrites a prompt that has a fill token
    return {
        "backend": backend.to_str(),
        "split_special_tokens": bool(reference.split_special_tokens),
        "overrides_encode": any(
            getattr(type(reference), name) is not getattr(PreTrainedTokenizerFast, name) for name in methods
        ),
        "chat": describe_templates(reference),
    }


class Tokenizer:
    """A model without a vocabulary file takes token ids only, and its text is empty."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._label = checkpoint, checkpoint.label
        self._tokenizer: Any = None  # a tokenizers.Tokenizer
        self._description: dict[str, Any] = {"overrides_encode": False, "chat": None}
        if checkpoint.is_random:
            self._tokenizer = make_byte_tokenizer()
        elif any(map(checkpoint.find_file, VOCABULARY_FILES)):
            for name in OPTIONAL_FILES:
                checkpoint.find_file(name)
            try:
                self._description = get_or_compute_json(
                    self._make_entry_name, lambda: _describe_tokenizer(self.reference)
                )
            except UserError:
                raise
            except Exception as error:  # the tokenizers package raises the base Exception class
                raise UserError(f"{self._label}: cannot load the tokenizer: {error}") from None
            self._tokenizer = tokenizers.Tokenizer.from_str(self._description.pop("backend"))
            self._tokenizer.encode_special_tokens = self._description["split_special_tokens"]
        self.token_bytes, self.chat_renderer = TokenBytes(self._tokenizer), None
        if chat_description := self._description["chat"]:
            self.chat_renderer = ChatRenderer(chat_description, self._tokenizer, lambda: self.reference)

    def _make_entry_name(self) -> str:
        directory = self._checkpoint.directory
        paths = sorted({path for pattern in FILE_PATTERNS for path in directory.glob(pattern) if path.is_file()})
        return make_entry_name("tokenizer", [[*map(str, paths)], hash_files(paths)], LIBRARIES)

    @cached_property
    def reference(self) -> Any:
        """The tokenizer of transformers, whose import takes seconds."""
        from transformers import AutoTokenizer

        checkpoint = self._checkpoint
        reference = AutoTokenizer.from_pretrained(checkpoint.directory, trust_remote_code=False, mistral_format=False)
        if reference.chat_template is None:  # a multimodal checkpoint keeps it with its processor
            reference.chat_template = checkpoint.read_optional_json("chat_template.json").get("chat_template")
        return reference

    def require_backend(self, purpose: str) -> Any:
        """Return the `tokenizers.Tokenizer`, or raise a UserError that names `purpose`."""
        if self._tokenizer is None:
            raise UserError(f"{self._label} has no tokenizer.json, which {purpose} needs")
        return self._tokenizer

    def get_vocab(self) -> dict[str, int]:
        return {} if self._tokenizer is None else dict(self._tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

    def _encode_text(self, text: str, add_special_tokens: bool, backend: Any = None) -> list[int]:
        if self._description["overrides_encode"] and backend is None:
            return list(self.reference.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        # Unlike `encode`, the batch call releases the GIL and computes no offsets.
        backend = backend or self.require_backend("text")
        return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def validate_length(self, key: str, text: str, context_length: int) -> None:
        """Refuse a text that is far longer than the context, in time and memory proportional to the context."""
        validate_text_length(key, len(text), context_length)
        if len(text.encode()) > 4 * (context_length + CHUNK_CHARACTERS):
            token_count = 0
            for start in range(0, len(text), CHUNK_CHARACTERS):
                token_count += len(self.encode_fragment(text[start : start + CHUNK_CHARACTERS])) - MAX_BOUNDARY_TOKENS
                if token_count > context_length:
                    raise UserError(f"the {key} has more tokens than the context of {context_length}")

    def encode_fragment(self, text: str) -> list[int]:
        """Encode text without a chat template or added special tokens."""
        return self._encode_text(text, add_special_tokens=False)

    def encode_raw_prompt(self, text: str) -> list[int]:
        """Add the tokenizer's special tokens, such as BOS. Control tokens in `text` are parsed."""
        return self._encode_text(text, add_special_tokens=True)

    def encode_chat(self, chat: Chat, context_length: int) -> list[int]:
        assert self.chat_renderer
        text, control_tokens = self.chat_renderer.render_prompt(chat), self.chat_renderer.control_tokens
        if not control_tokens.is_masked(text):
            self.validate_length("prompt", text, context_length)
            return self.encode_fragment(text)
        self.validate_length("prompt", control_tokens.unmask_text(text), context_length)
        return self._encode_text(
            control_tokens.unmask_text(control_tokens.rename_tokens(text)), False, control_tokens.backend
        )

    def encode_partial_turn(self, prefix: str, system: str | None) -> list[int] | None:
        """Encode a user turn that ends after `prefix`, for the model to continue. Return None without a template."""
        self.require_backend("text")
        if not self.chat_renderer:
            return None
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": CONTENT_PLACEHOLDER})
        text = self.chat_renderer.render_prompt(Chat(messages))
        return self.encode_fragment(text.partition(CONTENT_PLACEHOLDER)[0] + prefix)

    def list_word_tokens(self) -> list[str]:
        """Return the lowercase words of at least five letters that are a single token."""
        return sorted({match[1] for token in self.get_vocab() if (match := re.fullmatch("[Ġ▁]([a-z]{5,})", token))})

    def decode_token(self, token: int) -> str:
        """Return the text of `token` in the middle of a sequence, or its name if that text is empty."""
        text = self.token_bytes[token].decode(errors="replace")
        return text or self.token_bytes.special_names.get(token) or f"<{token}>"

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode a whole text, without its special tokens."""
        return self.token_bytes.decode_text(token_ids)
