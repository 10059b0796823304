"""Reads text files with errors that name the line, and writes files atomically."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from boltons.fileutils import AtomicSaver
from safetensors import SafetensorError, safe_open

from .errors import UserError

TEMPORARY_FILE_PATTERN = ".*." + "[0-9a-f]" * 32


class WriteError(UserError, OSError):
    """A failed write, such as on a full disk. The message names the destination."""


def read_text(path: Path) -> str:
    try:
        return decode_utf8(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_limited_text(path: Path | str, max_bytes: int) -> str:
    if "\0" in str(path):
        raise UserError(f"the path {path!r:.300} contains a NUL character")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_limited_stream(file, str(path), max_bytes)
    except (OSError, UnicodeEncodeError) as error:
        raise UserError(f"cannot read {path!s:.300}: {getattr(error, 'strerror', error)}") from None


def read_limited_stream(stream: BinaryIO, name: str, max_bytes: int) -> str:
    if len(content := stream.read(max_bytes + 1)) > max_bytes:
        raise UserError(f"{name} exceeds the limit of {max_bytes >> 20} MiB")
    return decode_utf8(content, name)


def decode_utf8(content: bytes, name: str, newline: str | None = None) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline=newline).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: not UTF-8; save it in that encoding") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should contain a JSON object")
    return content


def read_metadata[Parsed](path: Path, key: str, parse: Callable[[Any], Parsed], error_message: str) -> Parsed:
    """Parse the JSON under `key` in a safetensors header. On failure, raise a UserError with `error_message`."""
    try:
        with safe_open(path, "pt") as file:
            return parse(json.loads(file.metadata()[key]))
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        raise UserError(f"{path} {error_message}") from None


@contextmanager
def convert_write_errors(destination: Path | str) -> Iterator[None]:
    """The errors of `write`, `fsync` and safetensors name no file, and those of `open` may name a temporary one."""
    try:
        yield
    except (WriteError, BrokenPipeError):
        raise
    except (OSError, SafetensorError) as error:
        raise WriteError(f"cannot write {destination}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path` on success, and is removed on an exception."""
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with AtomicSaver(path, part_file=temporary_path.name):
                yield temporary_path
    finally:
        with suppress(OSError):
            temporary_path.unlink()  # AtomicSaver leaves it if fsync fails


def remove_temporary_files(directory: Path) -> None:
    """Remove what `replace_atomically` left in a process that was killed. The caller holds the directory's lock."""
    for path in directory.glob(TEMPORARY_FILE_PATTERN):
        with suppress(OSError):
            path.unlink()


def append_text(path: Path, text: str) -> None:
    """Append all of `text` or none of it. The caller is the file's only writer."""
    with convert_write_errors(path):
        original_size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        except BaseException:
            with suppress(OSError):
                os.truncate(path, original_size)
            raise


def replace_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    replace_text(path, json.dumps(content, indent=2) + "\n")
