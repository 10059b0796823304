"""A model's spec, tokenizer and fingerprint, available without loading its layers."""

import hashlib
from functools import cached_property

import torch
from torch import Tensor

from .loader.checkpoint import Checkpoint
from .loader.generation_config import GenerationConfig
from .loader.random import RANDOM_PREFIX, RandomCheckpoint
from .spec_parser import read_spec
from .tokenizer import Tokenizer

FINGERPRINT_ROW_COUNT = 16


def open_checkpoint(path: str, revision: str | None = None, group: str = "model") -> Checkpoint:
    return (RandomCheckpoint if path.startswith(RANDOM_PREFIX) else Checkpoint)(path, revision, group)


class ModelInfo:
    def __init__(self, path: str, revision: str | None = None, group: str = "model") -> None:
        self.checkpoint = open_checkpoint(path, revision, group)
        self.spec = read_spec(self.checkpoint)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(self.checkpoint, self.spec.vocab_size, self.spec.eos_ids)

    @cached_property
    def tensor_prefix(self) -> str:
        """The prefix of the decoder's tensor names. It varies within a family: none, `model.`, `language_model.`."""
        suffix = f"{self.spec.part_names['embedding']}.weight"
        prefixes = (name.removesuffix(suffix) for name in self.checkpoint.tensor_names if name.endswith(suffix))
        return min(prefixes, default="model.")

    @property
    def embedding_name(self) -> str:
        return f"{self.tensor_prefix}{self.spec.part_names['embedding']}.weight"

    @property
    def output_name(self) -> str:
        """The name of the LM head's tensor."""
        names = (name for name in self.checkpoint.tensor_names if name.endswith("lm_head.weight"))
        return min(names, default=self.embedding_name if self.spec.tied_embeddings else "lm_head.weight")

    def read_vocab_matrix(self, name: str) -> Tensor:
        """Return the embedding or the LM head, [vocab_size, hidden_size], in its stored dtype."""
        return self.checkpoint.read_tensor(name, self.spec.vocab_size, self.spec.hidden_size)

    @cached_property
    def final_norm_weight(self) -> Tensor:
        name = f"{self.tensor_prefix}{self.spec.part_names['final_norm']}.weight"
        return self.checkpoint.read_tensor(name, self.spec.hidden_size)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the sizes and of sampled weights. Fine-tuning changes it; the path and the stored dtype do not."""
        row_stride = -(-self.spec.vocab_size // FINGERPRINT_ROW_COUNT)
        sample = torch.cat([self.final_norm_weight, self.read_vocab_matrix(self.output_name)[::row_stride].flatten()])
        sizes = self.spec.layer_count, self.spec.hidden_size, self.spec.vocab_size
        return hashlib.sha256(repr((sizes, sample.bfloat16().tolist())).encode()).hexdigest()[:16]
