"""Converts rows of an Arrow table to what a batch holds: NumPy arrays for numbers, lists for the rest."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from riffle._wire.python_values import python_values

# Field metadata on a column of variable-length lists of numbers. The count of numbers in every row, in decimal, says
# that the rows seem to have one shape. VARIES says that they are arrays of differing shapes.
VALUES_PER_ROW = b"riffle.values_per_row"
VARIES = b"varies"

_DTYPES = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}
_COPIED_BYTES = 1 << 20  # a smaller array is copied, so that keeping it does not keep the whole span


class PlainColumns:
    def __init__(self, table: pa.RecordBatch, memory: pa.Buffer | None) -> None:
        self._table, self._memory = table, memory
        self.names = tuple(table.schema.names)
        self._converters: dict[str, Callable[[int, int], Any]] = {}

    def convert(self, name: str, start: int, stop: int) -> Any:
        if name not in self._converters:
            self._converters[name] = _converter(self._table.schema.field(name), self._table.column(name), self._memory)
        return self._converters[name](start, stop)

    def arrow(self, start: int, stop: int) -> pa.RecordBatch:
        return self._table.slice(start, stop - start)


def dtype_of(kind: pa.DataType) -> np.dtype[Any]:
    """For numbers and booleans. Arrow's own method needs pandas in some versions."""
    return _DTYPES[kind.id]


def numbers_of(array: pa.Array) -> np.ndarray:
    """The values of an array of numbers or booleans, whatever lies under its nulls. Numbers are not copied."""
    if not len(array):
        return np.empty(0, dtype_of(array.type))
    if pa.types.is_boolean(array.type):
        return _bits(array.buffers()[1], array)
    dtype = dtype_of(array.type)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def as_array(values: np.ndarray) -> pa.Array:
    """An Arrow array with the shape of `values`."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == np.bool_ else flat
    # pa.array() would import pandas, where that is installed, to ask whether this is a Series.
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(data)])
    for size in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _converter(field: pa.Field, column: pa.Array, memory: pa.Buffer | None) -> Callable[[int, int], Any]:
    """Decides once for all the batches of a span."""
    kind, all_fixed, depth = field.type, True, 0
    while is_list(kind):
        kind, all_fixed, depth = kind.value_type, all_fixed and pa.types.is_fixed_size_list(kind), depth + 1
    mark = (field.metadata or {}).get(VALUES_PER_ROW)
    if not is_number(kind):
        return lambda start, stop: python_values(column[start:stop])
    if all_fixed or mark not in (None, VARIES):
        whole = shaped(column)
        if whole is not None and not np.ma.isMaskedArray(whole):
            writable = _writable(whole, memory)
            return lambda start, stop: _owned(writable[start:stop])
        return lambda start, stop: _array_or_lists(column[start:stop])
    if mark == VARIES:
        return lambda start, stop: [_one_array(column[row : row + 1]) for row in range(start, stop)]
    if depth == 1 and not column.null_count and not column.values.null_count:
        values, offsets = numbers_of(column.values), numbers_of(column.offsets).tolist()
        return lambda start, stop: [values[low:high].tolist() for low, high in pairwise(offsets[start : stop + 1])]
    return lambda start, stop: column[start:stop].to_pylist()


def _array_or_lists(array: pa.Array) -> Any:
    values = shaped(array)
    return array.to_pylist() if values is None else _owned(values)


def _one_array(array: pa.Array) -> Any:
    return None if array.null_count else _array_or_lists(array)[0]


def shaped(array: pa.Array) -> np.ndarray | None:
    """One array for all rows, masked where there are nulls. None if their shapes differ."""
    valid = _bits(array.buffers()[0], array) if array.null_count else None
    if not is_list(array.type):
        return numbers_of(array) if valid is None else np.ma.MaskedArray(numbers_of(array), ~valid)
    count = len(array) - array.null_count
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
    else:
        lengths = np.diff(numbers_of(array.offsets))[slice(None) if valid is None else valid]
        size = int(lengths[0]) if count else 0
        if not count or (lengths != size).any():
            return None
    inner = shaped(array.flatten())
    if inner is None:
        return None
    inner = inner.reshape(count, size, *inner.shape[1:])
    if valid is None:
        return inner
    values = np.ma.MaskedArray(np.zeros((len(array), *inner.shape[1:]), inner.dtype), True)
    values[valid] = inner
    return values


def _writable(values: np.ndarray, memory: pa.Buffer | None) -> np.ndarray:
    """Arrow marks all that it reads as read-only, even where it lies in memory of the client's own."""
    if memory is None or values.nbytes <= _COPIED_BYTES:
        return values
    offset = values.ctypes.data - memory.address
    if not 0 <= offset <= memory.size - values.nbytes:
        return values
    return np.frombuffer(memory, values.dtype, values.size, offset).reshape(values.shape)


def _owned(values: np.ndarray) -> np.ndarray:
    """No two batches share rows of a span, so a large array can be written to in place."""
    return values if values.nbytes > _COPIED_BYTES and values.flags.writeable else values.copy()


def _bits(bitmap: pa.Buffer, array: pa.Array) -> np.ndarray:
    first, skipped = divmod(array.offset, 8)
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8, offset=first), count=skipped + len(array), bitorder="little")
    return bits[skipped:].view(bool)


def is_number(kind: pa.DataType) -> bool:
    """Or a boolean: all that NumPy holds as it is stored."""
    return kind.id in _DTYPES


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
