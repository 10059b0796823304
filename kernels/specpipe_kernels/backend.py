"""`Backend`: the ops of one back end on one device."""

from dataclasses import dataclass, field

import torch

from .graphs import Graphs
from .torch_ops.calibration import CalibrationOps
from .torch_ops.logits import LogitsOps
from .torch_ops.model import ModelOps
from .torch_ops.recall import RecallOps
from .torch_ops.tree import TreeOps


class UnsupportedError(ValueError):
    """The back end cannot run on this device or in this precision."""


@dataclass(frozen=True)
class Backend:
    name: str
    build: str  # changes whenever the kernels' speed may
    threads: int
    model: ModelOps
    logits: LogitsOps
    tree: TreeOps
    recall: RecallOps
    calibration: CalibrationOps
    is_host_memory: bool  # whether the host can read a tensor during a round without a device synchronization
    graphs: Graphs = field(default_factory=Graphs)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def bind_thread(self) -> None:
        """Call it first on a thread that runs ops: the current CUDA device is thread-local."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
