"""The cores and the memory that this process may use, which in a container are less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def count_cores(root: Path = Path("/")) -> int:
    """The cores that the process is bound to, or its CPU quota, rounded up, if that is less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if quota:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup, in version 1 or 2, and of those above it, whose limits bind it too.

    A container sees its own group at the top, so some of the folders may not exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Nothing if the files are absent or set no limit, which they spell as max or -1."""
    words = [word for file in files for word in _text(file).split()]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


CORES = count_cores()
