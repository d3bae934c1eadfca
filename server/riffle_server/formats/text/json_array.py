"""A .json file: an array of objects, an object with such an array in it, or JSON Lines under that name.

With its own commas and brackets blanked out, an array is objects one after another, and is parsed as JSON Lines.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Ambiguous, Scan
from riffle_server.formats.options import bad_option, spelled
from riffle_server.formats.text.json_outline import Outline, outline_of
from riffle_server.formats.text.jsonl import JsonLines
from riffle_server.formats.text.text_file import FindEdge, Run, TextFile
from riffle_server.formats.text.text_format import TextScan
from riffle_server.order.constants import BLOCK_BYTES

_ARRAY_OF_ROWS = re.compile(rb":(\s*\[)\s*(?:(\{)|\])")
_UP_TO_MARK = re.compile(rb'(?:[^][{},:"]++|"(?:[^"\\]++|\\.)*+")*+(?=[][{},:])', re.DOTALL)


class Json(JsonLines):
    name = "json"
    option_names = ("field", *JsonLines.option_names)

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._field = self.options.get("field")
        if not isinstance(self._field, str | None):
            raise bad_option(self, "field", "a key, or keys joined by dots")

    def scan_text(self, text: TextFile) -> TextScan:
        if opening := re.match(rb"\s*\[", text.peek(BLOCK_BYTES)):
            return self._scan_array(text, opening.end(), {"array": True})
        arrays = _arrays_in_lone_object(text)
        text.rewind()
        filled = [field for field, (_, has_rows) in arrays.items() if has_rows]
        if self._field in arrays:
            return self._scan_array(text, arrays[self._field][0], {"array": True, "in_object": True})
        if self._field is not None:
            raise Ambiguous(
                f"{text.path} is not one object with an array of objects in {self._field!r}. "
                + (f"Set {_offers(filled)}." if filled else "Remove the format's option `field`.")
            )
        # These come first, since the rows may not have one type, or may be too many to pass for one row.
        if any("." not in field for field in filled):
            raise _rows_lie_inside(text.path, filled)
        scan = super().scan_text(text)
        if sum(piece.rows for piece in scan.pieces) == 1 and _may_be_a_table(scan.schema):
            raise _rows_lie_inside(text.path, filled)
        return scan

    def runs(self, text: TextFile, details: Mapping[str, Any]) -> Iterator[Run]:
        if not details.get("array"):
            return super().runs(text, details)
        return _runs_of_array(text, details.get("in_object", False))

    def parse(self, path: str, data: pa.Buffer, scan: Scan, columns: Sequence[str]) -> pa.Table:
        if scan.details.get("array") and "skip" not in scan.details:  # `runs` has blanked out the others
            data = pa.py_buffer(_blank_out(data.to_pybytes())[0])
        return super().parse(path, data, scan, columns)

    def _scan_array(self, text: TextFile, start: int, details: dict[str, Any]) -> TextScan:
        text.skip(start)
        return self.scan_runs(text.path, self.runs(text, details))._replace(details=details)


def _may_be_a_table(schema: pa.Schema) -> bool:
    """Whether a lone row looks like {"data": [rows]}, or like columns under their names."""
    wraps_rows = any(pa.types.is_list(type) and pa.types.is_struct(type.value_type) for type in schema.types)
    return wraps_rows or (len(schema) > 0 and all(map(pa.types.is_nested, schema.types)))


def _rows_lie_inside(path: str, fields: Sequence[str]) -> Ambiguous:
    fix = f"Set {_offers(fields)}" if fields else 'Save them as an array of objects (in pandas, orient="records")'
    return Ambiguous(
        f"{path} holds one object, whose rows seem to lie inside it. {fix}, "
        "or set `format: jsonl` to read the object as one row."
    )


def _offers(fields: Sequence[str]) -> str:
    return "the format's option " + " or ".join(f"`field: {spelled(field[:200])}`" for field in fields[:5])


def _edge_at_comma(at_any_depth: bool) -> FindEdge:
    def find_edge(text: bytearray) -> int | None:
        start, depth, size = 0, 0, BLOCK_BYTES + BLOCK_BYTES // 16
        while True:  # bit by bit, since an outline can take many times the memory of its text
            outline = outline_of(text[start : start + size])
            outline.depths[:] += depth
            commas = start + (outline.offsets[outline.is_any(b",")] if at_any_depth else outline.outermost(b","))
            if len(edges := commas[commas >= BLOCK_BYTES]):
                return int(edges[0]) + 1
            if start + size >= len(text):
                return None
            if len(outline.offsets):
                start, depth = start + int(outline.offsets[-1]) + 1, int(outline.depths[-1])
            elif long_value := _UP_TO_MARK.match(text, start):
                start = long_value.end()
            else:
                return None

    return find_edge


def _arrays_in_lone_object(text: TextFile) -> dict[str, tuple[int, bool]]:
    """The arrays that may hold rows, by their keys joined with dots: where the items start, and whether there are any.

    There are none unless the file is one object. It reads the text up to the second, or to the end.
    """
    arrays: dict[str, tuple[int, bool]] = {}
    keys: list[bytes] = []
    start = depth = lists = 0
    is_closed = False
    for run in text.runs(_edge_at_comma(at_any_depth=True)):
        outline = outline_of(run.data)
        outline.depths[:] += depth
        ends = outline.offsets[outline.depths <= 0]
        if (is_closed or len(ends)) and run.data[0 if is_closed else ends[0] + 1 :].strip():
            return {}
        in_lists = lists + np.cumsum(outline.is_any(b"[").astype(np.int32) - outline.is_any(b"]"))
        for index in np.flatnonzero(outline.is_any(b":") & (in_lists == 0)).tolist():
            keys[outline.depths[index] - 1 :] = [_key_before(run.data, outline, index)]
            if array := _ARRAY_OF_ROWS.match(run.data, outline.offsets[index]):
                arrays[_joined(text.path, run, keys)] = start + array.end(1), bool(array[2])
        if len(outline.depths):
            depth, lists = int(outline.depths[-1]), int(in_lists[-1])
        start, is_closed = start + len(run.data), is_closed or len(ends) > 0
    if arrays and not is_closed:
        raise DataError(f"{text.path} is cut short: its object is never closed. Copy or write it again.")
    return arrays


def _key_before(data: bytes, outline: Outline, colon: int) -> bytes:
    return data[outline.offsets[colon - 1] + 1 if colon else 0 : outline.offsets[colon]]


def _joined(path: str, run: Run, keys: Sequence[bytes]) -> str:
    try:
        return ".".join(map(json.loads, keys))
    except (ValueError, TypeError):
        raise DataError(
            f"{path} is not valid JSON: a key after line {run.line} is not text in quotes. Fix it."
        ) from None


def _blank_out(data: bytes) -> tuple[bytes, int | None]:
    """The array's items with only spaces between them, and the offset of its closing bracket if that is here."""
    outline = outline_of(data)
    blanked = np.frombuffer(data + b"\n", np.uint8).copy()
    blanked[outline.outermost(b",")] = ord(" ")
    closing = outline.outermost(b"]")
    end = int(closing[0]) if len(closing) else None
    return blanked[:end].tobytes(), end


def _runs_of_array(text: TextFile, in_object: bool) -> Iterator[Run]:
    end = None
    for run in text.runs(_edge_at_comma(at_any_depth=False)):
        data, end = _blank_out(run.data)
        if end is not None and in_object:  # the rest is the object's, and has been checked
            yield Run(data, run.line, run.start, run.start + text.stored_size(data))
            return
        yield run._replace(data=data)
        if end is not None and (rest := run.data[end + 1 :].lstrip(b", \t\r\n")):
            line = run.line_at(len(run.data) - len(rest))
            raise DataError(f"{text.path}, line {line}: more follows the end of the array. Make it all one array.")
    if end is None:
        raise DataError(f"{text.path} is cut short: its array is never closed. Copy or write it again.")
