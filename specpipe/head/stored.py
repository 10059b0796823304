"""The native format: one safetensors file of int8 matrices, without the target's embedding and output matrix."""

from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import save_file
from torch import Tensor

from specpipe_kernels.tensors import quantize_to_int8

from ..core.errors import UserError, convert_validation_errors, prefix_errors
from ..core.files import read_metadata, replace_atomically
from ..core.schema import Schema
from ..model.info import ModelInfo
from ..model.loader.checkpoint import validate_shape, validate_weight
from .published import read_weight_file
from .spec import HeadCheckpoint, HeadSpec
from .table import get_head_class

FILE_NAME, HEADER_KEY = "head.safetensors", "specpipe_head"
FEATURE_PROJECTION = "fc.weight"  # its inputs span orders of magnitude, so it also has a scale per column


class Header(Schema):
    format_version: Literal[1] = 1
    target: str  # model.path during training
    fingerprint: str  # of the target's weights
    target_sizes: list[int]  # layers, hidden size, vocabulary
    spec: HeadSpec
    acceptance_by_depth: list[float]  # of a chain, on held-out text


def get_target_sizes(target: ModelInfo) -> list[int]:
    return [target.spec.layer_count, target.spec.hidden_size, target.spec.vocab_size]


def write_head(
    path: Path, spec: HeadSpec, tensors: dict[str, Tensor], target: ModelInfo, acceptance: list[float]
) -> None:
    stored = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu()
        if name == FEATURE_PROJECTION:
            stored[f"{name}.column_scales"] = column_scales = tensor.abs().amax(0).clamp(min=1e-30)
            tensor = tensor / column_scales
        if tensor.dim() == 2:
            tensor, stored[f"{name}.row_scales"] = quantize_to_int8(tensor)
        stored[name] = tensor.contiguous()
    header = Header(
        target=target.checkpoint.path,
        fingerprint=target.fingerprint,
        target_sizes=get_target_sizes(target),
        spec=spec,
        acceptance_by_depth=acceptance,
    )
    with replace_atomically(path) as temporary_path:
        save_file(stored, temporary_path, {HEADER_KEY: header.model_dump_json(exclude_defaults=False)})


def read_header(path: Path) -> Header:
    content = read_metadata(path, HEADER_KEY, dict, "is not a head that task=train wrote, or it is corrupt")
    with prefix_errors(str(path)), convert_validation_errors():
        header = Header.model_validate(content)
        get_head_class(header.spec)  # rejects an unknown kind
    return header


def read_head(path: Path, label: str, target: ModelInfo) -> HeadCheckpoint:
    header = read_header(path)
    if header.target_sizes != get_target_sizes(target) or header.fingerprint != target.fingerprint:
        raise UserError(
            f"{label} was trained for {header.target}, whose weights are not those of {target.checkpoint.label}"
        )
    tensors = read_weight_file(path, is_safetensors=True)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8 and tensor.dim() == 2]:
        row_count, column_count = tensors[name].shape
        matrix = tensors[name] * _pop_scales(tensors, f"{name}.row_scales", row_count, label)[:, None]
        if name == FEATURE_PROJECTION:
            matrix = matrix * _pop_scales(tensors, f"{name}.column_scales", column_count, label)
        tensors[name] = matrix
    return HeadCheckpoint(label, header.spec, tensors)


def _pop_scales(tensors: dict[str, Tensor], name: str, size: int, label: str) -> Tensor:
    if name not in tensors:
        raise UserError(f"{label} is missing the tensor {name}")
    scales = tensors.pop(name)
    validate_shape(label, name, scales, (size,))
    validate_weight(label, name, scales)
    return scales
