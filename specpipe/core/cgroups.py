"""A container's limits on memory and CPU time, from cgroups v1 or v2. The limit of every ancestor applies too."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP_PATH, MOUNT_PATH = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MEMORY_FILES = (  # the limit, the usage, and the prefix of the hierarchy's entries in memory.stat
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _read_words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def _iterate_directories(controller: str) -> Iterator[Path]:
    """Some may not exist: a container's own group can be mounted as the root."""
    for line in MEMBERSHIP_PATH.read_text().splitlines() if MEMBERSHIP_PATH.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            yield from (MOUNT_PATH / (controllers and controller) / path for path in (group, *group.parents))


def get_memory_headroom() -> float:
    """Return the bytes that the process can still allocate, or infinity. The page cache is reclaimable."""
    headroom = math.inf
    for directory in _iterate_directories("memory"):
        for limit_name, usage_name, prefix in MEMORY_FILES:
            if (limit := _read_words(directory / limit_name)) and limit != ["max"]:
                words = _read_words(directory / "memory.stat")
                stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached_bytes = sum(stats.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
                used_bytes = sum(map(int, _read_words(directory / usage_name))) - cached_bytes
                headroom = min(headroom, max(int(limit[0]) - used_bytes, 0))
    return headroom


def get_cpu_quota() -> float:
    """Return the quota in whole cores, or infinity. More threads than that are throttled."""
    core_count = math.inf
    for directory in _iterate_directories("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = [word for name in names for word in _read_words(directory / name)]
        if words and words[0].isdigit():
            core_count = min(core_count, math.ceil(int(words[0]) / int(words[1])))
    return core_count
