"""Entries of the disk cache: integrity, the size limit, concurrency and failing disks."""

import errno
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from specpipe import UserError
from specpipe.core import disk_cache
from specpipe.core.disk_cache import Entry, get_or_compute_json, read_entry, write_entry
from specpipe_kernels import memory


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path))
    monkeypatch.delenv("SPECPIPE_CACHE_LIMIT_GB", raising=False)
    return tmp_path / "models"


def make_entry(seed, *sizes):
    return Entry({"seed": seed}, [memoryview(random.Random(seed).randbytes(size)) for size in sizes])


def list_entries(directory):
    return sorted(path.stem for path in directory.iterdir() if path.name != "lock")


@pytest.mark.parametrize("can_collapse", [True, False])
def test_buffers_are_restored_whether_mapped_or_copied(monkeypatch, can_collapse):
    if not can_collapse:
        monkeypatch.setattr(memory, "MADV_COLLAPSE", 9999)  # EINVAL, as from a kernel that lacks it
    write_entry("a.entry", expected := make_entry(0, 1, 5_000_001, 129))
    mapped_bytes = disk_cache.count_mapped_bytes()
    entry = read_entry("a.entry")
    assert entry == expected
    assert all(isinstance(buffer.obj, mmap.mmap) for buffer in entry.buffers)
    if not can_collapse and memory._has_huge_pages():
        assert disk_cache.count_mapped_bytes() <= mapped_bytes


def test_every_truncation_and_every_changed_byte_is_a_miss(directory):
    write_entry("a.entry", make_entry(0, 40))
    content = (path := directory / "a.entry").read_bytes()
    for index in range(len(content)):
        for corrupted in content[:index], content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]:
            path.write_bytes(corrupted)
            assert read_entry("a.entry") is None
    path.write_bytes(content)
    assert read_entry("a.entry")


def test_an_entry_under_another_name_is_a_miss(directory):
    write_entry("a.entry", make_entry(0, 40))
    shutil.copy(directory / "a.entry", directory / "b.entry")
    assert read_entry("b.entry") is None


def test_the_least_recently_used_entry_is_evicted_and_stays_readable_while_mapped(directory, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE_LIMIT_GB", "0.0035")
    for seed, name in enumerate("abc"):
        write_entry(f"{name}.entry", make_entry(seed, 10**6))
    evicted = read_entry("b.entry")
    for seconds, name in enumerate("abc"):
        os.utime(directory / f"{name}.entry", (seconds, seconds))
    read_entry("a.entry")
    write_entry("d.entry", make_entry(3, 10**6))
    assert list_entries(directory) == ["a", "c", "d"]
    assert evicted == make_entry(1, 10**6)
    write_entry("oversized.entry", make_entry(4, 4 * 10**6))
    assert list_entries(directory) == ["a", "c", "d"]
    monkeypatch.setenv("SPECPIPE_CACHE_LIMIT_GB", "0.0025")
    read_entry("a.entry")
    assert list_entries(directory) == ["a", "d"]


def test_the_entry_key_covers_the_sources_that_produce_entries():
    package = Path(disk_cache.__file__).parents[1]
    names = "core/rope.py", "model/tokenizer.py", "model/loader/config.py", "model/layers/mlp.py", "head/base.py"
    assert set(disk_cache.hash_files(package / name for name in names)) <= set(disk_cache.hash_producer_sources())


def test_a_limit_of_zero_disables_the_cache(directory, monkeypatch):
    write_entry("a.entry", make_entry(0, 40))
    monkeypatch.setenv("SPECPIPE_CACHE_LIMIT_GB", "0")
    write_entry("b.entry", make_entry(0, 40))
    assert (read_entry("a.entry"), list_entries(directory)) == (None, ["a"])


@pytest.mark.parametrize("value", ["-1", "5GB", "nan", "inf"])
def test_an_invalid_limit_names_the_variable(monkeypatch, value):
    monkeypatch.setenv("SPECPIPE_CACHE_LIMIT_GB", value)
    with pytest.raises(UserError, match=f"SPECPIPE_CACHE_LIMIT_GB={value} should be a number"):
        read_entry("a.entry")


def test_only_the_owner_can_read_entries(directory):
    write_entry("a.entry", make_entry(0, 40))
    assert directory.stat().st_mode & 0o077 == 0


def test_concurrent_readers_see_a_whole_entry_or_none(directory, monkeypatch, caplog):
    monkeypatch.setenv("SPECPIPE_CACHE_LIMIT_GB", "0.0025")
    entries = [make_entry(seed, 10**6) for seed in range(4)]

    def count_hits(worker):
        hit_count = 0
        for seed in random.Random(worker).choices(range(4), k=100):
            if (entry := read_entry(f"{seed}.entry")) is None:
                write_entry(f"{seed}.entry", entries[seed])
            else:
                assert bytes(entry.buffers[0]) == bytes(entries[seed].buffers[0])
                hit_count += 1
        return hit_count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_hits, range(4))) > 0
    assert len(list_entries(directory)) <= 2
    assert "checksum" not in caplog.text


