"""A decoded block. It lists the addresses of its buffers once, so that a gather needs no call for each block."""

from __future__ import annotations

import copy
from array import array as typed_array
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa

from riffle_server.native import address_of
from riffle_server.stages.rows import ROW_ID

# What a chunk lists for each array in it, nested ones included.
VALIDITY, OFFSET, FIRST_BUFFER, SECOND_BUFFER = range(4)
FIELDS = 4
ABSENT = -1  # as the offset of a column that the block lacks
_ROW_ID = pa.field(ROW_ID, pa.int64())


class Node:
    """One array of a column's type, and where chunks list it."""

    def __init__(self, kind: pa.DataType, index: int) -> None:
        self.type, self.index = kind, index
        self.is_bytes = kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
        self.is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_map(kind)
        self.is_large = kind in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(kind)
        self.is_struct = pa.types.is_struct(kind)
        self._buffers = kind.num_buffers
        self.children: list[Node] = []
        self.end = index + FIELDS
        for number in range(kind.num_fields):
            self.children.append(Node(kind.field(number).type, self.end))
            self.end = self.children[-1].end

    def describe(self, array: pa.Array, buffers: Iterator[pa.Buffer | None], line: list[int]) -> None:
        """`buffers` are those of the whole column, which Arrow lists from the outside in."""
        addresses = [*map(address_of, islice(buffers, self._buffers)), 0, 0]
        validity = addresses[0] if addresses[0] and array.null_count else 0
        line[self.index : self.index + FIELDS] = validity, array.offset, addresses[1], addresses[2]
        for number, child in enumerate(self.children):
            child.describe(array.field(number) if self.is_struct else array.values, buffers, line)

    def is_viewed_by(self, kind: pa.DataType) -> bool:
        """Clips overlap, so a block holds them as list views, each as long as the node's fixed-size lists."""
        return bool(pa.types.is_fixed_size_list(self.type) and kind.equals(pa.list_view(self.type.value_type)))

    def describe_views(self, array: pa.Array, line: list[int]) -> None:
        """A fixed-size list has no first buffer, so the views' offsets take its place."""
        line[self.index : self.index + FIELDS] = 0, array.offset, address_of(array.buffers()[1]), 0
        self.children[0].describe(array.values, iter(array.values.buffers()), line)


class Columns:
    """The schema of what is gathered. A block may lack any of its columns, and may have ROW_ID besides."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.nodes: dict[str, Node] = {}
        self.empty_line = [0]  # a chunk's line begins with its number of rows
        for field in (*schema, _ROW_ID):
            node = self.nodes[field.name] = Node(field.type, len(self.empty_line))
            self.empty_line += [0] * (node.end - node.index)
            self.empty_line[node.index + OFFSET] = ABSENT

    def only(self, names: Sequence[str]) -> Columns:
        """For gathering these from the same blocks."""
        some = copy.copy(self)
        fields = [_ROW_ID if name == ROW_ID else self.schema.field(name) for name in names]
        some.schema = pa.schema(fields, self.schema.metadata)
        return some


class Block:
    """Decoded samples, in one chunk or several. It never changes."""

    __slots__ = ("__weakref__", "addresses", "chunks", "memory", "rows")

    def __init__(self, columns: Columns, chunks: Sequence[pa.RecordBatch], memory: int = 0) -> None:
        self.chunks = chunks
        self.rows = sum(map(len, chunks))
        self.memory = memory  # bytes that count against the budget
        lines = typed_array("q")
        for chunk in chunks:
            line = [len(chunk), *columns.empty_line[1:]]
            for name, column in zip(chunk.schema.names, chunk.columns, strict=True):
                node = columns.nodes[name]
                if column.type.equals(node.type):
                    node.describe(column, iter(column.buffers()), line)
                elif node.is_viewed_by(column.type):
                    node.describe_views(column, line)
                else:  # the addresses would be read as something that they are not
                    raise TypeError(f"column {name!r} is {column.type}, not {node.type}")
            lines.extend(line)
        self.addresses = lines.tobytes()
