"""NumPy arrays as Arrow columns that keep their shape and dtype, and how the rows of arrays are cut into pieces.

The first axis holds the rows. Each further axis is one level of fixed-size lists, over native-endian values.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle_server.formats.base import Piece
from riffle_server.formats.limits import MAX_EXPANSION, MAX_NESTING, MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.order.constants import BLOCK_BYTES, MIN_ROW_BYTES

Array = npt.NDArray[Any]


def arrow_type(dtype: np.dtype[Any], shape: Sequence[int] = (), bytes_as: pa.DataType | None = None) -> pa.DataType:
    """The type of a column whose rows have `shape`, or a ValueError that says why there is none."""
    if len(shape) > MAX_NESTING // 2 or math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_ROW_BYTES:
        raise ValueError(f"one row of shape {tuple(shape)} is over the limit of {MAX_ROW_BYTES:,} bytes or too deep")
    kind = _value_type(dtype, bytes_as or pa.binary())
    for size in reversed(shape):
        kind = pa.list_(kind, size)
    return kind


def _value_type(dtype: np.dtype[Any], bytes_as: pa.DataType) -> pa.DataType:
    if dtype.subdtype:
        return arrow_type(*dtype.subdtype, bytes_as)
    if dtype.names:
        return pa.struct([(name, _value_type(dtype[name], bytes_as)) for name in dtype.names])
    if dtype.kind == "O":
        element = _element_of(dtype)
        if element is None:
            raise ValueError("it holds objects or references")
        return bytes_as if element in (str, bytes) else pa.list_(_value_type(np.dtype(element), bytes_as))
    if dtype.kind == "c" and dtype.itemsize <= 16:
        part = pa.from_numpy_dtype(np.dtype(f"f{dtype.itemsize // 2}"))
        return pa.struct([("real", part), ("imag", part)])
    if dtype.kind in "SUV" and dtype.itemsize:
        return {"S": bytes_as, "U": pa.string(), "V": pa.binary()}[dtype.kind]
    try:
        if dtype.kind in "biuf" or (dtype.kind in "mM" and np.datetime_data(dtype)[1] == 1):
            return pa.from_numpy_dtype(dtype.newbyteorder("="))
    except pa.ArrowException:
        pass
    raise ValueError(f"Arrow has no type for {dtype}")


def _element_of(objects: np.dtype[Any]) -> Any:
    """What h5py notes that its variable values hold: str, bytes or a dtype."""
    return objects.metadata.get("vlen") if objects.metadata else None


def to_arrow(array: Array, kind: pa.DataType) -> pa.Array:
    """The rows of `array` as the `kind` that `arrow_type` gave. Aligned, native-endian numbers are not copied."""
    levels = []
    for _ in range(array.ndim - 1):
        levels.append(kind)
        kind = kind.value_type
    column, shape = _values(array.reshape(-1), kind), array.shape
    for depth in range(len(levels), 0, -1):
        column = pa.Array.from_buffers(levels[depth - 1], math.prod(shape[:depth]), [None], 0, 0, [column])
    return column


def _values(flat: Array, kind: pa.DataType) -> pa.Array:
    dtype = flat.dtype
    if dtype.names:
        return pa.StructArray.from_arrays([to_arrow(flat[part.name], part.type) for part in kind], fields=list(kind))
    flags = flat.flags
    if not (dtype.isnative and flags.aligned and flags.c_contiguous):
        flat = flat.astype(dtype.newbyteorder("="), order="C")
    if dtype.kind in "iuf":
        return pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(flat)], 0)
    if dtype.kind == "c":
        return pa.StructArray.from_arrays(
            [to_arrow(flat.real, kind[0].type), to_arrow(flat.imag, kind[1].type)], fields=list(kind)
        )
    if dtype.kind == "U":
        return _text(flat)
    if dtype.kind in "SV":
        # Not pa.array, which ends a value at its first zero byte. NumPy drops only the trailing ones.
        lengths = np.char.str_len(flat) if dtype.kind == "S" else np.full(len(flat), dtype.itemsize)
        cells = flat.view(np.uint8).reshape(len(flat), dtype.itemsize)
        return binary_column(cells[np.arange(dtype.itemsize, dtype=np.int32) < lengths[:, None]], lengths).cast(kind)
    if dtype.kind == "O" and pa.types.is_list(kind):
        values = np.concatenate(list(flat)) if len(flat) else np.empty(0, _element_of(dtype))
        return pa.ListArray.from_arrays(offsets_of([len(row) for row in flat]), to_arrow(values, kind.value_type))
    if dtype.kind == "O":
        return pa.array(flat, pa.binary()).cast(kind)
    return pa.array(flat, kind)


def _text(flat: Array) -> pa.Array:
    codes = flat.view(np.uint32).reshape(len(flat), flat.dtype.itemsize // 4)
    if codes.size and codes.max() > sys.maxunicode:
        raise ValueError("its text is not Unicode")
    has_inner_zero = ((codes[:, :-1] == 0) & (codes[:, 1:] != 0)).any()
    return pa.array(flat.tolist() if has_inner_zero else flat, pa.string())


def offsets_of(lengths: npt.ArrayLike) -> npt.NDArray[np.int32]:
    ends = np.cumsum(lengths, dtype=np.int64)
    if len(ends) and ends[-1] > np.iinfo(np.int32).max:
        raise ValueError(f"a row is over the limit of {MAX_ROW_BYTES:,} bytes")
    return np.concatenate([[0], ends]).astype(np.int32)


def binary_column(data: Array, lengths: Array) -> pa.Array:
    """Values of these `lengths` that lie end to end in `data`."""
    return pa.Array.from_buffers(
        pa.binary(), len(lengths), [None, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(data)]
    )


def dtype_to_json(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [dtype_to_json(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names and dtype.fields:
        return {
            "names": list(dtype.names),
            "formats": [dtype_to_json(dtype[name]) for name in dtype.names],
            "offsets": [dtype.fields[name][1] for name in dtype.names],
            "itemsize": dtype.itemsize,
        }
    return dtype.str


def dtype_from_json(value: Any) -> np.dtype[Any]:
    if isinstance(value, list):
        value = (dtype_from_json(value[0]), tuple(value[1]))
    elif isinstance(value, dict):
        value = {**value, "formats": [dtype_from_json(part) for part in value["formats"]]}
    dtype: np.dtype[Any] = np.dtype(value)
    return dtype


def rows_of(data: pa.Buffer | bytes, dtype: np.dtype[Any], rows: int, shape: Sequence[int]) -> Array:
    """A view of `data` as `rows` rows of `shape`."""
    return np.ndarray((rows, *shape), dtype, data)


def is_plain_number(dtype: np.dtype[Any]) -> bool:
    """Whether Arrow holds such values as the bytes that are stored."""
    return dtype.kind in "iuf" and dtype.isnative


def is_viewable(dtype: np.dtype[Any], offset: int) -> bool:
    """Whether `to_arrow` copies nothing of values that lie end to end from `offset` of a mapped file."""
    return is_plain_number(dtype) and offset % dtype.alignment == 0


def cut_rows(rows: int, row_bytes: int, file_size: int, step: int = 1) -> list[Piece]:
    """Pieces of about BLOCK_BYTES that start at multiples of `step`. Their `start` and `stop` are row numbers."""
    counted = max(row_bytes, MIN_ROW_BYTES)
    if row_bytes > MAX_ROW_BYTES:
        raise ValueError(f"one row has {row_bytes:,} bytes, over the limit of {MAX_ROW_BYTES:,}")
    if rows * counted > max(MAX_ROW_BYTES, file_size * MAX_EXPANSION):
        raise ValueError(f"it claims {rows:,} rows, over {MAX_EXPANSION:,} times what its {file_size:,} bytes hold")
    length = max(BLOCK_BYTES // (counted * step), 1) * step
    return [Piece(stop - start, (stop - start) * row_bytes, start, stop) for start, stop in spans(0, rows, length)]


def batch_rows(piece: Piece, batch_bytes: int = READ_BATCH_BYTES) -> int:
    """How many of the piece's rows to decode at a time."""
    return max(batch_bytes * piece.rows // max(piece.size, piece.rows), 1)


def spans(start: int, stop: int, length: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, length):
        yield first, min(first + length, stop)
