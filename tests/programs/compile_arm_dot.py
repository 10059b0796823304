"""Prints the assembly of one int8 step on Arm. Numba would first compile a whole kernel for this host, and fail."""

import llvmlite.binding as llvm
from llvmlite import ir

from specpipe_kernels.numba_ops import target

target.TARGET = target.select_target("aarch64", "+neon,+dotprod")

from specpipe_kernels.numba_ops import integers, simd  # noqa: E402

module = ir.Module()
step = ir.Function(module, ir.FunctionType(simd.WORDS, [simd.WORDS, simd.FLOATS, simd.WORDS]), "step")
builder = ir.IRBuilder(step.append_basic_block())
builder.ret(integers.emit_integer_dot(builder, *step.args))
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1", "+neon,+dotprod")
print(machine.emit_assembly(llvm.parse_assembly(str(module))))
