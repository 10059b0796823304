import os

import torch
import triton

from ..backend import Backend, UnsupportedError
from ..graphs import CudaGraphs, Graphs
from .calibration import TritonCalibrationOps
from .launch import Kernel
from .logits import TritonLogitsOps
from .model import TritonModelOps
from .recall import TritonRecallOps
from .tree import TritonTreeOps
from .tuning import BUILD, DeviceTuner, Tuner


def create_backend(device: torch.device, dtype: torch.dtype, thread_count: int) -> Backend:
    if triton.knobs.runtime.interpret:
        if dtype == torch.bfloat16:
            raise UnsupportedError("Triton's interpreter has no bfloat16; use float16 or float32")
        graphs, tuner = Graphs(), Tuner(device)
    elif device.type != "cuda":
        raise UnsupportedError("triton needs a CUDA device, or TRITON_INTERPRET=1")
    elif dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedError("this GPU has no bfloat16; use float16")
    else:
        graphs, tuner = CudaGraphs(device), DeviceTuner(device, torch.cuda.get_device_name(device))
        Kernel.use_pdl = torch.cuda.get_device_capability(device) >= (9, 0) and os.environ.get("SPECPIPE_PDL") == "1"
    ops = TritonLogitsOps(), TritonTreeOps(), TritonRecallOps(), TritonCalibrationOps()
    model = TritonModelOps(device, dtype, graphs, tuner)
    return Backend("triton", BUILD, thread_count, model, *ops, is_host_memory=False, graphs=graphs)
