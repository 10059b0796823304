"""A container's limits apply, in both versions of cgroups."""

import math

import pytest

from specpipe import UserError
from specpipe.core import cgroups
from support import make_job


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_PATH", tmp_path)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


VERSION_2 = {
    "membership": "0::/pod/container",
    "pod/container/memory.max": "max",
    "pod/container/cpu.max": "max 100000",
    "pod/memory.max": 1000,
    "pod/memory.current": 900,
    "pod/memory.stat": "anon 300\nactive_file 200\ninactive_file 400",
    "pod/cpu.max": "150000 100000",
}
VERSION_1 = {  # the container's group is mounted as the root
    "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 900,
    "memory/memory.stat": "active_file 1\ntotal_active_file 200\ntotal_inactive_file 400",
    "cpu/cpu.cfs_quota_us": 150000,
    "cpu/cpu.cfs_period_us": 100000,
}
UNLIMITED = {"membership": "2:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [(VERSION_2, (700, 2)), (VERSION_1, (700, 2)), (UNLIMITED, (math.inf,) * 2), ({}, (math.inf,) * 2)],
)
def test_limits_are_read(write_cgroups, files, expected):
    write_cgroups(files)
    assert (cgroups.get_memory_headroom(), cgroups.get_cpu_quota()) == expected


def test_a_model_above_the_memory_limit_is_refused_with_sizes(write_cgroups, monkeypatch):
    monkeypatch.setattr("specpipe.core.runtime.count_mapped_bytes", lambda: 0)
    write_cgroups({"membership": "0::/", "memory.max": 10**9, "memory.current": 0})
    with pytest.raises(UserError, match=r"needs 2\.\d+ GB for its weights; 1\.00 GB are free"):
        _ = make_job("random:llama-3.2-1b").plan
