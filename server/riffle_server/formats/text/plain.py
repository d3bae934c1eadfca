"""Plain text: a `text` column with a row for each line, paragraph or file. Line ends become a line feed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle_server.formats.base import Scan
from riffle_server.formats.options import choice_option
from riffle_server.formats.text.text_file import LINE_END, FindEdge, Run, TextFile, edge_after
from riffle_server.formats.text.text_format import COMMON_OPTIONS, TextFormat, TextScan, piece_of

_SCHEMA = pa.schema({"text": pa.string()})
_EDGES: dict[str, FindEdge] = {
    "line": edge_after(LINE_END),
    "paragraph": edge_after(re.compile(rb"(?>\r\n|[\r\n])[ \t]*+(?:\n|\r(?=[^\n]))")),
    "file": lambda text: None,
}


class Text(TextFormat):
    name = "text"
    option_names = ("by", *COMMON_OPTIONS)

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._by = choice_option(self, "by", *_EDGES)

    def scan_text(self, text: TextFile) -> TextScan:
        return TextScan(_SCHEMA, [piece_of(run, len(self._split(run.data))) for run in self.runs(text, {})])

    def runs(self, text: TextFile, details: Mapping[str, Any]) -> Iterator[Run]:
        return text.runs(_EDGES[self._by])

    def parse(self, path: str, data: pa.Buffer, scan: Scan, columns: Sequence[str]) -> pa.Table:
        return pa.table([self._split(data.to_pybytes())], schema=_SCHEMA)

    def _split(self, data: bytes) -> pa.Array:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._by == "paragraph":
            # With a blank line at either end, the first and last paragraphs are bounded like all others.
            rows = pc.split_pattern_regex(pa.array([b"\n\n" + data + b"\n\n"], pa.string()), r"\n([ \t]*\n)+").flatten()
        elif self._by == "line":
            rows = pc.split_pattern(pa.array([data], pa.string()), "\n").flatten()
        else:
            rows = pa.array([data], pa.string())
        return rows.filter(pc.invert(pc.or_(pc.ascii_is_space(rows), pc.equal(rows, ""))))
