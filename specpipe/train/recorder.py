"""A drafter that drafts nothing, and records the target's hidden states for tracked requests."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from specpipe_kernels.tensors import Path

from ..cache import Prefix
from ..core.draft import TargetOutput
from ..core.tokenized_request import TokenizedRequest
from ..drafter import NoDrafter
from ..head.spec import get_default_aux_layers
from ..model.decoder import DecoderOutput
from ..model.info import ModelInfo
from .corpus import TrainingSample


def get_recorded_layers(layer_count: int) -> list[int]:
    """Return the layers that any kind of head needs: EAGLE-3's three aux layers, and the last."""
    return sorted({*get_default_aux_layers(layer_count), layer_count})


@dataclass
class RecordedRequest:
    request: TokenizedRequest
    prefix_sample: TrainingSample | None  # supplies the hidden states for a prefix cache hit
    features: list[Tensor] = field(default_factory=list)  # each [positions, layers, hidden size]


class HiddenStateRecorder(NoDrafter):
    def validate_target(self, target: ModelInfo) -> None:
        self.hidden_layers = tuple(get_recorded_layers(target.spec.layer_count))

    def forget(self) -> None:
        self._tracked: dict[int, RecordedRequest] = {}  # by id(request)
        self._last_sample: TrainingSample | None = None

    def track_request(self, request: TokenizedRequest, prefix_sample: TrainingSample | None = None) -> None:
        """`prefix_sample` shares a prefix with the prompt. It defaults to the last sample, which has its template."""
        self._tracked[id(request)] = RecordedRequest(request, prefix_sample or self._last_sample)

    def pop_sample(self, request: TokenizedRequest, output: list[int]) -> TrainingSample | None:
        """Return the sample of a finished request, or None if it is too short to train on."""
        recording, tokens = self._tracked.pop(id(request)), request.prompt + output
        features = torch.cat(recording.features)[: len(tokens) - 1] if recording.features else torch.empty(0)
        if len(output) < 3 or len(features) < len(tokens) - 1:  # the latter: cancelled while preempted
            return None
        self._last_sample = TrainingSample(torch.tensor(tokens, dtype=torch.int32), features.cpu(), len(request.prompt))
        return self._last_sample

    def get_cached_length(self, slot: int) -> int:
        tokens, recording = self.batch.texts[slot], self._tracked.get(id(self.batch.requests[slot]))
        if recording is None:  # the warm-up
            return 0
        recording.features = []
        if recording.prefix_sample is None or self.batch.model.spec.long_rope_threshold:
            return 0
        return Prefix("", False, tokens[:-2]).count_shared_tokens(
            Prefix("", False, recording.prefix_sample.tokens[:-1].tolist())
        )

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        if recording := self._tracked.get(id(self.batch.requests[slot])):
            if not recording.features and recording.prefix_sample is not None:
                recording.features.append(recording.prefix_sample.features[: positions.start].to(self.batch.device))
            recording.features.append(output.hidden.transpose(0, 1).bfloat16())

    def prepare(self, levels: int | None) -> None:
        """Every round adds to the recordings, so none can be replayed."""

    def commit(self, target_output: TargetOutput, path: Path) -> None:
        rows = target_output.hidden.transpose(0, 1)
        for row, slot in enumerate(sorted(self.batch.requests)):
            if recording := self._tracked.get(id(self.batch.requests[slot])):
                recording.features.append(rows[row : row + 1].bfloat16())
