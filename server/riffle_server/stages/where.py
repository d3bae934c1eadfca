"""`where` keeps the rows that meet conditions on their columns."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from riffle_server.formats.schema import conform
from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.stages.base import Context, Filter
from riffle_server.stages.rows import Mask, Rows, ShardInfo

_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_OPERATORS = ("=", *_COMPARISONS, "in", "not in")
_CONDITION = 'a condition such as [score, ">=", 3]'
_CONDITIONS = 'a list of conditions such as [[score, ">=", 3], [lang, in, [en, de]]]'


@dataclass(frozen=True, slots=True)
class Condition:
    column: str
    operator: str  # one of _OPERATORS, with "==" for "="
    value: Any  # a scalar or None; a tuple of them for "in" and "not in"


Clauses = tuple[tuple[Condition, ...], ...]  # a row stays if all conditions of any one clause hold


class WhereStage(Filter[Clauses]):
    key = "where"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Clauses | None:
        if node.is_off or node.value == []:
            return None
        clauses = _clauses(node)
        if scope.inherited and not all(any({*each} <= {*own} for each in scope.inherited) for own in clauses):
            scope.notes.append(
                f"{node.place}: this `where` replaces that of its group, so rows that the group leaves out may come. "
                "Repeat the group's conditions here, or move them from the group to the members that need them."
            )
        return clauses

    def prepare(self, context: Context) -> None:
        self.reads = tuple(dict.fromkeys(each.column for clause in self.options for each in clause))
        self._meets({name: pa.nulls(0, self.find_column(name, context).type) for name in self.reads})

    def keep(self, rows: Rows) -> Mask:
        return self._meets(rows.columns)

    def verdict(self, shard: ShardInfo, first: int, count: int) -> bool | None:
        """A shard's hive folders alone may show that it keeps no row."""
        known = {name: [value] for name, value in shard.folders.items() if name in self.reads}
        if not known:
            return None
        row = conform(pa.RecordBatch.from_pydict(known), pa.schema(map(self.schema.field, known)))
        tests = ((each for each in clause if each.column in known) for clause in self.options)
        return None if any(all(self._test(each, row[each.column])[0] for each in clause) for clause in tests) else False

    def _meets(self, columns: Mapping[str, pa.Array]) -> Mask:
        tests = ((self._test(each, columns[each.column]) for each in clause) for clause in self.options)
        return reduce(np.logical_or, (reduce(np.logical_and, clause) for clause in tests))

    def _test(self, condition: Condition, column: pa.Array) -> Mask:
        try:
            return np.asarray(_compare(column, condition.operator, condition.value))
        except (pa.ArrowException, OverflowError):
            raise self.error(
                f"`where` cannot compare column {condition.column!r}, which holds {column.type}, with "
                f"{condition.value!r}. Give a value of the column's type; quote it if it is text."
            ) from None


def _compare(column: pa.Array, operator: str, value: Any) -> pa.Array:
    import pyarrow.compute as pc

    if value is None:
        return column.is_null() if operator == "==" else column.is_valid()
    values = _operands(value if isinstance(value, tuple) else (value,), column.type)
    if pa.types.is_null(column.type):
        column = column.cast(values.type)
    if operator in _COMPARISONS:
        return pc.call_function(_COMPARISONS[operator], [column, values[0]]).fill_null(False)
    pc.equal(column[:0], values[:0])  # `is_in` alone would quietly turn numbers into text
    found = pc.is_in(column, value_set=values)
    return found if operator == "in" else pc.invert(found)


def _operands(values: tuple[object, ...], kind: pa.DataType) -> pa.Array:
    """The values of a condition, in a type that compares with a column of `kind` if any should."""
    if kind == pa.uint64() and all(type(value) is int and value >= 0 for value in values):
        return pa.array(values, kind)  # hashes may not fit in int64
    array = pa.array(values)
    is_written_time = pa.types.is_temporal(kind) and pa.types.is_string(array.type)
    return array.cast(kind) if is_written_time or pa.types.is_null(array.type) else array


def _clauses(node: Node) -> Clauses:
    members = node.members(_CONDITIONS)
    if not members[0].is_list:
        return ((_condition(node),),)
    if not members[0].members(_CONDITION)[0].is_list:
        return (tuple(map(_condition, members)),)
    return tuple(tuple(map(_condition, alternative.members(_CONDITIONS))) for alternative in members)


def _condition(node: Node) -> Condition:
    parts = node.members(_CONDITION)
    if len(parts) != 3:
        raise node.error(
            f"a condition has a column, an operator and a value, not {len(parts)} parts. Write {_CONDITION}."
        )
    column, spelled, operand = parts
    name = column.text("the name of a column")
    operator = " ".join(spelled.item.text.lower().split())
    if operator not in _OPERATORS:
        raise spelled.expected(f"one of {', '.join(_OPERATORS)}")
    operator = "==" if operator == "=" else operator
    if operator in ("in", "not in"):
        members = [] if operand.value == [] else operand.members(f"a list after `{operator}`, such as [en, de]")
        return Condition(name, operator, tuple(map(_operand, members)))
    if operand.value is None and operator not in ("==", "!="):
        raise operand.error(f"`{operator}` cannot compare with null. Give a value, or use = or !=.")
    return Condition(name, operator, _operand(operand))


def _operand(node: Node) -> Any:
    value = node.value
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise node.expected("a number that fits in 64 bits", "If it is a code, put quotes around it.")
        return value
    if isinstance(value, numbers.Real | Decimal) and math.isfinite(value):
        return float(value)
    raise node.expected("one text, finite number, true, false or null", "To match any of several values, use `in`.")
