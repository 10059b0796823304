"""Finds the source files of a custom `_target_`: its module, and the user's modules that it imports."""

import ast
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

BUILT_IN_PACKAGES = ("specpipe", "specpipe_kernels")
LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def find_source_files(target: str) -> dict[str, Path]:
    """Return the files by module name. Import statements are parsed, so those inside functions count too.

    An installed library is excluded unless it contains `target`. Then only the direct imports within it are followed.
    """
    package, definition = target.partition(".")[0], pkgutil.resolve_name(target)
    defining_modules = (
        getattr(part, "__module__", None) or "" for part in getattr(definition, "__mro__", [definition])
    )
    root_specs = [
        spec
        for name in (target, *defining_modules)
        if name.partition(".")[0] == package
        for spec in _find_module_specs(name)
    ]
    root_names = {spec.name for spec in root_specs}
    files: dict[str, Path] = {}
    pending = root_specs.copy()
    while pending:
        spec = pending.pop()
        if spec.name in files or not (spec.has_location and spec.origin and Path(spec.origin).is_file()):
            continue
        path = Path(spec.origin)
        is_installed = not LIBRARY_DIRECTORY_NAMES.isdisjoint(path.parts)
        if is_installed and spec.name.partition(".")[0] != package:
            continue
        files[spec.name] = path
        if path.suffix == ".py" and (spec.name in root_names or not is_installed):
            pending += (found for name in _parse_imports(path, spec.parent) for found in _find_module_specs(name))
    return files


def _find_module_specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the spec of each prefix of the dotted `name` that is a module, without importing any."""
    package, *parts = name.split(".")
    if package in BUILT_IN_PACKAGES or package in sys.stdlib_module_names:
        return
    spec = None
    with suppress(ValueError):  # a module in sys.modules may have no spec, like __main__
        spec = find_spec(package)
    while spec:
        yield spec
        if not (parts and spec.submodule_search_locations):
            return
        try:
            spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", list(spec.submodule_search_locations))
        except KeyError:  # a namespace package whose parent has not been imported
            return


def _parse_imports(path: Path, package: str | None) -> Iterator[str]:
    """Yield absolute dotted names. A module that cannot be parsed or resolved cannot have been imported either."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)
