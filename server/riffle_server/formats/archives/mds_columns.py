"""Decodes the samples of an MDS shard a column at a time. Damage is a ValueError that gives the cause.

A sample is a u32 size for each column of variable size, then the value of every column.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle_server.formats.limits import MAX_NESTING
from riffle_server.formats.tensors import Array, arrow_type, offsets_of, rows_of, to_arrow

_DTYPE_CODES = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_NUMBERS = {name: np.dtype(name).newbyteorder("<") for name in _DTYPE_CODES.values()} | {"int": np.dtype("<i8")}
_TEXT = ("str", "json", "str_decimal", "str_int", "str_float")
_NUMBERS_AS_TEXT = {"str_int": pa.int64(), "str_float": pa.float64()}
_BYTES = ("bytes", "jpeg", "png", "pil", "pkl")
_BYTES_BEFORE_COUNT = {"list[pil]": 4, "list[jpeg]": 4, "list[png]": 4, "jpeg_array": 0, "jpegarray": 0}
_U32 = np.dtype("<u4")


class Cells(NamedTuple):
    """Ranges of `data`, in order and not overlapping: one for each value."""

    data: pa.Buffer
    starts: Array
    stops: Array

    def to_binary(self) -> pa.Array:
        # Seen as values with the gaps between them, the cells are gathered by one call.
        edges = np.append(np.column_stack([self.starts, self.stops]).ravel(), len(self.data))
        both = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), self.data])
        return both.take(np.arange(0, len(both), 2)).cast(pa.binary())

    def to_numbers(self, dtype: np.dtype[Any]) -> Array:
        """The numbers in all cells, end to end."""
        size = int((self.stops - self.starts).sum())
        return rows_of(self.to_binary().buffers()[2] if size else b"", dtype, size // dtype.itemsize, ())

    def split(self, sizes: Array | int) -> tuple[Cells, Cells]:
        """The first bytes of every cell, and the rest."""
        middles = self.starts + sizes
        if (middles > self.stops).any():
            raise ValueError("a value is longer than the sample that holds it")
        return Cells(self.data, self.starts, middles), Cells(self.data, middles, self.stops)

    def pop(self, dtype: np.dtype[Any], counts: Array | int = 1) -> tuple[Array, Cells]:
        """The integers that open every cell, and the rest."""
        head, rest = self.split(counts * dtype.itemsize)
        return head.to_numbers(dtype).astype(np.int64), rest


def split_columns(samples: Cells, encodings: Mapping[str, str]) -> dict[str, Cells]:
    """The cells of each column, by its name."""
    sizes = [fixed_size(encoding) for encoding in encodings.values()]
    stated, rest = samples.pop(_U32, sizes.count(None))
    variable_sizes = iter(stated.reshape(len(samples.starts), sizes.count(None)).T)
    columns = {}
    for name, size in zip(encodings, sizes, strict=True):
        columns[name], rest = rest.split(next(variable_sizes) if size is None else size)
    if (rest.starts != rest.stops).any():
        raise ValueError("a sample is longer than its values")
    return columns


def fixed_size(encoding: str) -> int | None:
    fixed = _fixed_form(encoding)
    return None if fixed is None else fixed[0].itemsize * math.prod(fixed[1])


def _fixed_form(encoding: str) -> tuple[np.dtype[Any], list[int]] | None:
    if encoding in _NUMBERS:
        return _NUMBERS[encoding], []
    match encoding.split(":"):
        case ["ndarray", dtype, sizes] if dtype in _NUMBERS:
            shape = list(map(int, sizes.split(",")))
            if min(shape) > 0 and arrow_type(_NUMBERS[dtype], shape):
                return _NUMBERS[dtype], shape
        case ["ndarray", dtype] if dtype in _NUMBERS or not dtype:
            return None
        case [name] if name == "ndarray" or name in (*_TEXT, *_BYTES, *_BYTES_BEFORE_COUNT):
            return None
    raise ValueError(f"the encoding {encoding!r} is unknown")


def has_open_shape(encoding: str) -> bool:
    return encoding.startswith("ndarray") and _fixed_form(encoding) is None


def decode(encoding: str, cells: Cells, *, parse_numbers: bool) -> pa.Array:
    if fixed := _fixed_form(encoding):
        return to_arrow(cells.to_numbers(fixed[0]).reshape(-1, *fixed[1]), arrow_type(*fixed))
    if encoding in _BYTES:
        return cells.to_binary()
    if encoding in _BYTES_BEFORE_COUNT:
        return _lists_of_bytes(cells.split(_BYTES_BEFORE_COUNT[encoding])[1])
    if encoding not in _TEXT:
        return _open_arrays(_NUMBERS.get(encoding.partition(":")[2]), cells)
    text = cells.to_binary().cast(pa.string())
    try:
        return text.cast(_NUMBERS_AS_TEXT[encoding]) if parse_numbers and encoding in _NUMBERS_AS_TEXT else text
    except pa.ArrowInvalid:
        raise ValueError(
            "a value is no 64-bit number (`format: {name: mds, parse_numbers: false}` keeps text)"
        ) from None


def _lists_of_bytes(cells: Cells) -> pa.Array:
    counts, cells = cells.pop(_U32)
    sizes, cells = cells.pop(_U32, counts)
    rows, ends = offsets_of(counts), np.append(0, np.cumsum(sizes))
    if (np.diff(ends[rows]) != cells.stops - cells.starts).any():
        raise ValueError("the sizes in a list do not add up")
    starts = np.repeat(cells.starts - ends[rows[:-1]], counts) + ends[:-1]
    return pa.ListArray.from_arrays(rows, Cells(cells.data, starts, starts + sizes).to_binary())


def _open_arrays(dtype: np.dtype[Any] | None, cells: Cells) -> pa.Array:
    """Arrays that each state their shape, and their dtype if the column does not."""
    rows = len(cells.starts)
    if not rows:
        return pa.nulls(0)
    if dtype is None:
        codes, cells = cells.pop(np.dtype(np.uint8))
        if codes[0] not in _DTYPE_CODES or (codes != codes[0]).any():
            raise ValueError("its arrays do not have one dtype")
        dtype = _NUMBERS[_DTYPE_CODES[codes[0]]]
    forms, cells = cells.pop(np.dtype(np.uint8))
    rank = int(forms[0]) >> 2
    if not 0 < rank <= MAX_NESTING // 2 or (forms >> 2 != rank).any():
        raise ValueError("its arrays do not have one number of dimensions")

    shapes, widths = np.empty((rows, rank), np.int64), 1 << (forms & 3)
    heads, cells = cells.split(widths * rank)
    for width in np.unique(widths).tolist():
        chosen = widths == width
        of_width = Cells(heads.data, heads.starts[chosen], heads.stops[chosen])
        shapes[chosen] = of_width.to_numbers(np.dtype(f"<u{width}")).reshape(-1, rank)
    # In floats, which cannot wrap around, and are exact for any size that could match.
    with np.errstate(over="ignore"):
        if shapes.min() < 1 or (shapes.prod(axis=1, dtype=float) * dtype.itemsize != cells.stops - cells.starts).any():
            raise ValueError("an array's shape does not match its size")

    column = to_arrow(cells.to_numbers(dtype), arrow_type(dtype))
    for axis in reversed(range(rank)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = pa.ListArray.from_arrays(offsets_of(lengths), column)
    return column
