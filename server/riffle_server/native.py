"""All that touches addresses and allocators, or goes around a library's interface. Each trick says what it wins."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import pyarrow as pa

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_allocators() -> None:
    with contextlib.suppress(AttributeError):  # glibc only
        mallopt = ctypes.CDLL(None).mallopt
        # By default each frame would be mapped anew, and page faults would cost more than the copying.
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 4)
    if "ARROW_DEFAULT_MEMORY_POOL" in os.environ:
        return
    # Arrow's default, mimalloc, is a little faster. But it takes up to half as much again, which breaks the budget.
    try:
        # Page faults are dear, so free memory waits for the next blocks, if Arrow can release it near the budget.
        if int(pa.__version__.partition(".")[0]) >= 27:
            pa.jemalloc_set_decay_ms(10_000)
        pa.set_memory_pool(pa.jemalloc_memory_pool())
    except NotImplementedError:  # not every build of Arrow has it
        pa.set_memory_pool(pa.system_memory_pool())


def release_free_memory() -> None:
    pa.default_memory_pool().release_unused()


def private_memory(process: int) -> int | None:
    """The bytes that a process has in memory and shares with no other, where the system tells."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{process}/statm").read_bytes().split()
    except OSError:
        return None
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def keep_arrow_from_importing_pandas() -> None:
    """Arrow looks for pandas once, when it first meets a Python object. Finding it would double the time to start."""

    class Hider:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Hider())
    try:
        pa.array([0])
    finally:
        del sys.meta_path[0]
