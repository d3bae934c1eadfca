"""Finds the blocks of an extent, and reads their parts as they are stored."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle import RiffleError
from riffle_server.catalog.index.shards import ScannedShard, unreadable
from riffle_server.catalog.lazy.extents import Extent, is_plain
from riffle_server.catalog.lazy.text_blocks import TextBlock, not_by_lines, plain_block, streamed_blocks
from riffle_server.catalog.lazy.trips import Trips
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.base import Scan, Shard
from riffle_server.formats.compression import Content
from riffle_server.formats.isolation import read_piece, scan_shard
from riffle_server.formats.pointers import check_pointers
from riffle_server.formats.registry import find_format
from riffle_server.formats.text.text_format import TextFormat
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import FormatChoice, Source
from riffle_server.storage.access import Storage
from riffle_server.storage.files import File, FileInfo

Batches = Iterator[pa.RecordBatch]


class Part(NamedTuple):
    """Number `place` of `of` equal shares of a text file, or of some pieces of a Parquet file."""

    shard: int
    place: int = 0
    of: int = 1
    start: int = 0  # the first of those pieces
    stop: int = 0  # the end of those, or 0 for all. In a compressed file, its size once decompressed


class StoredPart(NamedTuple):
    shard: ScannedShard  # its scan and digest may be those of this part alone
    file: File
    numbers: Ints  # of its rows; in a plain text file, their offsets
    read: Callable[[Sequence[str]], Batches]


class _InMemory(File):
    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(FileInfo(path, len(data), "", 0.0))
        self._data = pa.py_buffer(data)

    @property
    def is_local(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> pa.Buffer:
        return self._fetch(start, stop)  # it does not count as a read from storage

    def check(self) -> None:
        """It never changes."""

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        return self._data.slice(start, stop - start)


class PartReader:
    """Threads may share it."""

    def __init__(self, source: Source, shards: Sequence[ListedShard]) -> None:
        self.shards, self._storage = shards, Storage(source.storage)
        self._texts, self._tables = Trips[TextBlock](), Trips[list[pa.RecordBatch]]()

    def open(self, shard: int) -> File:
        return self._storage.file(self.shards[shard].file)

    def blocks_of(self, extent: Extent, block_bytes: int) -> list[list[Part]]:
        """A compressed file is read through, so that its checksum is known to hold before any of its rows is given."""
        if len(extent.blocks) == 1:
            return [[Part(shard, extent.place, extent.of) for shard in extent.shards]]
        [shard] = extent.shards
        if self.shards[shard].format.name == "parquet":
            return [[part] for part in self._cut_table(shard, extent, block_bytes)]
        size = sum(map(len, self._content(shard)))
        count = min(max(1, size // block_bytes), len(extent.blocks))
        return [[Part(shard, place, count, 0, size)] for place in range(count)]

    def read(self, part: Part) -> StoredPart:
        listed, file = self.shards[part.shard], self.open(part.shard)
        if listed.format.name == "parquet":
            return self._read_table(part, file)
        if is_plain(listed):
            return self._parse(part, file, plain_block(file, listed.format, part.place, part.of))
        return self._parse(part, file, self._texts.take(part.shard, partial(self._stream, part), part.place, part.of))

    def head(self, shard: int, size: int) -> StoredPart:
        """The first rows of a shard: about `size` bytes of text, or one piece."""
        listed, file = self.shards[shard], self.open(shard)
        if listed.format.name == "parquet":
            return self._read_table(Part(shard, stop=1), file)
        if is_plain(listed):
            return self.read(Part(shard, 0, max(1, file.size // size)))
        blocks = streamed_blocks(file, listed.format, self._content(shard, size // 4), 2 * size, 2)
        return self._parse(Part(shard), file, next(blocks))

    def _content(self, shard: int, request_bytes: int = 0) -> Content:
        reader = find_format(self.shards[shard].format)
        assert isinstance(reader, TextFormat)
        return Content(self.open(shard), request_bytes=request_bytes, max_window=reader.max_window)

    def _stream(self, part: Part) -> Iterator[TextBlock]:
        choice = self.shards[part.shard].format
        return streamed_blocks(self.open(part.shard), choice, self._content(part.shard), part.stop, part.of)

    def _parse(self, part: Part, file: File, block: TextBlock) -> StoredPart:
        listed = self.shards[part.shard]
        choice = (
            replace(listed.format, name="jsonl") if block.offset and listed.format.name == "json" else listed.format
        )
        text = _InMemory(f"{file.path} from byte {block.offset:,}" if block.offset else file.path, block.data)
        scan = _scan(choice, text)
        shard = ScannedShard(listed, scan, f"{zlib.crc32(block.data):x}", True, False)
        if shard.rows != len(block.numbers):
            raise not_by_lines(file.path)
        return StoredPart(shard, file, block.numbers, partial(_batches, choice, text, scan, range(len(scan.pieces))))

    def _cut_table(self, shard: int, extent: Extent, block_bytes: int) -> Iterator[Part]:
        """Small pieces are joined, and large ones are divided."""
        sizes = _scan_table(self.shards[shard].format, self.open(shard)).each_piece("size").tolist()
        first, end = (len(sizes) * place // extent.of for place in (extent.place, extent.place + 1))
        block_bytes, filled = max(block_bytes, -(-sum(sizes[first:end]) // (len(extent.blocks) - 1))), 0
        for piece in range(first, end):
            filled += sizes[piece]
            if filled >= block_bytes or piece + 1 == end:
                count = max(1, filled // block_bytes)
                yield from (Part(shard, place, count, first, piece + 1) for place in range(count))
                first, filled = piece + 1, 0

    def _read_table(self, part: Part, file: File) -> StoredPart:
        listed = self.shards[part.shard]
        scan = _scan_table(listed.format, file)
        shard = ScannedShard(listed, scan, scan.digest.hex(), False, False)
        pieces = range(len(scan.pieces))[part.start : part.stop or None]
        first, end = shard.first_rows[[pieces.start, pieces.stop]].tolist()
        edges = [first + (end - first) * place // part.of for place in range(part.of + 1)]

        def read(columns: Sequence[str]) -> Batches:
            batches = _batches(listed.format, file, scan, pieces, columns)
            name, begin = (part.shard, part.start, *columns), partial(_divided, batches, edges)
            return batches if part.of == 1 else iter(self._tables.take(name, begin, part.place, part.of))

        return StoredPart(shard, file, np.arange(*edges[part.place : part.place + 2], dtype=np.int64), read)


def _scan(choice: FormatChoice, file: File) -> Scan:
    check_pointers(Shard(file), False)
    try:
        return scan_shard(choice, Shard(file), False)
    except (RiffleError, MemoryError):
        raise
    except Exception as error:
        raise unreadable(file, find_format(choice), error) from error


def _scan_table(choice: FormatChoice, file: File) -> Scan:
    return file.memo(f"scan as {choice}", partial(_scan, choice, file), lambda scan: scan.pieces.nbytes + (16 << 10))


def _batches(choice: FormatChoice, file: File, scan: Scan, pieces: range, columns: Sequence[str]) -> Batches:
    reader = find_format(choice)
    for piece in pieces:
        yield from read_piece(choice, reader, Shard(file), scan, scan.piece(piece), columns, False)


def _divided(batches: Batches, edges: Sequence[int]) -> Iterator[list[pa.RecordBatch]]:
    """The same rows, cut at `edges`."""
    rest = pa.record_batch({})
    for start, stop in pairwise(edges):
        taken = []
        while start < stop:
            rest = rest if len(rest) else next(batches)
            taken.append(rest.slice(0, stop - start))
            rest, start = rest.slice(len(taken[-1])), start + len(taken[-1])
        yield taken
