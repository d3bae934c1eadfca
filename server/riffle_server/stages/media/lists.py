"""A sample may hold one file, or lists of them, as a clip holds its frames. Stages work on the files alone."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from riffle._wire.columns import as_array
from riffle_server.formats.casting import is_list
from riffle_server.order.keys import Ints
from riffle_server.stages.rows import Mask

BYTES = (pa.binary(), pa.large_binary())
TEXT = (pa.string(), pa.large_string())
_MOST_CHANNELS = 4  # so short an array of uint8 is a pixel, not a file


def item_type(kind: pa.DataType) -> pa.DataType:
    return item_type(kind.value_type) if is_list(kind) else kind


def varies(kind: pa.DataType) -> bool:
    """Whether samples may differ in shape."""
    return is_list(kind) and (not pa.types.is_fixed_size_list(kind) or varies(kind.value_type))


def is_file_struct(kind: pa.DataType) -> bool:
    """As the Hugging Face hub stores images and sounds: `bytes`, and mostly a `path`."""
    if not pa.types.is_struct(kind) or kind.get_field_index("bytes") < 0:
        return False
    return kind.field("bytes").type in (*BYTES, pa.null())


def struct_field(items: pa.Array, name: str) -> pa.Array:
    """As bytes, which are null if the struct lacks the field."""
    index = items.type.get_field_index(name)
    is_there = index >= 0 and items.type.field(index).type in (*BYTES, *TEXT)
    return items.flatten()[index].cast(pa.large_binary()) if is_there else pa.nulls(len(items), pa.large_binary())


def items_of(column: pa.Array) -> tuple[pa.Array, Ints]:
    """The values within any lists, and the row of each."""
    rows = np.arange(len(column), dtype=np.int64)
    while is_list(column.type):
        rows, column = rows.repeat(_lengths(column)), _values(column)
    return column, rows


def with_items(column: pa.Array, items: pa.Array) -> pa.Array:
    """The column's lists, around other items."""
    return _with_values(column, with_items(_values(column), items)) if is_list(column.type) else items


def as_binary(column: pa.Array) -> pa.Array:
    """HDF5, NumPy and Zarr hold a file as an array of uint8, or as bytes of a fixed length. Other items stay."""
    kind = column.type
    if not is_list(kind):
        return column.cast(pa.large_binary()) if pa.types.is_fixed_size_binary(kind) else column
    values = _values(column)
    if values.type != pa.uint8() or (pa.types.is_fixed_size_list(kind) and kind.list_size <= _MOST_CHANNELS):
        return _with_values(column, as_binary(values))
    offsets = as_array(np.concatenate([[0], np.cumsum(_lengths(column))]) + values.offset)
    buffers = [column.is_valid().buffers()[1], offsets.buffers()[1], values.buffers()[1] or pa.py_buffer(b"")]
    return pa.Array.from_buffers(pa.large_binary(), len(column), buffers)


def _with_values(column: pa.Array, values: pa.Array) -> pa.Array:
    mask = column.is_null() if column.null_count else None
    if pa.types.is_fixed_size_list(column.type):
        return pa.FixedSizeListArray.from_arrays(values, column.type.list_size, mask=mask)
    offsets = np.concatenate([[0], np.cumsum(_lengths(column))])
    if pa.types.is_large_list(column.type):
        return pa.LargeListArray.from_arrays(as_array(offsets), values, mask=mask)
    return pa.ListArray.from_arrays(as_array(offsets.astype(np.int32)), values, mask=mask)


def is_present(array: pa.Array) -> Mask:
    return np.asarray(array.is_valid())


def _lengths(column: pa.Array) -> Ints:
    if pa.types.is_fixed_size_list(column.type):
        return np.full(len(column), column.type.list_size, np.int64)
    return np.asarray(column.value_lengths().fill_null(0), np.int64)


def _values(column: pa.Array) -> pa.Array:
    """A null list of fixed size still takes room, which is filled with nulls."""
    if not (column.null_count and pa.types.is_fixed_size_list(column.type)):
        return column.flatten()
    present = is_present(column).repeat(column.type.list_size)
    return column.flatten().take(pa.array(np.cumsum(present) - 1, mask=~present))
