"""Reads a piece of a shard as its source sees it: in the source's schema, and through its stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from riffle import DataError, RiffleError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.clips import join_rows
from riffle_server.catalog.index.shards import ScannedShard, checked_again, open_shard, unreadable
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.base import Scan, Shard, TokenFormat
from riffle_server.formats.isolation import read_piece
from riffle_server.formats.schema import TypeConflict, conform, is_written_as_text, join_schemas
from riffle_server.order.keys import Ints
from riffle_server.order.runs import Runs
from riffle_server.recipe.values import Source
from riffle_server.stages.pipeline import Pipeline
from riffle_server.stages.rows import Rows, ShardInfo
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileChanged
from riffle_server.storage.secrets import redact_path


def stored_schema(shards: Sequence[ScannedShard]) -> tuple[pa.Schema, dict[str, TypeConflict]]:
    """The union of the shards' columns, and then those of hive folders.

    A column that has no common type is of nulls here, since its conflict matters only if the column is read.
    """
    named = [(redact_path(shard.listed.file.path), shard.scan.schema) for shard in shards if shard.rows]
    conflicts = {}
    try:
        schema = list(join_schemas(named))
    except TypeConflict:
        schema, by_column = [], defaultdict(list)
        for name, own in {id(own): (name, own) for name, own in named}.values():  # equal schemas are mostly one object
            for field in own:
                by_column[field.name].append((name, pa.schema([field])))
        for column, sides in by_column.items():
            try:
                schema += join_schemas(sides)
            except TypeConflict as conflict:
                schema.append(pa.field(column, pa.null()))
                conflicts[column] = conflict
    folders: dict[str, pa.DataType] = {}
    for shard in shards:
        for name, value in shard.listed.partition.items():
            if isinstance(value, pa.Scalar):
                folders[name] = value.type
            elif value is not None or name not in folders:
                folders[name] = pa.int32() if isinstance(value, int) else pa.string()
    names = {field.name for field in schema}
    return pa.schema([*schema, *(pair for pair in folders.items() if pair[0] not in names)]), conflicts


class PieceReader:
    """Threads may share it. It can be pickled."""

    def __init__(self, source: Source, pipeline: Pipeline) -> None:
        self.source, self.pipeline = source, pipeline
        self._storages = Storage(source.storage), Storage(source.storage, mapped=True)
        self._touched: dict[str, ListedShard] = {}  # shards whose times changed while their content did not
        self._digests: dict[tuple[str, ...], str] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return PieceReader, (self.source, self.pipeline)

    def read(
        self, shard: ScannedShard, info: ShardInfo, piece: int, columns: tuple[str, ...], mapped: bool = False
    ) -> Iterator[Rows]:
        """With `clips`, each row that it gives is a clip."""
        if not (self.pipeline.clips and columns):
            return self._read_rows(self.pipeline, shard, info, piece, columns, mapped)
        starts = self.pipeline.clip_starts(info, *shard.first_rows[piece : piece + 2].tolist())
        length = self.pipeline.clips.options.length
        wanted, rows = Runs.of(starts, length), self.pipeline.unfiltered
        pieces = range(piece, shard.first_rows.searchsorted(wanted.stops.max(initial=0)))
        batches = (self._read_rows(rows, shard, info, each, columns, wanted=wanted) for each in pieces)
        return join_rows(chain.from_iterable(batches), starts, length)

    def _read_rows(
        self,
        pipeline: Pipeline,
        shard: ScannedShard,
        info: ShardInfo,
        piece: int,
        columns: tuple[str, ...],
        mapped: bool = False,
        wanted: Runs | None = None,
    ) -> Iterator[Rows]:
        inputs = pipeline.inputs(columns)
        first = int(shard.first_rows[piece])
        for batch in self._stored_batches(shard, piece, inputs, mapped):
            numbers = np.arange(first, first + len(batch), dtype=np.int64)
            first += len(batch)
            for name in info.folders.keys() & inputs.names if info.folders else ():
                batch = batch.append_column(name, pa.repeat(pa.scalar(info.folders[name]), len(batch)))
            try:
                rows = Rows(info, numbers, dict(zip(inputs.names, conform(batch, inputs).columns, strict=True)))
                rows = pipeline.run(rows if wanted is None else rows.filter(wanted.contains(numbers)), columns)
            except DataError as error:
                error.args = (f"{self.open(shard).file.path}: {error}",)
                raise
            if len(rows.numbers):
                yield rows

    def digest(self, columns: tuple[str, ...]) -> str:
        if columns not in self._digests:
            self._digests[columns] = records.digest_of(self.pipeline.digest(columns))
        return self._digests[columns]

    def indexed_lengths(self, shard: ScannedShard, info: ShardInfo, piece: int) -> tuple[Ints, Ints]:
        """The numbers and lengths of the kept documents in a piece of a token file, from its index."""
        assert isinstance(shard.format, TokenFormat)
        try:
            lengths = shard.format.lengths(self.open(shard), shard.scan, shard.scan.piece(piece))
        except FileChanged:
            self._touched[shard.listed.name] = checked_again(shard, self.source.storage)
            lengths = shard.format.lengths(self.open(shard), shard.scan, shard.scan.piece(piece))
        first = shard.first_rows[piece]
        numbers = self.pipeline.run(Rows(info, first + np.arange(len(lengths), dtype=np.int64), {}), ()).numbers
        return numbers, lengths[numbers - first]

    def open(self, shard: ScannedShard, mapped: bool = False) -> Shard:
        return open_shard(self._touched.get(shard.listed.name, shard.listed), self._storages[mapped])

    def check(self, shard: ScannedShard) -> None:
        """Raises unless the shard's content is still what was scanned."""
        opened = self.open(shard)
        try:
            for file in (opened.file, *opened.companions.values()):
                file.check()
        except FileChanged:
            self._touched[shard.listed.name] = checked_again(shard, self.source.storage)

    def _stored_batches(
        self, shard: ScannedShard, index: int, inputs: pa.Schema, mapped: bool
    ) -> Iterator[pa.RecordBatch]:
        piece, scan = shard.scan.piece(index), self._scan_to_read(shard.scan)
        present = set(scan.schema.names)
        columns = [name for name in inputs.names if name in present]
        if not columns:
            yield pa.RecordBatch.from_arrays([pa.nulls(piece.rows)], [""]).select([])
            return
        given = 0
        for attempt in range(3):
            opened, seen = self.open(shard, mapped), 0
            try:
                for batch in read_piece(shard.listed.format, shard.format, opened, scan, piece, columns, mapped):
                    seen += len(batch)
                    if given < seen <= piece.rows:
                        yield batch.slice(len(batch) - (seen - given))
                        given = seen
                break
            except FileChanged:
                if attempt == 2:
                    raise
                self._touched[shard.listed.name] = checked_again(shard, self.source.storage)
            except (RiffleError, MemoryError):
                raise
            except Exception as error:
                raise unreadable(opened.file, shard.format, error) from error
        if seen != piece.rows:
            raise DataError(
                f"{opened.file.path} gave {seen:,} rows from row {shard.first_rows[index]:,} on, where its scan found "
                f"{piece.rows:,}. The file is damaged: replace it."
            )

    def _scan_to_read(self, scan: Scan) -> Scan:
        """Asks for text where this shard's cells look like numbers, but those of another shard do not."""
        if not any(map(is_written_as_text, scan.schema)):
            return scan
        joined = {field.name: field for field in self.pipeline.stored if field.type in (pa.string(), pa.large_string())}
        fields = (joined.get(field.name, field) if is_written_as_text(field) else field for field in scan.schema)
        return replace(scan, schema=pa.schema(fields))
