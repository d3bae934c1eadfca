"""All that touches addresses and allocators, or goes around a library's interface. Each trick says what it wins."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from riffle_server.order.keys import Ints

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_RELEASE_SECONDS = 60
_BASE = 8  # Arrow refuses a buffer at address 0
_MEMORY = pa.foreign_buffer(_BASE, 1 << 60)
_BYTES = pa.large_binary()
_NEW_BYTES = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def address_of(memory: pa.Buffer | np.ndarray | None) -> int:
    """Where its first byte lies, for `copy_ranges` and `view`. A buffer that is absent lies at 0."""
    return 0 if memory is None else memory.address if isinstance(memory, pa.Buffer) else memory.ctypes.data


def copy_ranges(addresses: Ints, lengths: Ints | int) -> pa.Buffer:
    """The bytes of each range, one after another, copied in one call that releases Python's lock.

    The whole address space is presented to Arrow as one binary array whose values are the ranges, and `take` does the
    work. Nothing checks the addresses: callers derive them from validated arrays, and keep those alive meanwhile.

    Arrow's own means need a call for each block or row. Gathering 8,192 rows from 256 blocks takes 2.3 times the CPU
    with the best of them for rows of text, and 1.8 times for tokens.
    """
    count = len(addresses)
    total = count * lengths if isinstance(lengths, int) else int(lengths.sum())
    if not total:
        return pa.allocate_buffer(0)
    # The odd values are the ranges. The even ones, the gaps between them, are never touched.
    offsets = np.empty(2 * count + 2, np.int64)
    starts = np.subtract(addresses, _BASE, out=offsets[1:-1:2])
    np.add(starts, lengths, out=offsets[2:-1:2])
    # `take` reserves room by the mean length of all values, which it works out from the first and last offsets.
    # With any more room than it needs, it would copy the result again to shrink it.
    offsets[0], offsets[-1] = 0, -(-total * (2 * count + 1) // count) + 1
    values = pa.Array.from_buffers(_BYTES, 2 * count + 1, [None, pa.py_buffer(offsets), _MEMORY], null_count=0)
    odd = pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(np.arange(1, 2 * count, 2, dtype=np.int64))])
    return values.take(odd).buffers()[2]


def view(address: int, length: int, owner: object) -> pa.Buffer:
    """One range without a copy. It keeps `owner` alive."""
    return pa.foreign_buffer(address, length, owner)


def unwritten_bytes(size: int) -> bytes:
    """To be overwritten whole. `bytes(size)` would zero them first, which takes 6% of a server that sends arrays."""
    made: bytes = _NEW_BYTES(None, size)
    return made


def tune_allocators() -> None:
    with contextlib.suppress(AttributeError):  # glibc only
        mallopt = ctypes.CDLL(None).mallopt
        # By default each frame would be mapped anew, and page faults would cost more than the copying.
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 4)
    threading.Thread(target=_keep_releasing, name="release", daemon=True).start()
    if "ARROW_DEFAULT_MEMORY_POOL" in os.environ:
        return
    # Arrow's default, mimalloc, is a little faster. But it takes up to half as much again, which breaks the budget.
    try:
        pa.set_memory_pool(pa.jemalloc_memory_pool())  # cli/__init__.py has its settings
    except NotImplementedError:  # not every build of Arrow has it
        pa.set_memory_pool(pa.system_memory_pool())


def release_free_memory() -> None:
    pa.default_memory_pool().release_unused()


def _keep_releasing() -> None:
    """jemalloc is set never to do so itself, and a process would stay at its largest after its work had ended."""
    while True:
        time.sleep(_RELEASE_SECONDS)
        release_free_memory()


def private_memory(process: int) -> int | None:
    """The bytes that a process has in memory and shares with no other, where the system tells."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{process}/statm").read_bytes().split()
    except OSError:
        return None
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def keep_arrow_from_importing_pandas() -> None:
    """Arrow looks for pandas once, when it first meets a Python object. Finding it makes a start a third dearer."""

    class Hider:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Hider())
    try:
        pa.array([0])
    finally:
        del sys.meta_path[0]
