"""h5py over a File, so that versions are checked and any store works.

h5py holds one process-wide lock while it reads a Python file object, and needs that lock to free any of its objects.
A remote read waits for the store's own thread, so a garbage collection on that thread could deadlock the process.
Therefore h5py objects live only inside `with_h5py`, no traceback keeps them, and collection pauses meanwhile.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import importlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from riffle import DataError, RecipeError, RiffleError
from riffle_server.formats.isolation import require_worker
from riffle_server.storage.files import File, FileInfo, Reader

T = TypeVar("T")

MAX_OPEN_FILES = 16
CHUNK_CACHE_BYTES = 4 << 20  # for each open file
PAGE_BYTES = 128 << 10
MAX_PAGES = 16  # for each open file

_lock = threading.Lock()  # costs nothing, since h5py runs one call at a time anyway
_pool: OrderedDict[FileInfo, tuple[Any, _Reader]] = OrderedDict()


@functools.cache
def load_h5py() -> Any:
    try:
        import h5py
    except ImportError:
        raise RecipeError('reading HDF5 files needs h5py. Install it: pip install "riffle-data[hdf5]"') from None
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # adds Blosc, LZ4, Zstandard and other filters
    return h5py


class _Reader(Reader):
    """Serves HDF5's many small, scattered reads from a few pages, and keeps the errors that HDF5 would disguise."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.failure: RiffleError | None = None
        self._pages: OrderedDict[int, pa.Buffer] = OrderedDict()

    def fetch_ends(self) -> None:
        """Most files describe themselves at their two ends."""
        self._page(0)
        self._page((self.file.size - 1) // PAGE_BYTES)

    def _read(self, start: int, stop: int) -> pa.Buffer:
        number, skip = divmod(start, PAGE_BYTES)
        try:
            is_large = stop - start > PAGE_BYTES
            return self.file.read(start, stop) if is_large else self._page(number)[skip : skip + stop - start]
        except RiffleError as error:
            self.failure = self.failure or error
            raise OSError("the storage failed") from None

    def _page(self, number: int) -> pa.Buffer:
        if number not in self._pages:
            self._pages[number] = self.file.read(number * PAGE_BYTES, min((number + 1) * PAGE_BYTES, self.file.size))
            if len(self._pages) > MAX_PAGES:
                self._pages.popitem(last=False)
        self._pages.move_to_end(number)
        return self._pages[number]


def with_h5py(file: File, use: Callable[[Any], T], *, keep_open: bool = False) -> T:
    """What `use` makes of the open h5py.File. The result must hold no h5py object."""
    require_worker()  # damage can make HDF5 crash or loop
    load_h5py()
    reader = _Reader(file)
    if not file.is_local and file.info not in _pool:
        reader.fetch_ends()  # before the lock, so that threads wait for the store side by side
    with _lock:
        pause = not file.is_local and gc.isenabled()
        if pause:
            gc.disable()
        try:
            outcome = _attempt(reader, use, keep_open)
        finally:
            if pause:
                gc.enable()
    if isinstance(outcome, RiffleError):
        raise outcome
    return outcome


def _attempt(reader: _Reader, use: Callable[[Any], T], keep_open: bool) -> T | RiffleError:
    """Returns errors instead of raising them, so that their tracebacks end here, with the h5py objects in them."""
    file = reader.file
    root, reader = _pool.pop(file.info, (None, reader))
    reader.file = file
    outcome: T | RiffleError
    try:
        if root is None:
            root = load_h5py().File(reader, "r", rdcc_nbytes=CHUNK_CACHE_BYTES)
        outcome = use(root)
    except RiffleError as error:
        outcome = type(error)(*error.args)
    except Exception as error:  # h5py reports damage as almost any built-in error
        outcome = DataError(f"{file.path} cannot be read as HDF5: {error}. Write or copy the file again.")
    if reader.failure:
        outcome = type(reader.failure)(*reader.failure.args)
        reader.failure = None
    if keep_open and not isinstance(outcome, RiffleError):
        _pool[file.info] = root, reader
        root = _pool.popitem(last=False)[1][0] if len(_pool) > MAX_OPEN_FILES else None
    if root is not None:
        root.close()
    return outcome


@atexit.register
def _close_pool() -> None:
    """HDF5 would otherwise close the files after the interpreter has gone, and crash in calling it."""
    if _lock.acquire(timeout=5):
        while _pool:
            _pool.popitem()[1][0].close()
        _lock.release()
