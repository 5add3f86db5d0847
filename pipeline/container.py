"""Reads the limits of this process's container, which can be far below the host's size."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
V1_MEMORY_FILES = ["limit_in_bytes", "usage_in_bytes"]


def cores() -> int:
    """The cores that this process may use, within its container's quota if it has one."""
    return max(math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())), 1)


def cpu_quota() -> float:
    """How many cores' worth of time the process may use, which is infinite with no quota."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(w) for n in names for w in (folder / n).read_text().split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def memory_limit() -> int:
    """The bytes that the process may use: the host's, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def free_memory() -> int:
    """The bytes that are still available, on the host and within the container's limit.

    A cgroup counts the cached pages of files as used, though the kernel drops them when it must.
    """
    import psutil

    free = [psutil.virtual_memory().available]
    for folder in _folders("memory"):
        for names, prefix in ((["max", "current"], ""), (V1_MEMORY_FILES, "total_")):
            with suppress(OSError, ValueError, KeyError):
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                kinds = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(kinds[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
                free.append(limit - used + cached)
    return min(free)


def _folders(controller: str) -> Iterator[Path]:
    """The process's cgroup and those above it, in version 2 or 1. The limits of each apply."""
    lines: list[str] = []
    with suppress(OSError):
        lines = OWN_CGROUPS.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own, root = Path(path.lstrip("/")), CGROUPS / controller if controllers else CGROUPS
            yield from (root / folder for folder in (own, *own.parents))
