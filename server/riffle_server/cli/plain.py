"""Samples as values that Python and JSON can always hold."""

from __future__ import annotations

import base64
import math
from typing import Any

import pyarrow as pa

_MOST_CHARACTERS = 200
_MOST_BYTES = 24
_MOST_ITEMS = 16


def plain_rows(samples: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = [column.cast(_with_text(column.type)) for column in samples.columns]
    rows: list[dict[str, Any]] = pa.RecordBatch.from_arrays(columns, samples.schema.names).to_pylist()
    return rows


def _with_text(kind: pa.DataType) -> pa.DataType:
    """Arrow writes out dates, since Python's own cannot hold nanoseconds or every year."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_text(kind.key_type), _with_text(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        item = _with_text(kind.value_type)
        return kind if item == kind.value_type else pa.large_list(item)
    return pa.string() if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else kind


def shortened(value: Any, most_items: int = _MOST_ITEMS) -> Any:
    """For people to read. Each cut says how long the whole is."""
    if isinstance(value, dict):
        return {name: shortened(item, most_items) for name, item in value.items()}
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], list):  # or an image would still fill the screen
            most_items = 3
        items = [shortened(item, most_items) for item in value[:most_items]]
        return items + [f"... ({len(value):,} items)"] * (len(value) > most_items)
    if isinstance(value, bytes) and len(value) > _MOST_BYTES:
        return f"{for_json(value[:_MOST_BYTES])}... ({len(value):,} bytes)"
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
        return f"{value[:_MOST_CHARACTERS]}... ({len(value):,} characters)"
    return value


def for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: for_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if hasattr(value, "item"):  # older Arrow gives half floats as NumPy's
        return for_json(value.item())
    return value if value is None or isinstance(value, str | int | float) else str(value)
