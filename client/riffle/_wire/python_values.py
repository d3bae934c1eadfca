"""Arrow values as Python's. A time that Python's own types cannot hold comes as a NumPy scalar."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa

_DOES_NOT_FIT = (ValueError, OverflowError)  # nanoseconds without pandas, or a year outside 1 to 9999


def python_values(array: pa.Array) -> list[Any]:
    if not _has_clock_nanoseconds(array.type):
        with contextlib.suppress(*_DOES_NOT_FIT):
            values: list[Any] = array.to_pylist()
            return values
    return [_value(scalar) for scalar in array]


def python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    names, columns = batch.schema.names, [python_values(column) for column in batch.columns]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _has_clock_nanoseconds(kind: pa.DataType) -> bool:
    """With pandas installed, Arrow drops those of a time of day in silence."""
    children = (kind.field(child).type for child in range(kind.num_fields))
    return kind == pa.time64("ns") or any(map(_has_clock_nanoseconds, children))


def _value(scalar: pa.Scalar) -> Any:
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_struct(kind):
        return {name: _value(scalar[name]) for name in kind.names}
    if pa.types.is_map(kind):
        return [tuple(entry.values()) for entry in python_values(scalar.values)]
    if kind.num_fields:
        return python_values(scalar.values)
    if not pa.types.is_temporal(kind):
        return scalar.as_py()
    if kind != pa.time64("ns") or not scalar.value % 1000:
        with contextlib.suppress(*_DOES_NOT_FIT):
            return scalar.as_py()
    if pa.types.is_date(kind):
        return np.datetime64(scalar.value, "D" if kind == pa.date32() else "ms")
    return (np.datetime64 if pa.types.is_timestamp(kind) else np.timedelta64)(scalar.value, kind.unit)
