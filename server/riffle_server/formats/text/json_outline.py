"""Finds the structure of JSON text without parsing its values, for many rows at a time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

_IS_PUNCTUATION = bytes(byte in b'"[]{},:' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Outline(NamedTuple):
    """The brackets, commas and colons that lie outside strings."""

    offsets: npt.NDArray[np.intp]
    marks: npt.NDArray[np.uint8]
    depths: npt.NDArray[np.int32]  # the brackets that are open after each mark

    def is_any(self, marks: bytes) -> npt.NDArray[np.bool_]:
        return np.logical_or.reduce([self.marks == mark for mark in marks])  # type: ignore[no-any-return]

    def outermost(self, mark: bytes) -> npt.NDArray[np.intp]:
        """The offsets of this mark where no bracket that opened in the text is still open."""
        return self.offsets[(self.depths <= 0) & self.is_any(mark)]


def outline_of(data: bytes | bytearray) -> Outline:
    """`data` must not start inside a string."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    offsets = np.flatnonzero(np.frombuffer(data.translate(_IS_PUNCTUATION), np.bool_))
    marks = np.frombuffer(data, np.uint8)[offsets]
    is_quote = marks == ord('"')
    outside = ~(np.logical_xor.accumulate(is_quote) | is_quote)
    return Outline(offsets[outside], marks[outside], np.cumsum(_DEPTH_CHANGE[marks[outside]], dtype=np.int32))


def values_as_written(data: bytes, keys: Sequence[str]) -> list[pa.Array]:
    """For valid objects one after another: the text of each key's value, or null where that is null or absent."""
    outline = outline_of(data)
    own = (outline.depths == 0) | ((outline.depths == 1) & outline.is_any(b"{,:"))
    offsets, marks = outline.offsets[own].astype(np.int64), outline.marks[own]
    # Each span is one of the rows' own marks, with the key or value that follows it.
    buffers = [None, pa.py_buffer(np.append(offsets, len(data))), pa.py_buffer(data)]
    spans = pa.Array.from_buffers(pa.large_binary(), len(offsets), buffers)
    colons, rows = np.flatnonzero(marks == ord(":")), np.cumsum(marks == ord("{"))
    found = spans.take(colons - 1).dictionary_encode()
    names = [json.loads(span[1:]) for span in found.dictionary.to_pylist()]
    columns = []
    for key in keys:
        chosen = colons[np.array([name == key for name in names], bool)[found.indices.to_numpy()]]
        span_of_row = np.full(rows.max(initial=0), -1)
        span_of_row[rows[chosen] - 1] = chosen
        values = pc.ascii_trim(spans.take(pa.array(span_of_row, mask=span_of_row < 0)).cast(pa.string()), ": \t\r\n")
        columns.append(pc.if_else(pc.equal(values, "null"), None, values))
    return columns
