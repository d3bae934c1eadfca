"""`template` makes text columns from fixed text and other columns. Nothing is evaluated."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.base import BlockStage, Context
from riffle_server.stages.rows import Rows

_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")


@dataclass(frozen=True, slots=True)
class Template:
    """Makes `column` from literals[0], fields[0], literals[1], ... There is one more literal than fields."""

    column: str
    literals: tuple[str, ...]
    fields: tuple[str, ...]


class TemplateStage(BlockStage[tuple[Template, ...]]):
    key = "template"

    @staticmethod
    def parse(node: Node, scope: Scope) -> tuple[Template, ...] | None:
        if node.is_off:
            return None
        entries = node.entries('new columns such as {input: "classify: {text}"}')
        return tuple(_template(column, entry) for column, entry in entries.items())

    @classmethod
    def settings(cls, options: tuple[Template, ...], source: Source) -> None:
        """Templates change no order unless they are tokenized, and then they count among those settings."""

    def prepare(self, context: Context) -> None:
        for template in self.options:
            self._fill(
                template, {name: pa.nulls(0, self.find_column(name, context).type) for name in template.fields}, 0
            )
            self.add_column(pa.field(template.column, pa.string()), template.fields)

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        return {each.column: self._fill(each, rows.columns, len(rows.numbers)) for each in self.digest(names)}

    def digest(self, names: Sequence[str]) -> list[Template]:
        return [template for template in self.options if template.column in names]

    def _fill(self, template: Template, columns: Mapping[str, pa.Array], count: int) -> pa.Array:
        import pyarrow.compute as pc

        parts = [pa.repeat(pa.scalar(template.literals[0], pa.string()), count)]
        for name, literal in zip(template.fields, template.literals[1:], strict=True):
            try:
                parts += [columns[name].cast(pa.string()), pa.scalar(literal, pa.string())]
            except pa.ArrowException:
                raise self.error(
                    f"template {template.column!r} cannot show column {name!r}, which holds {columns[name].type}, "
                    "as text. Use a column of text, numbers or dates."
                ) from None
        return pc.binary_join_element_wise(*parts, "", null_handling="replace", null_replacement="")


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
