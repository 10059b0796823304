"""Fail on an import cycle through a package's `__init__.py`, which import-linter's sibling contract does not cover."""

from graphlib import TopologicalSorter

import grimp

graph = grimp.build_graph("specpipe", "specpipe_kernels", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
TopologicalSorter(imports).prepare()  # raises CycleError, which lists the modules
