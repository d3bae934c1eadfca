"""Sends large rows straight from their files, where they lie as plain numbers, so that no block is made for them.

A block of one row would be decoded for a single use, and that would cost more than reading the row does.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa

from riffle_server.blocks.block import Columns
from riffle_server.catalog.index.pieces import PieceReader
from riffle_server.catalog.index.shards import ScannedShard
from riffle_server.formats.schema import plain_type
from riffle_server.order.keys import Ints
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.storage.files import File, FileChanged

LARGE_ROW_BYTES = 128 << 10  # from here on, a call for each row costs less than a further copy


@dataclass(slots=True)
class _Shard:
    reader: PieceReader
    scanned: ScannedShard
    file: File
    columns: list[tuple[int, int]]  # where row 0 of each starts, and the bytes in a row


@dataclass(slots=True)
class Extent:
    """One column of one row, still in its file."""

    shard: _Shard
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def read_into(self, skip: int, target: memoryview) -> None:
        shard = self.shard
        try:
            shard.file.read_into(self.start + skip, target)
        except FileChanged:
            shard.reader.check(shard.scanned)  # raises unless only its times have changed
            shard.file = shard.reader.open(shard.scanned).file
            shard.file.read_into(self.start + skip, target)


class InPlace:
    """Threads may share it."""

    def __init__(self, scanned_recipe: ScannedRecipe, columns: list[Columns]) -> None:
        self._scanned_recipe, self._columns = scanned_recipe, columns
        self._sources = {
            source
            for source, snapshot in enumerate(scanned_recipe.snapshots)
            if not scanned_recipe.recipe.pack
            and snapshot.is_local
            and source not in scanned_recipe.lazy
            and snapshot.members is None
            and scanned_recipe.sample_bytes(source) >= LARGE_ROW_BYTES
        }
        self._shard = lru_cache(1 << 16)(self._find_shard)
        self._block = lru_cache(1 << 16)(self._find_block)

    def __bool__(self) -> bool:
        return bool(self._sources)

    def rows(self, addresses: Ints) -> list[list[Extent]] | None:
        """For each sample, the extent of each column. None unless all can be read so."""
        rows = []
        for address in addresses.tolist():
            if (found := self._block(address >> ROW_BITS)) is None:
                return None
            shard, row = found[0], found[1] + (address & ROW_MASK)
            rows.append([Extent(shard, start + row * size, size) for start, size in shard.columns])
        return rows

    def _find_block(self, block: int) -> tuple[_Shard, int] | None:
        """The block's shard, and its first row there."""
        source, block = self._scanned_recipe.locate(block)
        if source not in self._sources:
            return None
        snapshot = self._scanned_recipe.snapshots[source]
        (number, part), *others = snapshot.reader.blocks.parts_of(int(snapshot.block_numbers[block]))
        shard = self._shard(source, number)
        if others or shard is None or part.rows != shard.scanned.scan.piece(part.piece).rows:
            return None
        return shard, int(shard.scanned.first_rows[part.piece])

    def _find_shard(self, source: int, number: int) -> _Shard | None:
        reader = self._scanned_recipe.snapshots[source].reader
        scanned, pipeline = reader.shards[number].shard, reader.pieces.pipeline
        offsets, columns = scanned.format.row_offsets(scanned.scan), []
        for field in self._columns[source].schema:
            name = pipeline.stored_name(field.name) if field.name in pipeline.schema.names else None
            if name is None or name not in offsets or plain_type(scanned.scan.schema.field(name).type) != field.type:
                return None
            columns.append((offsets[name], row_bytes(field.type)))
        return _Shard(reader.pieces, scanned, reader.pieces.open(scanned).file, columns)


def row_bytes(kind: pa.DataType) -> int:
    return int(kind.list_size * row_bytes(kind.value_type) if pa.types.is_fixed_size_list(kind) else kind.byte_width)


def announce(rows: list[list[Extent]]) -> None:
    """Lets the kernel fetch rows that will be sent soon."""
    for extents in rows:
        for extent in extents:
            if extent.size >= LARGE_ROW_BYTES // 8:
                extent.shard.file.will_read(extent.start, extent.start + extent.size)
