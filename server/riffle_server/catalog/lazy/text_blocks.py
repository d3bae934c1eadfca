"""Cuts a text file into blocks at the first edge between rows after evenly spaced offsets, and finds their rows."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from riffle import DataError
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.compression import Content
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.order.keys import Ints
from riffle_server.recipe.encoding import UNMARKED_UTF16, byte_order_mark
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.files import File

# A block starts where one of these does. They are short, so that a range needs only a little of the next.
_EDGES = {
    "object": re.compile(rb"[\r\n]\{"),
    "line": re.compile(rb"[\r\n]"),
    "paragraph": re.compile(rb"\n[ \t]{0,64}\r?\n|\r\r"),
    "file": re.compile(rb"(?!)"),
}
_HEAD_BYTES = 512
_OVERLAP_BYTES = 64 << 10  # asked for with a range, since its last row ends in the next
_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}


class TextBlock(NamedTuple):
    data: bytes  # whole rows, which read as a file of their own
    offset: int  # in the file, once decompressed
    numbers: Ints  # of its rows; in a plain file, their offsets


class _Layout(NamedTuple):
    """How a file spells its rows."""

    by: str  # a key of _EDGES
    mark: bytes
    unit: np.dtype[np.unsignedinteger]

    def narrowed(self, data: bytes | bytearray) -> bytes | bytearray:
        """A byte for each code unit, which is the same for ASCII."""
        if self.unit.itemsize == 1:
            return data
        units = np.frombuffer(data, self.unit, len(data) // self.unit.itemsize)
        return np.minimum(units, 255).astype(np.uint8).tobytes()

    def edge(self, data: bytearray, start: int) -> int | None:
        match = _EDGES[self.by].search(self.narrowed(data), start // self.unit.itemsize)
        return match.start() * self.unit.itemsize if match else None

    def block(self, data: bytes, offset: int) -> TextBlock:
        """Its numbers are offsets."""
        skipped = 0 if offset else len(self.mark)
        starts = _row_starts(self.narrowed(data[skipped:]), self.by) * self.unit.itemsize
        return TextBlock(self.mark + data if offset else data, offset, offset + starts + skipped * (starts > 0))


def plain_block(file: File, choice: FormatChoice, place: int, of: int) -> TextBlock:
    """One of `of` blocks. It reads little more than its own range."""
    start, stop = (_bound(file.size, each, of) for each in (place, place + 1))
    size = stop - start + max(_HEAD_BYTES, min(_OVERLAP_BYTES, (stop - start) // 8))
    content = Content(file, None if place else "by content", start=start, request_bytes=size)
    head = file.memo("head", lambda: _head(file), len) if place else None
    if content.compression or head == b"":
        raise Ambiguous(
            f"{file.path} is compressed, and `scan: lazy` can only tell that by its name. Give it the ending of its "
            "method, such as .gz or .zst, or set `scan: full`."
        )
    buffer = bytearray(content.read(size))
    layout = _layout(file, choice, head or bytes(buffer[:_HEAD_BYTES]))
    first = layout.edge(buffer, 0) if place else 0
    if first is None or (place + 1 < of and start + first >= stop):
        return TextBlock(b"", start, np.empty(0, np.int64))
    end = _fill_to_edge(file, content, buffer, layout, stop - start if place + 1 < of else None)
    return layout.block(bytes(memoryview(buffer)[first:end]), start + first)


def streamed_blocks(file: File, choice: FormatChoice, content: Content, size: int, of: int) -> Iterator[TextBlock]:
    """All `of` blocks of a file that has `size` bytes once decompressed."""
    buffer = bytearray(content.read(_HEAD_BYTES))
    layout, offset, rows = _layout(file, choice, bytes(buffer)), 0, 0
    for place in range(1, of + 1):
        stop = max(0, _bound(size, place, of) - offset) if place < of else None
        end = _fill_to_edge(file, content, buffer, layout, stop)
        block = layout.block(bytes(memoryview(buffer)[:end]), offset)
        del buffer[:end]
        yield block._replace(numbers=np.arange(rows, rows + len(block.numbers), dtype=np.int64))
        offset, rows = offset + end, rows + len(block.numbers)


def offsets_of_rows(file: File, choice: FormatChoice, start: int, stop: int) -> Ints:
    """In a range of whole rows of a plain file."""
    layout = _layout(file, choice, file.memo("head", lambda: _head(file), len))
    start = start if start > len(layout.mark) else 0
    return layout.block(file.read(start, stop).to_pybytes(), start).numbers


def _bound(size: int, place: int, of: int) -> int:
    """Never within a code unit."""
    return size if place == of else size * place // of // 4 * 4


def _head(file: File) -> bytes:
    """Nothing if it is compressed."""
    content = Content(file, request_bytes=_HEAD_BYTES)
    return b"" if content.compression else content.read(_HEAD_BYTES)


def _layout(file: File, choice: FormatChoice, head: bytes) -> _Layout:
    mark, encoding = byte_order_mark(head)
    stated = codecs.lookup(choice.options.get("encoding") or "utf-8").name
    if not mark and (UNMARKED_UTF16.match(head) or stated.startswith(("utf-16", "utf-32"))):
        raise Ambiguous(
            f"{file.path} is UTF-16 or UTF-32 with no byte order mark, which `scan: lazy` needs. Save it as UTF-8, or "
            "set `scan: full`."
        )
    by = choice.options.get("by", "line") if choice.name == "text" else "object"
    layout = _Layout(by, mark, np.dtype(_UNITS.get(encoding or "", "u1")))
    if by == "object" and ("field" in choice.options or re.match(rb"\s*\[", layout.narrowed(head[len(mark) :]))):
        raise not_by_lines(file.path)
    return layout


def not_by_lines(path: str) -> Ambiguous:
    return Ambiguous(
        f"{path} does not have one JSON object on each line, which `scan: lazy` needs. Write it as JSON Lines, or set "
        "`scan: full`."
    )


def _fill_to_edge(file: File, content: Content, buffer: bytearray, layout: _Layout, start: int | None) -> int:
    """Reads on to the first edge from `start`, or else to the file's end, and gives that place."""
    if start is not None:
        buffer += content.read(max(0, start + _HEAD_BYTES - len(buffer)))
    while start is None or (edge := layout.edge(buffer, start)) is None:
        if (length := len(buffer) - (start or 0)) > MAX_ROW_BYTES:
            raise DataError(f"{file.path} has a row of more than {MAX_ROW_BYTES:,} bytes. Split it.")
        if not (more := content.read(max(length, _OVERLAP_BYTES // 16))):
            return len(buffer)
        buffer += more
    return edge


def _row_starts(data: bytes | bytearray, by: str) -> Ints:
    """The start of each row's first line. Lines of nothing but white space are no rows."""
    if not data:
        return np.empty(0, np.int64)
    octets = np.frombuffer(data, np.uint8)
    ends = octets == ord("\n")
    if b"\r" in data:
        ends[:-1] |= (octets[:-1] == ord("\r")) & ~ends[1:]
    starts: Ints = np.append(0, np.flatnonzero(ends[:-1]) + 1)
    if by in ("object", "line") and ((octets[starts] > ord(" ")) | ends[starts]).all():
        return starts.compress(~ends[starts])
    is_space = (octets == ord(" ")) | ((octets >= ord("\t")) & (octets <= ord("\r")))
    filled = np.flatnonzero(~np.logical_and.reduceat(is_space, starts))
    if by == "paragraph":
        is_blank = np.logical_and.reduceat(is_space & (octets != ord("\v")) & (octets != ord("\f")), starts)
        filled = filled[np.unique(np.cumsum(is_blank)[filled], return_index=True)[1]]
    return starts[: min(1, len(filled))] if by == "file" else starts[filled]
