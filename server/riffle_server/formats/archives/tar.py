"""Walks the files and links of a tar archive. Damage is a ValueError that gives the cause."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from riffle_server.formats.compression import Content
from riffle_server.formats.limits import MAX_ROW_BYTES

MAX_HEADER_BYTES = 16 << 20


class Member(NamedTuple):
    name: str
    size: int
    start: int  # of its first header
    stop: int  # of its padding
    is_link: bool


def members(content: Content, stop: int | None = None) -> Iterator[Member]:
    """Walks to `stop`, or else to the end mark. The caller may take each member's data from `content`."""
    start = content.position
    headers: Any = _Headers(content)
    try:
        archive: Any = tarfile.TarFile(fileobj=headers, encoding="utf-8", errors="backslashreplace")
        while (stop is None or start < stop) and (info := archive.next()):
            archive.members.clear()  # or it would keep them all
            name = info.name
            if headers.last[345] and headers.last[257:263] != b"ustar\0":  # GNU's times, which it takes for a folder
                name = name.removeprefix(headers.last[345:500].partition(b"\0")[0].decode("latin-1") + "/")
            if info.issparse():
                raise ValueError(f"{name!r} is stored sparsely (pack it without --sparse)")
            if not 0 <= info.size <= MAX_ROW_BYTES:
                raise ValueError(f"{name!r} has {info.size:,} bytes, and the limit is {MAX_ROW_BYTES:,}")
            if info.isreg() or info.islnk() or info.issym():
                yield Member(name, info.size, start, archive.offset, not info.isreg())
            start = archive.offset
    except (tarfile.TarError, RecursionError):
        raise ValueError(f"there is no sound tar header at byte {start:,}") from None
    if stop is None:
        _check_end(content, headers.last)


def _check_end(content: Content, header: bytes) -> None:
    """`tarfile` takes a damaged header for the end. Reading on also makes a decompressor verify its checksum."""
    if any(header):
        raise ValueError(f"there is no sound tar header at byte {content.position - len(header):,}")
    if any(rest.count(0) != len(rest) for rest in content):
        raise ValueError("it goes on after its end mark (join archives with `tar --concatenate`, not `cat`)")


class _Headers:
    """The file that `tarfile` reads. A short read is an error here, since it would pass for the archive's end."""

    def __init__(self, content: Content) -> None:
        self._content, self.last = content, b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise ValueError(f"a header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        self.last = self._content.take(size)
        return self.last

    def seek(self, position: int) -> None:
        self._content.skip(position - self.tell())

    def tell(self) -> int:
        return self._content.position
