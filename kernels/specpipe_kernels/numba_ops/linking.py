"""A Numba compiler for functions that are only linked into kernels.

By default Numba optimizes each function, with everything that it calls, and generates machine code for it. The kernel
that links it then repeats both steps, and only that result runs. This compiler leaves both to the kernel.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy, and links it into callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM emits no machine code for these
        super()._finalize_specific()


class LinkOnlyCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _library: Any, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "helper")
        super().__init__(typing_context, target_context, library, *arguments)
