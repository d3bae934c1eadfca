"""Finds the delimiter and the header at the head of a delimited file, and asks where the file does not tell."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count, islice
from typing import NamedTuple

from riffle import DataError
from riffle_server.formats.base import Ambiguous, ScanWarning
from riffle_server.formats.limits import MAX_COLUMNS
from riffle_server.formats.text.csv_records import Dialect, Record
from riffle_server.formats.text.text_file import count_lines

HEAD_BYTES = 4 << 20  # the header must end within this
_SAMPLE_RECORDS = 30
_DELIMITERS = ",\t;|"
_NUMBER = re.compile(rb"\s*-?\d+([.,]\d+)?\s*")
_YEAR = re.compile(rb"\s*(19|20)\d\d\s*")


class HeaderOptions(NamedTuple):
    delimiter: str | None
    header: bool | None  # None: there is one, unless it looks like data
    skip_rows: int | None  # lines above the header
    column_names: Sequence[str]


class Header(NamedTuple):
    dialect: Dialect
    cells: list[str]  # as written, stripped; empty for a column with no name
    stop: int  # where the data starts
    warnings: Sequence[ScanWarning] = ()


def find_header(path: str, head: bytes, usual: Dialect, options: HeaderOptions, as_released: bool) -> Header:
    start, delimiters = 0, options.delimiter or usual.delimiter + _DELIMITERS.replace(usual.delimiter, "")
    if stated := re.match(rb'"?sep=([\t -~])"?[,;\t]*(\r\n?|\n)', head):
        start, delimiters = stated.end(), options.delimiter or stated[1].decode()
    if options.skip_rows is not None:
        start = sum(map(len, head.splitlines(keepends=True)[: options.skip_rows]))
    body = head[start:]
    has_header = options.header or (options.header is None and not options.column_names)
    find_title = has_header and options.skip_rows is None
    present = [it for it in delimiters if it == delimiters[0] or it.encode() in body[: 1 << 16]]
    readings = (_read(body, Dialect(delimiter, usual.quote, escape=usual.escape), find_title) for delimiter in present)
    dialect, records = max(readings, key=lambda reading: _merit(reading[1]))
    if not records:
        return Header(dialect, list(options.column_names), start)
    first, rows = records[0], records[1:]
    where = f"{path}, line {1 + count_lines(head[: start + first.start])}"
    if len(first.cells) > MAX_COLUMNS or (has_header and start + first.stop == HEAD_BYTES):
        raise DataError(f"{where}: the header is too long, or has over {MAX_COLUMNS:,} columns. Check the `delimiter`.")
    warnings = []
    if titles := [record for record in dialect.records(body[: first.start]) if record.filled]:
        above = count_lines(head[: start + first.start])
        other = f"`skip_rows: {count_lines(head[: start + titles[0].start])}` if the first of them is the header"
        is_in_doubt = len(delimiters) > 1 and _may_be_one_column(titles, records)
        if is_in_doubt:
            other = f"`delimiter: none` if the file is one column whose cells hold {dialect.delimiter!r}"
        fix = f"Set the format's option `skip_rows: {above}` if they are a title, or {other}."
        if is_in_doubt and dialect.delimiter != usual.delimiter and not as_released:
            raise Ambiguous(f"{where}: this may be the header, but there are lines above it. {fix}")
        warnings.append(ScanWarning(f"Line {above + 1} is taken for the header, and those above are left out. {fix}"))
    if has_header and options.header is None and (doubt := _doubt_about(first, rows)):
        raise Ambiguous(
            f"{where}: this may not be the header, as {doubt}. If it is, set the format's option `header: true`. "
            "If not, give `column_names`, or `skip_rows` to pass over lines."
        )
    written = [cell.decode(errors="replace").strip() if has_header else "" for cell in first.cells]
    cells = _fit_trailing_separators(list(options.column_names) or written, rows if has_header else records)
    return Header(dialect, cells, start + (first.stop if has_header else first.start), warnings)


def column_names(cells: Sequence[str]) -> list[str]:
    """A different name for each column: `column_3` where there is none, and `name_2` for a repeat."""
    names: dict[str, None] = {}
    written = set(cells)
    for number, cell in enumerate(cells, 1):
        name = stem = cell or f"column_{number}"
        if name in names or (not cell and name in written):
            name = next(new for n in count(2) if (new := f"{stem}_{n}") not in names and new not in written)
        names[name] = None
    return list(names)


def _read(body: bytes, dialect: Dialect, find_title: bool) -> tuple[Dialect, list[Record]]:
    """The first records from the header on, without blank ones."""
    records = _sample(body, dialect)
    first = _title_length(records) if find_title else 0
    kept = [record for record in records[first:] if record.filled]
    if not dialect.spaced and _spaced_share(kept[:1]) == 1 and _spaced_share(kept[1:]) >= 0.5:
        return _read(body, Dialect(dialect.delimiter, dialect.quote, spaced=True, escape=dialect.escape), find_title)
    return dialect, kept


def _merit(records: list[Record]) -> tuple[int, ...]:
    """How many rows have the header's width, and then that width. Any table beats a single column."""
    width = len(records[0].cells) if records else 0
    return (sum(len(record.cells) == width for record in records[1:]), width) if width > 1 else ()


