"""The ops of a decoder's forward pass."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import allocate_lazy_zeros
from ..tensors import (
    NO_EPILOGUE,
    PAGE,
    Activation,
    Attention,
    Epilogue,
    KeyValues,
    Matrix,
    Norm,
    Pages,
    Path,
    Recurrence,
    Rows,
    quantize_to_int8,
    unpack_mask,
)


class ModelOps:
    """Ops write into buffers that the caller owns, so a forward pass can be captured and replayed.

    Buffers are contiguous, but `embed`, `select_rows` and `normalize` can write a column slice of a wider one. Weights
    and the KV cache have `dtype`. Activations, norm weights and biases have `activation_dtype`. A buffer that only a
    linear layer or attention reads may have `operand_dtype`, to which they would round it.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.activation_dtype = self.operand_dtype = torch.promote_types(dtype, torch.float32)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Return a function that replays the calls that `ops` makes to this object, on the same buffers."""
        return ops

    def precompile(self, ops: Callable[[], object]) -> None:
        """Compile the kernels of the calls that `ops` makes to this object, without running them."""

    def record_time(self, timestamps: Tensor, index: int) -> None:
        """timestamps[index] = a clock in nanoseconds, as int64, once the earlier ops have completed."""
        if timestamps.is_cuda:
            torch.cuda.synchronize(self.device)
        (timestamps if timestamps.is_cuda else timestamps.numpy())[index] = time.perf_counter_ns()

    def autotune(self) -> None:
        """Benchmark the kernels that have run so far, and store their fastest configurations. No result changes."""

    def pack_weight(
        self, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE, int8: bool = False
    ) -> Matrix:
        """`weight` is [outputs, inputs]: block after block, or the gate's rows and then the up projection's."""
        values, scales = quantize_to_int8(weight.to(self.device)) if int8 else (weight, None)
        data = torch.empty(weight.shape, dtype=torch.int8 if int8 else self.dtype, device=self.device).copy_(values)
        bias = None if bias is None else self.convert_vector(bias)
        return Matrix(
            data, bias, len(weight) // epilogue.blocks // (1 + epilogue.gated), weight.shape[1], epilogue, scales
        )

    def convert_vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype).to(self.activation_dtype, copy=True)

    def allocate_pages(self, layer_count: int, page_count: int, kv_heads: int, head_size: int) -> KeyValues:
        shape = (layer_count, page_count, kv_heads, PAGE, head_size)
        return KeyValues(*(allocate_lazy_zeros(shape, self.dtype, self.device) for _ in range(2)))

    def allocate_states(self, layer_count: int, page_count: int, kernel_size: int, width: int) -> Tensor:
        return allocate_lazy_zeros((layer_count, page_count, kernel_size, width), self.activation_dtype, self.device)

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        """out = scale * table[tokens], or += if `accumulate`; NO_TOKEN reads row 0."""
        _write_output(out, table.data[tokens.clamp(min=0)].to(out.dtype) * scale, accumulate)

    def select_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        out.copy_(x[index])

    def normalize(self, x: Tensor, norm: Norm, out: Tensor, accumulate: bool = False) -> None:
        _write_output(out, _apply_norm(x, norm), accumulate)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        """out = epilogue(matrix @ norm(x) + bias), or += if `accumulate`."""
        epilogue, x = matrix.epilogue, (x if norm is None else _apply_norm(x, norm)).to(self.dtype)
        blocks = zip(x.chunk(epilogue.blocks, 1), matrix.data.to(self.dtype).chunk(epilogue.blocks), strict=True)
        if matrix.scales is None:
            y = torch.cat([F.linear(*block) for block in blocks], 1).to(out.dtype)
        else:  # unscaled sums would overflow float16
            y = torch.cat([F.linear(a.to(out.dtype), b.to(out.dtype)) for a, b in blocks], 1) * matrix.scales
        if matrix.bias is not None:
            y += matrix.bias
        y, up = y.chunk(2, 1) if epilogue.gated else (y, 1.0)
        if epilogue.activation:
            y = F.silu(y) if epilogue.activation == Activation.SILU else F.gelu(y, approximate="tanh")
        _write_output(out, _apply_softcap(y * up, epilogue.softcap), accumulate)

    def linear_residual(self, x: Tensor, matrix: Matrix, hidden: Tensor, next_norm: Norm | None) -> None:
        """hidden += matrix @ x. If the next matmul reads `hidden` under `next_norm`, nothing may change it before."""
        self.linear(x, matrix, hidden, accumulate=True)

    def project_qkv(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None,
        qkv: Tensor,
        *destination: *tuple[Attention, KeyValues, Pages, Rows, Tensor],
    ) -> None:
        """Run `linear` and then `store_kv`, whose arguments are `destination`. The buffer `qkv` may stay unwritten."""
        self.linear(x, matrix, qkv, norm)
        self.store_kv(qkv, *destination)

    def store_kv(
        self, qkv: Tensor, layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, queries: Tensor
    ) -> None:
        """Apply RoPE to queries and keys, and write the keys and values to the locations that `Rows` describes.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_size] and `pool` is one layer.
        """
        kv_heads, head_size = pool.keys.shape[1], layer.head_size
        query, key, value = qkv.unflatten(1, (-1, head_size)).split(
            [queries.shape[1] // head_size, kv_heads, kv_heads], 1
        )
        if layer.head_norms:
            query, key = map(_apply_norm, (query, key), layer.head_norms)
        angles, own_scratch_rows = (
            layer.rope[layer.rope_starts[rows.slots] + rows.positions],
            _get_own_scratch_rows(rows),
        )
        queries.copy_(_apply_rope(query, angles).flatten(1))
        kv_indexes = torch.where(
            own_scratch_rows < 0,
            _get_kv_indexes(pages, rows.slots, rows.positions),
            pages.scratch[rows.slots] * PAGE + own_scratch_rows,
        )
        pool.keys[kv_indexes // PAGE, :, kv_indexes % PAGE] = _apply_rope(key, angles).to(self.dtype)
        pool.values[kv_indexes // PAGE, :, kv_indexes % PAGE] = value.to(self.dtype)

    def attend(self, layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, out: Tensor) -> None:
        """Replace the queries in `out` with the attention output.

        Pages that lie entirely before every row's sliding window are not read.
        """
        query = out.unflatten(1, (pool.keys.shape[1], -1, layer.head_size))
        mask_bits, own_scratch_rows = unpack_mask(rows.mask), _get_own_scratch_rows(rows)
        paged_lengths = (rows.positions + 1 - mask_bits.sum(1))[:, None]
        window_starts = (rows.positions + 1 - layer.window).clamp(min=0)[:, None] * bool(layer.window)
        mask_bits &= paged_lengths + mask_bits.cumsum(1) > window_starts
        for slot in rows.slots.unique():
            is_slot_row = rows.slots == slot
            positions = torch.arange(int(paged_lengths[is_slot_row].max()), device=self.device)[
                int(window_starts[is_slot_row].min()) :
            ]
            scratch_rows = torch.arange(int(own_scratch_rows[is_slot_row].max()) + 1, device=self.device)
            kv_indexes = torch.cat([_get_kv_indexes(pages, slot, positions), pages.scratch[slot] * PAGE + scratch_rows])
            in_pages = (window_starts[is_slot_row] <= positions) & (positions < paged_lengths[is_slot_row])
            visible = torch.cat([in_pages, mask_bits[is_slot_row, : len(scratch_rows)]], 1)[:, None, None]
            keys, values = (part[kv_indexes // PAGE, :, kv_indexes % PAGE].to(out.dtype) for part in pool)
            scores = _apply_softcap(
                torch.einsum("rhgi,phi->rhgp", query[is_slot_row], keys) * layer.scale, layer.softcap
            )
            weights = scores.masked_fill(~visible, -torch.inf).softmax(3)
            out[is_slot_row] = torch.einsum("rhgp,phi->rhgi", weights, values).flatten(1)

    def convolve(self, x: Tensor, layer: Recurrence, states: Tensor, pages: Pages, rows: Rows, out: Tensor) -> None:
        """Convolve each row's input with its ancestors' inputs, and store the last inputs in the row's state."""
        for row, (previous_state, state) in enumerate(_iterate_states(states, pages, rows)):
            inputs = torch.cat([previous_state[:-1], x[row, None]])
            out[row], state[:-1] = layer.bias + (layer.conv_weight * inputs).sum(0), inputs[1:]

    def scan(
        self, x: Tensor, gates: Tensor, layer: Recurrence, states: Tensor, pages: Pages, rows: Rows, out: Tensor
    ) -> None:
        """Compute each row's h from its parent's, store it in the row's state, and multiply `out` by it.

        `gates` is [2, rows, width]: the logits of the input gate, then of the recurrence gate.
        """
        decay = (layer.log_decay * gates[1].sigmoid()).exp() * (rows.positions > 0)[:, None]
        gated_input = (1 - decay.square()).sqrt() * gates[0].sigmoid() * x
        for row, (previous_state, state) in enumerate(_iterate_states(states, pages, rows)):
            state[-1] = decay[row] * previous_state[-1] + gated_input[row]
            out[row] *= state[-1]

    def commit_states(self, states: Tensor, pages: Pages, path: Path, first_step: int) -> None:
        """In every layer, copy the state of the path's last node to the slot's page, if it is in scratch."""
        for slot, count in enumerate(path.counts.tolist()):
            if count > first_step:
                states[:, pages.table[slot, 0]] = states[:, pages.scratch[slot] + path.nodes[slot, count - 1]]

    def commit_path(self, pool: KeyValues, pages: Pages, lengths: Tensor, path: Path, first_step: int) -> None:
        """In every layer, copy the path's KV from scratch to position `lengths - 1 + step`, from `first_step` on."""
        is_committed = torch.arange(path.nodes.shape[1], device=self.device) < path.counts[:, None]
        is_committed[:, :first_step] = False
        slots, steps = is_committed.nonzero(as_tuple=True)
        source = pages.scratch[slots] * PAGE + path.nodes[slots, steps]
        target = _get_kv_indexes(pages, slots, lengths[slots] - 1 + steps)
        for part in pool:
            part[:, target // PAGE, :, target % PAGE] = part[:, source // PAGE, :, source % PAGE]


def _get_kv_indexes(pages: Pages, slots: Tensor, positions: Tensor) -> Tensor:
    return pages.table[slots, positions // PAGE] * PAGE + positions % PAGE


def _get_own_scratch_rows(rows: Rows) -> Tensor:
    """Return each row's own scratch row, or -1 for a prompt row."""
    mask_bits = unpack_mask(rows.mask)
    return torch.where(mask_bits, torch.arange(mask_bits.shape[1], device=mask_bits.device), -1).amax(1)


def _iterate_states(states: Tensor, pages: Pages, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each row's previous state and the state that it writes. At position 0 the previous state is zero."""
    for slot, position, mask_bits in zip(rows.slots, rows.positions, unpack_mask(rows.mask), strict=True):
        committed_page = int(pages.table[slot, 0])
        previous_page, own_page = ([committed_page] * 2 + (pages.scratch[slot] + mask_bits.nonzero()[:, 0]).tolist())[
            -2:
        ]
        yield states[previous_page] if position else torch.zeros_like(states[own_page]), states[own_page]


def _write_output(out: Tensor, value: Tensor, accumulate: bool) -> None:
    out.copy_(out + value if accumulate else value)


def _apply_norm(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def _apply_softcap(x: Tensor, softcap: float) -> Tensor:
    return softcap * (x / softcap).tanh() if softcap else x


def _apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    half = angles.shape[1] // 2
    first_half, second_half, unrotated = x.tensor_split([half, 2 * half], -1)
    cos, sin = angles[:, None].tensor_split([half], -1)
    return torch.cat([first_half * cos - second_half * sin, second_half * cos + first_half * sin, unrotated], -1)
