"""Gathers rows from many blocks into one record batch, at a cost that does not follow the number of blocks.

Each block lists the addresses of its buffers once. A gather stacks those lists, works out in NumPy where every wanted
value lies, and copies each buffer of the result with one call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa

from riffle_server.blocks.block import (
    ABSENT,
    FIELDS,
    FIRST_BUFFER,
    OFFSET,
    SECOND_BUFFER,
    VALIDITY,
    Block,
    Columns,
    Node,
)
from riffle_server.native import copy_ranges
from riffle_server.order.keys import Ints
from riffle_server.order.ranges import spread

Copy = Callable[[Ints, Ints | int], pa.Buffer]

_SMALL_OFFSETS = 1 << 31


def gather(
    columns: Columns, blocks: Sequence[Block], which: Ints, rows: Ints, copy: Copy = copy_ranges
) -> pa.RecordBatch:
    """Row `rows[i]` of `blocks[which[i]]`, for each i. `copy` makes the result's buffers of values."""
    if not len(rows):
        return pa.RecordBatch.from_pylist([], columns.schema)
    table = (
        np.frombuffer(b"".join(map(attrgetter("addresses"), blocks)), np.int64).reshape(-1, len(columns.empty_line)).T
    )
    sizes = table[0] if table.shape[1] == len(blocks) else np.array([block.rows for block in blocks])
    if (rows >= sizes[which]).any():
        raise IndexError("a sample lies past the end of its block")
    if table.shape[1] != len(blocks):
        overall, starts = (np.cumsum(sizes) - sizes)[which] + rows, np.cumsum(table[0]) - table[0]
        which = np.searchsorted(starts, overall, side="right") - 1
        rows = overall - starts[which]
    arrays = [_column(columns.nodes[name], table, which, rows, copy) for name in columns.schema.names]
    fields = [field.with_type(array.type) for field, array in zip(columns.schema, arrays, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields, columns.schema.metadata))


def _column(node: Node, table: Ints, chunks: Ints, rows: Ints, copy: Copy) -> pa.Array:
    has_column = table[node.index + OFFSET] != ABSENT
    if has_column.all():
        return _take(node, table, chunks, rows, 1, copy)
    present = has_column[chunks]
    values = _take(node, table, chunks[present], rows[present], 1, copy_ranges)
    places = [_pack_bits(present), pa.py_buffer(np.cumsum(present, dtype=np.int64) - 1)]
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), places))


def _take(node: Node, table: Ints, chunks: Ints, starts: Ints, counts: Ints | int, copy: Copy) -> pa.Array:
    """`counts` values from each of `starts`, in the node's array of each of `chunks`."""
    kind, listed = node.type, table[node.index : node.index + FIELDS]
    total = counts * len(starts) if isinstance(counts, int) else int(counts.sum())
    if not total or pa.types.is_null(kind):
        return pa.nulls(total, kind)
    places = starts + listed[OFFSET][chunks]
    validity = _bits(listed[VALIDITY][chunks], places, counts) if listed[VALIDITY].any() else None
    if node.is_struct:  # `field` has applied the offset to the children already
        children = [_take(child, table, chunks, starts, counts, copy) for child in node.children]
        kind = pa.struct([field.with_type(child.type) for field, child in zip(kind, children, strict=True)])
        return pa.Array.from_buffers(kind, total, [validity], children=children)
    if pa.types.is_fixed_size_list(kind):
        begins = places * kind.list_size
        if listed[FIRST_BUFFER].any():  # clips, which are views
            viewed = np.flatnonzero(views := listed[FIRST_BUFFER][chunks])
            begins[viewed] = np.frombuffer(copy_ranges(views[viewed] + places[viewed] * 4, 4), np.int32)
        child = _take(node.children[0], table, chunks, begins, counts * kind.list_size, copy)
        return pa.Array.from_buffers(pa.list_(child.type, kind.list_size), total, [validity], children=[child])
    first_buffers = listed[FIRST_BUFFER][chunks]
    if pa.types.is_boolean(kind):
        return pa.Array.from_buffers(kind, total, [validity, _bits(first_buffers, places, counts)])
    if not (node.is_bytes or node.is_list):
        values = copy(first_buffers + places * kind.byte_width, counts * kind.byte_width)
        return pa.Array.from_buffers(kind, total, [validity, values])

    begins, spans, offsets = _offsets(first_buffers, places, counts, np.dtype(np.int64 if node.is_large else np.int32))
    large = node.is_large or offsets[-1] >= _SMALL_OFFSETS
    buffers = [validity, pa.py_buffer(offsets if large else offsets.astype(np.int32))]
    if node.is_bytes:
        kind = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, kind) if large else kind
        return pa.Array.from_buffers(kind, total, [*buffers, copy(listed[SECOND_BUFFER][chunks] + begins, spans)])
    filled = np.flatnonzero(spans)  # an empty array need not have buffers
    child = _take(node.children[0], table, chunks[filled], begins[filled], spans[filled], copy)
    if large or child.type != node.children[0].type:
        kind = pa.large_list(child.type) if large else pa.list_(child.type)
    return pa.Array.from_buffers(kind, total, buffers, children=[child])


def _offsets(buffers: Ints, places: Ints, counts: Ints | int, dtype: np.dtype[np.integer]) -> tuple[Ints, Ints, Ints]:
    """For runs of variable-length values: where each run's content begins, its length, and the result's offsets."""
    stored = np.frombuffer(copy_ranges(buffers + places * dtype.itemsize, (counts + 1) * dtype.itemsize), dtype)
    if isinstance(counts, int) and counts == 1:
        begins = stored[0::2].astype(np.int64)
        spans = lengths = stored[1::2] - begins
    else:
        lasts = np.cumsum(np.broadcast_to(counts + 1, places.shape)) - 1
        begins = stored[lasts - counts].astype(np.int64)
        spans, lengths = stored[lasts] - begins, np.delete(np.diff(stored), lasts[:-1])
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return begins, spans, offsets


def _bits(bitmaps: Ints, places: Ints, counts: Ints | int) -> pa.Buffer:
    """Gathers from bitmaps. One at address 0 has every bit set."""
    if not (isinstance(counts, int) and counts == 1):
        counts = np.broadcast_to(counts, places.shape)
        bitmaps, places = np.repeat(bitmaps, counts), spread(places, counts)
    bits = np.ones(len(places), bool)
    stored = np.flatnonzero(bitmaps)
    places = places[stored]
    bits[stored] = np.frombuffer(copy_ranges(bitmaps[stored] + (places >> 3), 1), np.uint8) >> (places & 7) & 1
    return _pack_bits(bits)


def _pack_bits(bits: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))