def _spaced_share(records: list[Record]) -> float:
    """The share of delimiters that a space follows."""
    spaced = [cell.startswith(b" ") for record in records for cell in record.cells[1:] if cell]
    return sum(spaced) / max(len(spaced), 1)


def _sample(body: bytes, dialect: Dialect) -> list[Record]:
    records: list[Record] = []
    filled = 0
    for record in islice(dialect.records(body), 100_000):
        records.append(record)
        if (filled := filled + bool(record.filled)) == _SAMPLE_RECORDS:
            break
    return records


def _title_length(records: list[Record]) -> int:
    """How many records lie above the header: notes of one or two cells, with a table of more columns below them."""
    notes: list[Record] = []
    for index, record in enumerate(records):
        if not record.filled:
            continue
        if notes and record.filled > max(note.filled for note in notes):
            below = [row for row in records[index + 1 :] if row.filled]
            is_table = sum(len(row.cells) >= record.filled for row in below) > len(below) / 2
            set_apart = not records[index - 1].filled
            titles = all(note.filled == 1 and (record.filled > 2 or note.cells[0].startswith(b"#")) for note in notes)
            if is_table and (set_apart or titles):
                return index
        if record.filled > 2 or not record.cells[0].strip():
            break
        notes.append(record)
    return 0


def _may_be_one_column(titles: list[Record], table: list[Record]) -> bool:
    """Whether single cells lie right above the header, and no column has a name above numbers, as tables do."""
    if any(len(title.cells) > 1 for title in titles) or titles[-1].stop < table[0].start:
        return False
    columns = zip(*(record.cells for record in table), strict=False)
    return not any(
        cells and not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, cells)) for name, *cells in columns
    )


def _doubt_about(header: Record, rows: list[Record]) -> str | None:
    """Why the first record may be something else than the one line of names."""
    numbers = [cell for cell in header.cells if _NUMBER.fullmatch(cell)]
    if numbers and not (len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers))):
        return f"it holds the number {numbers[0].decode().strip()}"
    columns = list(zip(*(row.cells for row in rows if row.cells != header.cells), strict=False))
    for name, column in zip(header.cells, columns, strict=False):
        if len(header.cells) > 1 and name.strip() and column.count(name) > 1:
            return f"{name.decode(errors='replace')[:40]!r} is also a value of its column"
    numeric = [column for column in columns if len(column) > 2 and all(map(_NUMBER.fullmatch, column[1:]))]
    labels = {column[0].strip() for column in numeric} - {b""}
    if labels and (len(labels) > 1 or not rows[0].cells[0]) and not any(map(_NUMBER.fullmatch, labels)):
        return "the next line has words above the numbers, like a second header or a line of units"
    return None


def _fit_trailing_separators(cells: list[str], rows: list[Record]) -> list[str]:
    """Gives the header the width of the rows, where only one of the two ends in separators."""
    widths = {len(row.cells) for row in rows}
    if len(widths) != 1:
        return cells
    [width] = widths
    if any(cells[width:]) or any(cell.strip() for row in rows for cell in row.cells[len(cells) :]):
        return cells
    return (cells + [""] * width)[:width]
