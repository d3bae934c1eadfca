"""Reads a piece of a shard as its source sees it: in the source's schema, and with only the rows of the split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from riffle import DataError, RecipeError, RiffleError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.shards import ScannedShard, checked_again, open_shard, unreadable
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.base import Scan, Shard, TokenFormat
from riffle_server.formats.schema import TypeConflict, conform, is_written_as_text, join_schemas
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Source
from riffle_server.stages.rows import RowSteps, columns_used
from riffle_server.stages.splits import ShardSplit
from riffle_server.stages.tokenizer import Tokenizer
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileChanged
from riffle_server.storage.secrets import redact_path

Rows = tuple[Ints, list[pa.Array]]  # the rows' numbers in their shard, and their columns


def stored_schema(source: Source, shards: Sequence[ScannedShard]) -> pa.Schema:
    """The union of the shards' columns, and then those of hive folders."""
    used = columns_used(source)
    named = [(redact_path(shard.listed.file.path), shard.scan.schema) for shard in shards if shard.rows]
    try:
        schema = join_schemas(named)
    except TypeConflict:
        # It does not matter in a column that the source leaves out.
        schema = join_schemas(
            (name, pa.schema(f for f in own if used is None or f.name in used)) for name, own in named
        )
    folders: dict[str, pa.DataType] = {}
    for shard in shards:
        for name, value in shard.listed.partition.items():
            if value is not None or name not in folders:
                folders[name] = pa.int32() if isinstance(value, int) else pa.string()
    return pa.schema([*schema, *(pa.field(name, kind) for name, kind in folders.items() if name not in schema.names)])


class PieceReader:
    """Threads may share it. It can be pickled."""

    def __init__(self, source: Source, stored: pa.Schema, tokenizer: Tokenizer | None) -> None:
        self.source, self.stored = source, stored
        self.steps = RowSteps(source, stored, tokenizer)
        self._storages = Storage(source.storage), Storage(source.storage, mapped=True)
        self._touched: dict[str, ListedShard] = {}  # shards whose times changed while their content did not
        self._digests: dict[tuple[str, ...], str] = {}
        self._inputs = lru_cache(8)(self.steps.inputs)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return PieceReader, (self.source, self.stored, self.steps.tokenizer)

    def read(
        self, shard: ScannedShard, piece: int, split: ShardSplit | None, columns: tuple[str, ...], mapped: bool = False
    ) -> Iterator[Rows]:
        inputs = self._inputs(columns)
        first = int(shard.first_rows[piece])
        for batch in self._stored_batches(shard, piece, inputs, mapped):
            numbers = np.arange(first, first + len(batch), dtype=np.int64)
            first += len(batch)
            if inputs:
                batch = self._in_schema(shard, batch, inputs)
            if split is not None and not split.verdict(int(numbers[0]), len(numbers)):
                kept = split.keeps(numbers)
                numbers, batch = numbers[kept], batch.filter(kept)
            if (passes := self.steps.keep(batch)) is not None:
                numbers, batch = numbers[passes.to_numpy(zero_copy_only=False)], batch.filter(passes)
            if len(numbers):
                yield numbers, self.steps.apply(batch, columns)

    def rules_out(self, shard: ScannedShard) -> bool:
        """Whether the shard's hive folders alone show that `where` keeps none of its rows."""
        names = shard.listed.partition.keys() - set(shard.scan.schema.names)
        folders = pa.schema(field for field in self._inputs(()) if field.name in names)
        return bool(folders) and self.steps.rules_out(self._in_schema(shard, _no_columns(1), folders))

    def digest(self, columns: tuple[str, ...]) -> str:
        """Of all that decides what `read` gives for `columns`, the shard and the split aside."""
        if columns not in self._digests:
            types = [(field.name, str(field.type)) for field in self._inputs(columns)]
            tokenizer = self.steps.tokenizer and self.steps.tokenizer.digest
            self._digests[columns] = records.digest_of(self.steps.making_of(columns), types, tokenizer)
        return self._digests[columns]

    def indexed_lengths(self, shard: ScannedShard, piece: int, split: ShardSplit | None) -> tuple[Ints, Ints]:
        """The numbers and lengths of the split's documents in a piece of a token file, from its index."""
        assert isinstance(shard.format, TokenFormat)
        try:
            lengths = shard.format.lengths(self.open(shard), shard.scan, shard.scan.piece(piece))
        except FileChanged:
            self._touched[shard.listed.name] = checked_again(shard, self.source.storage)
            lengths = shard.format.lengths(self.open(shard), shard.scan, shard.scan.piece(piece))
        numbers = shard.first_rows[piece] + np.arange(len(lengths), dtype=np.int64)
        kept = slice(None) if split is None else split.keeps(numbers)
        return numbers[kept], lengths[kept]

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
            yield _no_columns(piece.rows)
            return
        given = 0
        for attempt in range(3):
            opened, seen = self.open(shard, mapped), 0
            try:
                for batch in shard.format.read(opened, scan, piece, columns):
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
        joined = {field.name: field for field in self.stored if field.type in (pa.string(), pa.large_string())}
        fields = (joined.get(field.name, field) if is_written_as_text(field) else field for field in scan.schema)
        return replace(scan, schema=pa.schema(fields))

    def _in_schema(self, shard: ScannedShard, batch: pa.RecordBatch, inputs: pa.Schema) -> pa.RecordBatch:
        for name, value in shard.listed.partition.items():
            if name in inputs.names and name not in shard.scan.schema.names:
                batch = batch.append_column(name, pa.repeat(pa.scalar(value), len(batch)))
        try:
            return conform(batch, inputs)
        except DataError as error:
            raise DataError(f"{self.open(shard).file.path}: {error}") from None


def _no_columns(rows: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])


def token_column(reader: PieceReader, wanted: str, why: str) -> str:
    """The column that holds a source's tokens."""
    schema, source = reader.steps.schema, reader.source
    name = reader.steps.tokenized_column or wanted
    kind = schema.field(name).type if name in schema.names else None
    if kind is None or not hasattr(kind, "value_type") or not pa.types.is_integer(kind.value_type):
        found = f"has no column {name!r}" if kind is None else f"holds {kind} in column {name!r}"
        raise RecipeError(
            f'{source.place}: {why} needs lists of token IDs, but source "{source.name}" {found}. Add `tokenize`, '
            "or name the right column with `pack: {column: ...}` or `columns`. "
            f"It has: {', '.join(schema.names[:40])}."
        )
    return name
