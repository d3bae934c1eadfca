"""The keys that choose and reshape a source's rows: `where`, `template` and `columns`."""

import datetime
import math
import numbers
import re
from decimal import Decimal
from typing import Any

from riffle_server.recipe.node import Node
from riffle_server.recipe.values import Condition, Operator, Template

_OPERATORS: dict[str, Operator] = {
    "=": "==",
    "==": "==",
    "!=": "!=",
    "<": "<",
    "<=": "<=",
    ">": ">",
    ">=": ">=",
    "in": "in",
    "not in": "not in",
}
_CONDITION = 'a condition such as [score, ">=", 3]'
_CONDITIONS = 'a list of conditions such as [[score, ">=", 3], [lang, in, [en, de]]]'
_COLUMNS = "a list of columns such as [input, target], or {new: old} to rename"
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")


def parse_where(node: Node) -> tuple[tuple[Condition, ...], ...]:
    if node.is_off or node.value == []:
        return ()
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
    operator = _OPERATORS.get(" ".join(spelled.item.text.lower().split()))
    if operator is None:
        raise spelled.expected(f"one of {', '.join(_OPERATORS)}")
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


def parse_templates(node: Node) -> tuple[Template, ...]:
    if node.is_off:
        return ()
    entries = node.entries('new columns such as {input: "classify: {text}"}')
    return tuple(_template(column, entry) for column, entry in entries.items())


def _template(column: str, node: Node) -> Template:
    text = "" if node.value == "" else node.text('text such as "classify: {text}"')
    literals: list[list[str]] = [[]]
    fields = []
    for part in _TEMPLATE_PART.finditer(text):
        if part[1]:
            fields.append(part[1])
            literals.append([])
        elif part[0] in ("{", "}"):
            raise node.error(
                f"the {part[0]} at character {part.start() + 1} does not enclose a column's name. "
                f"Write {{name}} for a column, and {part[0] * 2} for the brace itself."
            )
        else:
            literals[-1].append(part[0][0] if part[0] in ("{{", "}}") else part[0])
    return Template(column, tuple(map("".join, literals)), tuple(fields))


def parse_columns(node: Node) -> tuple[tuple[str, str], ...] | None:
    if node.value is None or node.value is False:
        return None
    columns: dict[str, str] = {}
    for member in node.one_or_more(_COLUMNS):
        renamed = member.entries(_COLUMNS) if member.is_mapping else {member.text(_COLUMNS): member}
        for new, old in renamed.items():
            if new in columns:
                raise old.error(f"column {new!r} is given twice. Remove or rename one.")
            columns[new] = old.text("the name of the column to rename")
    return tuple(columns.items())
