"""Arrow IPC files and streams, which include Feather and the shards of Hugging Face's `save_to_disk`.

A piece is a run of adjacent record batches: `start` and `stop` are byte offsets. It is decoded as a stream of its
own, made of the schema, the dictionaries in force and those bytes.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import pyarrow as pa

from riffle_server.formats.base import Format, Piece, Scan, Shard
from riffle_server.formats.class_names import CLASSES, hugging_face_classes
from riffle_server.formats.columnar import (
    HUGE_PIECE_BYTES,
    damaged,
    is_list_of_numbers,
    join_groups,
    nested_types,
    reporting_damage,
    stable_schema,
    typed_as,
    with_values_per_row,
)
from riffle_server.formats.limits import READ_BATCH_BYTES
from riffle_server.formats.tables.arrow_messages import KIND, Message, contents_of, schema_message
from riffle_server.storage.files import File


class Arrow(Format):
    name = "arrow"
    version = 2

    def scan(self, shard: Shard) -> Scan:
        file = shard.file
        with reporting_damage(file, KIND, struct.error):
            contents = contents_of(file)
            schema_bytes = _schema_bytes(file, *contents.schema_range, contents.has_footer)
            stored = pa.ipc.open_stream(schema_bytes).schema
            schema = stable_schema(file, stored)
            tally = _Tally(file, schema)
            for message in contents.messages:
                tally.add(message)
        details = {
            "schema": [*contents.schema_range],
            "footer": contents.has_footer,
            "dictionaries": tally.dictionaries,
            CLASSES: hugging_face_classes(stored),
        }
        return Scan.of(with_values_per_row(schema, tally.values_per_row()), tally.pieces(), details)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        file = shard.file
        options = pa.ipc.IpcReadOptions(
            use_threads=False,
            included_fields=sorted({scan.schema.get_field_index(column) for column in columns}),
            ensure_alignment=pa.ipc.Alignment.DataTypeSpecific,
        )
        with reporting_damage(file, KIND, struct.error):
            schema_start, schema_stop = scan.details["schema"]
            schema_bytes = _schema_bytes(file, schema_start, schema_stop, scan.details["footer"])
            stream = _Chain([schema_bytes, *_dictionaries(file, scan, piece), file.read(piece.start, piece.stop)])
            batches = list(pa.ipc.open_stream(pa.PythonFile(stream, mode="r"), options=options))
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts what it reads, and rows are copied by these offsets
            rows = sum(batch.num_rows for batch in batches)
            if rows != piece.rows:
                raise damaged(file, KIND, f"batches that should hold {piece.rows:,} rows hold {rows:,}")
            table = pa.Table.from_batches([typed_as(scan.schema, batch) for batch in batches if batch.num_rows])
            if piece.size > HUGE_PIECE_BYTES:
                yield from table.to_batches(max(1, piece.rows * READ_BATCH_BYTES // piece.size))
            else:
                yield from table.combine_chunks().to_batches()


def _read_memoized(file: File, start: int, stop: int) -> pa.Buffer:
    """Bytes that many pieces need."""
    return file.memo(f"arrow bytes {start} {stop}", partial(file.read, start, stop), len)


def _schema_bytes(file: File, start: int, stop: int, is_footer: bool) -> pa.Buffer:
    stored = _read_memoized(file, start, stop)
    return pa.py_buffer(schema_message(stored.to_pybytes())) if is_footer else stored


def _dictionaries(file: File, scan: Scan, piece: Piece) -> list[pa.Buffer]:
    """The dictionary messages in force. In a file all are; in a stream, each replaces or extends an earlier one."""
    in_force: dict[int, list[tuple[int, int]]] = {}
    for start, stop, dictionary, extends in scan.details["dictionaries"]:
        if scan.details["footer"] or start < piece.start:
            if not extends:
                in_force[dictionary] = []
            in_force.setdefault(dictionary, []).append((start, stop))
    return [_read_memoized(file, *span) for span in sorted(span for spans in in_force.values() for span in spans)]


class _Chain:
    """Buffers of whole messages, as one stream whose reads are views."""

    closed = False

    def __init__(self, buffers: Iterable[pa.Buffer]) -> None:
        self._buffers = deque(buffers)

    def close(self) -> None:
        self.closed = True

    def read(self, count: int) -> pa.Buffer:
        if not self._buffers:
            return pa.allocate_buffer(0)
        first = self._buffers.popleft()
        if count < first.size:
            self._buffers.appendleft(first.slice(count))
        return first.slice(0, min(count, first.size))

    read_buffer = read


class _Tally:
    """What the headers of a shard's messages add up to."""

    def __init__(self, file: File, schema: pa.Schema) -> None:
        self.dictionaries: list[list[int]] = []  # start, stop, ID, whether it extends
        self._file = file
        self._runs: list[list[tuple[int, int, int, int]]] = []  # adjacent batches: start, stop, rows, size
        self._entry_bytes: dict[int, int] = {}  # of each dictionary's mean value, which decoding adds to every row
        edges = [0, *accumulate(len(list(nested_types(field.type))) for field in schema)]
        self._node_count = edges[-1]
        self._list_nodes = {
            field.name: slice(*nodes)
            for field, nodes in zip(schema, pairwise(edges), strict=True)
            if is_list_of_numbers(field.type)
        }
        self._counts: dict[str, set[int]] = {name: set() for name in self._list_nodes}  # 0 stands for irregular

    def add(self, message: Message) -> None:
        if message.dictionary is not None:
            self.dictionaries.append([message.start, message.stop, message.dictionary, int(message.extends)])
            self._entry_bytes[message.dictionary] = message.size // max(1, message.rows)
            return
        if len(message.nodes) != self._node_count or (message.nodes and message.nodes[0][0] != message.rows):
            raise damaged(self._file, KIND, f"the batch at byte {message.start:,} does not fit its schema")
        if not self._runs or self._runs[-1][-1][1] != message.start:
            self._runs.append([])
        size = message.size + message.rows * sum(self._entry_bytes.values())
        self._runs[-1].append((message.start, message.stop, message.rows, size))
        if message.rows:
            for name, nodes in self._list_nodes.items():
                lengths, nulls = zip(*message.nodes[nodes], strict=True)
                regular = not any(nulls) and all(outer > 0 and inner % outer == 0 for outer, inner in pairwise(lengths))
                self._counts[name].add(lengths[-1] // message.rows if regular else 0)

    def values_per_row(self) -> dict[str, int]:
        return {name: min(counts) for name, counts in self._counts.items() if len(counts) == 1 and min(counts) > 0}

    def pieces(self) -> Iterator[Piece]:
        for run in self._runs:
            starts, stops, rows, sizes = zip(*run, strict=True)
            for piece in join_groups(rows, sizes):
                yield piece._replace(start=starts[piece.start], stop=stops[piece.stop - 1])
