"""Settings for a process that does nothing but serve."""

import contextlib
import ctypes
import gc
import os
import resource
import sys

import pyarrow as pa

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each consumer has a connection
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    with contextlib.suppress(AttributeError):  # glibc only
        mallopt = ctypes.CDLL(None).mallopt
        # By default each frame would be mapped anew, and page faults would cost more than the copying.
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 4)
    if "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
        _use_thrifty_allocator()
    _spare_arrow_pandas()
    gc.freeze()


def _use_thrifty_allocator() -> None:
    """Arrow's default, mimalloc, is a little faster. But it takes up to half as much again, which breaks the budget."""
    try:
        # Page faults are dear, so free memory waits for the next blocks, if Arrow can release it near the budget.
        if int(pa.__version__.partition(".")[0]) >= 27:
            pa.jemalloc_set_decay_ms(10_000)
        pa.set_memory_pool(pa.jemalloc_memory_pool())
    except NotImplementedError:  # not every build of Arrow has it
        pa.set_memory_pool(pa.system_memory_pool())


def _spare_arrow_pandas() -> None:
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
