"""Checksummed entries in the cache directory, with one size limit and LRU eviction.

An entry is one immutable file: aligned buffers, a JSON manifest, the manifest's length, and a checksum of the entry's
name and all those bytes. It appears by an atomic rename and is removed by unlinking, so readers take no lock. An entry
that is missing or invalid is a cache miss, and one that cannot be written is skipped.
"""

import hashlib
import json
import logging
import mmap
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from specpipe_kernels.memory import HUGE_PAGE_BYTES, Arena, get_cache_directory, map_on_huge_pages

from .errors import UserError

log = logging.getLogger(__name__)

LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "SPECPIPE_CACHE_LIMIT_GB", 20
RESERVED_DISK_BYTES = 10**9  # a write leaves this much free, so that results can still be stored
LENGTH_BYTES, CHECKSUM_BYTES = 8, 16
ENTRY_SUFFIX, PARTIAL_NAME = ".entry", "partial"
MIN_CACHED_DIGEST_BYTES = 16 * 2**20  # a smaller file is hashed in a few milliseconds
TIMESTAMP_RESOLUTION_SECONDS = 2  # the coarsest among common file systems
PRODUCER_PATTERNS = "core/disk_cache.py", "core/model_spec.py", "core/rope.py", "model/**/*.py", "head/**/*.py"

_file_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Entry(NamedTuple):
    content: Any  # JSON
    buffers: list[memoryview]


def get_size_limit() -> int:
    """Return the limit in bytes. 0 disables reading and writing."""
    value = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError, OverflowError):
        if float(value) >= 0:
            return int(float(value) * 1e9)
    raise UserError(f"{LIMIT_VARIABLE}={value} should be a number of gigabytes, 0 or more")


def get_entry_directory() -> Path:
    return get_cache_directory() / "models"


def hash_files(paths: Iterable[Path]) -> list[str]:
    """Hash by content, since a file can be rewritten with its size and timestamps unchanged."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxh3_128).hexdigest())
    return digests


def hash_file_cached(path: Path) -> str:
    """Hash a large file once for each inode, size, mtime and ctime. Unlike mtime, ctime cannot be set by a program."""
    status = path.stat()
    may_change_within_tick = time.time() - status.st_ctime < TIMESTAMP_RESOLUTION_SECONDS
    if status.st_size < MIN_CACHED_DIGEST_BYTES or may_change_within_tick:
        return hash_files([path])[0]

    def get_name() -> str:
        stat = path.stat()
        identity = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return make_entry_name("digest", identity)

    return str(get_or_compute_json(get_name, lambda: hash_files([path])[0]))


@cache
def get_library_version(name: str) -> str | None:
    """Return the version without importing the library, or None if it is not installed."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


@cache
def hash_producer_sources() -> list[str]:
    """Hash the modules that compute or serialize entries."""
    package = Path(__file__).parents[1]
    return hash_files(sorted(path for pattern in PRODUCER_PATTERNS for path in package.glob(pattern)))


def make_entry_name(kind: str, inputs: Any, libraries: Sequence[str] = ()) -> str:
    """`inputs` is JSON. With the versions of `libraries` and `PRODUCER_PATTERNS`, it must determine the entry."""
    key = json.dumps([inputs, [*map(get_library_version, libraries)], hash_producer_sources()])
    return f"{kind}-{xxh3_128(key.encode()).hexdigest()}{ENTRY_SUFFIX}"


def get_or_compute_json(get_name: Callable[[], str], compute: Callable[[], Any]) -> Any:
    """A miss returns the same value as a later hit. Nothing is stored if the inputs change while `compute` runs."""
    if entry := read_entry(name := get_name()):
        return entry.content
    content = json.loads(json.dumps(compute()))
    if get_name() == name:
        write_entry(name, Entry(content, []))
    return content


def count_mapped_bytes() -> int:
    """Count the entries in use. The operating system counts their page cache as available memory."""
    return sum(map(len, _file_mappings))


