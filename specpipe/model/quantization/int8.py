"""`weights=int8`: matrices are quantized at load, with one float32 scale per output."""

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import NO_EPILOGUE, Epilogue, Matrix

from .base import LinearMethod


class Int8LinearMethod(LinearMethod):
    name, is_quantized = "int8", True

    def pack_weight(
        self, backend: Backend, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
    ) -> Matrix:
        return backend.model.pack_weight(weight, bias, epilogue, int8=True)

    def count_weight_bytes(self, weight_count: int, dtype: torch.dtype) -> int:
        return weight_count

    def count_scale_bytes(self, output_count: int) -> int:
        return output_count * torch.float32.itemsize
