"""Terminal output of the CLI: logging, one-line errors, and escaping of control characters."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import UserError

log = logging.getLogger(__name__)

EXIT_USER_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 130, 141
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Replace control characters other than tab and newline with hexadecimal escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    for name in ("specpipe", "specpipe_kernels"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    logging.getLogger("hydra").handlers = [logging.NullHandler()]


def _discard_stdout() -> None:
    """After a failed write, the flush at exit would fail again and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def exit_on_errors() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except KeyboardInterrupt:
        log.error("interrupted")
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        _discard_stdout()
        sys.exit(EXIT_BROKEN_PIPE)
    except (UserError, OSError) as error:
        message = str(error)
        try:
            sys.stdout.flush()  # fails again if a write to stdout caused `error`, which then names no file
        except OSError as stdout_error:
            _discard_stdout()
            if not (isinstance(error, UserError) or error.filename):
                message = f"cannot write standard output: {stdout_error.strerror}"
        log.error("error: %s", message)
        sys.exit(EXIT_USER_ERROR)