def read_entry(name: str) -> Entry | None:
    if not (limit := get_size_limit()):
        return None
    path = get_entry_directory() / name
    with suppress(OSError):
        _evict_entries(path.parent, limit)  # the limit may have been lowered since the last write
    try:
        mapping, is_file_backed = map_on_huge_pages(path)
    except (OSError, ValueError):  # mmap raises ValueError for an empty file
        return None
    body, checksum = memoryview(mapping)[:-CHECKSUM_BYTES], xxh3_128(name.encode())
    checksum.update(body)
    if checksum.digest() != mapping[-CHECKSUM_BYTES:]:
        log.warning("ignoring the cache entry %s: its checksum does not match", path)
        return None
    if is_file_backed:
        _file_mappings.add(mapping)
    with suppress(OSError):
        os.utime(path)  # the modification time is the LRU order
    manifest_size = int.from_bytes(body[-LENGTH_BYTES:])
    manifest = json.loads(bytes(body[-LENGTH_BYTES - manifest_size : -LENGTH_BYTES]))
    return Entry(manifest["content"], [body[offset : offset + size] for offset, size in manifest["spans"]])


def write_entry(name: str, entry: Entry) -> None:
    """Skipped while another process is writing an entry: a start never waits for the cache."""
    from filelock import FileLock, Timeout  # its import takes as long as a cache hit

    parts, limit, directory = _serialize_entry(name, entry), get_size_limit(), get_entry_directory()
    size = sum(map(len, parts))
    if size > limit:
        if limit:
            log.info("not caching %s: its %.2f GB exceed %s=%g", name, size / 1e9, LIMIT_VARIABLE, limit / 1e9)
        return
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the checkpoint may be private
        with FileLock(directory / "lock", blocking=False):
            partial_path = directory / PARTIAL_NAME
            partial_path.unlink(missing_ok=True)  # left by a killed writer
            (directory / name).unlink(missing_ok=True)
            _evict_entries(directory, limit - size)
            if shutil.disk_usage(directory).free < size + RESERVED_DISK_BYTES:
                raise OSError(f"less than {RESERVED_DISK_BYTES / 1e9:g} GB of disk space would be left")
            try:
                with partial_path.open("wb") as file:
                    file.writelines(_split_into_huge_pages(parts))
                partial_path.replace(directory / name)
            finally:
                partial_path.unlink(missing_ok=True)
    except Timeout:
        pass
    except OSError as error:
        _warn_once(f"cannot write to the cache in {directory}, so the next start is slower: {error.strerror or error}")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _serialize_entry(name: str, entry: Entry) -> list[bytes | memoryview]:
    parts: list[bytes | memoryview] = []
    spans, offset = [], 0
    for buffer in entry.buffers:
        padding = bytes(-len(buffer) % Arena.ALIGN)
        parts += buffer, padding
        spans.append((offset, len(buffer)))
        offset += len(buffer) + len(padding)
    manifest = json.dumps({"content": entry.content, "spans": spans}).encode()
    parts += manifest, len(manifest).to_bytes(LENGTH_BYTES)
    checksum = xxh3_128(name.encode())
    for part in parts:
        checksum.update(part)
    return [*parts, checksum.digest()]


def _split_into_huge_pages(parts: Iterable[bytes | memoryview]) -> Iterator[bytearray]:
    """Only an aligned write of a whole huge page gets one in the page cache."""
    page = bytearray()
    for part in (memoryview(part) for part in parts):
        while part:
            remaining_bytes = HUGE_PAGE_BYTES - len(page)
            page += part[:remaining_bytes]
            part = part[remaining_bytes:]
            if len(page) == HUGE_PAGE_BYTES:
                yield page
                page = bytearray()
    yield page


def _evict_entries(directory: Path, max_bytes: int) -> None:
    """A process that has mapped an evicted entry keeps its pages."""
    statuses = {path: path.stat() for path in directory.glob(f"*{ENTRY_SUFFIX}")}
    newest_first = sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True)
    for path, total in zip(newest_first, accumulate(statuses[path].st_size for path in newest_first), strict=True):
        if total > max_bytes:
            path.unlink(missing_ok=True)
