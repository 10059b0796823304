"""Errors caused by user input, reported in one line and without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class UserError(ValueError):
    """Invalid input. The message names the key, file or line."""


class MissingDrafterError(UserError):
    """No head or draft model is known for the target. A sweep skips such a job."""


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of a UserError with `location`, and keep its class."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{location}: {error}") from None


@contextmanager
def convert_validation_errors(group: str = "") -> Iterator[None]:
    """Convert a pydantic ValidationError for the keys under `group` to a UserError."""
    try:
        yield
    except ValidationError as error:
        # A union reports one error per member; the deepest one, of a member whose type fits, is the most specific.
        detail = max(error.errors(), key=lambda detail: (len(detail["loc"]), not detail["type"].endswith("_type")))
        names = [part for part in detail["loc"] if isinstance(part, str) and not _is_type_name(part)]
        key = ".".join(filter(None, [group, *names]))
        if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise UserError(f"unknown key {key}") from None
        message = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
        is_about_group = detail["type"] == "value_error" and isinstance(detail["input"], dict)
        if not names or is_about_group or detail["type"].startswith("missing"):
            raise UserError(f"{key}: {message}" if key else message) from None
        raise UserError(f"{key}: {message}, got {detail['input']!r:.80}") from None


def _is_type_name(part: str) -> bool:
    return "[" in part or part.startswith("constrained-") or part in ("str", "int", "float", "bool")
