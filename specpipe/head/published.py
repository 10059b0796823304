"""Reads a head in a published checkpoint format. Its config.json and tensor names determine the kind."""

import logging
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..core.errors import UserError, convert_validation_errors, prefix_errors
from ..model.info import ModelInfo
from ..model.loader.checkpoint import CheckpointFiles
from ..model.loader.config_reader import make_unsupported_error
from .base import DraftHead
from .spec import Config, HeadCheckpoint, HeadSpec
from .table import HEAD_CLASSES

log = logging.getLogger(__name__)

SHARDABLE_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *SHARDABLE_FILES)


def read_published_head(files: CheckpointFiles, target: ModelInfo) -> HeadCheckpoint:
    config, tensors = files.read_config(), _read_tensors(files)
    with prefix_errors(files.label), convert_validation_errors():
        try:
            _validate_target(config, target, files.label)
            fields = _detect_head_class(config, tensors).parse_checkpoint(config, tensors, target)
        except KeyError as error:
            raise UserError(f"config.json lacks the key {error}") from None
        except (TypeError, AttributeError) as error:
            raise UserError(f"config.json is not valid: {error}") from None
        spec = HeadSpec.model_validate({"vocabulary": target.spec.vocab_size} | fields)
        return HeadCheckpoint(files.label, spec, tensors)


def _read_tensors(files: CheckpointFiles) -> dict[str, Tensor]:
    for name in WEIGHT_FILES:
        if path := files.find_file(name):
            return read_weight_file(path, path.suffix == ".safetensors")
    for name in SHARDABLE_FILES:
        tensors: dict[str, Tensor] = {}
        for path in files.find_shards(name):
            shard = read_weight_file(path, path.suffix == ".safetensors")
            files.validate_new_names(shard, tensors, path)
            tensors |= shard
        if tensors:
            return tensors
    raise files.make_missing_file_error(f"weights file (head.safetensors, {', '.join(WEIGHT_FILES)})")


def read_weight_file(path: Path, is_safetensors: bool) -> dict[str, Tensor]:
    """Most heads are published as pickles. `weights_only` rejects any object other than tensors and containers."""
    try:
        content = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception:  # unpickling corrupt data raises any type
        content = None
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        for name, tensor in content.items()
    ):
        raise UserError(f"{path} is corrupt or contains objects other than tensors")
    return {name: tensor.detach() for name, tensor in content.items()}


def _validate_target(config: Config, target: ModelInfo, label: str) -> None:
    layer_config, spec = config.get("transformer_layer_config", config), target.spec
    width_key = "target_hidden_size" if config.get("target_hidden_size") else "hidden_size"
    for key, actual, expected in (
        (width_key, config.get(width_key, layer_config.get(width_key)), spec.hidden_size),
        ("vocab_size", layer_config.get("vocab_size"), spec.vocab_size),
        ("num_target_layers", config.get("num_target_layers"), spec.layer_count),
    ):
        if actual not in (None, expected):
            raise UserError(
                f"it is for another target: its {key} is {actual}, but {target.checkpoint.label} has {expected}"
            )
    verifier_config = config.get("speculators_config", {}).get("verifier", {})
    target_name = config.get("base_model_name_or_path") or verifier_config.get("name_or_path")
    # Only a warning, since the target may have been renamed.
    if target_name and Path(target_name).name.lower() != Path(target.checkpoint.path).name.lower():
        log.warning("%s was trained for %s; its acceptance rate on another model will be low", label, target_name)


def _detect_head_class(config: Config, tensors: dict[str, Tensor]) -> type[DraftHead]:
    speculators_type = config.get("speculators_model_type")
    if speculators_type not in (None, *(head_class.speculators_type for head_class in HEAD_CLASSES.values())):
        raise make_unsupported_error("speculators_model_type", speculators_type)
    for head_class in reversed(HEAD_CLASSES.values()):
        if head_class.matches_checkpoint(config, tensors):
            return head_class
    raise UserError(f"its config.json and tensor names match none of the head kinds {', '.join(HEAD_CLASSES)}")
