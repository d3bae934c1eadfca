"""The grammar of delimited text: where records end, and what their cells hold.

Arrow's parser accepts any quoting and so can merge or alter cells. Text reaches it only after `first_bad_quote`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str  # empty if quotes are ordinary characters
    spaced: bool = False  # a space after a delimiter belongs to it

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
            cell = self._open_quotes.match(text, position)
            if cell is None or cell.end() == len(text):
                return None
            if not self._quoted_cell.match(text, position):
                return line_end.end()  # the scan will refuse this run
            position = cell.end()
        return None

    def _well_quoted_end(self, data: bytes | bytearray, start: int, stop: int) -> int:
        match = self._well_quoted.match(data, start, stop) if self.quote else None
        return match.end() if match else stop

    def _compile(self, pattern: str) -> re.Pattern[bytes]:
        for name, part in (
            ("QUOTED", r"START(?:OPEN)(?=[<D>\r\n]|\Z)"),
            ("OPEN", "<Q>[^<Q>]*+(?:<Q><Q>[^<Q>]*+)*+<Q>" if self.quote else "(?!)"),
            ("START", r"(?:(?<![^<D>\r\n])|(?<=<D> ))" if self.spaced else r"(?<![^<D>\r\n])"),
            ("<D>", re.escape(self.delimiter)),
            ("<Q>", re.escape(self.quote)),
        ):
            pattern = pattern.replace(name, part)
        return re.compile(pattern.encode())

    @cached_property
    def _cell(self) -> re.Pattern[bytes]:
        more = "<D> ?" if self.spaced else "<D>"
        return self._compile(rf"(?:(?P<quoted>QUOTED)|(?P<bare>[^<D>\r\n]*+))(?:(?P<more>{more})|\r\n?|\n|\Z)")

    @cached_property
    def _quoted_cell(self) -> re.Pattern[bytes]:
        return self._compile("(?=<Q>)QUOTED")

    @cached_property
    def _open_quotes(self) -> re.Pattern[bytes]:
        return self._compile("OPEN")

    @cached_property
    def _well_quoted(self) -> re.Pattern[bytes]:
        return self._compile("(?:[^<Q>]++|QUOTED|(?!START)<Q>)*+")
