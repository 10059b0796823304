"""A model's files, in a directory or on the Hugging Face hub. Only JSON and safetensors are read."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...core.disk_cache import hash_files
from ...core.errors import UserError, prefix_errors
from ...core.files import read_json
from .hub import fetch_hub_file

WEIGHTS_FILE = "model.safetensors"
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def validate_shape(label: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise UserError(f"{label}: {name} has shape {list(tensor.shape)}, expected {list(shape)}")


def validate_weight(label: str, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in WEIGHT_DTYPES:
        raise UserError(f"{label}: {name} has dtype {tensor.dtype}, expected floats of at least 16 bits")
    if tensor.numel() and not torch.stack(tensor.aminmax()).float().isfinite().all():  # allocates no mask
        raise UserError(f"{label}: {name} contains NaN or infinite values")


def _is_relative_file_name(name: Any) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


class TensorSource(ABC):
    label: str  # for error messages

    @property
    @abstractmethod
    def tensor_names(self) -> Collection[str]: ...

    def validate_tensor(self, name: str, tensor: Tensor) -> None:
        """Check the dtype and values. It is separate from `read_tensor`, whose caller may use only a few rows."""
        validate_weight(self.label, name, tensor)

    @abstractmethod
    def _load_tensor(self, name: str) -> Tensor: ...

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensor_names:
            raise UserError(f"{self.label} is missing the tensor {name}")
        tensor = self._load_tensor(name)
        validate_shape(self.label, name, tensor, shape)
        return tensor


class CheckpointFiles:
    """Hub files are downloaded on first use, all from one commit. Cached files need no network access."""

    def __init__(self, path: str, revision: str | None = None, group: str = "model") -> None:
        self.label = f"{group}.path={path}"
        self.path, self.revision = path, revision
        self._is_on_hub = not Path(path).expanduser().exists()

    def read_config(self) -> dict[str, Any]:
        path = self.find_file("config.json")
        if path is None:
            revision_text = f" at revision {self.revision}" if self.revision else ""
            if self._is_on_hub and is_offline_mode():
                raise self.make_missing_file_error(f"directory, and no config.json{revision_text}")
            raise UserError(f"{self.label} is not a directory or a hub model with a config.json{revision_text}")
        self.directory = path.parent
        if self._is_on_hub:
            self.revision = self.directory.name
        return read_json(path)

    def find_file(self, name: str) -> Path | None:
        """Return None only if the checkpoint has no such file; a file that cannot be fetched is an error."""
        if self._is_on_hub:
            with prefix_errors(self.label):
                return fetch_hub_file(self.path, name, self.revision)
        local_path = Path(self.path).expanduser() / name
        if os.path.lexists(local_path) and not os.path.isfile(local_path):
            raise UserError(f"{self.label}: {name} is a broken link or not a regular file")
        return local_path if os.path.isfile(local_path) else None

    def make_missing_file_error(self, description: str) -> UserError:
        offline_hint = " in the hub cache, and HF_HUB_OFFLINE is set" if self._is_on_hub and is_offline_mode() else ""
        return UserError(f"{self.label} has no {description}{offline_hint}")

    def find_shards(self, name: str) -> list[Path]:
        """Return the files that the index of the weights file `name` lists; none if there is no index."""
        if not (index_path := self.find_file(f"{name}.index.json")):
            return []
        weight_map = read_json(index_path).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(_is_relative_file_name, weight_map.values())):
            raise UserError(f"{index_path}: weight_map should map tensor names to files of the checkpoint")
        paths = []
        for shard in sorted(set(weight_map.values())):
            if not (path := self.find_file(shard)):
                raise self.make_missing_file_error(shard)
            paths.append(path)
        return paths

    def validate_new_names(self, names: Iterable[str], earlier_names: Collection[str], shard: Path) -> None:
        if repeated_names := [name for name in names if name in earlier_names]:
            raise UserError(f"{self.label}: the tensor {repeated_names[0]} is in {shard.name} and in another shard")

    def read_optional_json(self, name: str) -> dict[str, Any]:
        path = self.find_file(name)
        return read_json(path) if path else {}


class Checkpoint(CheckpointFiles, TensorSource):
    is_random = False

    def __init__(self, path: str, revision: str | None = None, group: str = "model") -> None:
        super().__init__(path, revision, group)
        self.config = self.read_config()
        if not self.is_random and (self.directory / "adapter_config.json").exists():
            raise UserError(f"{self.label}: adapter_config.json is not supported; merge the adapter into the weights")

    @property
    def tensor_names(self) -> Collection[str]:
        return self._tensor_files.keys()

    @cached_property
    def _tensor_files(self) -> dict[str, Path]:
        single_path = self.find_file(WEIGHTS_FILE)
        if not (paths := [single_path] if single_path else self.find_shards(WEIGHTS_FILE)):
            raise self.make_missing_file_error(f"{WEIGHTS_FILE} (weights load from safetensors only)")
        files: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is not a valid safetensors file: {error}") from None
            self.validate_new_names(names, files.keys(), path)
            files |= dict.fromkeys(names, path)
        return files

    @property
    def weight_files(self) -> list[Path]:
        return list(dict.fromkeys(self._tensor_files.values()))

    def hash_weights(self) -> list[str]:
        """Hash the current content of the safetensors files."""
        return hash_files(self.weight_files)

    def _load_tensor(self, name: str) -> Tensor:
        """The file is opened for each tensor, so that its pages are unmapped when the tensor is freed."""
        try:
            with safe_open(self._tensor_files[name], "pt") as file:
                tensor: Tensor = file.get_tensor(name)
        except (SafetensorError, RuntimeError) as error:  # such as a dtype that torch lacks
            raise UserError(f"{self.label}: cannot read {name}: {error}") from None
        return tensor
