"""The decoder's ops as steps of a program."""

import struct
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import Arena, allocate_lazy_zeros
from ..tensors import NO_EPILOGUE, PAGE, Attention, Epilogue, KeyValues, Matrix, Norm, Pages, Path, Recurrence, Rows
from ..torch_ops.model import ModelOps
from . import attention, background, integers, packed12, program
from .arrays import as_cached_arrays
from .recurrence import TASK_CHANNELS
from .simd import LANES
from .target import TARGET
from .tile import BLOCK, PANEL, TILE_ROWS, UNPACKED_OFFSET, get_kv_pair_size

# A *dtype tag* is a scalar of the type that represents a dtype in kernels, which specialize on it.
DTYPE_TAGS: dict[torch.dtype, np.generic] = {
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.float32: np.float32(0),
}
INTEGER_DTYPES = {2: torch.int16, 4: torch.int32}  # by item size
# An integer type as wide as the values of k that are adjacent in a panel.
K_GROUP_DTYPES = {torch.bfloat16: torch.int32, torch.int8: INTEGER_DTYPES[integers.VALUES_PER_WORD]}

L3_CACHE_BYTES, CORES_PER_L3_CACHE = 32 << 20, 8  # of the processors with TARGET.non_temporal_prefetch

_thread_pool_lock = threading.Lock()  # Numba's fallback pool aborts if two callers enter it


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class _ProgramBuilder:
    """Serialized steps, and references to the buffers that they address.

    It keeps no object per step or view: so many objects would trigger a slow full garbage collection.
    """

    FIELD_INDEXES = {name: column for column, name in enumerate(program.STEP.names or ())}
    STEP_STRUCT = struct.Struct("".join(program.STEP[name].char for name in FIELD_INDEXES))

    def __init__(self) -> None:
        self.steps, self.buffers = bytearray(), dict[int, Tensor]()
        self.weight_bytes = 0

    def add_step(self, fields: dict[str, Any]) -> None:
        if fields["op"] == program.MULTIPLY:
            self.weight_bytes += fields["weights"].nbytes
        values = [0] * len(self.FIELD_INDEXES)
        for name, value in fields.items():
            if type(value) is Tensor:
                buffer = value if value._base is None else value._base
                self.buffers[id(buffer)], value = buffer, value.data_ptr()
            values[self.FIELD_INDEXES[name]] = value or 0
        self.steps += self.STEP_STRUCT.pack(*values)


def _get_norm_fields(norm: Norm | None) -> dict[str, Any]:
    return {} if norm is None else {"norm_weight": norm.weight, "norm_bias": norm.bias, "eps": norm.eps}


def _get_matrix_fields(matrix: Matrix) -> dict[str, Any]:
    (panel_count, size), is_int8 = matrix.data.shape, matrix.data.dtype == torch.int8
    tensors = {"weights": matrix.data, "scales": matrix.scales, "outliers": matrix.outliers}
    sizes = {"panel_count": panel_count, "panel_bytes": size * matrix.data.itemsize, "inputs": matrix.inputs}
    depth = _round_up(matrix.inputs, integers.HADAMARD_SIZE if is_int8 else LANES)
    return {**tensors, **sizes, "depth": depth, "is_int8": is_int8}


def _get_output_fields(out: Tensor) -> dict[str, Any]:
    return {"out": out, "outputs": out.stride(0)}


def _get_row_fields(x: Tensor, pages: Pages, rows: Rows, out: Tensor) -> dict[str, Any]:
    fields = {"x": x, "out": out, "row_count": x.shape[0], "inputs": x.shape[1], "table_width": pages.table.shape[1]}
    fields |= {"positions": rows.positions, "slots": rows.slots, "mask": rows.mask, "mask_words": rows.mask.shape[1]}
    return fields | pages._asdict()


