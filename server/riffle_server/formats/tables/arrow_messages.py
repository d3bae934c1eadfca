"""Finds the messages of an Arrow IPC file or stream, and what their headers say, without reading their bodies.

pyarrow tells a batch's rows only by loading it, so the few fields needed are taken from the FlatBuffers here.
Field numbers are those of Message.fbs and File.fbs in the Arrow specification.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from riffle import DataError
from riffle_server.formats.columnar import damaged
from riffle_server.formats.limits import MAX_EXPANSION, MAX_ROW_BYTES
from riffle_server.storage.files import File

KIND = "Arrow"
FILE_MAGIC = b"ARROW1"

_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
_CONTINUATION = -1
_MAX_HEADER_BYTES = 64 << 20
_MAX_ROWS_WITHOUT_BYTES = 1 << 24  # columns that are all null have rows but no buffers
_SMALL_READ_BYTES = 4 << 10
_LARGE_READ_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Message:
    """A record batch, or the values of a dictionary."""

    start: int
    stop: int
    rows: int
    size: int  # bytes once decompressed
    nodes: list[tuple[int, ...]]  # the length and the count of nulls of each field, depth first
    dictionary: int | None  # its ID, if this is one
    extends: bool  # it adds to its dictionary instead of replacing it


@dataclass(frozen=True, slots=True)
class Contents:
    schema_range: tuple[int, int]  # of the schema message of a stream, or the footer of a file
    has_footer: bool
    messages: Iterator[Message]


def contents_of(file: File) -> Contents:
    """Damage can also show as a struct.error, here or while the messages are listed."""
    reader = _ReadAhead(file)
    magic = reader.read(0, min(file.size, len(FILE_MAGIC)))
    if magic.startswith(b"FEA1"):
        raise DataError(f"{file.path} is a Feather file of version 1. Write it again as version 2, today's default.")
    if magic != FILE_MAGIC:
        header, body = _header(reader, 0)
        if header is None or header.number(1, "B") != _SCHEMA:
            raise damaged(file, KIND, "it does not start with a schema")
        return Contents((0, body), False, _stream_messages(reader, body))

    stop = file.size - 4 - len(FILE_MAGIC)
    length, magic = struct.unpack("<i6s", reader.read(stop, file.size))
    if magic != FILE_MAGIC or not 0 < length <= _MAX_HEADER_BYTES:
        raise damaged(file, KIND, "it does not end in a footer, so it was cut short")
    footer = _FlatTable.root(reader.read(stop - length, stop))
    starts = [start for field in (2, 3) for start, _, _ in footer.structs(field, "qqq")]
    return Contents((stop - length, stop), True, _file_messages(reader, starts))


def schema_message(footer: bytes) -> bytes:
    """A stream's first message, made by pointing a Message table at the schema inside a file's footer."""
    table = _FlatTable.root(footer)
    root_and_vtable = struct.pack("<I5H2x", 16, 10, 12, 4, 6, 8)
    message = struct.pack("<ihBxI4x", 12, table.number(0, "h"), _SCHEMA, 8 + table.child(1).position)
    content = root_and_vtable + message + footer + bytes(-len(footer) % 8)
    return struct.pack("<ii", _CONTINUATION, len(content)) + content


def _stream_messages(reader: _ReadAhead, start: int) -> Iterator[Message]:
    file = reader.file
    while start < file.size:
        header, body = _header(reader, start)
        if header is None:
            if body != file.size:
                raise damaged(file, KIND, f"{file.size - body:,} bytes follow the end of its stream")
            return
        message = _message(reader, start, header, body)
        yield message
        start = message.stop
    raise damaged(file, KIND, "its stream has no end marker, so it was cut short or is still being written")


def _file_messages(reader: _ReadAhead, starts: list[int]) -> Iterator[Message]:
    for start in starts:
        header, body = _header(reader, start)
        if header is None:
            raise damaged(reader.file, KIND, f"its footer lists a batch at byte {start:,}, where there is none")
        yield _message(reader, start, header, body)


def _header(reader: _ReadAhead, start: int) -> tuple[_FlatTable | None, int]:
    """The header of the message at `start` (None for the end marker), and where it ends."""
    (length,) = struct.unpack("<i", reader.read(start, start + 4))
    if length == _CONTINUATION:  # absent before Arrow 0.15
        start += 4
        (length,) = struct.unpack("<i", reader.read(start, start + 4))
    if not 0 <= length <= _MAX_HEADER_BYTES:
        raise damaged(reader.file, KIND, f"no message starts at byte {start:,}")
    stop = start + 4 + length
    return _FlatTable.root(reader.read(start + 4, stop)) if length else None, stop


def _message(reader: _ReadAhead, start: int, header: _FlatTable, body: int) -> Message:
    file, kind = reader.file, header.number(1, "B")
    stop = body + header.number(3, "q")
    if kind not in (_DICTIONARY, _RECORD_BATCH) or stop < body:
        raise damaged(file, KIND, f"the message at byte {start:,} is not a batch")
    reader.require(body, stop)
    content = header.child(2)
    batch = content.child(1) if kind == _DICTIONARY else content

    size = 0
    for offset, length in batch.structs(2, "qq"):
        if length and not body <= body + offset < body + offset + length <= stop:
            raise damaged(file, KIND, f"the batch at byte {start:,} has a buffer outside its body")
        if length and batch.has(3):  # a compressed buffer starts with its full length, or -1 if left as it was
            (full,) = struct.unpack("<q", reader.read(body + offset, body + offset + 8))
            length = full if full >= 0 else length
        size += length
    rows = batch.number(0, "q")
    if size > max(MAX_ROW_BYTES, (stop - body) * MAX_EXPANSION) or size > max(1, rows) * MAX_ROW_BYTES:
        raise damaged(file, KIND, f"the batch at byte {start:,} claims {size:,} bytes, which is over the limit")
    if not 0 <= rows <= max(8 * size, _MAX_ROWS_WITHOUT_BYTES):
        raise damaged(file, KIND, f"the batch at byte {start:,} claims {rows:,} rows in {size:,} bytes")
    if kind == _DICTIONARY:
        return Message(start, stop, rows, size, [], content.number(0, "q"), bool(content.number(2, "B")))
    return Message(start, stop, rows, size, batch.structs(1, "qq"), None, False)


class _ReadAhead:
    """Answers small reads from a buffer, which is filled further ahead while they follow each other closely."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._start = 0
        self._bytes = b""

    def require(self, start: int, stop: int) -> None:
        if start < 0 or stop > self.file.size:
            cause = f"it has {self.file.size:,} bytes but refers to bytes {start:,} to {stop:,}, so it may be cut short"
            raise damaged(self.file, KIND, cause)

    def read(self, start: int, stop: int) -> bytes:
        self.require(start, stop)
        end = self._start + len(self._bytes)
        if start < self._start or stop > end:
            near = self._bytes and self._start <= start <= end + 8 * _SMALL_READ_BYTES
            ahead = min(self.file.size, start + (_LARGE_READ_BYTES if near else _SMALL_READ_BYTES))
            self._start, self._bytes = start, self.file.read(start, max(stop, ahead)).to_pybytes()
        return self._bytes[start - self._start : stop - self._start]


