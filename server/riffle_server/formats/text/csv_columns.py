"""Finds the type of each column of a delimited file, run by run, and asks where the cells leave it in doubt."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping

import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Ambiguous, ScanWarning
from riffle_server.formats.options import spelled
from riffle_server.formats.schema import WRITTEN_AS_TEXT
from riffle_server.formats.text.csv_header import Header, column_names
from riffle_server.formats.text.csv_splitter import Splitter
from riffle_server.formats.text.csv_types import Cells, Columns, type_of
from riffle_server.formats.text.text_file import Run

_TOTALS = re.compile(r"((Grand|GRAND) (?i:totals?)|Totals?|TOTALS?|Sum|SUM):?")


class ColumnTypes:
    """Gathers what the cells of each column allow."""

    def __init__(self, splitter: Splitter, header: Header, cells: Cells, types: str | Mapping[str, str]) -> None:
        self.names = column_names(header.cells)
        self._unnamed = {name for name, cell in zip(self.names, header.cells, strict=True) if not cell}
        self._splitter = splitter
        self._has_semicolons = header.dialect.delimiter == ";"  # as where 12.000 is twelve thousand
        self._cells = cells
        stated = dict.fromkeys(self.names, types) if isinstance(types, str) else types
        self._stated = {str(name): pa.type_for_alias(alias) for name, alias in stated.items()}
        self._kinds: dict[str, set[str]] = {name: set() for name in self.names}
        self.warnings: list[ScanWarning] = []
        self._questions: dict[str, DataError] = {}
        self._totals: DataError | None = None  # set while the last row seen looks like a row of totals

    def add(self, run: Run, columns: list[pa.Array]) -> None:
        undecided = {}
        for (name, kinds), cells in zip(self._kinds.items(), columns, strict=True):
            if name in self._stated and not self._fits(cells, self._stated[name]):
                raise self._misfit(run, name, cells)
            if "text" not in kinds and (name not in self._stated or name in self._unnamed):
                undecided[name] = cells
        for name, kinds in self._kinds_of(run, undecided).items():
            self._kinds[name] |= kinds
        if rows := len(columns[0]):
            self._totals = self._question_about_totals(run, rows - 1, columns)

    def schema(self, path: str) -> pa.Schema:
        if self._totals:
            raise self._totals
        if self.names and (unknown := self._stated.keys() - self._kinds.keys()):
            raise Ambiguous(
                f"{path} has no column {min(unknown)!r}, which the format's option `types` names. "
                f"Its columns are: {', '.join(self.names[:50])}."
            )
        fields = []
        for name, kinds in self._kinds.items():
            if name in self._unnamed and kinds <= {"null"}:
                continue
            type = self._stated[name] if name in self._stated else type_of(kinds)
            if type is None:
                raise self._questions[name]
            inferred = name not in self._stated and type != pa.string()
            fields.append(pa.field(name, type, metadata={WRITTEN_AS_TEXT: b"1"} if inferred else None))
        return pa.schema(fields)

    def _kinds_of(self, run: Run, columns: Columns) -> dict[str, set[str]]:
        """Also notes what to ask, should a column's type stay in doubt."""
        kinds = self._cells.kinds_of(columns)

        def having(kind: str) -> Columns:
            return {name: cells for name, cells in columns.items() if kind in kinds[name]}

        grouped = self._cells.first_grouped(having("float")) if self._has_semicolons else {}
        kinds |= {name: kinds[name] - {"float"} | {"grouped"} for name in grouped}
        numbers = self._cells.may_be_numbers(having("text"))
        self.warnings += [_about_spelling(name) for name in numbers if name not in self._stated]

        columns = {name: each for name, each in columns.items() if "text" not in kinds[name]}
        columns = {name: each for name, each in columns.items() if name not in self._questions}
        missing = self._cells.first_missing(having("missing"))
        rows = grouped | self._cells.first_ambiguous(having("ambiguous")) | missing
        doubts = {
            name: _doubt(name, columns[name][rows[name]].as_py(), name in missing) for name in columns if name in rows
        }
        errors = self._splitter.errors_at(run, [(rows[name], doubt) for name, doubt in doubts.items()])
        self._questions.update(zip(doubts, errors, strict=True))
        return kinds

    def _fits(self, cells: pa.Array, type: pa.DataType) -> bool:
        try:
            self._cells.convert(cells, type)
        except pa.ArrowInvalid:
            return False
        return True

    def _misfit(self, run: Run, name: str, cells: pa.Array) -> DataError:
        type = self._stated[name]
        row = bisect_left(range(len(cells)), True, key=lambda last: not self._fits(cells[: last + 1], type))
        return self._splitter.error_at(
            run,
            row,
            f"{cells[row].as_py()[:60]!r} in column {name!r} is not of type {type}. Fix it, change the format's "
            "option `types`, or list it in `nulls` if it marks a missing value",
        )

    def _question_about_totals(self, run: Run, row: int, columns: list[pa.Array]) -> DataError | None:
        name, label = self.names[0], columns[0][row].as_py()
        if name in self._stated or not _TOTALS.fullmatch(label.strip()):
            return None
        last = {name: cells[row:] for name, cells in zip(self.names[1:], columns[1:], strict=True)}
        kinds = set().union(*self._cells.kinds_of(last).values())
        if "text" in kinds or kinds <= {"null", "missing", "error"}:
            return None
        return self._splitter.error_at(
            run,
            row,
            "the last line seems to hold totals, not a sample. To keep it, set the format's option "
            f"`types: {{{spelled(name)}: string}}`. To leave it out, also give the source "
            f"`where: [[{spelled(name)}, not in, [{spelled(label)}]]]`",
        )


def _doubt(name: str, value: str, may_be_missing: bool) -> str:
    if may_be_missing:
        value, doubt = value.strip(), "may stand for a missing value, or make the whole column text"
        fix = f"`nulls: [{spelled(value)}]`"
    else:
        value, doubt = value[:60], "may have a decimal mark or a thousands separator, or be text"
        fix = '`decimal` to "," or "."'
    return (
        f"{value!r} in column {name!r} {doubt}. Set the format's option {fix}, or `types: {{{spelled(name)}: string}}`"
    )


def _about_spelling(name: str) -> ScanWarning:
    return ScanWarning(
        f"Column {name!r} is text, since its numbers include some like (5) or 5-, or with typeset signs or digits. "
        f"Set the format's option `types: {{{spelled(name)}: float64}}` to read them as numbers, or "
        f"`types: {{{spelled(name)}: string}}`.",
        name,
    )
