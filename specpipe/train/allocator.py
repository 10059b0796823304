"""Keeps freed memory in glibc's heap.

Training repeatedly frees and allocates the same large blocks. A block that is returned to the kernel page-faults again
on reuse, which in a virtual machine can take longer than the arithmetic on it.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Raise glibc's trim and mmap thresholds for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(M_TRIM_THRESHOLD, 1 << 30)
        library.mallopt(M_MMAP_THRESHOLD, 1 << 25)  # the maximum that glibc accepts
