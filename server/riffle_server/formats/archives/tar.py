"""Walks the regular files of a tar archive. Damage is a ValueError that gives the cause.

`tarfile` would take an archive that is cut at a member's edge, or has a damaged header, for a shorter one.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from riffle_server.formats.archives.reader import Cursor
from riffle_server.formats.limits import MAX_ROW_BYTES

RECORD = 512
MAX_EXTENSION_BYTES = 16 << 20
_END_MARK = bytes(RECORD)
_REGULAR, _WITHOUT_DATA, _EXTENSIONS = b"0\x007", b"123456", b"LKxXg"
_LONG_NAME, _PAX, _SPARSE = ord("L"), b"xX", ord("S")


class Member(NamedTuple):
    name: str
    size: int
    start: int  # of its first header
    stop: int  # of its padding


def members(cursor: Cursor, stop: int | None = None) -> Iterator[Member]:
    """Walks to `stop`, or else to the end mark. The caller may take each member's data from the cursor."""
    start, overrides = cursor.position, dict[bytes, bytes]()
    while stop is None or cursor.position < stop:
        header = cursor.take(RECORD)
        if header == _END_MARK:
            _check_end(cursor)
            return
        if not is_header(header):
            raise ValueError(f"there is no sound tar header at byte {cursor.position - RECORD:,}")
        kind, size = header[156], _number(header[124:136])
        if kind in _EXTENSIONS:
            if size > MAX_EXTENSION_BYTES:
                raise ValueError(f"a header is over the limit of {MAX_EXTENSION_BYTES:,} bytes")
            text = cursor.take(size + -size % RECORD)[:size]
            overrides |= _pax(text) if kind in _PAX else {b"path": _string(text)} if kind == _LONG_NAME else {}
            continue
        name = (overrides.get(b"path") or _name(header)).decode("utf-8", "backslashreplace")
        if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in overrides):
            raise ValueError(f"{name!r} is stored sparsely (pack it without --sparse)")
        size = 0 if kind in _WITHOUT_DATA else int(overrides.get(b"size", size))
        if not 0 <= size <= MAX_ROW_BYTES:
            raise ValueError(f"{name!r} has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}")
        end = cursor.position + size + -size % RECORD
        if kind in _REGULAR and not name.endswith("/"):
            yield Member(name, size, start, end)
        cursor.skip(end - cursor.position)
        start, overrides = end, {}


def is_header(record: bytes) -> bool:
    """Whether the record's checksum holds. It is the sum of its bytes, with spaces in its own place."""
    try:
        stated = _number(record[148:156])
    except ValueError:
        return False
    summed = record[:148] + b" " * 8 + record[156:]
    if zlib.adler32(summed, 0) & 0xFFFF == stated:  # the quick way to add up bytes, exact below 65,521
        return True
    return stated in (sum(summed), sum(memoryview(summed).cast("b")))  # some writers add signed bytes


def _check_end(cursor: Cursor) -> None:
    """Reads on to the end, which also makes a decompressor verify its checksum."""
    while rest := cursor.take_some(1 << 20):
        if rest.count(0) != len(rest):
            raise ValueError("it goes on after its end mark (join archives with `tar --concatenate`, not `cat`)")


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    name = _string(header[:100])
    has_prefix = header[345] and header[257:263] == b"ustar\0"  # GNU archives keep times in that place
    return _string(header[345:500]) + b"/" + name if has_prefix else name


def _number(field: bytes) -> int:
    if field.startswith(b"\x80"):
        return int.from_bytes(field[1:], "big")
    digits = _string(field).strip() or b"0"
    if not digits.isdigit():
        raise ValueError("a header holds no number where one belongs")
    return int(digits, 8)


def _pax(text: bytes) -> dict[bytes, bytes]:
    """Parses records of the form "LENGTH key=value\\n"."""
    records, start = {}, 0
    while start < len(text) and text[start]:
        length = text[start : start + 20].partition(b" ")[0]
        stop = start + int(length) if length.isdigit() else start
        key, equals, value = text[start + len(length) + 1 : stop].partition(b"=")
        if not equals or stop > len(text) or not value.endswith(b"\n"):
            raise ValueError("an extended header is damaged")
        records[key], start = value[:-1], stop
    return records
