"""The one device-to-host transfer of a round."""

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import Path, Tree


class AsyncHostCopy:
    """It is ordered on the current stream, so a later round may overwrite the sources. Host memory is not copied."""

    def __init__(self, backend: Backend, timestamps: Tensor, path: Path, tree: Tree) -> None:
        self._results, self._event = (timestamps, path, tree), None
        if backend.is_host_memory:
            return
        parts = timestamps, *path, *tree
        flat = torch.cat([part.flatten().view(torch.int32) for part in parts]).to("cpu", non_blocking=True)
        pieces = zip(flat.split([part.nbytes // 4 for part in parts]), parts, strict=True)
        timestamps, *copies = (piece.view(part.dtype).view(part.shape) for piece, part in pieces)
        self._results = timestamps, Path(*copies[: len(path)]), Tree(*copies[len(path) :])
        if backend.device.type == "cuda":
            self._event = torch.cuda.current_stream().record_event()

    def wait_for_results(self) -> tuple[Tensor, Path, Tree]:
        if self._event:
            self._event.synchronize()
        return self._results