class _FlatTable:
    """A FlatBuffers table. Reading outside its bytes is a struct.error."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data = data
        self.position = position
        self._vtable = position - self._unpack("i", position)

    @classmethod
    def root(cls, data: bytes) -> _FlatTable:
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def number(self, field: int, code: str) -> int:
        offset = self._offset(field)
        return self._unpack(code, self.position + offset) if offset else 0

    def child(self, field: int) -> _FlatTable:
        return _FlatTable(self._data, self._target(field))

    def structs(self, field: int, codes: str) -> list[tuple[Any, ...]]:
        if not self.has(field):
            return []
        vector = self._target(field)
        size = self._unpack("I", vector) * struct.calcsize(f"<{codes}")
        if vector + 4 + size > len(self._data):
            raise struct.error("a list runs past the end of its header")
        return list(struct.iter_unpack(f"<{codes}", self._data[vector + 4 : vector + 4 + size]))

    def _offset(self, field: int) -> int:
        slot = 4 + 2 * field
        return self._unpack("H", self._vtable + slot) if slot < self._unpack("H", self._vtable) else 0

    def _target(self, field: int) -> int:
        if not self.has(field):
            raise struct.error("a header lacks a field that it needs")
        return self.position + self._offset(field) + self.number(field, "I")

    def _unpack(self, code: str, position: int) -> int:
        if position < 0:
            raise struct.error("an offset points before the start of its header")
        return int(struct.unpack_from(f"<{code}", self._data, position)[0])