def test_a_writer_does_not_wait_for_another(directory):
    directory.mkdir()
    with FileLock(directory / "lock"):
        write_entry("a.entry", make_entry(0, 40))
    assert list_entries(directory) == []


KILLED_WRITER = """
import os, signal
from specpipe.core import disk_cache
def write_and_kill_process(parts):
    yield bytes(100_000)
    os.kill(os.getpid(), signal.SIGKILL)
disk_cache._split_into_huge_pages = write_and_kill_process
disk_cache.write_entry("a.entry", disk_cache.Entry(1, []))
"""


@pytest.mark.slow
def test_the_next_writer_cleans_up_after_a_killed_one(directory):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert (read_entry("a.entry"), list_entries(directory)) == (None, ["partial"])
    write_entry("b.entry", make_entry(0, 40))
    assert list_entries(directory) == ["b"]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_no_file(directory, monkeypatch, failure):
    def write_and_fail(_parts):
        yield bytes(100_000)
        raise failure

    monkeypatch.setattr(disk_cache, "_split_into_huge_pages", write_and_fail)
    if isinstance(failure, OSError):
        assert get_or_compute_json(lambda: "a.entry", lambda: (1, 2)) == [1, 2]
    else:
        with pytest.raises(KeyboardInterrupt):
            write_entry("a.entry", make_entry(0, 40))
    assert list_entries(directory) == []


def test_a_write_does_not_fill_the_disk(directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9 + 500_000))
    write_entry("small.entry", make_entry(0, 10**5))
    write_entry("large.entry", make_entry(0, 10**6))
    assert list_entries(directory) == ["small"]


def test_a_cache_directory_that_cannot_be_created_is_a_miss(directory):
    directory.write_text("not a directory")
    assert [get_or_compute_json(lambda: "a.entry", lambda value=value: value) for value in (1, 2)] == [1, 2]


def test_a_result_whose_inputs_changed_during_computation_is_not_stored(directory):
    names = iter(["a.entry", "b.entry"])
    assert get_or_compute_json(lambda: next(names), lambda: 1) == 1
    assert not directory.exists()


def test_large_file_is_hashed_again_only_after_change(tmp_path, monkeypatch):
    path, hash_files, hashed_paths = tmp_path / "weights", disk_cache.hash_files, []
    monkeypatch.setattr(disk_cache, "hash_files", lambda paths: hashed_paths.extend(paths) or hash_files(paths))
    monkeypatch.setattr(disk_cache, "MIN_CACHED_DIGEST_BYTES", 1)
    path.write_bytes(b"old")
    original, expected_digest = path.stat(), xxh3_128_hexdigest(b"old")
    for resolution_seconds, expected_count in (1e6, 2), (-1, 3):  # a recent file's digest is not cached
        monkeypatch.setattr(disk_cache, "TIMESTAMP_RESOLUTION_SECONDS", resolution_seconds)
        assert [disk_cache.hash_file_cached(path) for _ in range(2)] == [expected_digest] * 2
        assert hashed_paths.count(path) == expected_count
    while path.stat().st_ctime_ns == original.st_ctime_ns:
        path.write_bytes(b"new")
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert disk_cache.hash_file_cached(path) == xxh3_128_hexdigest(b"new")
