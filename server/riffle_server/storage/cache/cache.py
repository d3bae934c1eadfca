"""The cache folder: what can be made again, within a limit. Losing any of it, at any time, costs only speed."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from riffle import DataError, RiffleError, Unavailable
from riffle_server.storage.state.folder import ABANDONED_SECONDS, TEMPORARY, Folder
from riffle_server.storage.state.framing import frame, unframe
from riffle_server.storage.state.store import Store

T = TypeVar("T")
log = logging.getLogger(__name__)

_ENTRY = re.compile(r"[\w-]+/[0-9a-f]{1,2}/[0-9a-f]+", re.A)
_SURVEY_SECONDS = 300  # other processes add and remove entries too
_SHARED_REST_SECONDS = 60  # without it, every entry would wait out the same failure of the store


class CacheFull(Unavailable):
    """A spill would pass the limit, or the disk cannot take it."""


class Cache:
    """Threads may share it. So may processes, each of which learns of the others' entries from time to time."""

    def __init__(self, folder: Path, limit: int, shared: Store | None = None) -> None:
        self.folder = folder
        self.limit = limit
        self.is_shared = shared is not None
        self._shared = shared
        self._shared_rests_until = 0.0
        self._root = folder.absolute() / "entries"  # nothing outside it is ever removed
        self._files = Folder(self._root)
        self._lock = threading.Lock()
        self._sizes: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._entry_bytes = 0
        self._spill_bytes = 0
        self._released: deque[int] = deque()  # the collector may end a spill in a thread that holds the lock
        self._warned: set[str] = set()
        self._surveyed = threading.Event()
        self._start_survey()

    @property
    def spilled(self) -> int:
        with self._lock:
            return self._settle_spills()

    @property
    def used(self) -> int:
        """Bytes of entries and spills. Never waits, so just after the start it may lack the entries of earlier runs."""
        return self._entry_bytes + self.spilled

    def room(self) -> int:
        """How many more bytes can be spilled before entries must make way."""
        self._surveyed.wait()
        return max(0, min(self.limit - self.used, self._free()))

    def has(self, kind: str, key: str) -> bool:
        """Does not read the entry, so `get` may still find it damaged."""
        with contextlib.suppress(OSError):
            if (self._root / _name(kind, key)).is_file():
                return True
        return bool(self._ask_shared(lambda store: store.has(("cache", kind, key))))

    def get(self, kind: str, key: str, *, share: bool = True) -> bytes | None:
        name = _name(kind, key)
        data = self._get_local(name)
        if data is None and share:
            data = self._ask_shared(lambda store: store.get(("cache", kind, key)))
            if data is not None:
                self._put_local(name, data)
        return data

    def put(self, kind: str, key: str, data: bytes, *, share: bool = True) -> bool:
        """Whether it was stored anywhere. Without `share` it stays on this machine."""

        def put_shared(store: Store) -> bool:
            store.put(("cache", kind, key), data, durable=False)
            return True

        return any([self._put_local(_name(kind, key), data), share and self._ask_shared(put_shared)])

    @contextlib.contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Room for `size` bytes of a spill, meanwhile. The least recently used entries make way, if that is enough."""
        self._surveyed.wait()
        free = self._free()
        with self._lock:
            spilled = self._settle_spills()
            limit = min(self.limit, spilled + self._entry_bytes + free)
            fits = spilled + size <= limit
            self._spill_bytes += size * fits
            evicted = self._evict(limit)
        self._unlink(evicted)
        if not fits:
            raise self.full(
                f"it has reached its limit of {limit:,} bytes" if limit == self.limit else "the disk is full"
            )
        try:
            yield
        finally:
            self._released.append(size)

    def full(self, cause: str) -> CacheFull:
        """Warns, the first time."""
        message = (
            f"The cache {self.folder} can take no more: {cause}. Reading goes on, but more slowly. "
            "Free some space, raise --disk, or move the cache with --cache."
        )
        self._warn_once("full", message)
        return CacheFull(message)

    def _free(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:  # the folder is yet to be made
            return self.limit

    def _get_local(self, name: str) -> bytes | None:
        path = self._root / name
        try:
            framed = path.read_bytes()
            data = unframe(name, framed, name)
        except (OSError, DataError) as error:
            if isinstance(error, DataError):
                self._unlink([name])
            with self._lock:
                self._resize(name, None)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the order of use outlasts this process
        with self._lock:
            self._resize(name, len(framed))
        return data

    def _put_local(self, name: str, data: bytes) -> bool:
        self._surveyed.wait()
        framed = frame(name, data)
        with self._lock:
            if time.monotonic() > self._next_survey:
                self._start_survey()
            fits = len(framed) + self._settle_spills() <= self.limit
            if fits:
                self._resize(name, len(framed))
            evicted = self._evict(self.limit)
        self._unlink(evicted)
        if not fits:
            self.full(f"it has reached its limit of {self.limit:,} bytes")
            return False
        try:
            self._files.save(str(self._root / name), framed, durable=False)
        except OSError as error:
            with self._lock:
                self._resize(name, None)
            self.full(error.strerror or str(error))
            return False
        with self._lock:  # another thread may have evicted it before it was there to remove
            self._resize(name, len(framed))
            evicted = self._evict(self.limit)
        self._unlink(evicted)
        return True

    def _ask_shared(self, ask: Callable[[Store], T]) -> T | None:
        if self._shared is None or time.monotonic() < self._shared_rests_until:
            return None
        try:
            return ask(self._shared)
        except DataError:
            return None
        except RiffleError as error:
            self._shared_rests_until = time.monotonic() + _SHARED_REST_SECONDS
            self._warn_once("shared", f"{error} Meanwhile, only {self.folder} is used as a cache.")
            return None

    # The next three are called with the lock held.

    def _settle_spills(self) -> int:
        while self._released:
            self._spill_bytes -= self._released.popleft()
        return self._spill_bytes

    def _resize(self, name: str, size: int | None) -> None:
        """Makes an entry the most recently used, or forgets it."""
        self._entry_bytes += (size or 0) - self._sizes.pop(name, 0)
        if size is not None:
            self._sizes[name] = size

    def _evict(self, limit: int) -> list[str]:
        evicted = []
        while self._sizes and self._entry_bytes + self._settle_spills() > limit:
            evicted.append(next(iter(self._sizes)))
            self._resize(evicted[-1], None)
        return evicted

    def _unlink(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self._root / name).unlink()

    def _start_survey(self) -> None:
        self._next_survey = time.monotonic() + _SURVEY_SECONDS
        threading.Thread(target=self._survey, name="riffle-cache-survey", daemon=True).start()

    def _survey(self) -> None:
        """Brings the list of entries into line with the folder."""
        try:
            with self._lock:
                known = set(self._sizes)
            found = _find_entries(self._root)
            with self._lock:
                for name in known - found.keys():
                    self._resize(name, None)
                for name, size in reversed(found.items()):
                    if name not in known and name not in self._sizes:
                        self._resize(name, size)
                        self._sizes.move_to_end(name, last=False)
                evicted = self._evict(self.limit)
            self._unlink(evicted)
        finally:
            self._surveyed.set()

    def _warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            is_new = topic not in self._warned
            self._warned.add(topic)
        if is_new:
            log.warning("%s", message)


def _name(kind: str, key: str) -> str:
    name = f"{kind}/{key[:2]}/{key}"
    if not _ENTRY.fullmatch(name):
        raise ValueError(f"a cache entry needs a word and lower-case hex digits, not {kind!r} and {key!r}")
    return name


def _find_entries(root: Path) -> dict[str, int]:
    """Each entry's size, least recently used first. Clears away what killed writers left."""
    found = []
    start = len(str(root)) + 1
    for folder, _, files in os.walk(root):
        for file in files:
            path = f"{folder}/{file}"
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if _ENTRY.fullmatch(path, start):
                    found.append((status.st_mtime_ns, path[start:], status.st_size))
                elif file.endswith(TEMPORARY) and status.st_mtime < time.time() - ABANDONED_SECONDS:
                    Path(path).unlink()
    return {name: size for _, name, size in sorted(found)}
