import torch

from ..backend import Backend, UnsupportedError
from .background import log_compilation
from .calibration import NumbaCalibrationOps
from .logits import NumbaLogitsOps
from .model import NumbaModelOps
from .recall import NumbaRecallOps
from .target import BUILD, TARGET
from .tree import NumbaTreeOps


def create_backend(device: torch.device, dtype: torch.dtype, thread_count: int) -> Backend:
    if device.type != "cpu":
        raise UnsupportedError("numba runs on the CPU only")
    if dtype == torch.float16 and not TARGET.converts_float16:
        raise UnsupportedError("this processor has no float16 instructions; use bfloat16 or float32")
    log_compilation()
    model = NumbaModelOps(device, dtype, thread_count)
    ops = NumbaLogitsOps(), NumbaTreeOps(), NumbaRecallOps(), NumbaCalibrationOps()
    return Backend("numba", BUILD, model.thread_count, model, *ops, is_host_memory=True)
