"""Sequence packing, and the teacher side of distillation."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specpipe_kernels.tensors import Ranked

from ..model.info import ModelInfo
from .corpus import TrainingSample
from .recorder import get_recorded_layers

HEAD_WINDOW = 256  # positions that a trained head attends to, its own included
MAX_ANSWER_LENGTH = 1024  # per segment; a longer answer is split
LABEL_TOP_K = 64  # tokens kept per distribution; the rest have 1 to 2% of the mass


class PackedBatch(NamedTuple):
    """Row t is a position. A draft from *anchor* t has the root x[t + 1], and its step j predicts x[t + 2 + j]."""

    features: Tensor  # [rows, aux layers, hidden size]: EAGLE-3's aux hidden states
    final: Tensor  # [rows, hidden size]: after the target's final norm
    next_tokens: Tensor  # [rows]: x[t + 1]
    positions: Tensor  # [rows]
    distances: Tensor  # [anchors, rows]: each row's distance before each anchor; negative if it is masked
    anchors: Tensor  # [anchors]: rows of the answers, in order
    steps: Tensor  # [anchors]: the number of steps that have a label
    labels: Ranked  # [anchors, LABEL_TOP_K]: the target's distribution for x[t + 2], in the head's ids

    def gather_shifted(self, values: Tensor, step: int) -> Tensor:
        """Return values[t + step] for each anchor t; undefined beyond the anchor's `steps`."""
        return values[(self.anchors + step).clamp(max=len(values) - 1)]


def split_sample(sample: TrainingSample) -> list[TrainingSample]:
    """Split `sample` into segments, each with part of the answer and the HEAD_WINDOW tokens before it."""
    segments = []
    for start in range(sample.prompt_length, len(sample.tokens) - 1, MAX_ANSWER_LENGTH):
        context_start, stop = max(start - HEAD_WINDOW, 0), start + MAX_ANSWER_LENGTH + 1
        segments.append(
            TrainingSample(
                sample.tokens[context_start:stop], sample.features[context_start : stop - 1], start - context_start
            )
        )
    return segments


class Teacher:
    """The target's embedding, final norm and output matrix. `ids` are the target ids of the draft vocabulary."""

    def __init__(
        self,
        target: ModelInfo,
        aux_layers: list[int],
        ids: Tensor,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        spec, layers = target.spec, get_recorded_layers(target.spec.layer_count)
        self.spec, self.device, self.ids = spec, device, ids.to(device)
        self._columns = [layers.index(layer) for layer in aux_layers]
        self._embedding = target.read_vocab_matrix(target.embedding_name).to(device, copy=True)
        self.output = target.read_vocab_matrix(target.output_name)[ids].to(device, dtype)
        self.norm_weight = target.final_norm_weight.to(device, torch.float32) + spec.norm_offset
        self._bias = None
        if "final_norm" in spec.biased_parts:
            name = f"{target.tensor_prefix}{spec.part_names['final_norm']}.bias"
            self._bias = target.checkpoint.read_tensor(name, spec.hidden_size).to(device, torch.float32)
        self.draft_ids_by_token = torch.full((spec.vocab_size,), -1, device=device)  # -1 outside the draft vocabulary
        self.draft_ids_by_token[self.ids] = torch.arange(len(ids), device=device)
        # Cached by a segment's tokens: recomputing them would take a fifth of every epoch.
        self._labels: dict[tuple[int, bytes], Ranked] = {}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].float()

    def compute_logits(self, states: Tensor) -> Tensor:
        return F.linear(states.to(self.output.dtype), self.output).float()

    def _get_labels(self, sample: TrainingSample, final: Tensor) -> Ranked:
        key = sample.prompt_length, sample.tokens.numpy().tobytes()
        if key not in self._labels:
            logits, softcap = self.compute_logits(final[sample.prompt_length :]), self.spec.logit_softcap
            top = (softcap * (logits / softcap).tanh() if softcap else logits).topk(
                min(LABEL_TOP_K, len(self.ids)), sorted=False
            )
            self._labels[key] = Ranked(top.indices.int(), top.values.softmax(1))
        return self._labels[key]

    def pack_samples(self, samples: list[TrainingSample]) -> PackedBatch:
        residuals = torch.cat([sample.features for sample in samples]).to(self.device).float()
        last_hidden, eps = residuals[:, -1], self.spec.norm_eps
        if self._bias is None:
            final = F.rms_norm(last_hidden, self.norm_weight.shape, self.norm_weight, eps)
        else:
            final = F.layer_norm(last_hidden, self.norm_weight.shape, self.norm_weight, self._bias, eps)
        columns = [
            (sample_index, position, len(sample.features) - 1 - position, position >= sample.prompt_length - 1)
            for sample_index, sample in enumerate(samples)
            for position in range(len(sample.features))
        ]
        sample_indexes, positions, steps, in_answer = torch.tensor(columns, device=self.device).T
        anchors = (in_answer * steps).nonzero()[:, 0]
        distances = torch.where(
            sample_indexes[anchors, None] == sample_indexes, positions[anchors, None] - positions, -1
        )
        next_tokens = torch.cat([sample.tokens[1:] for sample in samples]).to(self.device, torch.int64)
        finals = final.split([len(sample.features) for sample in samples])
        labels = Ranked(*map(torch.cat, zip(*map(self._get_labels, samples, finals), strict=True)))
        return PackedBatch(
            residuals[:, self._columns], final, next_tokens, positions, distances, anchors, steps[anchors], labels
        )
