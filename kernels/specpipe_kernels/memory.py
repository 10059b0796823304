"""Lazily committed host memory, file mappings, and the cache directory."""

import math
import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
MADV_COLLAPSE = 25  # Linux 6.1; the mmap module has no name for it


def get_cache_directory() -> Path:
    """Return the directory of compiled kernels, packed weights and cost curves. It can be deleted at any time."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SPECPIPE_CACHE") or base / "specpipe")


def allocate_lazy_zeros(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, random_access: bool = False
) -> Tensor:
    """With `random_access`, use huge pages: such a tensor would soon touch every small page, one fault each."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(
        _map_anonymous(math.prod(shape) * dtype.itemsize, huge_pages=random_access), dtype=dtype
    ).view(shape)


def _map_anonymous(size: int, huge_pages: bool) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and _has_huge_pages():
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _has_huge_pages() -> bool:
    return Path("/sys/kernel/mm/transparent_hugepage").exists()


def map_on_huge_pages(path: Path) -> tuple[mmap.mmap, bool]:
    """Return a copy-on-write mapping of `path`, and whether the page cache backs it.

    The kernels are slower on small pages. If the page cache cannot provide huge pages, the file is read into
    anonymous memory, which can.
    """
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        try:
            if len(mapping) >= HUGE_PAGE_BYTES and _has_huge_pages():
                mapping.madvise(mmap.MADV_HUGEPAGE)
                mapping[::HUGE_PAGE_BYTES]  # these faults read huge pages from the disk, so nothing is left to collapse
                mapping.madvise(MADV_COLLAPSE)  # succeeds only if every whole huge page of the range is then one
            return mapping, True
        except OSError:
            file.readinto(copy := _map_anonymous(len(mapping), huge_pages=True))
            return copy, False


class Arena:
    """A bump allocator of zeroed tensors on huge pages, so that a forward pass reads memory sequentially."""

    BLOCK_BYTES = 1 << 28
    ALIGN = 128

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = torch.frombuffer(
                _map_anonymous(max(size, self.BLOCK_BYTES), huge_pages=True), dtype=torch.uint8
            )
        allocation, self._free = self._free[:size], self._free[size + -size % self.ALIGN :]
        return allocation.view(dtype).view(shape)
