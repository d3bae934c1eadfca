"""A dotted name such as `meta.lang` reaches into a column of structs or of JSON text."""

from __future__ import annotations

import json
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import pyarrow as pa

from riffle_server.formats.base import Ambiguous
from riffle_server.formats.schema import TypeConflict, join_schemas
from riffle_server.stages.rows import Rows
from riffle_server.stages.survey import Survey
from riffle_server.workers.pool import POOL

_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


@dataclass(frozen=True, slots=True)
class NestedField:
    column: str
    in_structs: tuple[str, ...]  # the way down from the column
    in_json: str  # and on from there, if that is JSON text
    type: pa.DataType | None  # None: that of the values at hand

    def read(self, rows: Rows) -> pa.Array:
        values = rows.columns[self.column]
        for name in self.in_structs:
            values = values.flatten()[values.type.get_field_index(name)]
        if not self.in_json:
            return values
        # Copied, since the pickle of a slice would hold all that it was cut from.
        texts = Rows(rows.shard, rows.numbers, {self.column: pa.concat_arrays([values.cast(pa.large_binary())])})
        return POOL.run(self._from_json, (texts,), shard=rows.shard.name)

    def _from_json(self, rows: Rows) -> pa.Array:
        values = []
        for number, text in zip(rows.numbers.tolist(), rows.columns[self.column].to_pylist(), strict=True):
            try:
                values.append(_look_up(json.loads(text), self.in_json) if text else None)
            except (ValueError, RecursionError) as error:
                raise Ambiguous(
                    f"column {self.column!r} is not JSON in row {number:,} ({error}), so it has no field "
                    f"{self.in_json!r}. Mend the row, or name another column."
                ) from None
        try:
            return pa.array(values, self.type)
        except (pa.ArrowException, OverflowError, UnicodeError):  # values of several types are given as text
            texts = (each if isinstance(each, str | None) else json.dumps(each, ensure_ascii=False) for each in values)
            return pa.array([each and each.encode(errors="replace") for each in texts], pa.string())


def find_field(name: str, schema: pa.Schema, survey: Survey | None = None) -> NestedField | None:
    """JSON states no types, so the first look at one of its fields reads the column in all shards, with `survey`."""
    column, rest = _split(name, schema.names)
    if not column:
        return None
    kind, path = schema.field(column).type, list[str]()
    while rest and pa.types.is_struct(kind):
        child, rest = _split(rest, [each.name for each in kind])
        if not child:
            return None
        kind, path = kind.field(child).type, [*path, child]
    if not rest:
        return NestedField(column, tuple(path), "", kind)
    if kind not in _TEXTS or survey is None:
        return None
    field = NestedField(column, tuple(path), rest, None)
    # Unfiltered, so that all splits get the same type.
    found = {each for shard in survey.unfiltered().summaries(_json_types, (column,), repeat(field)) for each in shard}
    try:
        joined = join_schemas(("", pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(each)))) for each in sorted(found))
    except TypeConflict:
        return replace(field, type=pa.string())
    return replace(field, type=joined.types[0]) if joined else None


def _json_types(batches: Iterator[Rows], field: NestedField) -> list[str]:
    kinds = {field.read(rows).type for rows in batches} - {pa.null()}
    return [pa.schema({"value": kind}).serialize().to_pybytes().hex() for kind in kinds]


def _look_up(value: Any, path: str) -> Any:
    while path:
        key, path = _split(path, value if isinstance(value, dict) else ())
        if not key:
            return None
        value = value[key]
    return value


def _split(name: str, known: Container[str]) -> tuple[str, str]:
    """The longest start of a dotted name that is known, or "", and the rest. Names may hold dots themselves."""
    start = name
    while start and start not in known:
        start = start.rpartition(".")[0]
    return start, name[len(start) + 1 :]
