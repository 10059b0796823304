"""Reads the text of a prompts file, which may be a pipe or gzip data, within the size limits."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import UserError
from ..core.files import decode_utf8
from .limits import MAX_FILE_BYTES, MAX_STREAM_BYTES

_GZIP_SIGNATURE = b"\x1f\x8b"
_UNSUPPORTED_SIGNATURES = {
    b"PAR1\x15": "a Parquet file",
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
}


def read_source(path: Path) -> str:
    """The line ending of the first line becomes a newline everywhere; any other carriage return is kept."""
    content = _read_bytes(path)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if content.startswith(signature):
            raise UserError(f"{path} is {description}; export it as JSONL or CSV")
    text = decode_utf8(content, str(path), newline="")
    if (index := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, index) + 1
        raise UserError(f"{path}, line {line_number}: a NUL character, as in UTF-16; save the file as UTF-8")
    line_ending = re.search(r"\r{0,2}\n|\r", text) if "\r" in text else None
    return text.replace(line_ending[0], "\n") if line_ending else text


def iterate_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    line_number, position = 1, 0
    for match in re.finditer(r"\S.*", text):
        start = text.rfind("\n", 0, match.start()) + 1
        line_number, position = line_number + text.count("\n", position, start), match.end()
        yield line_number, text[start:position].removesuffix("\r")


def _read_bytes(path: Path) -> bytes:
    try:
        with (expanded_path := path.expanduser()).open("rb") as file:
            if not expanded_path.is_file():
                content = _read_stream(file, str(path))
            elif (size := expanded_path.stat().st_size) > MAX_FILE_BYTES:
                raise UserError(f"{path} has {size} bytes; the limit is {MAX_FILE_BYTES >> 20} MiB")
            else:
                content = file.read()
        if content.startswith(_GZIP_SIGNATURE):
            return _read_stream(gzip.GzipFile(fileobj=io.BytesIO(content)), f"{path}, when decompressed,")
        return content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: invalid gzip data ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _read_stream(stream: io.BufferedIOBase, name: str) -> bytes:
    if len(content := stream.read(MAX_STREAM_BYTES + 1)) > MAX_STREAM_BYTES:
        raise UserError(f"{name} exceeds the limit of {MAX_STREAM_BYTES >> 20} MiB; use an uncompressed regular file")
    return content
