"""A .json file: an array of objects, or JSON Lines under that name.

With its own commas and brackets blanked out, an array is objects one after another, and is parsed as JSON Lines.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Piece, Scan
from riffle_server.formats.text.jsonl import JsonLines
from riffle_server.formats.text.text_file import FindEdge, Run, TextFile
from riffle_server.order.constants import BLOCK_BYTES

_IS_PUNCTUATION = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Json(JsonLines):
    name = "json"

    def scan_text(self, text: TextFile) -> tuple[pa.Schema, list[Piece], dict[str, Any]]:
        if opening := re.match(rb"\s*\[", text.peek(BLOCK_BYTES)):
            text.skip(opening.end())
            return *self.scan_runs(text.path, _runs_of_array(text)), {"array": True}
        schema, pieces, details = super().scan_text(text)
        if sum(piece.rows for piece in pieces) == 1 and _may_be_a_table(schema):
            raise DataError(
                f"{text.path} holds one object, whose rows seem to lie inside it. Save them as an array of objects "
                '(in pandas, orient="records"), or set `format: jsonl` to read the object as one row.'
            )
        return schema, pieces, details

    def edge_finder(self, details: Mapping[str, Any]) -> FindEdge:
        return _find_edge if details.get("array") else super().edge_finder(details)

    def parse(self, path: str, data: pa.Buffer, scan: Scan, columns: Sequence[str]) -> pa.Table:
        if scan.details.get("array"):
            data = pa.py_buffer(_blank_out(data.to_pybytes())[0])
        return super().parse(path, data, scan, columns)


def _may_be_a_table(schema: pa.Schema) -> bool:
    """Whether a lone row looks like {"data": [rows]}, or like columns under their names."""
    wraps_rows = any(pa.types.is_list(type) and pa.types.is_struct(type.value_type) for type in schema.types)
    return wraps_rows or (len(schema) > 0 and all(map(pa.types.is_nested, schema.types)))


def _outer_punctuation(data: bytes | bytearray) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.uint8]]:
    """The offsets and bytes of the array's own commas and closing bracket, and of the brackets that end its items."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    offsets = np.flatnonzero(np.frombuffer(data.translate(_IS_PUNCTUATION), np.bool_))
    marks = np.frombuffer(data, np.uint8)[offsets]
    outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
    outer = outside_strings & (np.cumsum(_DEPTH_CHANGE[marks] * outside_strings, dtype=np.int32) <= 0)
    return offsets[outer], marks[outer]


def _find_edge(text: bytearray) -> int | None:
    for size in (BLOCK_BYTES + BLOCK_BYTES // 16, len(text)):  # the edge is seldom far, and `text` may be long
        offsets, marks = _outer_punctuation(text[:size])
        if len(edges := offsets[(marks == ord(",")) & (offsets >= BLOCK_BYTES)]):
            return int(edges[0]) + 1
    return None


def _blank_out(data: bytes) -> tuple[bytes, int | None]:
    """The array's items with only spaces between them, and the offset of its closing bracket if that is here."""
    offsets, marks = _outer_punctuation(data)
    blanked = np.frombuffer(data + b"\n", np.uint8).copy()
    blanked[offsets[marks == ord(",")]] = ord(" ")
    closing = offsets[marks == ord("]")]
    end = int(closing[0]) if len(closing) else None
    if end is not None:
        blanked[end] = ord(" ")
    return blanked.tobytes(), end


def _runs_of_array(text: TextFile) -> Iterator[Run]:
    end = None
    for run in text.runs(_find_edge):
        data, end = _blank_out(run.data)
        yield run._replace(data=data[:end])
        if end is not None and (rest := data[end:].lstrip()):
            line = run.line_at(len(data) - len(rest))
            raise DataError(f"{text.path}, line {line}: more follows the end of the array. Make it all one array.")
    if end is None:
        raise DataError(f"{text.path} is cut short: its array is never closed. Copy or write it again.")
