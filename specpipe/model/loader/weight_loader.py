"""Reads and packs the tensors that a `ModelSpec` names."""

import re

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import NO_EPILOGUE, Epilogue, Matrix, Norm

from ...core.errors import UserError
from ...core.model_spec import ModelSpec
from ..quantization import UNQUANTIZED, LinearMethod
from .checkpoint import TensorSource
from .packed_cache import PackedCache

# Stored buffers that the config determines, and the vision encoder of a multimodal model.
IGNORED_TENSORS = re.compile(
    r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|(^|\.)(vision_tower|multi_modal_projector)\."
)


class WeightLoader:
    """Tracks the unread tensors, so that a checkpoint with an unexpected one is rejected."""

    def __init__(
        self,
        checkpoint: TensorSource,
        spec: ModelSpec,
        backend: Backend,
        packed_cache: PackedCache,
        linear_method: LinearMethod,
    ) -> None:
        self.checkpoint, self.spec, self.backend = checkpoint, spec, backend
        self.packed_cache, self.linear_method = packed_cache, linear_method
        self.unread_names = {name for name in checkpoint.tensor_names if not IGNORED_TENSORS.search(name)}

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        self.unread_names.discard(name)
        tensor = self.checkpoint.read_tensor(name, *shape)
        self.checkpoint.validate_tensor(name, tensor)
        return tensor

    def finish_reading(self) -> None:
        """Reject unread tensors, then cache the matrices. A cache hit reads no matrix and passed this check before."""
        if self.unread_names and not self.packed_cache.is_hit:
            raise UserError(f"{self.checkpoint.label} has an unexpected tensor: {min(self.unread_names)}")
        self.packed_cache.store_matrices()

    def pack_tensor(
        self, name: str, output_size: int, input_size: int, linear_method: LinearMethod = UNQUANTIZED
    ) -> Matrix:
        """Load the tensor `name` as a matrix without a bias."""
        return self.packed_cache.get_or_pack(
            lambda: linear_method.pack_weight(self.backend, self.read_tensor(name, output_size, input_size))
        )

    def load_matrix(
        self, prefix: str, part: str, output_sizes: list[int], input_size: int, epilogue: Epilogue = NO_EPILOGUE
    ) -> Matrix:
        """Load one fused matrix. The checkpoint may store its projections, of `output_sizes`, fused or separately."""
        return self.packed_cache.get_or_pack(lambda: self._pack_part(prefix, part, output_sizes, input_size, epilogue))

    def _pack_part(
        self, prefix: str, part: str, output_sizes: list[int], input_size: int, epilogue: Epilogue
    ) -> Matrix:
        names, method = [prefix + name for name in self.spec.part_names[part].split()], self.linear_method
        modules = list(zip(names, output_sizes if len(names) > 1 else [sum(output_sizes)], strict=True))
        weights = [
            method.load_weight(self.read_tensor, name, input_size, size).T
            if self.spec.is_transposed
            else method.load_weight(self.read_tensor, name, size, input_size)
            for name, size in modules
        ]
        biases = [self.read_tensor(f"{name}.bias", size) for name, size in modules if part in self.spec.biased_parts]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return method.pack_weight(self.backend, weight, torch.cat(biases) if biases else None, epilogue)

    def load_norm(self, prefix: str, part: str, size: int = 0) -> Norm:
        """`size` defaults to the hidden size."""
        spec, convert_vector = self.spec, self.backend.model.convert_vector
        name, size = prefix + spec.part_names[part], size or spec.hidden_size
        bias = convert_vector(self.read_tensor(f"{name}.bias", size)) if part in spec.biased_parts else None
        return Norm(convert_vector(self.read_tensor(f"{name}.weight", size)) + spec.norm_offset, spec.norm_eps, bias)
