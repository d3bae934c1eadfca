"""What a source does to each row: `where`, then `template`, then `tokenize` and `columns`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from functools import reduce

import pyarrow as pa

from riffle import RecipeError
from riffle_server.recipe.values import Condition, Source, Template
from riffle_server.stages.tokenizer import Tokenizer

TOKENS = "input_ids"
_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_ARROW_ERRORS = (pa.ArrowException, OverflowError)


def columns_used(source: Source) -> set[str] | None:
    """The names of all stored columns that a source may need; None if it keeps every column."""
    if source.columns is None:
        return None
    used = {old for _, old in source.columns} | {each.column for clause in source.where for each in clause}
    return used.union(
        *(template.fields for template in source.templates), [source.tokenize.column] if source.tokenize else []
    )


def _operands(values: tuple[object, ...], kind: pa.DataType) -> pa.Array:
    """The values of a condition, in a type that compares with a column of `kind` if any should."""
    if kind == pa.uint64() and all(type(value) is int and value >= 0 for value in values):
        return pa.array(values, kind)  # hashes may not fit in int64
    array = pa.array(values)
    is_written_time = pa.types.is_temporal(kind) and pa.types.is_string(array.type)
    return array.cast(kind) if is_written_time or pa.types.is_null(array.type) else array


class RowSteps:
    """A source's steps, checked against the schema of its shards. Threads may share it."""

    def __init__(self, source: Source, stored: pa.Schema, tokenizer: Tokenizer | None) -> None:
        self._source, self._stored = source, stored
        self._templates = {template.column: template for template in source.templates}
        nothing = pa.RecordBatch.from_pylist([], stored)
        self._check_columns("where", self._where_columns(), stored.names)
        self.keep(nothing)
        fields = {field.name: field for field in stored}
        for template in source.templates:
            self._check_columns(f"template {template.column!r}", template.fields, stored.names)
            fields[template.column] = pa.field(template.column, self._fill(template, nothing).type)
        self._text = self._text_column(fields)
        self.tokenizer = tokenizer if self._text else None
        if self.tokenizer:
            fields[TOKENS] = pa.field(TOKENS, self.tokenizer.type)
        self._old_names = dict(source.columns or zip(fields, fields, strict=True))
        self._check_columns("columns", self._old_names.values(), list(fields))
        if self.tokenizer and TOKENS not in self._old_names.values():
            self._old_names[TOKENS] = TOKENS
        self.schema = pa.schema(fields[old].with_name(new) for new, old in self._old_names.items())

    @property
    def tokenized_column(self) -> str | None:
        return next(new for new, old in self._old_names.items() if old == TOKENS) if self.tokenizer else None

    def inputs(self, outputs: Sequence[str]) -> pa.Schema:
        """The stored columns that `keep` and `apply` need to make `outputs`."""
        needed = set(self._where_columns()).union(*map(self.made_from, outputs))
        return pa.schema(field for field in self._stored if field.name in needed)

    def stored_name(self, output: str) -> str | None:
        """The stored column that `output` is, if no template or tokenizer makes it."""
        name = self._old_names[output]
        return None if name in self._templates or output == self.tokenized_column else name

    def made_from(self, output: str) -> tuple[str, ...]:
        """The stored columns whose values go into `output`."""
        name = self._origin(output)
        return self._templates[name].fields if name in self._templates else (name,)

    def making_of(self, outputs: Sequence[str]) -> tuple[object, ...]:
        """The settings that bear on `outputs`."""
        origins = [(output, self._old_names[output], self._origin(output)) for output in outputs]
        return self._source.where, origins, [self._templates.get(origin) for *_, origin in origins]

    def rules_out(self, row: pa.RecordBatch) -> bool:
        """Whether `where` drops a row whatever is in the columns that it lacks."""
        known = [[each for each in clause if each.column in row.schema.names] for clause in self._source.where]
        return bool(known) and not any(all(self._test(each, row)[0].as_py() for each in clause) for clause in known)

    def keep(self, batch: pa.RecordBatch) -> pa.Array | None:
        """Which rows `where` keeps; None for all."""
        if not self._source.where:
            return None
        import pyarrow.compute as pc

        clauses = [reduce(pc.and_, (self._test(each, batch) for each in clause)) for clause in self._source.where]
        return reduce(pc.or_, clauses)

    def apply(self, batch: pa.RecordBatch, outputs: Sequence[str]) -> list[pa.Array]:
        return [self._column(self._old_names[output], batch) for output in outputs]

    def _origin(self, output: str) -> str:
        """The stored column or the template that `output` is, or is the tokens of."""
        name = self._old_names[output]
        return self._text if self._text and name == TOKENS else name

    def _column(self, name: str, batch: pa.RecordBatch, *, tokenize: bool = True) -> pa.Array:
        if tokenize and self.tokenizer and self._text and name == TOKENS:
            return self.tokenizer.encode(self._column(self._text, batch, tokenize=False).cast(pa.large_string()))
        return self._fill(self._templates[name], batch) if name in self._templates else batch.column(name)

    def _text_column(self, fields: dict[str, pa.Field]) -> str | None:
        if self._source.tokenize is None:
            return None
        name = self._source.tokenize.column
        name = dict(self._source.columns or ()).get(name, name)
        if name not in fields and TOKENS in fields:
            return None  # the recipe tokenizes, but this source holds tokens already
        self._check_columns("tokenize", [name], list(fields))
        if fields[name].type not in (pa.string(), pa.large_string(), pa.null()):
            raise self._error(f"`tokenize` needs text, but column {name!r} holds {fields[name].type}. Name another.")
        return name

    def _where_columns(self) -> list[str]:
        return [condition.column for clause in self._source.where for condition in clause]

    def _test(self, condition: Condition, batch: pa.RecordBatch) -> pa.Array:
        import pyarrow.compute as pc

        column, value, operator = batch.column(condition.column), condition.value, condition.operator
        try:
            if value is None and operator in ("==", "!="):
                return column.is_null() if operator == "==" else column.is_valid()
            values = _operands(value if isinstance(value, tuple) else (value,), column.type)
            if pa.types.is_null(column.type):
                column = column.cast(values.type)
            if operator in _COMPARISONS:
                return pc.call_function(_COMPARISONS[operator], [column, values[0]]).fill_null(False)
            pc.equal(column[:0], values[:0])  # `is_in` alone would quietly turn numbers into text
            found = pc.is_in(column, value_set=values)
            return found if operator == "in" else pc.invert(found)
        except _ARROW_ERRORS:
            raise self._error(
                f"`where` cannot compare column {condition.column!r}, which holds {column.type}, with {value!r}. "
                "Give a value of the column's type; quote it if it is text."
            ) from None

    def _fill(self, template: Template, batch: pa.RecordBatch) -> pa.Array:
        import pyarrow.compute as pc

        parts = [pa.repeat(pa.scalar(template.literals[0], pa.string()), len(batch))]
        for name, literal in zip(template.fields, template.literals[1:], strict=True):
            try:
                parts += [batch.column(name).cast(pa.string()), pa.scalar(literal, pa.string())]
            except _ARROW_ERRORS:
                raise self._error(
                    f"template {template.column!r} cannot show column {name!r}, which holds "
                    f"{batch.schema.field(name).type}, as text. Use a column of text, numbers or dates."
                ) from None
        return pc.binary_join_element_wise(*parts, "", null_handling="replace", null_replacement="")

    def _check_columns(self, key: str, wanted: Iterable[str], known: list[str]) -> None:
        for name in wanted:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"Did you mean {close[0]!r}? " if close else ""
                raise self._error(
                    f"{key} names column {name!r}, which it lacks. {hint}It has: {', '.join(known[:40])}."
                )

    def _error(self, message: str) -> RecipeError:
        return RecipeError(f'{self._source.place}: source "{self._source.name}": {message}')
