"""Measures what each piece of a shard gives once the stages have run.

What a piece gives is a part. A piece that is tokenized may give several, which are kept in the cache: a large
compressed shard then shuffles as finely as any other.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle._wire.columns import dtype_of
from riffle_server.catalog.index import records
from riffle_server.catalog.index.pieces import PieceReader
from riffle_server.catalog.index.shards import ScannedShard, is_damage
from riffle_server.catalog.runners.pace import report_share
from riffle_server.formats.base import TokenFormat
from riffle_server.formats.columnar import as_stream
from riffle_server.order.constants import PIECE_TOKENS
from riffle_server.order.keys import Ints
from riffle_server.stages.pipeline import Pipeline
from riffle_server.stages.rows import TOKENS, ShardInfo
from riffle_server.stages.tokens.packer import list_lengths
from riffle_server.storage.access import remote_protocol
from riffle_server.storage.cache.cache import Cache

_LARGEST_ID = (1 << 63) - 1
_tokenizing: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
_tokenizing_lock = threading.Lock()


class Part(NamedTuple):
    piece: int
    number: int  # within the piece
    rows: int
    tokens: int  # 0 unless tokens are counted


@dataclass(slots=True)
class Measure:
    parts: Ints  # one line for each part that has rows, with the fields of Part
    low: int = 0  # bounds of the token IDs
    high: int = 0
    unequal: set[str] = field(default_factory=set)  # columns of lists that are not always as long as the tokens
    stored_bytes: int = 0  # of tokenized parts in the cache
    is_padded: bool = False  # a stored `attention_mask` holds a 0
    damage: str = ""  # why `on_error: skip` leaves the shard out


@dataclass(frozen=True)
class ShardParts:
    """One shard within one split of its source. As a Task, it measures the shard."""

    reader: PieceReader
    shard: ScannedShard
    info: ShardInfo
    tokens: str | None  # the column whose tokens are counted, if any are
    skip_damaged: bool = False

    @property
    def is_local(self) -> bool:
        return remote_protocol(self.shard.listed.file.path) is None or bool(self._pipeline.tokenized)

    @property
    def stored_bytes(self) -> int:
        return self.shard.listed.file.size

    def cached(self, cache: Cache) -> Measure | None:
        if self.is_left_out:
            return Measure(_table([]))
        return self._from_scan() if self._is_known() else _decode_measure(cache.get("parts", self.key))

    def run(self, cache: Cache) -> Measure:
        try:
            pieces = [self._measure_piece(cache, piece) for piece in range(len(self.shard.scan.pieces))]
        except DataError as error:
            if not (self.skip_damaged and is_damage(error)):
                raise
            return Measure(_table([]), damage=str(error))
        measure = Measure(
            np.concatenate([_table([]), *(each.parts for each in pieces)]),
            min((each.low for each in pieces), default=0),
            max((each.high for each in pieces), default=0),
            set().union(*(each.unequal for each in pieces)),
            sum(each.stored_bytes for each in pieces),
            any(each.is_padded for each in pieces),
        )
        cache.put("parts", self.key, _encode_measure(measure))
        return measure

    def read(
        self, cache: Cache, part: Part, columns: tuple[str, ...], mapped: bool = False
    ) -> Iterator[tuple[Ints, list[pa.Array]]]:
        """The numbers of the part's rows in the shard, and their columns."""
        if not self._pipeline.tokenized:
            yield from self._read_piece(part.piece, columns, mapped)
            return
        record = cache.get("tokens", self._part_key(part.piece, part.number)) or self._tokenize_again(cache, part)
        for batch in pa.ipc.open_stream(record):
            yield batch.column(0).to_numpy(), [batch.column(1 + self.columns.index(name)) for name in columns]

    def lengths(self, cache: Cache, part: Part) -> tuple[Ints, Ints]:
        """The numbers of the part's rows in the shard, and their lengths in tokens."""
        assert self.tokens is not None
        if self._is_indexed():
            return self.reader.indexed_lengths(self.shard, self.info, part.piece)
        found = [(numbers, list_lengths(arrays[0])) for numbers, arrays in self.read(cache, part, (self.tokens,))]
        return np.concatenate([numbers for numbers, _ in found]), np.concatenate([lengths for _, lengths in found])

    @cached_property
    def key(self) -> str:
        """Columns that are not read have no part in it, so a new shard that adds one has nothing tokenized again."""
        kept = [stage.shard_digest(self.info) for stage in self._pipeline.filters]
        return records.cache_key(self.shard.cache_key, self.info.folders, kept, self.reader.digest(self.columns))

    @cached_property
    def is_left_out(self) -> bool:
        """Whether it gives no rows, for a reason that takes no reading."""
        return not self.shard.rows or self._pipeline.verdict(self.info, 0, self.shard.rows) is False

    @property
    def _pipeline(self) -> Pipeline:
        return self.reader.pipeline

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """What a measure reads: the tokens first."""
        if self.tokens is None:
            return ()
        kept = self._pipeline.member_columns if self._pipeline.tokenized else ()  # in the cache, beside the tokens
        if self._pipeline.packing:
            return (self.tokens, *self._pipeline.packing.number_lists, *kept)
        others = self._pipeline.schema.names if self._pipeline.tokenized else []
        return (self.tokens, *(name for name in others if name != self.tokens), *kept)

    def _read_piece(
        self, piece: int, columns: tuple[str, ...], mapped: bool = False
    ) -> Iterator[tuple[Ints, list[pa.Array]]]:
        for rows in self.reader.read(self.shard, self.info, piece, columns, mapped):
            yield rows.numbers, [rows.columns[name] for name in columns]

    def _is_indexed(self) -> bool:
        """Whether the index of a token file gives the lengths, since no filter reads a column."""
        is_stored = self.tokens is not None and self._pipeline.stored_name(self.tokens) == TOKENS
        return is_stored and isinstance(self.shard.format, TokenFormat) and not self._pipeline.inputs(())

    def _is_known(self) -> bool:
        """Whether the scan already tells all."""
        return self._pipeline.verdict(self.info, 0, self.shard.rows) is True and (not self.tokens or self._is_indexed())

    def _from_scan(self) -> Measure:
        scan = self.shard.scan
        pieces = np.arange(len(scan.pieces), dtype=np.int64)
        parts = np.column_stack([pieces, 0 * pieces, scan.each_piece("rows"), scan.each_piece("tokens")])
        return Measure(parts, *self._bounds_of_type()) if self.tokens else Measure(parts)

    def _bounds_of_type(self) -> tuple[int, int]:
        bounds = np.iinfo(dtype_of(self.shard.scan.schema.field(TOKENS).type.value_type))
        return int(bounds.min), min(int(bounds.max), _LARGEST_ID)

    def _measure_piece(self, cache: Cache, index: int) -> Measure:
        piece, first = self.shard.scan.piece(index), int(self.shard.first_rows[index])
        verdict = self._pipeline.verdict(self.info, first, piece.rows)
        if verdict is False:
            return Measure(_table([]))
        if self._pipeline.tokenized:
            return self._measure_tokenized(cache, index)
        if self._is_indexed():
            lengths = None if verdict else self.reader.indexed_lengths(self.shard, self.info, index)[1]
            rows, tokens = (piece.rows, piece.tokens) if lengths is None else (len(lengths), int(lengths.sum()))
            return Measure(_table([Part(index, 0, rows, tokens)]), *self._bounds_of_type())
        measure, rows, tokens = Measure(_table([])), 0, 0
        for numbers, arrays in self._read_piece(index, self.columns):
            rows += len(numbers)
            tokens += self._examine(arrays, measure) if arrays else 0
        measure.parts = _table([Part(index, 0, rows, tokens)])
        return measure

    def _examine(self, arrays: list[pa.Array], measure: Measure) -> int:
        lengths, values = list_lengths(arrays[0]), arrays[0].flatten()
        if values.null_count:
            raise self._bad_token("a null")
        if len(values):
            ids = values.to_numpy()
            measure.low, measure.high = min(measure.low, int(ids.min())), max(measure.high, int(ids.max()))
            if measure.high > _LARGEST_ID:
                raise self._bad_token(f"{measure.high:,}, which int64 cannot hold,")
        for name, column in zip(self.columns[1:], arrays[1:], strict=True):
            differs = (list_lengths(column) != lengths) & column.is_valid().to_numpy(zero_copy_only=False)
            if differs.any() or column.flatten().null_count:
                measure.unequal.add(name)
            elif name == "attention_mask":
                measure.is_padded |= not column.flatten().to_numpy(zero_copy_only=False).all()
        return int(lengths.sum())

    def _bad_token(self, what: str) -> DataError:
        path = self.reader.open(self.shard).file.path
        return DataError(f"{path} has {what} among the token IDs of column {self.tokens!r}. Mend the file.")

    def _measure_tokenized(self, cache: Cache, piece: int) -> Measure:
        # Each piece has a record of its own, so that an interrupted run goes on in the middle of a shard.
        key = self._part_key(piece, -1)
        if (measure := _decode_measure(cache.get("parts", key))) is None:
            sizes = [(part, len(record)) for part, record in self._tokenize(cache, piece)]
            high = int(np.iinfo(dtype_of(self._pipeline.schema.field(self.tokens).type.value_type)).max)
            measure = Measure(_table([part for part, _ in sizes]), 0, high, set(), sum(size for _, size in sizes))
            cache.put("parts", key, _encode_measure(measure))
        return measure

    def _tokenize_again(self, cache: Cache, part: Part) -> bytes:
        """For a part that the cache has lost. That remakes all parts of the piece, so others who miss one wait."""
        with _tokenizing_lock:
            lock = _tokenizing.setdefault(self._part_key(part.piece, -1), threading.Lock())
        with lock:
            if record := cache.get("tokens", self._part_key(part.piece, part.number)):
                return record
            found = [made for each, made in self._tokenize(cache, part.piece) if each == part]
        if not found:
            raise DataError(
                f"{self.reader.open(self.shard).file.path} no longer gives the tokens that it gave when it was "
                "scanned. Install the version of `tokenizers` that was used then, or empty the cache."
            )
        return found[0]

    def _tokenize(self, cache: Cache, piece: int) -> Iterator[tuple[Part, bytes]]:
        waiting: list[pa.RecordBatch] = []
        number = tokens = 0

        def finish() -> tuple[Part, bytes]:
            record = as_stream(pa.Table.from_batches(waiting)).to_pybytes()
            cache.put("tokens", self._part_key(piece, number), record)
            return Part(piece, number, sum(map(len, waiting)), tokens), record

        for numbers, arrays in self._read_piece(piece, self.columns):
            batch = pa.RecordBatch.from_arrays([pa.array(numbers), *arrays], ["", *self.columns])
            report_share(int(numbers[-1]) / self.shard.rows)
            while len(batch):
                ends = tokens + np.cumsum(list_lengths(batch.column(1)))
                count = min(int(np.searchsorted(ends, PIECE_TOKENS)) + 1, len(batch))
                waiting.append(batch.slice(0, count))
                batch, tokens = batch.slice(count), int(ends[count - 1])
                if tokens >= PIECE_TOKENS:
                    yield finish()
                    waiting, number, tokens = [], number + 1, 0
        if waiting:
            yield finish()

    def _part_key(self, piece: int, number: int) -> str:
        return records.digest_of(self.key, piece, number)


def _table(parts: list[Part]) -> Ints:
    return np.array([part for part in parts if part.rows], np.int64).reshape(-1, len(Part._fields))


def _encode_measure(measure: Measure) -> bytes:
    header = [measure.low, measure.high, sorted(measure.unequal), measure.stored_bytes, measure.is_padded]
    return records.encode(header, measure.parts.astype("<i8").tobytes())


def _decode_measure(record: bytes | None) -> Measure | None:
    if record is None:
        return None
    (low, high, unequal, *others), [parts] = records.decode(record)
    return Measure(np.frombuffer(parts, "<i8").reshape(-1, len(Part._fields)), low, high, set(unequal), *others)
