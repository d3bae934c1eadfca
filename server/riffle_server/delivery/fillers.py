"""Puts fillers of zeros and empty values in place of some samples, by gathering those from a block of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from riffle._wire.columns import VALUES_PER_ROW, VARIES
from riffle_server.blocks.block import Block, Columns
from riffle_server.delivery.gather import gather
from riffle_server.order.keys import Ints
from riffle_server.stages.rows import Mask

_BLANK_ROWS: WeakKeyDictionary[Columns, Block] = WeakKeyDictionary()


class Picked(NamedTuple):
    """Sample i is row `rows[i]` of `blocks[which[i]]`."""

    blocks: Sequence[Block]
    which: Ints
    rows: Ints


def with_fillers(columns: Columns, picked: Picked, valid: Mask) -> Picked:
    blocks, which, rows = picked
    # Lists that clients stack into one array keep their shape, or one filler would turn that array into lists.
    shaped = [each.name for each in columns.schema if (each.metadata or {}).get(VALUES_PER_ROW, VARIES) != VARIES]
    if shaped:
        shapes = gather(columns.only(shaped), blocks, which[~valid], rows[~valid])
        blank, blank_rows = _blank_block(columns, shapes, len(shapes)), np.cumsum(~valid) - 1
    else:
        if columns not in _BLANK_ROWS:
            _BLANK_ROWS[columns] = _blank_block(columns, pa.record_batch({}), 1)
        blank, blank_rows = _BLANK_ROWS[columns], np.zeros_like(rows)
    return Picked([*blocks, blank], np.where(valid, which, len(blocks)), np.where(valid, rows, blank_rows))


def _blank_block(columns: Columns, shapes: pa.RecordBatch, count: int) -> Block:
    arrays = [
        _zeros_like(shapes[each.name]) if each.name in shapes.schema.names else _zeros(each.type, count)
        for each in columns.schema
    ]
    return Block(columns, [pa.RecordBatch.from_arrays(arrays, schema=columns.schema)])


def _zeros(kind: pa.DataType, count: int) -> pa.Array:
    if pa.types.is_null(kind):
        return pa.nulls(count)
    each = kind.list_size if pa.types.is_fixed_size_list(kind) else int(pa.types.is_struct(kind))
    children = [_zeros(kind.field(number).type, count * each) for number in range(kind.num_fields)]
    is_wide = pa.types.is_decimal(kind) or pa.types.is_fixed_size_binary(kind)
    zeros = pa.py_buffer(np.zeros((count + 1) * (kind.byte_width if is_wide else 16), np.uint8))  # untouched, so free
    return pa.Array.from_buffers(kind, count, [None, *[zeros] * (kind.num_buffers - 1)], children=children or None)


def _zeros_like(array: pa.Array) -> pa.Array:
    if pa.types.is_fixed_size_list(array.type) and array.type.list_size:
        return pa.FixedSizeListArray.from_arrays(_zeros_like(array.values), type=array.type)
    if not (pa.types.is_list(array.type) or pa.types.is_large_list(array.type)):
        return _zeros(array.type, len(array))
    return pa.Array.from_buffers(array.type, len(array), array.buffers()[:2], children=[_zeros_like(array.values)])
