"""The fixed-capacity tensors that ops exchange. Integers are int32 unless a comment says otherwise.

A *slot* is the index of one request in the batch. Every struct has a row for every slot, active or idle, so its shape
and address never change between rounds.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

PAGE = 64  # positions per KV cache page; attention's key blocks are aligned to it
NO_TOKEN = -1
QUANTIZE_CHUNK_SIZE = 1 << 18  # weights per chunk; their float32 copy fits in the CPU cache


def count_mask_words(node_count: int) -> int:
    return -(-node_count // 32)


def unpack_mask(mask: Tensor) -> Tensor:
    """[..., words] packed -> [..., 32 * words] bool. Node j is bit j % 32 of word j // 32."""
    bits = torch.arange(32, dtype=torch.int32, device=mask.device)
    return ((mask[..., None] >> bits) & 1).bool().flatten(-2)


def pack_mask(flags: Tensor) -> Tensor:
    """[..., nodes] bool -> [..., words] packed; a word with bit 31 set is negative."""
    padded = torch.nn.functional.pad(flags, (0, -flags.shape[-1] % 32))
    bits = torch.arange(32, device=flags.device)
    return (padded.unflatten(-1, (-1, 32)).long() << bits).sum(-1).int()


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2  # the tanh approximation


class Epilogue(NamedTuple):
    """The operations that a linear layer fuses after its matmul and bias."""

    activation: Activation = Activation.NONE
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    softcap: float = 0.0  # if nonzero, y becomes softcap * tanh(y / softcap)
    blocks: int = 1  # block count of a block-diagonal matrix: each block maps its own slice of a row


NO_EPILOGUE = Epilogue()


class Matrix(NamedTuple):
    """A linear layer's weights, in the layout of the back end that packed them."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of one block, after gating
    inputs: int  # of one block
    epilogue: Epilogue
    scales: Tensor | None = None  # per-output scale, if the data is int8 or packed 12-bit
    outliers: Tensor | None = None  # if the data is packed 12-bit: the weights that do not fit in 12 bits


def quantize_to_int8(
    weight: Tensor, transform: Callable[[Tensor], Tensor] = lambda rows: rows
) -> tuple[Tensor, Tensor]:
    """Return `weight`, [outputs, inputs], as int8 with a float32 scale per output.

    `transform` is first applied to each chunk of rows, in float32.
    """
    values, scales = [], []
    for rows in weight.split(max(QUANTIZE_CHUNK_SIZE // weight.shape[1], 1)):
        rows = transform(rows.float())
        scales.append(rows.abs().amax(1).clamp(min=1e-30) / 127)
        values.append((rows / scales[-1][:, None]).round_().to(torch.int8))
    return torch.cat(values), torch.cat(scales)


class Norm(NamedTuple):
    """An RMS norm or, with a bias, a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


class Attention(NamedTuple):
    head_size: int
    scale: float
    rope: Tensor  # [entries, rotated size]: cosines, then sines. The rest of a head is not rotated.
    rope_starts: Tensor  # [slots]: the entry of the slot's position 0
    window: int = 0  # sliding window: if nonzero, a row attends to this many positions, its own included
    softcap: float = 0.0  # applied to the scores, as in `Epilogue`
    head_norms: tuple[Norm, Norm] | None = None  # RMS norms of each query and each key, before the rope


class Recurrence(NamedTuple):
    """Griffin's convolution and RG-LRU. A state is [kernel_size, width]: the last inputs, oldest first, then h."""

    conv_weight: Tensor  # [kernel_size, width]; the last row multiplies the current input
    bias: Tensor  # [width]
    log_decay: Tensor  # [width]: -8 * softplus(lambda)


class KeyValues(NamedTuple):
    """A pool of KV cache pages, [layers, pages, kv_heads, ...]; the back end defines the remaining dimensions."""

    keys: Tensor
    values: Tensor

    def get_layer(self, index: int) -> "KeyValues":
        return KeyValues(self.keys[index], self.values[index])


class Pages(NamedTuple):
    """The block table and the scratch pages of each slot.

    A page of a recurrent layer is one whole state: each slot has one, and so has each scratch row.
    """

    table: Tensor  # [slots, pages]: position p is in page table[slot, p // PAGE]
    scratch: Tensor  # [slots]: the first of the consecutive pages that hold the slot's scratch rows


