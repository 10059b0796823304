"""Keeps the packed matrices of a model or a head in the disk cache, and maps them at later starts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from specpipe_kernels import Backend
from specpipe_kernels.tensors import Activation, Epilogue, Matrix

from ...core.disk_cache import Entry, get_size_limit, make_entry_name, read_entry, write_entry
from ..quantization import LinearMethod


class PackedCache:
    """Returns matrices in call order, so `hash_inputs()` must determine every call of `get_or_pack`.

    Caching is disabled if `hash_inputs` is None, and on back ends other than numba, where packing is fast.
    """

    def __init__(
        self, kind: str, backend: Backend, linear_method: LinearMethod, hash_inputs: Callable[[], Any] | None
    ) -> None:
        self._kind, self._backend, self._linear_method = kind, backend, linear_method
        self._hash_inputs = hash_inputs if backend.name == "numba" and get_size_limit() else None
        self._entry_name = self._make_entry_name()
        entry = read_entry(self._entry_name) if self._entry_name else None
        self.is_hit = entry is not None
        self._matrices = [_decode_matrix(fields, entry.buffers) for fields in entry.content] if entry else []
        self._cached_matrices = iter(self._matrices)

    def _make_entry_name(self) -> str | None:
        if self._hash_inputs is None:
            return None
        from specpipe_kernels.numba_ops import target

        weight_format = str(self._backend.model.dtype), self._linear_method.name
        layout = self._backend.build, target.TARGET, target.CPU_FEATURES, *weight_format
        return make_entry_name(self._kind, [self._hash_inputs(), layout, torch.__version__])

    def get_or_pack(self, pack: Callable[[], Matrix]) -> Matrix:
        if self.is_hit:
            return next(self._cached_matrices)
        self._matrices.append(pack())
        return self._matrices[-1]

    def store_matrices(self) -> None:
        """Nothing is stored if the inputs changed during packing: the matrices could mix two versions."""
        if self._entry_name and not self.is_hit and self._make_entry_name() == self._entry_name:
            write_entry(self._entry_name, _encode_matrices(self._matrices))


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def hash_tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} {xxh3_128(get_tensor_bytes(tensor)).hexdigest()}"


def _encode_matrices(matrices: list[Matrix]) -> Entry:
    """Order buffers by field, so that the `data` of consecutive matrices is contiguous and read sequentially."""
    entry = Entry([matrix._asdict() for matrix in matrices], [])
    for field in Matrix._fields:
        for fields in entry.content:
            if isinstance(tensor := fields[field], Tensor):
                dtype = str(tensor.dtype).removeprefix("torch.")
                fields[field] = {"buffer": len(entry.buffers), "dtype": dtype, "shape": tensor.shape}
                entry.buffers.append(get_tensor_bytes(tensor))
    return entry


def _decode_matrix(fields: dict[str, Any], buffers: list[memoryview]) -> Matrix:
    tensors: dict[str, Any] = {
        field: torch.frombuffer(buffers[value["buffer"]], dtype=getattr(torch, value["dtype"])).view(value["shape"])
        for field, value in fields.items()
        if isinstance(value, dict)
    }
    activation, *options = fields["epilogue"]
    return Matrix(**fields)._replace(**tensors, epilogue=Epilogue(Activation(activation), *options))
