"""This process's memory."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands each large buffer back to the kernel, and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)


def free_memory() -> int:
    """In a container, the host's figure can be far above what the kernel will allow."""
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        files = (Path(f"/sys/fs/cgroup/memory.{name}") for name in ("max", "current"))
        limit, used = (int(file.read_text()) for file in files)
        free = min(free, limit - used)
    return free
