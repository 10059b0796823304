"""Generates the forward pass for another processor, and prints its assembly. Nothing is run."""

import sys

import llvmlite.binding as llvm
import numba
import numpy as np

from specpipe_kernels.numba_ops import target

triple, processor, features, dtype_name = sys.argv[1:]
target.TARGET = target.select_target(triple.split("-")[0], features)

from specpipe_kernels.numba_ops import program  # noqa: E402

signature = program.get_worker_signature(np.dtype(dtype_name).type(0)).args
worker = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(program.run_worker)
worker.compile(signature)
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(triple).create_target_machine(processor, features, opt=3)
module = llvm.parse_assembly(worker.inspect_llvm(signature))
module.triple, module.data_layout = triple, str(machine.target_data)
print(machine.emit_assembly(module))
