"""The logits processors that run on the device. Each modifies a row using only its slot's settings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN
from specpipe_kernels.torch_ops.logits import SamplingParams

from ..core.batch import round_up_to_bucket
from ..core.logits_settings import NEUTRAL_VALUES, SAMPLING_KEYS
from ..core.tokenized_request import TokenizedRequest
from ..model.batch import Batch
from .nodes import NodeContext

NO_LIMIT = 2**31 - 1
MINIMUM_LENGTH_PROCESSORS = ("min_length", "min_output_length", "min_new_tokens")
BiasRule = tuple[list[int], float]


class Processor(ABC):
    needs_host = False

    def __init__(self, name: str, batch: Batch) -> None:
        self.name, self.batch, self.ops = name, batch, batch.backend.logits

    @abstractmethod
    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        """Called for every request, whether it uses the processor or not."""

    def refresh_active(self) -> bool:
        """Update after the batch's requests change, and return whether any of them uses this processor."""
        return self._is_used(self.name)

    def _is_used(self, name: str) -> bool:
        return any(request.logits.uses_processor(name) for request in self.batch.requests.values())

    def get_graph_key(self) -> Hashable:
        """Return everything except the rows that the kernel launches of `process_rows` depend on."""
        return self.name, self.batch.history_width

    @abstractmethod
    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        """Modify `logits`, [rows, vocabulary], in place."""


class SamplingProcessor(Processor):
    """Fuses temperature, top-k, top-p and min-p into one op, where they are adjacent and in that order.

    They do not depend on the token history, so they also apply to a draft model's logits.
    """

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name, batch)
        self._values: dict[str, Tensor] = {}
        self.try_fuse(name)

    def try_fuse(self, name: str) -> bool:
        """Add the processor `name` if it can follow those already fused, and return whether it was added."""
        if name not in SAMPLING_KEYS or any(
            SAMPLING_KEYS.index(fused_name) > SAMPLING_KEYS.index(name) for fused_name in self._values
        ):
            return False
        self._values[name] = torch.full((self.batch.slot_count,), NEUTRAL_VALUES[name], device=self.batch.device)
        return True

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        for name, values in self._values.items():
            values[slot] = (
                getattr(request.logits, name) if request.logits.uses_processor(name) else NEUTRAL_VALUES[name]
            )

    def refresh_active(self) -> bool:
        self._active_params = {name: values for name, values in self._values.items() if self._is_used(name)}
        return bool(self._active_params)

    def get_graph_key(self) -> Hashable:
        return tuple(self._active_params)

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        self.apply_sampling_params(logits, nodes.slots)

    def apply_sampling_params(self, logits: Tensor, slots: Tensor) -> None:
        self.ops.apply_sampling_params(logits, slots, SamplingParams(**self._active_params))


class PenaltyProcessor(Processor):
    """One of the three penalties; the other two stay neutral in its table."""

    NEUTRAL = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name, batch)
        self._penalties, self._starts = (
            torch.zeros(batch.slot_count, 3, device=batch.device),
            batch.allocate_integers(batch.slot_count),
        )

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        self._penalties[slot] = torch.tensor(
            list((self.NEUTRAL | {self.name: getattr(request.logits, self.name)}).values())
        )
        includes_prompt = self.name == "repetition_penalty" and request.logits.penalize_prompt
        self._starts[slot] = 0 if includes_prompt else len(request.prompt)

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        self.ops.apply_penalties(logits, nodes.slots, nodes.history, self._starts, self._penalties)


def _ban_tokens(tokens: Iterable[int]) -> list[BiasRule]:
    return [([token], -torch.inf) for token in tokens]


BIAS_RULES: dict[str, Callable[[TokenizedRequest], list[BiasRule]]] = {
    "logit_bias": lambda request: [([token], bias) for token, bias in (request.logits.logit_bias or {}).items()],
    "sequence_bias": lambda request: request.logits.sequence_bias,
    "bad_words": lambda request: [(sequence, -torch.inf) for sequence in request.bad_words],
    "bad_words_ids": lambda request: [(sequence, -torch.inf) for sequence in request.logits.bad_words_ids],
    "suppress_tokens": lambda request: _ban_tokens(request.logits.suppress_tokens),
    "begin_suppress_tokens": lambda request: _ban_tokens(request.logits.begin_suppress_tokens),
    "ignore_eos": lambda request: _ban_tokens(request.eos_ids),
    "min_length": lambda request: _ban_tokens(request.eos_ids),
    "min_output_length": lambda request: _ban_tokens(request.eos_ids),
    "min_new_tokens": lambda request: _ban_tokens((*request.eos_ids, *request.stop_ids)),
}


def get_length_limit(name: str, request: TokenizedRequest) -> int:
    """Return the sequence length, including the prompt, from which the rules of `name` no longer apply."""
    settings, prompt_length = request.logits, len(request.prompt)
    limits = {
        "begin_suppress_tokens": prompt_length + 1,
        "min_length": settings.min_length,
        "min_output_length": prompt_length + settings.min_output_length,
        "min_new_tokens": prompt_length + settings.min_new_tokens,
    }
    return min(limits.get(name, NO_LIMIT), NO_LIMIT)


class BiasProcessor(Processor):
    """Adds a bias to a rule's last token when the history ends in the rule's prefix and is shorter than a limit."""

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name, batch)
        self._rules: list[list[BiasRule]] = [[] for _ in range(batch.slot_count)]
        self._limits = batch.allocate_integers(batch.slot_count)
        self._tables: dict[torch.Size, tuple[Tensor, Tensor]] = {}  # captured graphs hold their addresses
        self._pack_rules()

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        rules = BIAS_RULES[self.name](request) if request.logits.uses_processor(self.name) else []
        if request.grammar and self.name in MINIMUM_LENGTH_PROCESSORS:
            rules = []  # GrammarProcessor applies them, since they must not block a complete output
        if rules:
            self._limits[slot] = get_length_limit(self.name, request)
        if rules != self._rules[slot]:
            self._rules[slot] = rules
            self._pack_rules()

    def _pack_rules(self) -> None:
        rule_count = round_up_to_bucket(max(1, *map(len, self._rules)))
        length = round_up_to_bucket(max((len(sequence) for rules in self._rules for sequence, _ in rules), default=1))
        device = self.batch.device
        padded = [rules + [([], 0.0)] * (rule_count - len(rules)) for rules in self._rules]
        token_sequences = [
            [sequence[::-1] + [NO_TOKEN] * (length - len(sequence)) for sequence, _ in rules] for rules in padded
        ]
        biases = [[float(bias) for _, bias in rules] for rules in padded]
        packed = torch.tensor(token_sequences, dtype=torch.int32, device=device), torch.tensor(biases, device=device)
        self._token_sequences, self._biases = self._tables.setdefault(packed[0].shape, packed)
        self._token_sequences[:], self._biases[:] = packed

    def get_graph_key(self) -> Hashable:
        return super().get_graph_key(), self._token_sequences.shape

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        self.ops.apply_sequence_bias(
            logits, nodes.slots, nodes.history, self._token_sequences, self._biases, self._limits
        )


DEVICE_PROCESSORS: dict[str, type[Processor]] = {
    **dict.fromkeys(SAMPLING_KEYS, SamplingProcessor),
    **dict.fromkeys(PenaltyProcessor.NEUTRAL, PenaltyProcessor),
    **dict.fromkeys(BIAS_RULES, BiasProcessor),
}
