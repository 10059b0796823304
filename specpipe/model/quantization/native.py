"""`weights=native`: matrices keep the values of `runtime.dtype`."""

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import NO_EPILOGUE, Epilogue, Matrix

from .base import LinearMethod


class NativeLinearMethod(LinearMethod):
    name, is_quantized = "native", False

    def pack_weight(
        self, backend: Backend, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
    ) -> Matrix:
        return backend.model.pack_weight(weight, bias, epilogue)

    def count_weight_bytes(self, weight_count: int, dtype: torch.dtype) -> int:
        return weight_count * dtype.itemsize
