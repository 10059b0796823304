"""Numba's disk cache in a given directory, safe under concurrent runs and on a full or read-only disk.

Numba's default moves to another directory if it cannot write, fails the run if the disk is full, and can pair one
signature with the machine code of another if two processes save at once.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator

LOCK_TIMEOUT_SECONDS = 5


class _KernelCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            try:
                return super().load_overload(signature, context)
            except OSError:
                raise
            except Exception:  # unpickling a damaged file can raise anything; compiling again replaces it
                self.flush()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        from filelock import FileLock  # its import takes as long as loading every kernel

        if not self._impl.check_cachable(result):  # this finishes the compilation, which must not hold the lock
            return
        with suppress(OSError), FileLock(Path(self.cache_path, "lock"), timeout=LOCK_TIMEOUT_SECONDS):
            super().save_overload(signature, result)


def make_cache_factory(get_directory: Callable[[], Path]) -> Callable[[Callable[..., Any]], Any]:
    class Locator(UserProvidedCacheLocator):
        def get_cache_path(self) -> str:
            return str(get_directory())

        @classmethod
        def from_function(cls, function: Callable[..., Any], source_path: str) -> "Locator":
            return cls(function, source_path)

    class Implementation(CompileResultCacheImpl):
        _locator_classes = [Locator]

    class Cache(_KernelCache):
        _impl_class = Implementation

    return Cache
