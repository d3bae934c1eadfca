"""Splits runs of a delimited file into columns of cells, and checks them as the scan goes by."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from riffle import DataError
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.text.csv_records import Dialect
from riffle_server.formats.text.text_file import Run, count_lines

BACKSLASHED_QUOTES = (
    "a quote inside a quoted cell has a backslash before it, as Spark writes it. Set the format's option "
    "`escape: backslash`, or `quote: none` if quotes and backslashes are ordinary text in this file."
)


class QuotesMayBeText(DataError):
    """The run cannot be read with quoting, but may well be without."""

    line = 0


class _OptionMayHelp(QuotesMayBeText, Ambiguous):
    """Nothing shows that the file is damaged."""


class BackslashedQuotes(_OptionMayHelp):
    """It would be read with the option `escape`."""


class Splitter:
    def __init__(self, path: str, dialect: Dialect, width: int) -> None:
        self._path = path
        self._dialect = dialect
        self._width = width

    def split_tidy(self, data: pa.Buffer, wanted: Sequence[int]) -> list[pa.Array]:
        """The wanted columns of a run that has only full records and empty lines, or else ArrowInvalid."""
        if data[:3].to_pybytes() == "\ufeff".encode():  # Arrow would drop this character from the first cell
            data = pa.py_buffer(b"\n" + data.to_pybytes())
        names = [str(index) for index in wanted]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=data.size + 1, column_names=list(map(str, range(self._width)))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.delimiter,
                quote_char=self._dialect.quote or False,
                escape_char=self._dialect.escape or False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string()), include_columns=names
            ),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def split(self, run: Run) -> tuple[list[pa.Array], bool]:
        """All columns without the blank rows, and whether `split_tidy` gives the same."""
        if self._dialect.spaced or self._dialect.has_literal_escape(run.data):
            return self._split_in_python(run), False
        try:
            columns = self.split_tidy(pa.py_buffer(run.data), range(self._width))
        except pa.ArrowInvalid:
            return self._split_in_python(run), False
        blank = pa.repeat(True, len(columns[0]))
        for column in columns:
            blank = pc.and_(blank, pc.equal(pc.ascii_trim(column, " \t"), ""))
            if not blank.true_count:
                return columns, True
        return [column.filter(pc.invert(blank)) for column in columns], False

    def check_quotes(self, run: Run) -> None:
        if (offset := self._dialect.first_bad_quote(run.data)) is not None:
            raise self._unreadable(
                run,
                offset,
                "a quote opens a cell but does not close it. The file may be cut short. Double the quotes inside "
                "quoted cells, or if quotes are ordinary text in this file, set the format's option `quote: none`.",
                is_damage=self._dialect.is_never_closed(run.data, offset),
            )

    def check_not_merged(self, run: Run, rows: int) -> None:
        """Refuses a run whose lines are all full records, and which quoting reads as fewer."""
        lines = count_lines(run.data.strip(b"\r\n")) + 1
        if self._width > 1 and rows < lines == run.data.count(self._dialect.delimiter.encode()) / (self._width - 1):
            for record in self._dialect.records(run.data):
                if any(map(count_lines, record.cells)):
                    raise Ambiguous(
                        f"{self._path}, line {run.line_at(record.start)}: a quote here may open a cell of several "
                        "lines, or be ordinary text. Set the format's option `quote` to '\"' or to none."
                    )

    def check_no_header(self, run: Run, columns: list[pa.Array], header: Sequence[str]) -> None:
        if self._width > 1 and any(header) and (first := pc.ends_with(columns[0], header[0])).true_count:
            same = reduce(pc.and_, map(pc.equal, columns[1:], header[1:]), first)
            if same.true_count:
                raise self.error_at(
                    run, pc.index(same, True).as_py(), "the header comes again. Remove this line", DataError
                )

    def error_at(self, run: Run, row: int, message: str, kind: type[DataError] = Ambiguous) -> DataError:
        return self.errors_at(run, [(row, message)], kind)[0]

    def errors_at(
        self, run: Run, faults: Sequence[tuple[int, str]], kind: type[DataError] = Ambiguous
    ) -> list[DataError]:
        """An error for each row and message. One trip through the run finds all their lines."""
        rows = {row for row, _ in faults}
        records = islice((each for each in self._dialect.records(run.data) if each.filled), max(rows, default=-1) + 1)
        lines = {row: run.line_at(record.start) for row, record in enumerate(records) if row in rows}
        return [kind(f"{self._path}, line {lines[row]}: {message}.") for row, message in faults]

    def _unreadable(self, run: Run, offset: int, message: str, is_damage: bool) -> QuotesMayBeText:
        kind = QuotesMayBeText if is_damage else _OptionMayHelp
        if self._dialect.has_backslashed_quotes(run.data, offset):
            kind, message = BackslashedQuotes, BACKSLASHED_QUOTES
        error = kind(f"{self._path}, line {run.line_at(offset)}: {message}")
        error.line = run.line_at(offset)
        return error

    def _all_misfit(self, run: Run) -> bool:
        """Whether several records all lack the header's width, which is then more likely wrong than they are."""
        widths = [len(record.cells) for record in islice(self._dialect.records(run.data), 30) if record.filled]
        return len(widths) > 1 and self._width not in widths

    def _split_in_python(self, run: Run) -> list[pa.Array]:
        rows = []
        for record in self._dialect.records(run.data):
            if not record.filled:
                continue
            if len(record.cells) != self._width:
                text = run.data[record.start : record.stop][:60].decode(errors="ignore").rstrip("\r\n")
                delimiter = "`delimiter: none`" if self._width == 1 else "`delimiter` or `skip_rows`"
                raise self._unreadable(
                    run,
                    record.start,
                    f"{text!r} has {len(record.cells)} cells, but the header has {self._width}, with "
                    f"{self._dialect.delimiter!r} as the delimiter. Fix the line, quoting cells that hold the "
                    f"delimiter, or set the format's option {delimiter}.",
                    is_damage=self._width > 1 and not self._all_misfit(run),
                )
            rows.append(record.cells)
        return [pa.array([row[index] for row in rows], pa.string()) for index in range(self._width)]
