"""Training samples with the target's hidden states, in shards that are written atomically."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import UserError
from ..core.files import read_metadata, replace_atomically
from ..core.schema import Schema

METADATA_KEY = "specpipe_shard"
HELD_OUT_INTERVAL, MAX_HELD_OUT = 20, 64  # samples


class TrainingSample(NamedTuple):
    tokens: Tensor  # [positions + 1]
    features: Tensor  # [positions, layers, hidden size] bfloat16: the target's residual stream
    prompt_length: int

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class ShardHeader(Schema):
    format_version: Literal[1, 2] = 2
    source: str  # a digest of the target and the prompts
    inputs: dict[str, str] | None = None  # digests of the model's files and the template options; from version 2
    seconds: float  # spent generating the shard
    prompts_used: int  # cumulative, over all shards
    lengths: list[int]
    prompt_lengths: list[int]


class Corpus:
    def __init__(self, directory: Path, source: str, inputs: dict[str, str] | None = None) -> None:
        self.directory, self.source, self.inputs = directory, source, inputs
        self.seconds, self.prompts_used, self.answer_tokens = 0.0, 0, 0
        self._locations: list[tuple[Path, int, int]] = []  # per sample: shard, index in it, prompt length
        for path in sorted(directory.glob("shard-*.safetensors")):
            header = read_metadata(
                path, METADATA_KEY, ShardHeader.model_validate, "has invalid shard metadata; remove it"
            )
            if header.inputs and inputs and header.inputs != inputs:
                names = sorted({name for name, _ in header.inputs.items() ^ inputs.items()})
                raise UserError(
                    f"{directory} contains data from another model or other prompts, with a different "
                    f"{', '.join(names):.200}; choose another task.data_dir"
                )
            if header.source != source:
                raise UserError(
                    f"{directory} contains data from another model or other prompts; choose another task.data_dir"
                )
            self._register_shard(path, header)

    def _register_shard(self, path: Path, header: ShardHeader) -> None:
        self.seconds, self.prompts_used = self.seconds + header.seconds, header.prompts_used
        self.answer_tokens += sum(header.lengths) - sum(header.prompt_lengths)
        self._locations += ((path, sample_index, length) for sample_index, length in enumerate(header.prompt_lengths))

    def __len__(self) -> int:
        return len(self._locations)

    def add_shard(self, samples: list[TrainingSample], seconds: float, prompts_used: int) -> None:
        lengths = {
            "lengths": [len(sample.tokens) for sample in samples],
            "prompt_lengths": [sample.prompt_length for sample in samples],
        }
        header = ShardHeader.model_validate(
            {"source": self.source, "inputs": self.inputs, "seconds": seconds, "prompts_used": prompts_used} | lengths
        )
        last_shard_number = int(self._locations[-1][0].stem.removeprefix("shard-")) if self._locations else 0
        path = self.directory / f"shard-{last_shard_number + 1:06}.safetensors"
        tensors = {f"{sample_index}.tokens": sample.tokens for sample_index, sample in enumerate(samples)}
        tensors |= {f"{sample_index}.features": sample.features for sample_index, sample in enumerate(samples)}
        with replace_atomically(path) as temporary_path:
            save_file(tensors, temporary_path, {METADATA_KEY: header.model_dump_json()})
        self._register_shard(path, header)

    def __getitem__(self, index: int) -> TrainingSample:
        path, sample_index, prompt_length = self._locations[index]
        with safe_open(path, "pt") as file:
            return TrainingSample(
                file.get_tensor(f"{sample_index}.tokens"), file.get_tensor(f"{sample_index}.features"), prompt_length
            )

    def count_answer_tokens(self, indexes: list[int], vocabulary_size: int) -> Tensor:
        """Return the count of each token id in the answers of the samples at `indexes`."""
        counts = torch.zeros(vocabulary_size, dtype=torch.int64)
        for path, sample_index, prompt_length in map(self._locations.__getitem__, indexes):
            with safe_open(path, "pt") as file:
                counts += file.get_tensor(f"{sample_index}.tokens")[prompt_length:].bincount(minlength=vocabulary_size)
        return counts

    def split_indexes(self, count: int) -> tuple[list[int], list[int]]:
        """Split the first `count` samples into training and held-out indexes."""
        held_out = list(range(0, count, HELD_OUT_INTERVAL))[:MAX_HELD_OUT]
        return sorted(set(range(count)) - set(held_out)), held_out
