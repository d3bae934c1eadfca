"""Turns columns of cells into numbers and booleans, but only where every cell plainly is one."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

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

    def may_be_numbers(self, cells: pa.Array) -> bool:
        """Whether cells that are text would all be numbers, were a type stated for them."""
        # The first cells settle it for nearly all text.
        kinds = (self._kind_of(_respelled(self._trimmed(some).drop_null())) for some in (cells[:_FIRST_CELLS], cells))
        return next(kinds) != "text" and next(kinds) in ("int", "float")

    def kinds_of(self, cells: pa.Array) -> set[str]:
        """Some of the kinds that `type_of` knows."""
        if len(cells) > _FIRST_CELLS and "text" in self.kinds_of(cells.slice(0, _FIRST_CELLS)):
            return {"text"}
        values = self._trimmed(cells).drop_null()
        kind = self._kind_of(values)
        if kind == "text" and (missing := _matches(values, _MISSING)).true_count:
            # NA may be a word, but a spreadsheet's error is in doubt even alone: other shards may hold the numbers.
            errors = {"error"} if pc.starts_with(values.filter(missing), "#").true_count else set()
            return {"missing", *errors, self._kind_of(values.filter(pc.invert(missing)))}
        return {kind}

    def first_missing(self, cells: pa.Array) -> int:
        return int(pc.index(_matches(self._trimmed(cells), _MISSING), True).as_py())

    def first_ambiguous(self, cells: pa.Array) -> int:
        return int(pc.index(_matches(self._trimmed(cells), self._float), False).as_py())

    def first_grouped(self, cells: pa.Array) -> int | None:
        """The first number such as 12.000, if every point among `cells` may separate thousands."""
        values = self._trimmed(cells)
        if self._decimal or not _all_match(values, f"{_INTEGER}|{_grouped(',')}|{_MISSING}"):
            return None
        return int(pc.index(_matches(values, _grouped(",")), True).as_py())

    def _kind_of(self, values: pa.Array) -> str:
        if not len(values):
            return "null"
        if _all_match(values, "(?i:true|false)"):
            return "bool"
        if self._decimal:
            spelled = f"{_INTEGER}|{_fraction(self._decimal)}|{_grouped(self._decimal)}|{_NOT_FINITE}"
            if not _all_match(values, spelled):
                return "text"
            values = self._with_decimal_point(values)
        if _all_match(values, _INTEGER):
            return _kind_of_integers(values)
        if not _all_match(values, self._float):
            return "ambiguous" if _all_match(values, self._any_number) else "text"
        finite = values.filter(pc.invert(_matches(values, _NOT_FINITE)))
        if not len(finite):
            return "not finite"
        integers = finite.filter(_matches(finite, _INTEGER))
        exact = _kind_of_integers(integers) == "int" and pc.all(pc.is_finite(finite.cast(pa.float64()))).as_py()
        return "float" if exact else "text"

    def _trimmed(self, cells: pa.Array) -> pa.Array:
        return _without(pc.ascii_trim_whitespace(cells), self._blanks)

    def _with_decimal_point(self, values: pa.Array) -> pa.Array:
        if not self._decimal:
            return values
        ungrouped = pc.replace_substring_regex(values, _GROUP_MARKS[self._decimal], "")
        values = pc.if_else(_matches(values, _grouped(self._decimal)), ungrouped, values)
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


def _respelled(values: pa.Array) -> pa.Array:
    if pc.string_is_ascii(values).false_count:
        for typeset, plain in _TYPESET.items():
            values = pc.replace_substring(values, typeset, plain)
    return pc.replace_substring_regex(values, _NEGATIVE, r"-\1\2")


def _without(cells: pa.Array, nulls: pa.Array) -> pa.Array:
    missing = pc.is_in(cells, nulls)
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def _all_match(values: pa.Array, pattern: str) -> bool:
    return bool(pc.all(_matches(values, pattern)).as_py())
