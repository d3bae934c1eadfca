"""What every kind of File shares: range checks, counting, the file object and the memo."""

from __future__ import annotations

import io
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from riffle import DataError
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import File, FileChanged, FileInfo, T
from riffle_server.storage.pool import Pool
from riffle_server.storage.secrets import redact_path

_MEMOS = Pool(capacity=128 << 20)
_MEMO_OVERHEAD = 512  # bytes for an entry's key and bookkeeping, so that tiny values are bounded too


class RangedFile(File):
    def __init__(self, info: FileInfo) -> None:
        super().__init__(info)
        self.path = redact_path(info.path)

    @abstractmethod
    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        """All of a range that is inside the file and not empty."""

    def read(self, start: int, stop: int) -> pa.Buffer:
        start, stop = int(start), int(stop)  # NumPy's integers wrap around
        if not 0 <= start <= stop <= self.size:
            raise self._outside(start, stop)
        if start == stop:
            return pa.allocate_buffer(0)
        began = time.perf_counter()
        data = self._fetch(start, stop)
        COUNTERS.add(bytes_read=stop - start, requests=1, read_seconds=time.perf_counter() - began)
        return data

    def open(self, buffer_size: int = 1 << 20) -> io.BufferedReader:
        return io.BufferedReader(Reader(self), max(1, min(buffer_size, self.size)))

    def memo(self, key: str, make: Callable[[], T], size: Callable[[T], int]) -> T:
        return _MEMOS.get((self.info, key), make, lambda value: size(value) + _MEMO_OVERHEAD)

    def _outside(self, start: int, stop: int) -> DataError:
        return DataError(
            f"{self.path} has {self.size:,} bytes, but should hold bytes {start:,} to {stop:,}. "
            "It is cut short or damaged: copy or write it again."
        )

    def _changed(self, *, vanished: bool = False) -> FileChanged:
        what = "has vanished" if vanished else "has changed"
        return FileChanged(f"{self.path} {what} since it was listed. Restore it, or start a new stream.")


class RemoteFile(RangedFile):
    """`read` gives a range, or None if this version is gone. `stat` looks at the path again, if it can change."""

    def __init__(
        self,
        info: FileInfo,
        read: Callable[[RemoteFile, int, int], bytes | None],
        stat: Callable[..., FileInfo | None] | None = None,
    ) -> None:
        super().__init__(info)
        self._read, self._stat = read, stat

    @property
    def is_local(self) -> bool:
        return False

    def check(self) -> None:
        now = self._stat(self.info.path, listing=False) if self._stat else self.info
        if now is None or (now.version, now.size) != (self.info.version, self.size):
            raise self._changed(vanished=now is None)

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        data = self._read(self, start, stop)
        if data is None:
            self.check()  # tells a file that is gone from a new version, which the answer of some stores does not
            raise self._changed(vanished=self._stat is None)
        return pa.py_buffer(data)


class Reader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file = file
        self._position = 0
        self.name = file.path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to before the start of {self.file.path}")
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        view, done = memoryview(target).cast("B"), 0
        while done < len(view) and (data := self._take(len(view) - done)):
            view[done : done + len(data)] = data
            done += len(data)
        return done

    def readall(self) -> bytes:
        return bytes(self._take(self.file.size))  # the default would make a request for every 8 KiB

    def _take(self, most: int) -> memoryview:
        stop = min(self._position + most, self.file.size)
        data = self._read(self._position, stop) if self._position < stop else b""
        self._position += len(data)
        return memoryview(data).cast("B")

    def _read(self, start: int, stop: int) -> pa.Buffer:
        """The range, or its start."""
        return self.file.read(start, stop)
