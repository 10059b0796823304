"""Launches the decoder's kernels. Weights and pages have the reference's layout."""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..graphs import CapturedGraph, Graphs
from ..tensors import Attention, KeyValues, Matrix, Norm, Pages, Path, Recurrence, Rows
from ..torch_ops.model import ModelOps
from .attention import attend
from .common import COPY_BLOCK
from .launch import IS_INTERPRETED, compile_in_parallel, timestamp_kernel
from .linear import Fusion
from .norm import WeightedRows, weight_rows
from .pages import HeadWrite, commit_kernel, store_heads
from .recurrence import commit_states_kernel, recurrence_kernel
from .rowwise import gather_kernel, normalize_kernel
from .tuning import Tuner

RECURRENT_ROWS, RECURRENT_CHANNELS = 16, 32  # of a block


class TritonModelOps(ModelOps):
    def __init__(self, device: torch.device, dtype: torch.dtype, graphs: Graphs, tuner: Tuner) -> None:
        super().__init__(device, dtype)
        self.operand_dtype, self._graphs, self._tuner = dtype, graphs, tuner
        self._weighted: tuple[Tensor, WeightedRows] | None = None  # from the last matmul, if it was `linear_residual`

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        return CapturedGraph(self._graphs, ops)

    def precompile(self, ops: Callable[[], object]) -> None:
        with compile_in_parallel():
            ops()

    def record_time(self, timestamps: Tensor, index: int) -> None:
        if IS_INTERPRETED:
            return super().record_time(timestamps, index)
        timestamp_kernel[1,](timestamps, index, num_warps=1)

    def autotune(self) -> None:
        self._tuner.tune()

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        self._gather(table.data, tokens, out, scale, accumulate)

    def select_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        self._gather(x, index, out, 1.0, False)

    def _gather(self, x: Tensor, index: Tensor, out: Tensor, scale: float, accumulate: bool) -> None:
        shape = {"WIDTH": x.shape[1], "OUT_STRIDE": out.stride(0), "BLOCK": COPY_BLOCK}
        gather_kernel[len(out), cdiv(x.shape[1], COPY_BLOCK)](x, index, out, scale, ACCUMULATE=accumulate, **shape)

    def normalize(self, x: Tensor, norm: Norm, out: Tensor, accumulate: bool = False) -> None:
        shape = {"SIZE": x.shape[1], "OUT_STRIDE": out.stride(0), "BLOCK": next_power_of_2(x.shape[1])}
        warps = min(max(shape["BLOCK"] // 512, 1), 16)
        normalize_kernel[len(x),](
            x, norm.weight, norm.bias, out, norm.eps, ACCUMULATE=accumulate, **shape, num_warps=warps
        )

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        self._multiply(x, matrix, out, norm, Fusion(accumulate))

    def linear_residual(self, x: Tensor, matrix: Matrix, hidden: Tensor, next_norm: Norm | None) -> None:
        weighted = WeightedRows.allocate(hidden, next_norm, self.dtype) if self._can_split(next_norm) else None
        self._multiply(x, matrix, hidden, None, Fusion(accumulate=True, weighted_out=weighted))
        self._weighted = weighted and (hidden, weighted)

    def project_qkv(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None,
        qkv: Tensor,
        *destination: *tuple[Attention, KeyValues, Pages, Rows, Tensor],
    ) -> None:
        self._multiply(x, matrix, qkv, norm, Fusion(head_write=HeadWrite.create(*destination)))

    def _can_split(self, norm: Norm | None) -> TypeGuard[Norm]:
        """Whether it can run as norm.py describes. In float16, a row that is not yet normalised could overflow."""
        return norm is not None and norm.bias is None and self.dtype != torch.float16

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None, fusion: Fusion) -> None:
        (source, weighted), self._weighted = self._weighted or (None, None), None
        if self._can_split(norm):
            if not (weighted and source is x and weighted.norm_weight is norm.weight):
                weighted = weight_rows(x, norm, self.dtype)
            x, fusion = weighted.operand, fusion._replace(square_sums=weighted.square_sums, eps=norm.eps)
        elif norm is not None:
            self.normalize(x, norm, x := torch.empty_like(x, dtype=self.dtype))
        self._tuner.multiply(x.to(self.dtype), matrix, out, fusion)

    def store_kv(
        self, qkv: Tensor, layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, queries: Tensor
    ) -> None:
        store_heads(qkv, HeadWrite.create(layer, pool, pages, rows, queries))

    def attend(self, layer: Attention, pool: KeyValues, pages: Pages, rows: Rows, out: Tensor) -> None:
        attend(layer, pool, pages, rows, out)

    def convolve(self, x: Tensor, layer: Recurrence, states: Tensor, pages: Pages, rows: Rows, out: Tensor) -> None:
        self._recur((x, None, layer.conv_weight, layer.bias), states, pages, rows, out)

    def scan(
        self, x: Tensor, gates: Tensor, layer: Recurrence, states: Tensor, pages: Pages, rows: Rows, out: Tensor
    ) -> None:
        self._recur((x, gates, layer.log_decay, None), states, pages, rows, out)

    def _recur(self, inputs: tuple[Tensor | None, ...], states: Tensor, pages: Pages, rows: Rows, out: Tensor) -> None:
        _, kernel_size, width = states.shape
        recurrence_kernel[cdiv(width, RECURRENT_CHANNELS), len(pages.table)](
            *(*inputs, states, *pages, rows.positions, rows.slots, rows.mask, out, len(out)),
            KERNEL_SIZE=kernel_size,
            WIDTH=width,
            WORDS=rows.mask.shape[1],
            BLOCK_ROWS=RECURRENT_ROWS,
            BLOCK_KERNEL_SIZE=next_power_of_2(kernel_size),
            BLOCK=RECURRENT_CHANNELS,
        )

    def commit_states(self, states: Tensor, pages: Pages, path: Path, first_step: int) -> None:
        size, (slots, steps) = states.stride(1), path.nodes.shape
        commit_states_kernel[cdiv(size, COPY_BLOCK), len(states), slots](
            states, *pages, path.nodes, path.counts, states.stride(0), steps, first_step, SIZE=size, BLOCK=COPY_BLOCK
        )

    def commit_path(self, pool: KeyValues, pages: Pages, lengths: Tensor, path: Path, first_step: int) -> None:
        layers, _, kv_heads, _, size = pool.keys.shape
        commit_kernel[layers, len(lengths)](
            *(*pool, *pages, lengths, path.nodes, path.counts),
            *(pool.keys.stride(0), pages.table.shape[1], path.nodes.shape[1], first_step),
            KV_HEADS=kv_heads,
            HEAD_SIZE=size,
            BLOCK_HEADS=next_power_of_2(kv_heads),
            BLOCK_SIZE=next_power_of_2(size),
        )