class NumbaModelOps(ModelOps):
    def __init__(self, device: torch.device, dtype: torch.dtype, thread_count: int) -> None:
        super().__init__(device, dtype)
        self.thread_count = min(thread_count, numba.config.NUMBA_NUM_THREADS)
        # A pass over more weight bytes uses non-temporal prefetches, so a draft head and the keys stay cached.
        self._cache_bytes = L3_CACHE_BYTES * -(-self.thread_count // CORES_PER_L3_CACHE)
        self._arena = Arena()
        self._builder: _ProgramBuilder | None = None
        self._staged = torch.empty(0)
        self._workspaces = torch.empty(self.thread_count, TILE_ROWS * BLOCK)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        builder = self._builder = _ProgramBuilder()
        try:
            ops()
        finally:
            self._builder = None
        steps = np.frombuffer(builder.steps, program.STEP)
        steps["non_temporal"] = (steps["row_count"] <= TILE_ROWS) & (builder.weight_bytes > self._cache_bytes)
        counters = np.zeros((len(steps), self.thread_count + 1, program.COUNTER_STRIDE), np.int64)

        def replay_program(_buffers: object = builder.buffers) -> None:
            with _thread_pool_lock:
                counters.fill(0)
                numba.set_num_threads(self.thread_count)
                program.run_program(steps, counters, self._workspaces.numpy(), DTYPE_TAGS[self.dtype])

        return replay_program

    def _add_step(self, op: int, task_count: int, **fields: Any) -> None:
        if self._builder is None:
            self.capture(lambda: self._add_step(op, task_count, **fields))()
        else:
            fields["op"], fields["task_count"] = op, task_count
            self._builder.add_step(fields)

    @background.reserve_compiler_core()
    def pack_weight(
        self, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE, int8: bool = False
    ) -> Matrix:
        def split_into_panels(rows: Tensor) -> Tensor:
            """[outputs, k] -> [panels, PANEL, k], zero-padded; gate columns are adjacent to their up columns."""
            parts, panel_width = (
                rows.unflatten(0, (epilogue.blocks, 1 + epilogue.gated, outputs)),
                PANEL // (1 + epilogue.gated),
            )
            if outputs % panel_width:
                parts = F.pad(parts, (0, 0, 0, -outputs % panel_width))
            return parts.unflatten(2, (-1, panel_width)).transpose(1, 2).flatten(2, 3).flatten(0, 1)

        outputs, inputs = len(weight) // epilogue.blocks // (1 + epilogue.gated), weight.shape[1]
        weight, scales = integers.quantize_rotated(weight) if int8 else (weight.to(self.dtype), None)
        padding = -weight.shape[1] % LANES
        panels = split_into_panels(F.pad(weight, (0, padding)) if padding else weight).contiguous()
        bias, scales = (
            None if part is None else split_into_panels(part[:, None]).flatten().contiguous()
            for part in (None if bias is None else self.convert_vector(bias), scales)
        )
        if (
            weight.dtype == torch.bfloat16
            and TARGET.packs_12_bit
            and (statistics := packed12.analyze_weights(panels, inputs))
        ):
            data = self._arena.allocate((len(panels), panels.shape[2] * PANEL * 3 // 4), weight.dtype)
            return Matrix(
                data,
                bias,
                outputs,
                inputs,
                epilogue,
                statistics.scales,
                packed12.pack_weights(panels, inputs, statistics, data),
            )
        data = self._arena.allocate((len(panels), panels.shape[2] * PANEL), weight.dtype)
        group_dtype = K_GROUP_DTYPES.get(weight.dtype, weight.dtype)
        data.view(group_dtype).unflatten(1, (-1, PANEL)).copy_(panels.view(group_dtype).transpose(1, 2))
        return Matrix(data, bias, outputs, inputs, epilogue, scales)

    def allocate_pages(self, layer_count: int, page_count: int, kv_heads: int, head_size: int) -> KeyValues:
        pair = get_kv_pair_size(self.dtype == torch.bfloat16)
        shapes = (
            (PAGE // PANEL, -(-head_size // pair), PANEL, pair),
            (PAGE // pair, _round_up(head_size, PANEL), pair),
        )
        return KeyValues(
            *(
                allocate_lazy_zeros((layer_count, page_count, kv_heads, *shape), self.dtype, self.device)
                for shape in shapes
            )
        )

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        fields = _get_matrix_fields(table)
        self._reserve_workspace(fields["depth"])
        self._add_step(
            program.EMBED,
            len(out),
            index=tokens,
            scale=scale,
            accumulate=accumulate,
            **fields,
            **_get_output_fields(out),
        )

    def select_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        self._add_step(program.SELECT, len(out), x=x, index=index, inputs=x.shape[1], **_get_output_fields(out))

    def normalize(self, x: Tensor, norm: Norm, out: Tensor, accumulate: bool = False) -> None:
        fields = _get_norm_fields(norm) | _get_output_fields(out)
        self._add_step(program.NORMALIZE, len(out), x=x, inputs=x.shape[1], accumulate=accumulate, **fields)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        row_count, fields, blocks = x.shape[0], _get_matrix_fields(matrix), matrix.epilogue.blocks
        staged_size = blocks * _round_up(row_count, TILE_ROWS) * _round_up(fields["depth"], BLOCK)
        if staged_size > self._staged.shape[0]:
            self._staged = self._arena.allocate((2 * staged_size,), torch.float32)
        if matrix.outliers is not None:
            self._reserve_workspace(UNPACKED_OFFSET + fields["depth"] * PANEL // 2)
        fields |= {"row_count": row_count, "staged": self._staged}
        self._add_step(program.STAGE, row_count * blocks, x=x, blocks=blocks, **fields, **_get_norm_fields(norm))
        fields |= {"bias": matrix.bias, "outputs": matrix.outputs, "out": out, "accumulate": accumulate}
        self._add_step(program.MULTIPLY, fields["panel_count"], **fields, **matrix.epilogue._asdict())

    def store_kv(
        self, qkv: Tensor, layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, queries: Tensor
    ) -> None:
        fields = self._get_head_fields(layer, pool, queries) | _get_row_fields(qkv, pages, rows, queries)
        fields |= {"rope": layer.rope, "rope_starts": layer.rope_starts, "rotary_dim": layer.rope.shape[1]}
        if layer.head_norms:
            fields |= _get_norm_fields(layer.head_norms[0]) | {"key_norm_weight": layer.head_norms[1].weight}
        self._reserve_workspace(2 * layer.head_size + PANEL)
        self._add_step(program.STORE, fields["kv_heads"], **fields)

    def attend(self, layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, out: Tensor) -> None:
        position_count = pages.table.shape[1] * PAGE
        fields = self._get_head_fields(layer, pool, out) | _get_row_fields(out, pages, rows, out)
        fields |= {"scale": layer.scale, "softcap": layer.softcap, "window": layer.window or position_count}
        self._reserve_workspace(
            attention.get_workspace_size(position_count, 32 * fields["mask_words"], fields["value_size"])
        )
        self._add_step(program.ATTEND, fields["kv_heads"] * fields["row_count"], **fields)

    def _get_head_fields(self, layer: Attention, pool: KeyValues, queries: Tensor) -> dict[str, Any]:
        sizes = {"heads": queries.shape[1] // layer.head_size, "kv_heads": pool.keys.shape[1]}
        sizes |= {"depth": pool.keys.shape[3] * pool.keys.shape[5], "value_size": pool.values.shape[3]}
        return pool._asdict() | sizes | {"head_size": layer.head_size}

    def _reserve_workspace(self, float_count: int) -> None:
        if float_count > self._workspaces.shape[1]:
            self._workspaces = torch.empty(self.thread_count, float_count)

    def convolve(self, x: Tensor, layer: Recurrence, states: Tensor, pages: Pages, rows: Rows, out: Tensor) -> None:
        self._add_recurrent_step(
            program.CONVOLVE, states, weights=layer.conv_weight, bias=layer.bias, **_get_row_fields(x, pages, rows, out)
        )

    def scan(
        self, x: Tensor, gates: Tensor, layer: Recurrence, states: Tensor, pages: Pages, rows: Rows, out: Tensor
    ) -> None:
        self._add_recurrent_step(
            program.SCAN, states, weights=layer.log_decay, gates=gates, **_get_row_fields(x, pages, rows, out)
        )

    def _add_recurrent_step(self, op: int, states: Tensor, **fields: Any) -> None:
        self._add_step(op, -(-states.shape[2] // TASK_CHANNELS), states=states, depth=states.shape[1], **fields)

    def commit_path(self, pool: KeyValues, pages: Pages, lengths: Tensor, path: Path, first_step: int) -> None:
        keys, values = pool.keys.flatten(-2), pool.values
        attention.commit_scratch_rows(
            keys.view(INTEGER_DTYPES[keys.itemsize * values.shape[-1]]).numpy(),
            values.view(INTEGER_DTYPES[values.itemsize]).numpy(),
            as_cached_arrays(pages),
            lengths.numpy(),
            as_cached_arrays(path),
            first_step,
        )
