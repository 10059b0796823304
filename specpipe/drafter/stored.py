"""Base class of the table drafters whose state can be saved to a safetensors file."""

import json
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.errors import UserError, prefix_errors
from ..core.files import read_metadata, replace_atomically
from ..model.info import ModelInfo
from .base import Drafter, Scope
from .protocols import SupportsPersistence

FORMAT_VERSION = 1
HEADER_KEY = "specpipe_memory"


class TensorSpec(NamedTuple):
    """The constraints on a stored tensor."""

    dtype: torch.dtype
    shape: tuple[int | str, ...]  # a string names a variable size, which must be equal in all tensors
    low: float | Tensor = -torch.inf  # inclusive; a tensor holds one bound per column
    high: float | Tensor = torch.inf  # exclusive


class StoredDrafter(Drafter, SupportsPersistence):
    """`loaded_tensors` holds the contents of `load_memory`, from which `forget` initializes the state."""

    stored_name = ""  # the header's `drafter` value; defaults to the class name

    def __init__(self, memory: Scope = "run", load_memory: str | None = None, save_memory: str | None = None) -> None:
        super().__init__(memory)
        self._load_path, self._save_path = (
            Path(name).expanduser() if name else None for name in (load_memory, save_memory)
        )
        self.loaded_tensors: dict[str, Tensor] | None = None
        if memory == "request" and (load_memory or save_memory):
            raise UserError("drafter.load_memory and drafter.save_memory require drafter.memory=run")
        with prefix_errors("drafter.save_memory"):
            _check_replaceable(self._save_path)

    def get_layout(self) -> dict[str, Any]:
        """Return the settings that must be equal between a state file and the run that loads it."""
        return {}

    @abstractmethod
    def export_tensors(self) -> dict[str, Tensor]:
        """Return the current state."""

    @abstractmethod
    def get_tensor_specs(self, vocabulary_size: int) -> dict[str, TensorSpec]:
        """Return the constraints under which loaded tensors are safe to use: kernels do not check bounds."""

    def validate_target(self, target: ModelInfo) -> None:
        self._target = target
        if self._load_path and self.loaded_tensors is None:
            with prefix_errors("drafter.load_memory"):
                self.loaded_tensors = self._read_state(self._load_path)

    def validate_tenant_isolation(self) -> None:
        super().validate_tenant_isolation()
        if self._save_path:
            raise UserError("drafter.save_memory holds one state, so it cannot be used with several API keys")

    def _build_header(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "drafter": self.stored_name or type(self).__name__,
            "vocabulary": self._target.spec.vocab_size,
            "tokenizer": self._target.tokenizer.fingerprint,
            **self.get_layout(),
        }

    def _read_state(self, path: Path) -> dict[str, Tensor]:
        header = _read_header(path)
        for key, expected in self._build_header().items():
            if header.get(key) != expected:
                raise UserError(f"{path} was saved with {key}={header.get(key)}, expected {expected}")
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}  # release the file mapping
        with prefix_errors(str(path)):
            _validate_tensors(tensors, self.get_tensor_specs(self._target.spec.vocab_size))
        return tensors

    def save_state(self, path: Path | None) -> None:
        if not (path := path or self._save_path):
            return
        if self.memory == "request":
            raise UserError(f"cannot save {path}: drafter.memory=request keeps no state between requests")
        _check_replaceable(path)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.export_tensors().items()}
        with replace_atomically(path) as temporary_path:
            save_file(tensors, temporary_path, {HEADER_KEY: json.dumps(self._build_header())})

    def resume_state(self) -> None:
        if self._save_path and self._save_path.exists():
            with prefix_errors("drafter.save_memory"):
                initial_tensors, self.loaded_tensors = self.loaded_tensors, self._read_state(self._save_path)
            self.forget()
            self.loaded_tensors = initial_tensors


def _read_header(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    return read_metadata(path, HEADER_KEY, dict, "is not a drafter state file")


def _check_replaceable(path: Path | None) -> None:
    """Only a drafter state file may be overwritten."""
    if path is not None and path.exists():
        _read_header(path)


def _validate_tensors(tensors: dict[str, Tensor], specs: dict[str, TensorSpec]) -> None:
    if tensors.keys() != specs.keys():
        raise UserError(f"has tensors {sorted(tensors)}, expected {sorted(specs)}")
    variable_sizes: dict[str, int] = {}
    for name, (dtype, shape, low, high) in specs.items():
        tensor = tensors[name]
        if tensor.dtype != dtype:
            raise UserError(f"tensor {name!r} has dtype {tensor.dtype}, expected {dtype}")
        for size, actual_size in zip(shape, tensor.shape, strict=False):
            if isinstance(size, str):
                variable_sizes.setdefault(size, actual_size)
        expected_shape = [variable_sizes.get(size, size) if isinstance(size, str) else size for size in shape]
        if list(tensor.shape) != expected_shape:
            raise UserError(f"tensor {name!r} has shape {list(tensor.shape)}, expected {expected_shape}")
        if len(tensor) and not tensor.numel():
            raise UserError(f"tensor {name!r} has shape {list(tensor.shape)}, expected non-empty rows")
        if not ((tensor >= low) & (tensor < high)).all():
            raise UserError(f"tensor {name!r} has a value outside [{low}, {high})")
