"""Files where they lie. A read gives exactly the bytes asked for, of the version that was listed, or raises."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from riffle import AccessDenied, DataError

T = TypeVar("T")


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
        self.path = info.path  # as messages show it: without credentials
        self.size = info.size

    @property
    @abstractmethod
    def is_local(self) -> bool: ...

    @abstractmethod
    def read(self, start: int, stop: int) -> pa.Buffer:
        """Bytes `start` to `stop`, in one request. A range outside the file is a DataError, before any allocation."""

    def read_into(self, start: int, target: memoryview) -> None:
        """As `read`, for as many bytes as `target` has. After an error, it holds anything."""
        target.cast("B")[:] = memoryview(self.read(start, start + target.nbytes)).cast("B")

    def will_read(self, start: int, stop: int) -> None:  # noqa: B027 (most files have no use for it)
        """A hint, which never raises."""

    @abstractmethod
    def open(self, buffer_size: int = 1 << 20) -> io.BufferedReader:
        """A seekable reader over `read`, with a position of its own, for libraries that want a file object."""

    @abstractmethod
    def memo(self, key: str, make: Callable[[], T], size: Callable[[T], int]) -> T:
        """What `make` gave for this version of the file, such as a parsed footer. Kept in a pool bounded in bytes."""

    @abstractmethod
    def check(self) -> None:
        """Raises FileChanged unless the file is still this version."""
