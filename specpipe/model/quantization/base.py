"""The interface of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import NO_EPILOGUE, Epilogue, Matrix, Norm


class LinearMethod(ABC):
    """How the matrices of linear layers are loaded, packed, multiplied and counted. An instance has no state."""

    name: ClassVar[str]  # the value of `runtime.weights` and `drafter.weights`
    is_quantized: ClassVar[bool]  # if so, the LM head cannot share the embedding matrix, which is never quantized

    def load_weight(self, read_tensor: Callable[..., Tensor], module_name: str, *shape: int) -> Tensor:
        """Read the weight of the checkpoint's module `module_name` with `read_tensor(name, *shape)`."""
        return read_tensor(f"{module_name}.weight", *shape)

    @abstractmethod
    def pack_weight(
        self, backend: Backend, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
    ) -> Matrix:
        """Convert `weight`, [outputs, inputs], to the layout of `backend`.

        The back end's ops must accept the result: the fused `project_qkv` and `linear_residual`, and draft heads,
        pass it to them without `multiply_matrix`.
        """

    def multiply_matrix(
        self, backend: Backend, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None
    ) -> None:
        """Write the product of `x`, after `norm`, and a packed `matrix` to `out`."""
        backend.model.linear(x, matrix, out, norm)

    @abstractmethod
    def count_weight_bytes(self, weight_count: int, dtype: torch.dtype) -> int:
        """Return the packed size of `weight_count` weights, without scales. `dtype` is `runtime.dtype`."""

    def count_scale_bytes(self, output_count: int) -> int:
        """Return the size of the quantization scales of `output_count` matrix rows."""
        return 0
