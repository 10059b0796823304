"""Structured output by JSON schema, regular expression or grammar, with llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN

from ..core.errors import UserError
from ..core.logits_settings import GRAMMAR_KEYS, MAX_GRAMMAR_CHARACTERS, LogitsSettings
from ..core.tokenized_request import TokenizedRequest
from ..model.batch import Batch
from ..model.info import ModelInfo
from .json_schema import normalize_grammar, normalize_schema
from .nodes import NodeContext
from .processors import BIAS_RULES, MINIMUM_LENGTH_PROCESSORS, Processor, get_length_limit

# Flexible whitespace lets a model emit it indefinitely, and forces fewer tokens. A schema's `x-guidance` overrides
# this.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@lru_cache(maxsize=1)
def _get_guidance_tokenizer(identity: ModelInfo) -> Any:
    from llguidance import LLTokenizer

    tokenizer, spec = identity.tokenizer.require_backend("guided decoding"), identity.spec
    if not spec.eos_ids:
        raise UserError("guided decoding ends with an EOS token, and the model's config names none")
    vocabulary_size = max(spec.vocab_size, tokenizer.get_vocab_size())
    return LLTokenizer(tokenizer.to_str(), n_vocab=vocabulary_size, eos_token=list(spec.eos_ids))


def compile_grammar(settings: LogitsSettings, identity: ModelInfo) -> Any:
    """Return a matcher in its initial state, or None. It is built here, since that would stall the engine's thread."""
    for key in GRAMMAR_KEYS:
        if (source := getattr(settings, key)) is not None:
            try:
                text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"logits.{key} is not valid: {error}") from None
            if len(text) > MAX_GRAMMAR_CHARACTERS:
                raise UserError(f"logits.{key} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
            return _compile_source(key, text, identity)
    return None


@lru_cache(maxsize=16)
def _compile_source(key: str, source: str, identity: ModelInfo) -> Any:
    from llguidance import LLMatcher, grammar_from

    tokenizer = _get_guidance_tokenizer(identity)
    try:
        if key == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(normalize_schema(source), defaults=JSON_LAYOUT)
        elif key == "regex":
            grammar = grammar_from("regex", source)
        else:
            grammar = grammar_from("grammar", normalize_grammar(source))
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        error_message = matcher.get_error()
    except Exception as error:  # llguidance's GBNF parser raises the base Exception class
        error_message = str(error)
    if error_message:
        raise UserError(f"logits.{key} is not valid: {' '.join(error_message.split()):.300}")
    matcher.compute_bitmask()  # the first mask builds most of the lexer
    return matcher


class GrammarProcessor(Processor):
    """A slot's matcher advances only on committed tokens; a draft path is consumed by a copy."""

    needs_host = True

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name, batch)
        self._matchers: dict[int, Any] = {}
        self._consumed_lengths: dict[int, int] = {}
        self._early_stop_bans: dict[int, list[tuple[int, int]]] = {}  # (length limit, token)

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        self.release_slot(slot)
        if request.grammar:
            self._matchers[slot] = request.grammar.deep_copy()
            self._consumed_lengths[slot] = len(request.prompt)
            self._early_stop_bans[slot] = [
                (get_length_limit(name, request), tokens[0])
                for name in MINIMUM_LENGTH_PROCESSORS
                for tokens, _ in BIAS_RULES[name](request)
            ]

    def release_slot(self, slot: int) -> None:
        self._matchers.pop(slot, None)

    @property
    def guided_slots(self) -> list[int]:
        return list(self._matchers)

    def _get_matcher_after(self, slot: int, path: Sequence[int]) -> Any:
        """Return the matcher after the draft tokens `path`, or None if they violate the grammar."""
        matcher, tokens = self._matchers[slot], self.batch.texts[slot]
        if self._consumed_lengths[slot] < len(tokens):
            matcher.consume_tokens(tokens[self._consumed_lengths[slot] :])
            self._consumed_lengths[slot] = len(tokens)
        if not path:
            return matcher
        if NO_TOKEN in path:  # an unused node
            return None
        path_matcher = matcher.deep_copy()
        return path_matcher if path_matcher.try_consume_tokens(list(path)) == len(path) else None

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        for row, (slot, path) in zip(logits, nodes.paths, strict=True):
            if slot not in self._matchers:
                continue
            matcher = self._get_matcher_after(slot, path)
            if matcher is None:
                row.fill_(-torch.inf)
                continue
            bitmask = torch.frombuffer(bytearray(matcher.compute_bitmask()), dtype=torch.int32)
            bitmask = self._apply_minimum_length(bitmask, slot, len(self.batch.texts[slot]) + len(path))
            self.ops.apply_token_bitmask(row, bitmask.to(row.device, non_blocking=True))
            if matcher.is_error():
                self.batch.failures[slot, path] = f"the grammar failed: {matcher.get_error():.200}"
                row.fill_(-torch.inf)

    def _apply_minimum_length(self, bitmask: Tensor, slot: int, length: int) -> Tensor:
        """Clear the bits of the tokens that would end the output early, unless the grammar allows no other token."""
        tokens = [token for limit, token in self._early_stop_bans[slot] if length < limit]
        if not tokens:
            return bitmask
        restricted = bitmask.clone().view(torch.uint8)
        for token in tokens:
            restricted[token // 8] &= 0xFF ^ (1 << token % 8)
        return restricted.view(torch.int32) if restricted.any() else bitmask

    def get_forced_tokens(self, slot: int, path: Sequence[int]) -> list[int]:
        """Return the tokens that the grammar forces after `path`."""
        matcher = self._get_matcher_after(slot, path) if slot in self._matchers else None
        return [] if matcher is None else list(matcher.compute_ff_tokens())
