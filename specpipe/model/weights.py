"""A model's weights, loaded into a back end's layout, one matrix at a time."""

import logging
from dataclasses import dataclass

import torch

from specpipe_kernels import Backend
from specpipe_kernels.tensors import Epilogue, Matrix, Norm

from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..core.runtime import format_gigabytes, get_free_memory
from .info import ModelInfo
from .layers.decoder_layer import DecoderLayer
from .loader.packed_cache import PackedCache
from .loader.weight_loader import WeightLoader
from .quantization import UNQUANTIZED, LinearMethod

log = logging.getLogger(__name__)

MIN_LOGGED_PARAMETERS = 10**8  # a smaller model loads within a second


@dataclass(frozen=True)
class Model:
    """Packed weights without state, so any number of decoders can share them."""

    model_info: ModelInfo
    backend: Backend
    linear_method: LinearMethod
    embedding: Matrix
    position_embedding: Matrix | None
    layers: list[DecoderLayer]
    final_norm: Norm
    lm_head: Matrix

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.lm_head.data.dtype

    @property
    def spec(self) -> ModelSpec:
        return self.model_info.spec


def count_model_bytes(spec: ModelSpec, dtype: torch.dtype, linear_method: LinearMethod) -> int:
    """Return the size of the loaded matrices. The embedding is never quantized."""
    embedding_count = spec.vocab_size * spec.hidden_size
    linear_count = spec.parameter_count - (0 if spec.tied_embeddings else embedding_count)
    shares_embedding = spec.tied_embeddings and not linear_method.is_quantized
    embedding_bytes = 0 if shares_embedding else UNQUANTIZED.count_weight_bytes(embedding_count, dtype)
    return linear_method.count_weight_bytes(linear_count, dtype) + embedding_bytes


def check_weights_fit(model_info: ModelInfo, dtype: torch.dtype, linear_method: LinearMethod, free_bytes: int) -> int:
    """Return the bytes that remain free after loading. Raise UserError if the weights exceed `free_bytes`."""
    if (required_bytes := count_model_bytes(model_info.spec, dtype, linear_method)) > free_bytes:
        raise UserError(
            f"{model_info.checkpoint.label} needs {format_gigabytes(required_bytes)} for its weights; "
            f"{format_gigabytes(free_bytes)} are free"
        )
    return free_bytes - required_bytes


def load_model(model_info: ModelInfo, backend: Backend, linear_method: LinearMethod = UNQUANTIZED) -> Model:
    """`linear_method` applies to the layers and the LM head, not to embeddings."""
    check_weights_fit(model_info, backend.model.dtype, linear_method, get_free_memory(backend.device))
    spec, checkpoint, prefix = model_info.spec, model_info.checkpoint, model_info.tensor_prefix
    hash_inputs = None if checkpoint.is_random else lambda: (checkpoint.hash_weights(), repr(spec))
    packed_cache = PackedCache("weights", backend, linear_method, hash_inputs)
    loader = WeightLoader(checkpoint, spec, backend, packed_cache, linear_method)
    if not packed_cache.is_hit and spec.parameter_count >= MIN_LOGGED_PARAMETERS:
        log.info("packing the weights of %s", checkpoint.path)
    # Packing holds a matrix twice, so the largest ones load first, while the most memory is free.
    lm_head = embedding = loader.pack_tensor(model_info.embedding_name, spec.vocab_size, spec.hidden_size)
    if model_info.output_name != model_info.embedding_name or linear_method.is_quantized:
        lm_head = loader.pack_tensor(model_info.output_name, spec.vocab_size, spec.hidden_size, linear_method)
    lm_head = lm_head._replace(epilogue=Epilogue(softcap=spec.logit_softcap))
    position_embedding = None
    if "positions" in spec.part_names:
        name = f"{prefix}{spec.part_names['positions']}.weight"
        position_embedding = loader.pack_tensor(name, spec.max_positions, spec.hidden_size)
    layers = [
        DecoderLayer.load_weights(loader, f"{prefix}{spec.part_names['layers']}.{index}.", index)
        for index in range(spec.layer_count)
    ]
    final_norm = loader.load_norm(prefix, "final_norm")
    loader.finish_reading()
    return Model(model_info, backend, linear_method, embedding, position_embedding, layers, final_norm, lm_head)
