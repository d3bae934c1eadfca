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
        return io.BufferedReader(_Reader(self), max(1, min(buffer_size, self.size)))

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


class _Reader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self.name = file.path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to before the start of {self._file.path}")
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        view = memoryview(target).cast("B")
        data = self._take(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return bytes(self._take(self._file.size))  # the default would make a request for every 8 KiB

    def _take(self, most: int) -> memoryview:
        start, stop = self._position, min(self._position + most, self._file.size)
        if start >= stop:
            return memoryview(b"")
        data = self._file.read(start, stop)
        self._position = stop
        return memoryview(data).cast("B")
