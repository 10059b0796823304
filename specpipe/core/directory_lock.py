"""An exclusive lock on a directory. The operating system releases it when its process is killed."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import UserError
from .files import convert_write_errors, remove_temporary_files

log = logging.getLogger(__name__)


@contextmanager
def lock_directory(path: Path, key: str = "output_dir", wait: bool = False) -> Iterator[None]:
    """Create and lock `path`, the value of the config key `key`. On exit, remove the new directories if they are empty.

    If another run holds the lock, raise a UserError, or block if `wait` is set.
    """
    new_directories = list(takewhile(lambda directory: not directory.exists(), (path, *path.parents)))
    lock_path = path.absolute() / f".{key}.lock"
    lock = FileLock(lock_path)
    with ExitStack() as stack:
        stack.callback(_remove_empty_directories, [directory.absolute() for directory in new_directories])
        with convert_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if not wait:
                    raise UserError(
                        f"{key}={path} is in use by another run; wait until it ends, or choose a new directory"
                    ) from None
                log.info("waiting for another run that writes to %s=%s", key, path)
                lock.acquire()
        stack.callback(lock.release)
        stack.callback(lock_path.unlink, missing_ok=True)  # before the release: filelock rejects an unlinked file
        remove_temporary_files(path)
        yield


def _remove_empty_directories(paths: list[Path]) -> None:
    with suppress(OSError):
        for path in paths:
            path.rmdir()
