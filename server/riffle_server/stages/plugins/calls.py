"""Calls plug-ins, and checks what they give. Whatever sees rows runs in a worker process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle._wire.columns import as_array
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.casting import convert, is_list
from riffle_server.formats.schema import join_schemas
from riffle_server.stages.plugins.choices import StageChoice, describe
from riffle_server.stages.rows import Mask

T = TypeVar("T")


class PluginFailed(Ambiguous):
    """The plug-in is at fault and not the data, so no shard is skipped and no sample becomes a filler."""


def reads_of(choice: StageChoice) -> list[str]:
    return list(dict.fromkeys(choice.plugin.reads()))


def made_by(choice: StageChoice, schema: pa.Schema) -> pa.Schema:
    """In the plain types that blocks hold."""
    try:
        made = pa.schema(choice.plugin.makes(pa.schema(map(schema.field, reads_of(choice)))))
        return join_schemas([(choice.name, made)])
    except Exception as error:  # another package's code may raise anything
        problem = f"the stage {choice.name!r} does not suit its columns: {describe(error)}"
        raise RecipeError(f"{choice.place}: {problem}.") from None


def call_keep(choice: StageChoice, rows: pa.RecordBatch) -> Mask:
    def keep() -> Mask:
        kept = _as_column("`keep`", choice.plugin.keep(rows.select(reads_of(choice))), pa.bool_(), len(rows))
        if kept.null_count:
            raise ValueError("`keep` must give true or false for each row, and gave a null")
        return np.asarray(kept, bool)

    return _blaming(choice, keep)


def call_apply(choice: StageChoice, rows: pa.RecordBatch, *arguments: Any) -> pa.RecordBatch:
    """The columns that it makes."""
    schema = made_by(choice, rows.schema)

    def apply() -> pa.RecordBatch:
        made = choice.plugin.apply(rows.select(reads_of(choice)), *arguments)
        if set(made) != set(schema.names):
            raise ValueError(f"`apply` must give the columns of `makes`, {schema.names}, and gave {list(made)}")
        columns = [_as_column(f"column {each.name!r}", made[each.name], each.type, len(rows)) for each in schema]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    return _blaming(choice, apply)


def with_columns(rows: pa.RecordBatch, made: pa.RecordBatch) -> pa.RecordBatch:
    """They take the places of those with their names."""
    for field, column in zip(made.schema, made.columns, strict=True):
        index = rows.schema.get_field_index(field.name)
        rows = rows.append_column(field, column) if index < 0 else rows.set_column(index, field, column)
    return rows


def _as_column(what: str, values: Any, kind: pa.DataType, count: int) -> pa.Array:
    """No value is rounded or cut to fit the type."""
    try:
        if isinstance(values, np.ndarray) and values.ndim > 1:
            values = as_array(values)
        elif isinstance(values, pa.ChunkedArray):
            values = values.combine_chunks()
        elif not isinstance(values, pa.Array):
            values = _from_python(values, kind)
        values.validate(full=True)  # the gather trusts its offsets
        column = convert(values, kind)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(f"{what} must be of type {kind}: {error}") from None
    if len(column) != count:
        raise ValueError(f"{what} must have a value for each row, and has {len(column):,} for {count:,}")
    return column


def _from_python(values: Any, kind: pa.DataType) -> pa.Array:
    """Asked for integers, Arrow would cut off fractions. Python's floats have no width, so they take the stated one."""
    item = kind
    while is_list(item):
        item = item.value_type
    is_exact = isinstance(values, np.ndarray) or (pa.types.is_integer(item) and item != pa.uint64())
    return pa.array(values) if is_exact else pa.array(values, kind)


def _blaming(choice: StageChoice, call: Callable[[], T]) -> T:
    try:
        return call()
    except MemoryError:
        raise
    except DataError as error:
        raise DataError(f"the stage {choice.name!r} cannot use it: {str(error).rstrip('.')}") from None
    except Exception as error:
        raise PluginFailed(f"the stage {choice.name!r} failed: {describe(error)}. Repair its package.") from error
