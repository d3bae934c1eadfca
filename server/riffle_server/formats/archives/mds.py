"""Mosaic MDS shards. Each describes itself, so index.json is not needed.

A shard is a u32 count of samples, their u32 offsets and the file's size, JSON that names the columns, and the samples.
A piece's `start` and `stop` are sample numbers. A compressed shard is one piece.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from riffle_server.formats.archives.mds_columns import Cells, decode, fixed_size, has_open_shape, split_columns
from riffle_server.formats.base import VALUES_PER_ROW, VARIES, Format, Piece, Scan, Shard
from riffle_server.formats.columnar import damaged
from riffle_server.formats.compression import Content
from riffle_server.formats.limits import MAX_COLUMNS, MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.options import flag_option
from riffle_server.formats.tensors import Array
from riffle_server.order.constants import BLOCK_BYTES
from riffle_server.storage.files import File

KIND = "an MDS shard"
# The suffix tells the compression: two have no magic number, and a count of samples can look like another's.
COMPRESSIONS = {".br": "brotli", ".bz2": "bz2", ".gz": "gzip", ".snappy": "snappy", ".zst": "zstd", ".zstd": "zstd"}


class Mds(Format):
    name = "mds"
    option_names = ("parse_numbers",)

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._parse_numbers = flag_option(self, "parse_numbers", True)

    def companions(self, path: str) -> Mapping[str, str]:
        """Mosaic's reader unpacks a shard beside its compressed form. The two are one shard."""
        return {suffix: path + suffix for suffix in COMPRESSIONS} if path.endswith(".mds") else {}

    def scan(self, shard: Shard) -> Scan:
        file, compression = shard.file, _compression(shard.file)
        try:
            content = Content(file, compression)
            offsets, encodings = _read_header(content)
            schema = self._schema(encodings, _take_samples(content, offsets[:2]), np.diff(offsets))
            content.skip(int(offsets[-1]) - content.position)
            if content.read(1):
                raise ValueError("there are bytes after its last sample")
        except ValueError as error:
            raise damaged(file, KIND, str(error)) from None
        runs = [(0, len(offsets) - 1)] if compression else _runs(offsets, BLOCK_BYTES)
        pieces = [Piece(stop - start, int(offsets[stop] - offsets[start]), start, stop) for start, stop in runs]
        return Scan.of(schema, pieces, {"encodings": list(encodings.values())})

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([scan.schema.field(name) for name in columns])
        encodings = dict(zip(scan.schema.names, scan.details["encodings"], strict=True))
        try:
            for samples in _samples(shard.file, piece):
                cells = split_columns(samples, encodings)
                arrays = [self._decode(it.name, encodings[it.name], cells[it.name], it.type) for it in schema]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)
        except ValueError as error:
            raise damaged(shard.file, KIND, str(error)) from None

    def _schema(self, encodings: Mapping[str, str], first: Cells, sample_sizes: Array) -> pa.Schema:
        """The first sample settles what the encodings leave open: the dtype and dimensions of arrays."""
        open_sizes = sum(fixed_size(encoding) is None for encoding in encodings.values())
        is_regular = open_sizes == 1 and (sample_sizes == sample_sizes[:1]).all()
        fields = []
        for name, cells in split_columns(first, encodings).items():
            column, metadata = self._decode(name, encodings[name], cells), None
            if has_open_shape(encodings[name]) and len(column):
                has_one_length = is_regular and not pa.types.is_list(column.type.value_type)
                metadata = {VALUES_PER_ROW: str(len(column.values)) if has_one_length else VARIES}
            fields.append(pa.field(name, column.type, metadata=metadata))
        return pa.schema(fields)

    def _decode(self, name: str, encoding: str, cells: Cells, kind: pa.DataType | None = None) -> pa.Array:
        try:
            column = decode(encoding, cells, parse_numbers=self._parse_numbers)
            if kind is not None and column.type != kind:
                raise ValueError(f"its first sample is {kind}, but a later one is {column.type}")
        except ValueError as error:
            raise ValueError(f"in column {name!r}, {error}") from None
        return column


def _compression(file: File) -> str | None:
    return next((name for suffix, name in COMPRESSIONS.items() if file.path.lower().endswith(suffix)), None)


def _read_header(content: Content) -> tuple[Array, dict[str, str]]:
    """The offsets of the samples and of the file's end, and each column's encoding."""
    count = int.from_bytes(content.take(4), "little")
    offsets = np.frombuffer(content.take(4 * count + 4), "<u4").astype(np.int64)
    sizes = np.diff(offsets, prepend=content.position)
    if sizes.min() <= 0:
        raise ValueError("its offsets are out of order")
    if sizes.max() > MAX_ROW_BYTES:
        raise ValueError(f"a sample is over the limit of {MAX_ROW_BYTES:,} bytes")
    text = content.take(int(sizes[0]))
    try:
        description = json.loads(text)
        names, stated = description["column_names"], description["column_encodings"]
        encodings = dict(zip(names, stated, strict=True))
        is_sound = len(encodings) == len(names) <= MAX_COLUMNS and all(isinstance(it, str) for it in names + stated)
    except (ValueError, KeyError, TypeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise ValueError("the description of its columns is damaged")
    return offsets, encodings


def _samples(file: File, piece: Piece) -> Iterator[Cells]:
    if compression := _compression(file):
        content = Content(file, compression)
        offsets, _ = _read_header(content)
        for start, stop in _runs(offsets, READ_BATCH_BYTES):
            yield _take_samples(content, offsets[start : stop + 1])
    else:
        offsets = np.frombuffer(file.read(4 + 4 * piece.start, 8 + 4 * piece.stop), "<u4").astype(np.int64)
        yield _cells(file.read(offsets[0], offsets[-1]), offsets)


def _take_samples(content: Content, offsets: Array) -> Cells:
    return _cells(pa.py_buffer(content.take(int(offsets[-1] - offsets[0]))), offsets)


def _cells(data: pa.Buffer, offsets: Array) -> Cells:
    return Cells(data, offsets[:-1] - offsets[0], offsets[1:] - offsets[0])


def _runs(offsets: Array, size: int) -> Iterator[tuple[int, int]]:
    """Runs of samples that take at most `size` bytes, or are one sample."""
    start = 0
    while start < len(offsets) - 1:
        stop = max(int(np.searchsorted(offsets, offsets[start] + size, "right")) - 1, start + 1)
        yield start, stop
        start = stop
