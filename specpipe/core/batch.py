"""The requests in the batch's slots and their committed tokens, which every stage reads."""

import sys
from copy import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from specpipe_kernels import Backend, load_backend
from specpipe_kernels.tensors import Sequences

from .draft import Tokens
from .tokenized_request import TokenizedRequest

MIN_HISTORY_WIDTH = 256  # on a GPU


def round_up_to_bucket(size: int, minimum: int = 1, maximum: int = sys.maxsize) -> int:
    """The next power of two within the bounds. Each distinct size needs its own captured graph."""
    return min(max(1 << (size - 1).bit_length(), minimum), maximum)


class BatchState:
    """The committed tokens of each slot: `sequences` on the device and `texts` on the host."""

    def __init__(self, backend: Backend, slot_count: int, capacity: int, max_depth: int) -> None:
        self.backend, self.device = backend, backend.device
        self.slot_count, self.capacity, self.max_depth = slot_count, capacity, max_depth
        self.sequences = Sequences(
            self.allocate_integers(self.slot_count, self.capacity + max_depth + 2),
            *self.allocate_integers(3, self.slot_count),
        )
        self.texts: list[list[int]] = [[] for _ in range(self.slot_count)]
        self.requests: dict[int, TokenizedRequest] = {}  # of the decoding slots
        self.failures: dict[tuple[int, Tokens], str] = {}  # in this round, by slot and path: why no token can follow
        self.sources: dict[tuple[int, Tokens], str] = {}  # likewise: which of several sources drafted a token
        self.is_draining = False  # whether no request waits for a slot
        self.in_flight_count = 0  # the most tokens that a pending round adds to a slot beyond `texts`
        self._max_lengths = [0] * self.slot_count
        self._paused: dict[int, tuple[TokenizedRequest, list[int]]] = {}
        self._sequence_copies = [self.sequences]

    def create_host_mirror(self) -> Self:
        """The same batch, with `sequences` and the tree ops on the CPU: drafts are built there with no device sync."""
        mirror = copy(self)
        mirror.device = torch.device("cpu")
        host = load_backend("numba", mirror.device, torch.float32, 1)
        mirror.backend = replace(self.backend, tree=host.tree, calibration=host.calibration, is_host_memory=True)
        mirror.sequences = Sequences(*(part.to(mirror.device, copy=True) for part in self.sequences))
        self._sequence_copies.append(mirror.sequences)
        return mirror

    @property
    def lengths(self) -> list[int]:
        return [len(text) for text in self.texts]

    @property
    def history_width(self) -> int:
        """An upper bound on the number of tokens before any node."""
        width = max(self.lengths) + self.in_flight_count + self.max_depth
        if self.backend.is_host_memory:
            return width
        return round_up_to_bucket(width, MIN_HISTORY_WIDTH, self.capacity + self.max_depth)

    @property
    def traced_slots(self) -> list[int]:
        return [slot for slot, request in self.requests.items() if request.is_traced]

    def allocate_integers(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)

    def start_request(self, slot: int, request: TokenizedRequest, tokens: list[int], max_length: int) -> None:
        """`tokens` is the prompt and, after a preemption, the output so far. Rounds stop at `max_length`."""
        self.requests[slot], self.texts[slot], self._max_lengths[slot] = request, list(tokens), max_length
        self._write_sequence(slot, tokens)
        for sequences in self._sequence_copies:
            sequences.prompt_lengths[slot] = len(request.prompt)
            sequences.limits[slot] = max_length if request.uses_speculation else 0

    def _write_sequence(self, slot: int, first_tokens: list[int]) -> None:
        """Write the slot's length and `first_tokens` to the device and to any host mirror."""
        for sequences in self._sequence_copies:
            sequences.tokens[slot, : len(first_tokens)], sequences.lengths[slot] = (
                torch.tensor(first_tokens),
                len(self.texts[slot]),
            )

    def pause_slot(self, slot: int) -> None:
        """Make the slot look idle to the stages, while it is in prefill."""
        self._paused[slot] = self.requests[slot], self.texts[slot]
        self.release_slot(slot)

    def resume_slot(self, slot: int) -> None:
        if slot in self._paused:
            self.requests[slot], self.texts[slot] = self._paused.pop(slot)
            self._write_sequence(
                slot, self.texts[slot][: self.max_depth + 1]
            )  # a round writes an idle slot's empty path there

    def release_slot(self, slot: int) -> None:
        self.requests.pop(slot, None)
        self.texts[slot] = []
        self._write_sequence(slot, [])

    def count_generated_tokens(self, slot: int) -> int:
        return len(self.texts[slot]) - len(self.requests[slot].prompt)

    def get_remaining_tokens(self, slot: int) -> int:
        """The number of tokens that the slot's request can still use after the next one."""
        return self._max_lengths[slot] - len(self.texts[slot]) - 1

    def get_max_draft_depth(self, slot: int) -> int:
        return self.get_remaining_tokens(slot) if self.requests[slot].uses_speculation else 0