class Rows(NamedTuple):
    """The input rows of a forward pass.

    A draft row's mask has a bit for the scratch row of each ancestor and, highest, for its own. Those rows hold its
    last positions; earlier positions are read from the slot's pages. A prompt row has an empty mask: it is written
    directly to its position and attends to every position up to that one. Within a slot, a row comes after those that
    it depends on.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    mask: Tensor  # [rows, words]

    @staticmethod
    def concatenate(parts: list["Rows"]) -> "Rows":
        return Rows(*map(torch.cat, zip(*parts, strict=True)))


class Sequences(NamedTuple):
    """Committed tokens. The last token of a slot is the root: sampled, but not yet in the KV cache."""

    tokens: Tensor  # [slots, capacity]
    lengths: Tensor  # [slots]; 0 for an idle slot
    prompt_lengths: Tensor  # [slots]
    limits: Tensor  # [slots]: no draft node reaches this length


class History(NamedTuple):
    """The full token sequence that precedes each row of logits."""

    tokens: Tensor  # [rows, width]; NO_TOKEN past the length
    lengths: Tensor  # [rows]


class Tree(NamedTuple):
    """Draft nodes. Node 0 is the root and a parent precedes its children.

    An unused node holds NO_TOKEN and a score of 0, and is never accepted.
    """

    tokens: Tensor  # [slots, nodes]
    parents: Tensor  # [slots, nodes]; -1 for the root
    depths: Tensor  # [slots, nodes]
    scores: Tensor  # [slots, nodes] float32: the drafter's probability of the whole path
    mask: Tensor  # [slots, nodes, words]: each node's ancestors and itself

    @staticmethod
    def empty(slot_count: int, node_count: int, device: torch.device) -> "Tree":
        def create_filled(value: int) -> Tensor:
            return torch.full((slot_count, node_count), value, dtype=torch.int32, device=device)

        self_mask = pack_mask(torch.eye(node_count, dtype=torch.bool, device=device))
        return Tree(
            create_filled(NO_TOKEN),
            create_filled(-1),
            create_filled(0),
            create_filled(0).float(),
            self_mask.repeat(slot_count, 1, 1),
        )


class Layout(NamedTuple):
    """Maps the rows of a forward pass to nodes: the first `sizes` nodes of each slot, in slot order."""

    sizes: Tensor  # [slots]
    starts: Tensor  # [slots]: the row of the slot's root
    slots: Tensor  # [rows]
    nodes: Tensor  # [rows]


class Ranked(NamedTuple):
    """Candidate tokens, most probable first. An unused entry holds NO_TOKEN and probability 0."""

    tokens: Tensor  # [..., k]
    probs: Tensor  # [..., k] float32

    @staticmethod
    def empty(*shape: int, device: torch.device) -> "Ranked":
        tokens = torch.full(shape, NO_TOKEN, dtype=torch.int32, device=device)
        return Ranked(tokens, torch.zeros(shape, device=device))

    @staticmethod
    def allocate_uninitialized(*shape: int, device: torch.device) -> "Ranked":
        """Allocate an output that a kernel overwrites completely."""
        return Ranked(torch.empty(shape, dtype=torch.int32, device=device), torch.empty(shape, device=device))


class ScoreThreshold(NamedTuple):
    """The score that a candidate must exceed: the `rank`-th best node's, clamped to [min_score, max_score]."""

    rank: int
    min_score: float = 0.0
    max_score: float = 1.0


class Path(NamedTuple):
    """The accepted path of a round. Step i emits `tokens[i]` after node `nodes[i]`; step 0 starts at the root."""

    nodes: Tensor  # [slots, steps]; 0 past the count
    tokens: Tensor  # [slots, steps]; NO_TOKEN past the count
    counts: Tensor  # [slots]; 0 for an idle slot

    @staticmethod
    def empty(slot_count: int, step_count: int, device: torch.device) -> "Path":
        nodes = torch.zeros(slot_count, step_count, dtype=torch.int32, device=device)
        return Path(nodes, torch.full_like(nodes, NO_TOKEN), nodes[:, 0].clone())
