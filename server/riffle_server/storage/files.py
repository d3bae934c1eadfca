"""Files where they lie. A read gives exactly the bytes asked for, of the version that was listed, or raises."""

from __future__ import annotations

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from riffle import AccessDenied, DataError
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.pool import Pool
from riffle_server.storage.secrets import redact_path

T = TypeVar("T")

_MEMOS = Pool(capacity=128 << 20)
_MEMO_OVERHEAD = 512  # bytes for an entry's key and bookkeeping, so that tiny values are bounded too


class FileChanged(DataError):
    """The file has vanished, or is no longer the version that was listed."""


class MaybeMissing(AccessDenied):
    """The path is forbidden or missing. S3 does not say which to those who may not list its folder."""


@dataclass(frozen=True, slots=True)
class FileInfo:
    path: str  # absolute, or a URL
    size: int
    version: str  # changes whenever the content may have: an ETag, or size and time
    modified: float  # seconds since 1970
    inode: int = 0  # of a local file. It changes when the file is replaced, and on some mounts for no reason
    pinned_url: str = field(default="", compare=False)  # one that gives this version even after the file has changed


class File(ABC):
    """One version of one file. It is cheap to make, holds nothing open itself, and threads may share it."""

    def __init__(self, info: FileInfo) -> None:
        self.info = info
        self.path = redact_path(info.path)  # as messages show it: without credentials
        self.size = info.size

    @property
    def is_local(self) -> bool:
        return False

    def read(self, start: int, stop: int) -> pa.Buffer:
        """Bytes `start` to `stop`, in one request. A range outside the file is a DataError, before any allocation."""
        start, stop = int(start), int(stop)  # NumPy's integers wrap around
        if not 0 <= start <= stop <= self.size:
            raise self._outside(start, stop)
        if start == stop:
            return pa.allocate_buffer(0)
        began = time.perf_counter()
        data = self._fetch(start, stop)
        COUNTERS.add(bytes_read=stop - start, requests=1, read_seconds=time.perf_counter() - began)
        return data

    def read_into(self, start: int, target: memoryview) -> None:
        """As `read`, for as many bytes as `target` has. After an error, it holds anything."""
        target.cast("B")[:] = memoryview(self.read(start, start + target.nbytes)).cast("B")

    def will_read(self, start: int, stop: int) -> None:  # noqa: B027 (most files have no use for it)
        """A hint, which never raises."""

    def open(self, buffer_size: int = 1 << 20) -> io.BufferedReader:
        """A seekable reader over `read`, with a position of its own, for libraries that want a file object."""
        return io.BufferedReader(Reader(self), max(1, min(buffer_size, self.size)))

    def memo(self, key: str, make: Callable[[], T], size: Callable[[T], int]) -> T:
        """What `make` gave for this version of the file, such as a parsed footer. Kept in a pool bounded in bytes."""
        return _MEMOS.get((self.info, key), make, lambda value: size(value) + _MEMO_OVERHEAD)

    @abstractmethod
    def check(self) -> None:
        """Raises FileChanged unless the file is still this version."""

    @abstractmethod
    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        """All of a range that is inside the file and not empty."""

    def _outside(self, start: int, stop: int) -> DataError:
        return DataError(
            f"{self.path} has {self.size:,} bytes, but should hold bytes {start:,} to {stop:,}. "
            "It is cut short or damaged: copy or write it again."
        )

    def _changed(self, *, vanished: bool = False) -> FileChanged:
        what = "has vanished" if vanished else "has changed"
        return FileChanged(f"{self.path} {what} since it was listed. Restore it, or start a new stream.")


def check_size(path: str, size: int, most: int) -> None:
    if size > most:
        raise DataError(
            f"{redact_path(path)} has {size:,} bytes, over the limit of {most:,} for one sample. Divide it."
        )


def whole(file: File, most: int) -> memoryview:
    check_size(file.path, file.size, most)
    return memoryview(file.read(0, file.size)).cast("B")


class RemoteFile(File):
    """`read` gives a range, or None if this version is gone. `stat` looks at the path again, if it can change."""

    def __init__(
        self,
        info: FileInfo,
        read: Callable[[RemoteFile, int, int], bytes | None],
        stat: Callable[..., FileInfo | None] | None = None,
    ) -> None:
        super().__init__(info)
        self._read, self._stat = read, stat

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
