"""Files on a disk that this machine has mounted."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator

import pyarrow as pa

from riffle import AccessDenied, DataError, RiffleError, Unavailable
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import File, FileInfo, whole
from riffle_server.storage.pool import Pool

_DESCRIPTORS = Pool(capacity=128)
_MAPS = Pool(capacity=4096)  # a map holds no descriptor
_CAN_ADVISE = hasattr(os, "posix_fadvise")
_FIRST_TRUE_TIME = 347_155_200  # 1981. Reproducible builds give every file one earlier time, which tells nothing
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


def disk_path(path: str) -> str:
    """A local path or file:// URL as the operating system takes it."""
    if sys.getfilesystemencoding() == "ascii":  # names that were kept as text, as loose files' are, are UTF-8 on disk
        path = os.fsdecode(path.encode("utf-8", "surrogateescape"))
    return path.removeprefix("file://localhost").removeprefix("file://")


class Disk:
    def __init__(self, *, mapped: bool) -> None:
        self._file = MappedFile if mapped else LocalFile

    def stat(self, path: str) -> FileInfo | None:
        status = _status(path)
        return None if status is None or stat.S_ISDIR(status.st_mode) else _describe(path, status)

    def is_folder(self, path: str) -> bool:
        status = _status(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def walk(self, folder: str, depth: int | None, skip: Callable[[str], bool]) -> Iterator[FileInfo]:
        top = _status(folder)
        if top is None or not stat.S_ISDIR(top.st_mode):
            return
        pending = [(folder, [(top.st_dev, top.st_ino)])]
        while pending:
            parent, ancestors = pending.pop()
            for path, status in _children(parent, skip):
                identity = (status.st_dev, status.st_ino)
                if not stat.S_ISDIR(status.st_mode):
                    yield _describe(path, status)
                elif identity not in ancestors and (depth is None or len(ancestors) < depth):
                    pending.append((path, [*ancestors, identity]))

    def file(self, info: FileInfo) -> File:
        return self._file(info)

    def read_whole(self, path: str, most: int) -> memoryview | None:
        return whole(LocalFile(info), most) if (info := self.stat(path)) else None


class LocalFile(File):
    def __init__(self, info: FileInfo) -> None:
        super().__init__(info)
        self._disk_path = disk_path(info.path)
        self._key = (self._disk_path, info.version, info.inode)

    @property
    def is_local(self) -> bool:
        return True

    def check(self) -> None:
        status = _status(self.info.path)
        if status is None or not self._is_same(status):
            self._release()
            raise self._changed(vanished=status is None)

    def read_into(self, start: int, target: memoryview) -> None:
        start, size, began = int(start), target.nbytes, time.perf_counter()
        if not 0 <= start <= self.size - size:
            raise self._outside(start, start + size)
        if size:
            self._fill(target.cast("B"), start)
            COUNTERS.add(bytes_read=size, requests=1, read_seconds=time.perf_counter() - began)

    def will_read(self, start: int, stop: int) -> None:
        if _CAN_ADVISE and start < stop:  # a length of 0 would mean all the rest
            with contextlib.suppress(OSError, OverflowError, RiffleError):
                descriptor = _DESCRIPTORS.get(self._key, self._open)
                os.posix_fadvise(descriptor.number, start, stop - start, os.POSIX_FADV_WILLNEED)

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        data = pa.allocate_buffer(stop - start)
        self._fill(memoryview(data), start)
        return data

    def _fill(self, view: memoryview, start: int) -> None:
        try:
            descriptor, done = _DESCRIPTORS.get(self._key, self._open), 0
            while done < len(view):
                count = os.preadv(descriptor.number, [view[done:]], start + done)
                if not count:
                    raise OSError(errno.EIO, "it gave fewer bytes than its size")
                done += count
        except OSError as error:
            raise self._failure(error) from None
        self.check()  # afterwards, so that a write during the read is seen too

    def _failure(self, error: OSError) -> RiffleError:
        self._release()  # a stale NFS handle is cured by opening again
        self.check()
        return _fault(self.path, error)

    def _open(self) -> _Descriptor:
        began = time.perf_counter()
        # Without O_NONBLOCK, a pipe put in the file's place would block for ever.
        descriptor = _Descriptor(os.open(self._disk_path, os.O_RDONLY | os.O_NONBLOCK))
        COUNTERS.add(opens=1, open_seconds=time.perf_counter() - began)
        if not self._is_same(os.fstat(descriptor.number)):
            raise self._changed()
        return descriptor

    def _is_same(self, status: os.stat_result) -> bool:
        return self.info.inode in (0, status.st_ino) and _version(status) == self.info.version

    def _release(self) -> None:
        _DESCRIPTORS.discard(self._key)
        _MAPS.discard(self._key)


class MappedFile(LocalFile):
    """Reads are views of the file, not copies: rewriting it in place alters them, and truncating it is fatal."""

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        self.check()
        try:
            return _MAPS.get(self._key, self._map).slice(start, stop - start)
        except OSError as error:
            raise self._failure(error) from None

    def _map(self) -> pa.Buffer:
        began = time.perf_counter()
        with pa.memory_map(os.fsencode(self._disk_path)) as mapped:
            whole = mapped.read_buffer()
        COUNTERS.add(opens=1, open_seconds=time.perf_counter() - began)
        self.check()
        return whole


class _Descriptor:
    """Closes with its last reference, so that eviction never pulls a descriptor from under a read."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


def _children(folder: str, skip: Callable[[str], bool]) -> Iterator[tuple[str, os.stat_result]]:
    try:
        with os.scandir(disk_path(folder)) as listing:
            entries = [entry for entry in listing if not skip(entry.name)]
    except FileNotFoundError:  # removed since its parent was listed
        return
    except OSError as error:
        raise _fault(folder, error) from None
    prefix = folder if folder.endswith("/") else folder + "/"
    for entry in entries:
        path = prefix + entry.name
        if status := _status(path):
            yield path, status
        elif entry.is_symlink():
            raise DataError(f"{path} is a link to a file that is not there. Restore that file, or remove the link.")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(disk_path(path))  # noqa: PTH116 (every read comes here, and making a Path costs more)
    except ValueError:  # a NUL, which no name can hold
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise _fault(path, error) from None


def _describe(path: str, status: os.stat_result) -> FileInfo:
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is a pipe, socket or device, which cannot be read twice. Save its data to a file.")
    return FileInfo(path, status.st_size, _version(status), status.st_mtime, status.st_ino)


def _version(status: os.stat_result) -> str:
    version = f"{status.st_size}-{status.st_mtime_ns}"
    return version if status.st_mtime >= _FIRST_TRUE_TIME else f"{version}-{status.st_ino}"


def _fault(path: str, error: OSError) -> RiffleError:
    """Never a DataError, which `on_error: skip` would take for a damaged shard."""
    if isinstance(error, PermissionError):
        return AccessDenied(f"Cannot read {path}: permission denied. Let the user who runs the server read it.")
    return Unavailable(f"Cannot read {path}: {error.strerror or error}. Check the disk or mount, and try again.")
