"""Turns columns of cells into numbers and booleans, but only where every cell plainly is one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from riffle_server.formats.text.csv_grid import Grid, matches

Columns = Mapping[str, pa.Array]  # of one length

TYPE_NAMES = ("string", "bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))

_INTEGER = r"-?(0|[1-9]\d*)"  # a plus sign or a leading zero makes a code
_NOT_FINITE = r"(?i:nan|-?inf(inity)?)"
# What spreadsheets (#N/A, #DIV/0!, in any language), R and databases write in place of a value.
_MISSING = r"#(N/[AD]|NV|¡?[A-Z][A-Z/0]*[!?])|NA|<NA>|(?i:n/a|null)|\\N"
_GROUP_MARKS = {".": "[, \u00a0\u202f]", ",": "[. \u00a0\u202f]"}
_FIRST_CELLS = 16
# How accounts and typeset text write numbers: (5), 5-, a true minus sign, and full-width digits.
_TYPESET = dict(zip("\u2212\uff0d\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))), "--.0123456789", strict=True))
_NEGATIVE = r"^\(([\d.,]+)\)$|^([\d.,]+)-$"


def _fraction(point: str) -> str:
    # 1e5 is as likely a code as a number, so an exponent needs a sign, or a point before it.
    return rf"-?(0|[1-9]\d*)?[{point}]\d+([eE][-+]?\d+)?|{_INTEGER}[eE][-+]\d+"


def _grouped(point: str) -> str:
    return rf"-?[1-9]\d{{0,2}}({_GROUP_MARKS[point]}\d{{3}})+([{point}]\d+)?"


class Cells:
    """How a file spells its numbers and missing values."""

    def __init__(self, decimal: str | None, nulls: Sequence[str]) -> None:
        self._decimal = decimal
        self._nulls = pa.array(nulls, pa.string())
        self._blanks = pa.array(["", *nulls], pa.string())
        self._float = f"{_INTEGER}|{_fraction('.')}|{_NOT_FINITE}"
        self._any_number = f"{self._float}|{_fraction(',')}|{_grouped('.')}|{_grouped(',')}"

    def convert(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """Raises ArrowInvalid if a cell is not of `type`."""
        if pa.types.is_null(type):
            return pa.nulls(len(cells))
        if pa.types.is_string(type) or pa.types.is_large_string(type):
            return (_without(cells, self._nulls) if len(self._nulls) else cells).cast(type)
        values = self._trimmed(cells)
        try:
            return self._with_decimal_point(values).cast(type)
        except pa.ArrowInvalid:
            return self._with_decimal_point(_respelled(values)).cast(type)

    def kinds_of(self, columns: Columns) -> dict[str, set[str]]:
        """For each column, some of the kinds that `type_of` knows."""
        found = {}
        if heads := _heads(columns):
            found = {name: {"text"} for name, kinds in self.kinds_of(heads).items() if "text" in kinds}
        values = self._values({name: cells for name, cells in columns.items() if name not in found})
        kinds = self._kind_of(values)
        found |= {name: {kind} for name, kind in kinds.items()}
        texts, _ = values.split([kinds[name] == "text" for name in values.names])
        texts, _ = texts.split(texts.matches(_MISSING).any(axis=1))
        missing = texts.matches(_MISSING)
        found |= {name: {"missing", kind} for name, kind in self._kind_of(texts.without(missing)).items()}
        # NA may be a word, but a spreadsheet's error is in doubt even alone: other shards may hold the numbers.
        for name in texts.split((missing & texts.matches("#.*")).any(axis=1))[0].names:
            found[name].add("error")
        return found

    def may_be_numbers(self, columns: Columns) -> list[str]:
        """Those columns of text that would be all numbers, were a type stated for them."""
        heads = self._kind_of(self._values(_heads(columns)).map(_respelled))
        values = self._values({name: cells for name, cells in columns.items() if heads.get(name) != "text"})
        return [name for name, kind in self._kind_of(values.map(_respelled)).items() if kind in ("int", "float")]

    def first_missing(self, columns: Columns) -> dict[str, int]:
        values = self._values(columns)
        return values.first_rows(values.matches(_MISSING))

    def first_ambiguous(self, columns: Columns) -> dict[str, int]:
        values = self._values(columns)
        return values.first_rows(~values.matches(self._float, for_null=True))

    def first_grouped(self, columns: Columns) -> dict[str, int]:
        """The first number such as 12.000, in the columns where every point may separate thousands."""
        values, _ = self._values({} if self._decimal else columns).split_by(f"{_INTEGER}|{_grouped(',')}|{_MISSING}")
        return values.first_rows(values.matches(_grouped(",")))

    def _kind_of(self, values: Grid) -> dict[str, str]:
        kinds = dict.fromkeys(values.names, "text")
        empty, values = values.split(values.mask(values.cells.is_null(), True).all(axis=1))
        bools, values = values.split_by("(?i:true|false)")
        if self._decimal:
            spelled = f"{_INTEGER}|{_fraction(self._decimal)}|{_grouped(self._decimal)}|{_NOT_FINITE}"
            values = values.split_by(spelled)[0].map(self._with_decimal_point)
        integers, values = values.split_by(_INTEGER)
        floats, values = values.split_by(self._float)
        ambiguous, _ = values.split_by(self._any_number)
        is_not_finite = floats.matches(_NOT_FINITE, for_null=True)
        not_finite, floats = floats.without(is_not_finite).split(is_not_finite.all(axis=1))
        found = {"null": empty, "bool": bools, "int": integers, "float": floats, "not finite": not_finite}
        kinds |= {name: kind for kind, grid in (*found.items(), ("ambiguous", ambiguous)) for name in grid.names}
        kinds |= {name: _kind_of_integers(cells) for name, cells in _with_large_numbers(integers).columns()}
        return kinds | {name: "text" for name, cells in _with_large_numbers(floats).columns() if not _is_exact(cells)}

    def _values(self, columns: Columns) -> Grid:
        return Grid.of(columns).map(self._trimmed)

    def _trimmed(self, cells: pa.Array) -> pa.Array:
        return _without(pc.ascii_trim_whitespace(cells), self._blanks)

    def _with_decimal_point(self, values: pa.Array) -> pa.Array:
        if not self._decimal:
            return values
        ungrouped = pc.replace_substring_regex(values, _GROUP_MARKS[self._decimal], "")
        values = pc.if_else(matches(values, _grouped(self._decimal)), ungrouped, values)
        return pc.replace_substring(values, self._decimal, ".")


def type_of(kinds: set[str]) -> pa.DataType | None:
    """The type of a column whose runs have these kinds, or None if it can be read in two ways."""
    if "missing" in kinds:
        others = type_of(kinds - {"missing", "error"})
        return pa.string() if others == pa.string() or (others == pa.null() and "error" not in kinds) else None
    kinds = kinds - {"null"}
    if not kinds:
        return pa.null()
    if kinds == {"bool"}:
        return pa.bool_()
    if kinds <= {"int", "long"}:
        return pa.int64()
    if kinds == {"not finite"} or kinds & {"bool", "long", "text"}:
        return pa.string()
    return None if "ambiguous" in kinds or kinds - {"int", "not finite"} == {"grouped"} else pa.float64()


def _kind_of_integers(values: pa.Array) -> str:
    """An "int" is exact as a float too, and a "long" only as an int64."""
    try:
        low, high = pc.min_max(values.cast(pa.int64())).as_py().values()
    except pa.ArrowInvalid:
        return "text"
    return "long" if max(-(low or 0), high or 0) > 1 << 53 else "int"


def _is_exact(finite: pa.Array) -> bool:
    """Whether floats hold these numbers, with every digit of the whole ones."""
    integers = finite.filter(matches(finite, _INTEGER))
    return _kind_of_integers(integers) == "int" and pc.all(pc.is_finite(finite.cast(pa.float64()))).as_py()


def _with_large_numbers(numbers: Grid) -> Grid:
    is_large = pc.greater_equal(pc.abs(numbers.cells.cast(pa.float64())), 2.0**53)
    return numbers.split(numbers.mask(is_large, False).any(axis=1))[0]


def _heads(columns: Columns) -> Columns:
    """The first cells of long columns. They settle it for nearly all text."""
    return {name: cells[:_FIRST_CELLS] for name, cells in columns.items() if len(cells) > _FIRST_CELLS}


def _respelled(values: pa.Array) -> pa.Array:
    if pc.string_is_ascii(values).false_count:
        for typeset, plain in _TYPESET.items():
            values = pc.replace_substring(values, typeset, plain)
    return pc.replace_substring_regex(values, _NEGATIVE, r"-\1\2")


def _without(cells: pa.Array, nulls: pa.Array) -> pa.Array:
    missing = pc.is_in(cells, nulls)
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells
