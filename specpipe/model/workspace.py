"""Activation buffers with fixed addresses, and the graphs captured on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from specpipe_kernels import Backend

MAX_CAPTURED_GRAPHS = 256


class _CapturedPass(NamedTuple):
    static_inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: list[Any]  # one item, which is set when the pass runs in Python


class Workspace:
    def __init__(self, backend: Backend, max_rows: int) -> None:
        self.backend, self.ops, self.max_rows = backend, backend.model, max_rows
        self.row_indexes = torch.arange(max_rows, dtype=torch.int32, device=backend.device)
        self.buffers: dict[tuple[str, int], Tensor] = {}
        self._compiled_passes: set[Callable[..., object]] = set()
        self.captured_graphs: LRUCache[object, _CapturedPass] = LRUCache(MAX_CAPTURED_GRAPHS)

    def get_buffer(
        self, name: str, row_count: int, width: int, copy_count: int = 1, is_operand: bool = False, max_rows: int = 0
    ) -> Tensor:
        """Return [copy_count * row_count, width]. The first call for a `name` and `width` allocates the buffer."""
        if (name, width) not in self.buffers:
            shape = copy_count * (max_rows or self.max_rows), width
            dtype = self.ops.operand_dtype if is_operand else self.ops.activation_dtype
            self.buffers[name, width] = torch.empty(shape, dtype=dtype, device=self.ops.device)
        assert row_count <= (max_rows or self.max_rows), f"buffer {name!r} cannot hold row_count={row_count}"
        return self.buffers[name, width][: copy_count * row_count]

    def copy_rows(self, x: Tensor, out: Tensor) -> Tensor:
        self.ops.select_rows(x, self.row_indexes[: len(x)], out)
        return out

    def select_rows(self, x: Tensor, indexes: Tensor, buffer_name: str) -> Tensor:
        self.ops.select_rows(x, indexes, out := self.get_buffer(buffer_name, len(indexes), x.shape[1]))
        return out

    def run_pass[OutputT](self, forward: Callable[..., OutputT], *inputs: Tensor) -> OutputT:
        """Run `forward(*inputs)`, whose ops may depend on the shapes of these integer tensors but not on their values.

        The result consists of views of the buffers, valid until the next pass.
        """
        if forward not in self._compiled_passes:
            self._compiled_passes.add(forward)
            self.ops.precompile(lambda: forward(*(tensor.to(self.ops.device).contiguous() for tensor in inputs)))
        if self.backend.graphs.running:  # the pass becomes part of an enclosing graph
            return forward(*(tensor.contiguous() for tensor in inputs))
        key = forward, *(tensor.shape for tensor in inputs)
        if key not in self.captured_graphs:
            self.captured_graphs[key] = self._capture_pass(forward, inputs)
        static_inputs, replay, outputs = self.captured_graphs[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        replay()
        output: OutputT = outputs[0]
        return output

    def _capture_pass(self, forward: Callable[..., Any], inputs: tuple[Tensor, ...]) -> _CapturedPass:
        static_inputs = [torch.empty(tensor.shape, dtype=torch.int32, device=self.ops.device) for tensor in inputs]
        outputs = [None]

        def store_output() -> None:
            outputs[0] = forward(*static_inputs)

        return _CapturedPass(static_inputs, self.ops.capture(store_output), outputs)
