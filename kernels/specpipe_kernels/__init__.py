"""specpipe's ops and their back ends. The classes in `torch_ops` are the interface; the others subclass them."""

import torch

from .backend import Backend, UnsupportedError
from .torch_ops.calibration import CalibrationOps
from .torch_ops.logits import LogitsOps
from .torch_ops.model import ModelOps
from .torch_ops.recall import RecallOps
from .torch_ops.tree import TreeOps

__all__ = ["Backend", "UnsupportedError", "load_backend"]


def load_backend(name: str, device: torch.device, dtype: torch.dtype, thread_count: int) -> Backend:
    """Import and create only the back end called `name`."""
    if device.type == "cuda" and device.index is None:  # constant tensors are cached by device
        device = torch.device("cuda", torch.cuda.current_device())
    if name == "torch":
        ops = ModelOps(device, dtype), LogitsOps(), TreeOps(), RecallOps(), CalibrationOps()
        return Backend(name, torch.__version__, thread_count, *ops, is_host_memory=device.type == "cpu")
    if dtype == torch.float64:
        raise UnsupportedError("only the torch back end computes in float64")
    if name == "numba":
        from .numba_ops.backend import create_backend
    elif name == "triton":
        from .triton_ops.backend import create_backend
    else:
        raise UnsupportedError("the back ends are torch, numba and triton")
    return create_backend(device, dtype, thread_count)
