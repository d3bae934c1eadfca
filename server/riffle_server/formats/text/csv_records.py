"""The grammar of delimited text: where records end, and what their cells hold.

Arrow's parser accepts any quoting and so can merge or alter cells. Text reaches it only after `first_bad_quote`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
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
    """`quote` is empty if quotes are ordinary characters. If `spaced`, a space after a delimiter belongs to it.

    Inside a quoted cell, `escape` before a quote or before itself makes that an ordinary character, as Spark writes.
    """

    def __init__(self, delimiter: str, quote: str, spaced: bool = False, escape: str = "") -> None:
        self.delimiter, self.quote, self.spaced, self.escape = delimiter, quote, spaced, escape if quote else ""
        d, q, e = re.escape(delimiter), re.escape(quote), re.escape(self.escape)
        pair = f"{q}{q}|{e}[{q}{e}]?+" if e else f"{q}{q}"
        cell_start = rf"(?:(?<![^{d}\r\n])|(?<={d} ))" if spaced else rf"(?<![^{d}\r\n])"
        in_quotes = f"{q}[^{q}{e}]*+(?:(?:{pair})[^{q}{e}]*+)*+{q}" if quote else "(?!)"
        quoted_cell = rf"{cell_start}{in_quotes}(?=[{d}\r\n]|\Z)"
        cell_end = rf"(?P<more>{d}{' ?' * spaced})|\r\n?|\n|\Z"
        self._cell = re.compile(rf"(?:(?P<quoted>{quoted_cell})|(?P<bare>[^{d}\r\n]*+))(?:{cell_end})".encode())
        self._pair = re.compile(f"[{q}{e}]({q})|{e}({e})".encode()) if e else None
        self._in_quotes = re.compile(in_quotes.encode())
        self._quoted_cell = re.compile(f"(?={q}){quoted_cell}".encode())
        self._well_quoted = re.compile(f"(?:[^{q}]++|{quoted_cell}|(?!{cell_start}){q})*+".encode()) if quote else None

    def records(self, data: bytes) -> Iterator[Record]:
        """Splits records in Python, for the head of a file and for untidy runs. Bad quotes stay as written."""
        position = 0
        while position < len(data):
            cells, start = [], position
            while match := self._cell.match(data, position):
                cells.append(match["bare"] if match["quoted"] is None else self._unquote(match["quoted"]))
                position = match.end()
                if match["more"] is None:
                    break
            yield Record(cells, start, position)

    def first_bad_quote(self, data: bytes) -> int | None:
        """The offset of a quote that opens a cell and does not close it."""
        end = self._well_quoted_end(data, 0, len(data))
        return end if end < len(data) else None

    def is_never_closed(self, data: bytes, quote: int) -> bool:
        return not self._in_quotes.match(data, quote)

    def has_backslashed_quotes(self, data: bytes, start: int) -> bool:
        """Whether a quoted cell that opens on the line at `start` is whole with backslashes as escapes, and has one."""
        other = Dialect(self.delimiter, self.quote, self.spaced, "\\")
        line_end = LINE_END.search(data, start)
        on_line = takewhile(
            lambda cell: not line_end or cell.start() < line_end.end(), other._quoted_cell.finditer(data, start)
        )
        return not self.escape and any(f"\\{self.quote}".encode() in cell[0][:-1] for cell in on_line)

    def has_literal_escape(self, data: bytes) -> bool:
        """Whether the escape character stands for itself anywhere, where Arrow would drop it."""
        if not self._pair or (escape := self.escape.encode()) not in data:
            return False
        return escape in self._quoted_cell.sub(b"", data) or escape in data.replace(escape * 2, b"").replace(
            escape + self.quote.encode(), b""
        )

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

    def _unquote(self, cell: bytes) -> bytes:
        quote = self.quote.encode()
        return self._pair.sub(rb"\1\2", cell[1:-1]) if self._pair else cell[1:-1].replace(quote * 2, quote)

    def _well_quoted_end(self, data: bytes | bytearray, start: int, stop: int) -> int:
        match = self._well_quoted and self._well_quoted.match(data, start, stop)
        return match.end() if match else stop
