"""The grammar of delimited text: where records end, and what their cells hold.

Arrow's parser accepts any quoting and so can merge or alter cells. Text reaches it only after `first_bad_quote`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from riffle_server.formats.text.text_file import LINE_END
from riffle_server.order.constants import BLOCK_BYTES


class Record(NamedTuple):
    cells: list[bytes]
    start: int
    stop: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip(b" \t")) for cell in self.cells)


class Dialect:
    """`quote` is empty if quotes are ordinary characters. If `spaced`, a space after a delimiter belongs to it."""

    def __init__(self, delimiter: str, quote: str, spaced: bool = False) -> None:
        self.delimiter, self.quote, self.spaced = delimiter, quote, spaced
        d, q = re.escape(delimiter), re.escape(quote)
        cell_start = rf"(?:(?<![^{d}\r\n])|(?<={d} ))" if spaced else rf"(?<![^{d}\r\n])"
        in_quotes = f"{q}[^{q}]*+(?:{q}{q}[^{q}]*+)*+{q}" if quote else "(?!)"
        quoted_cell = rf"{cell_start}{in_quotes}(?=[{d}\r\n]|\Z)"
        cell_end = rf"(?P<more>{d}{' ?' * spaced})|\r\n?|\n|\Z"
        self._cell = re.compile(rf"(?:(?P<quoted>{quoted_cell})|(?P<bare>[^{d}\r\n]*+))(?:{cell_end})".encode())
        self._in_quotes = re.compile(in_quotes.encode())
        self._quoted_cell = re.compile(f"(?={q}){quoted_cell}".encode())
        self._well_quoted = re.compile(f"(?:[^{q}]++|{quoted_cell}|(?!{cell_start}){q})*+".encode()) if quote else None

    def records(self, data: bytes) -> Iterator[Record]:
        """Splits records in Python, for the head of a file and for untidy runs. Bad quotes stay as written."""
        quote, position = self.quote.encode(), 0
        while position < len(data):
            cells, start = [], position
            while match := self._cell.match(data, position):
                cells.append(
                    match["bare"] if match["quoted"] is None else match["quoted"][1:-1].replace(quote * 2, quote)
                )
                position = match.end()
                if match["more"] is None:
                    break
            yield Record(cells, start, position)

    def first_bad_quote(self, data: bytes) -> int | None:
        """The offset of a quote that opens a cell and does not close it."""
        end = self._well_quoted_end(data, 0, len(data))
        return end if end < len(data) else None

    def has_quote_in_bare_cell(self, data: bytes) -> bool:
        return self.quote.encode() in data and self.quote.encode() in self._quoted_cell.sub(b"", data)

    def has_doubled_quote(self, data: bytes) -> bool:
        """Whether a quoted cell holds an escaped quote, which only a writer that quotes would leave."""
        return any(self.quote.encode() in cell[1:-1] for cell in self._quoted_cell.findall(data))

    def find_edge(self, text: bytearray) -> int | None:
        position = 0
        while line_end := LINE_END.search(text, max(position, BLOCK_BYTES)):
            position = self._well_quoted_end(text, position, line_end.end())
            if position == line_end.end():
                return position
            cell = self._in_quotes.match(text, position)
            if cell is None or cell.end() == len(text):
                return None
            if not self._quoted_cell.match(text, position):
                return line_end.end()  # the scan will refuse this run
            position = cell.end()
        return None

    def _well_quoted_end(self, data: bytes | bytearray, start: int, stop: int) -> int:
        match = self._well_quoted and self._well_quoted.match(data, start, stop)
        return match.end() if match else stop
