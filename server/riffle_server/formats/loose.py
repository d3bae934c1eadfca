"""Loose files, each a row. Listing gathers them into shards. A piece's `start` and `stop` are row numbers."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Format, Piece, Scan, Shard
from riffle_server.formats.columnar import join_groups
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.formats.pointers import MAX_POINTER_BYTES, refuse_pointer
from riffle_server.order.constants import DIGEST_SAMPLE_BYTES
from riffle_server.storage.file_list import FileList
from riffle_server.storage.files import File, FileChanged

_REQUESTS_AT_ONCE = 16  # for one piece in a store, where a small file costs a whole round trip


class Files(Format):
    name = "files"
    option_names = ("classes", "metadata", "suffixes")  # listing follows them

    def scan(self, shard: Shard) -> Scan:
        """To read a million files would take hours, so the digest has their names and sizes, and a sample of one."""
        files = _file_list(shard)
        columns, sizes = _columns(files), files.table.column(0).to_pylist()
        largest = sizes.index(max(sizes))
        (sampled,) = files.members(largest, largest + 1)
        if sampled.size > MAX_ROW_BYTES:
            raise DataError(
                f"{sampled.path} has {sampled.size:,} bytes, over the limit of {MAX_ROW_BYTES:,} for one row. "
                "Divide it, or move it away."
            )
        digest = hashlib.sha256(repr([sizes, columns.schema.names, *map(_plain_values, columns)]).encode())
        _read_into(sampled, sample := memoryview(bytearray(min(sampled.size, DIGEST_SAMPLE_BYTES))))
        digest.update(sample)
        schema = columns.schema.insert(1, pa.field("bytes", pa.binary()))
        return Scan.of(schema, join_groups([1] * len(sizes), sizes), digest=digest.digest(), digest_covers_all=True)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        files = _file_list(shard)
        rows = _columns(files).slice(piece.start, piece.rows)
        if "bytes" in columns:
            rows = rows.add_column(1, "bytes", _contents(files.members(piece.start, piece.stop)))
        yield from rows.to_batches()


def _file_list(shard: Shard) -> FileList:
    assert isinstance(shard.file, FileList)
    return shard.file


def _columns(files: FileList) -> pa.Table:
    return files.table.select([2, *range(4, files.table.num_columns)])  # metadata may have a `size` of its own


def _plain_values(column: pa.ChunkedArray) -> object:
    """Python's dates cannot hold all of Arrow's."""
    return (column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist()


def _contents(files: Sequence[File]) -> pa.Array:
    """Each is read straight into its place in the column."""
    edges = [0, *accumulate(file.size for file in files)]
    whole = memoryview(data := pa.allocate_buffer(edges[-1]))
    targets = [whole[start:stop] for start, stop in pairwise(edges)]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "files") as pool:
        list((map if files[0].is_local else pool.map)(_read_into, files, targets))
    return pa.Array.from_buffers(pa.binary(), len(files), [None, pa.array(edges, pa.int32()).buffers()[1], data])


def _read_into(file: File, target: memoryview) -> None:
    try:
        if target:
            file.read_into(0, target)
    except FileChanged as error:  # the catalog would look for the whole shard at its path, where there is no file
        raise DataError(str(error)) from None
    if file.size <= MAX_POINTER_BYTES:
        refuse_pointer(file.path, bytes(target))
