"""CSV and TSV. Every cell is parsed as text, and a column gets another type only if all of its cells allow it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from riffle_server.formats.base import Scan, ScanWarning
from riffle_server.formats.options import bad_option, list_option
from riffle_server.formats.text.csv_columns import ColumnTypes
from riffle_server.formats.text.csv_header import HEAD_BYTES, HeaderOptions, find_header
from riffle_server.formats.text.csv_records import Dialect
from riffle_server.formats.text.csv_splitter import BACKSLASHED_QUOTES, BackslashedQuotes, QuotesMayBeText, Splitter
from riffle_server.formats.text.csv_types import TYPE_NAMES, Cells
from riffle_server.formats.text.text_file import Run, TextFile
from riffle_server.formats.text.text_format import COMMON_OPTIONS, TextFormat, TextScan, piece_of

_OPTIONS = ("delimiter", "quote", "escape", "header", "skip_rows", "column_names", "types", "decimal", "nulls")


class _ReadWithoutQuotes(Exception):
    """Tabs need no quoting, so many files with tabs have none, and their quotes are ordinary text."""


class Csv(TextFormat):
    name = "csv"
    option_names = (*_OPTIONS, *COMMON_OPTIONS)
    usual_delimiter: ClassVar[str] = ","

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        skip_rows, header = self.options.get("skip_rows"), self.options.get("header")
        if skip_rows is not None and (type(skip_rows) is not int or skip_rows < 0):
            raise bad_option(self, "skip_rows", "a number of lines")
        if not isinstance(header, bool | None):
            raise bad_option(self, "header", "true or false")
        if self.options.get("decimal") not in (None, ".", ","):
            raise bad_option(self, "decimal", '"." or ","')
        delimiter = self._character("delimiter", {"tab": "\t", "\\t": "\t", "none": "\x1f"})
        self._quote = self._character("quote", {"none": "", "false": ""})
        if delimiter == (self._quote or '"'):
            raise bad_option(self, "delimiter", "another character than the quote")
        self._escape = self._character("escape", {"backslash": "\\", "none": ""}) or ""
        if self._escape in (delimiter or self.usual_delimiter, self._quote or '"'):
            raise bad_option(self, "escape", "another character than the quote and the delimiter")
        self._header = HeaderOptions(delimiter, header, skip_rows, list_option(self, "column_names"))
        self._cells = Cells(self.options.get("decimal"), list_option(self, "nulls"))
        self._types = self.options.get("types", {})
        if self._types != "string" and not (
            isinstance(self._types, Mapping) and all(name in TYPE_NAMES for name in self._types.values())
        ):
            raise bad_option(self, "types", f"string, or columns with one each of: {', '.join(TYPE_NAMES)}")

    def scan_text(self, text: TextFile) -> TextScan:
        try:
            return self._scan_with(text, '"' if self._quote is None else self._quote)
        except _ReadWithoutQuotes as retry:
            with_quotes = retry.__cause__
        if isinstance(with_quotes, BackslashedQuotes) and not self.as_released:
            raise with_quotes from None
        text.rewind()
        try:
            scan = self._scan_with(text, "")
        except QuotesMayBeText as error:
            # Neither reading works. The one that got further is more likely the writer's.
            if isinstance(with_quotes, QuotesMayBeText) and with_quotes.line > error.line:
                raise with_quotes from None
            raise
        if isinstance(with_quotes, BackslashedQuotes):
            warning = ScanWarning(f"It is read with its quotes as text, but {BACKSLASHED_QUOTES}")
            return scan._replace(warnings=[warning, *scan.warnings])
        return scan

    def runs(self, text: TextFile, details: Mapping[str, Any]) -> Iterator[Run]:
        return text.runs(Dialect(*details["dialect"]).find_edge)

    def parse(self, path: str, data: pa.Buffer, scan: Scan, columns: Sequence[str]) -> pa.Table:
        """Takes the types from `scan.schema`, so a column that is text there comes as it was written."""
        names = scan.details["names"]
        indexes = {name: index for index, name in enumerate(names)}
        schema = pa.schema([scan.schema.field(column) for column in dict.fromkeys(columns)])
        wanted = [indexes[column] for column in schema.names]
        splitter = Splitter(path, Dialect(*scan.details["dialect"]), len(names))
        if scan.details["tidy"]:
            cells = splitter.split_tidy(data, wanted)
        else:
            every, _ = splitter.split(Run(data.to_pybytes()))
            cells = [every[index] for index in wanted]
        return pa.table(list(map(self._cells.convert, cells, schema.types)), schema=schema)

    def _scan_with(self, text: TextFile, quote: str) -> TextScan:
        head = text.peek(HEAD_BYTES)
        header = find_header(
            text.path, head, Dialect(self.usual_delimiter, quote, escape=self._escape), self._header, self.as_released
        )
        dialect = header.dialect
        text.skip(header.stop)
        splitter = Splitter(text.path, dialect, len(header.cells))
        columns = ColumnTypes(splitter, header, self._cells, self._types)
        # Whether the file may still turn out to have no quoting.
        undecided = (
            bool(quote)
            and self._quote is None
            and not self._escape
            and dialect.delimiter == "\t"
            and not head.startswith(b'"')
        )
        pieces, tidy = [], True
        for run in text.runs(dialect.find_edge):
            undecided = undecided and not dialect.has_doubled_quote(run.data)
            try:
                splitter.check_quotes(run)
                cells, run_is_tidy = splitter.split(run)
            except QuotesMayBeText as error:
                if undecided:
                    raise _ReadWithoutQuotes from error
                raise
            if not cells:
                continue
            if undecided and b'"' in run.data:
                if dialect.has_quote_in_bare_cell(run.data):
                    raise _ReadWithoutQuotes
                splitter.check_not_merged(run, len(cells[0]))
            splitter.check_no_header(run, cells, header.cells)
            columns.add(run, cells)
            pieces.append(piece_of(run, len(cells[0])))
            tidy = tidy and run_is_tidy
        details = {
            "dialect": [dialect.delimiter, dialect.quote, dialect.spaced, dialect.escape],
            "names": columns.names,
            "tidy": tidy,
        }
        return TextScan(columns.schema(text.path), pieces, details, [*header.warnings, *columns.warnings])

    def _character(self, option: str, words: Mapping[str, str]) -> str | None:
        if (value := self.options.get(option)) is None:
            return None
        if str(value).lower() in words:
            return words[str(value).lower()]
        if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value.isalnum() or value in "\r\n\0":
            raise bad_option(self, option, "one ASCII symbol, or none")
        return value


class Tsv(Csv):
    name = "tsv"
    usual_delimiter = "\t"
