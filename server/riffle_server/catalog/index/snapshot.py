"""A snapshot: one split of one source as it was scanned. It knows each block's length, and reads blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle._wire.columns import as_array, numbers_of
from riffle_server.catalog.index import records
from riffle_server.catalog.index.blocks import Blocks
from riffle_server.catalog.index.clips import clip_bytes
from riffle_server.catalog.index.disagreements import disagreements
from riffle_server.catalog.index.members import Members, taken
from riffle_server.catalog.index.parts import Part, ShardParts
from riffle_server.catalog.index.pieces import PieceReader
from riffle_server.catalog.index.row_ids import PartRows, part_rows
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.base import TokenFormat
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Pack
from riffle_server.stages.buckets import LENGTH
from riffle_server.stages.partition import VALUE
from riffle_server.stages.rows import row_ids
from riffle_server.stages.tokens.pack_layout import packed_lengths
from riffle_server.storage.access import remote_protocol
from riffle_server.storage.cache.cache import Cache

DIGEST_BYTES = 12  # at the start of a fingerprint
_NOTABLE_SHARE = 0.05  # of a source's documents, above which dropping them gets a warning


class Documents(NamedTuple):
    """The rows of a block, in order."""

    shards: Ints
    rows: Ints  # their numbers in their shards
    skips: Ints  # tokens of the row that earlier blocks hold
    lengths: Ints  # stored tokens; 0 unless tokens are counted
    ends_with_eos: Ints

    @property
    def ids(self) -> Ints:
        return row_ids(self.shards, self.rows)

    def packed_lengths(self, pack: Pack) -> Ints:
        return packed_lengths(pack, self.lengths, self.ends_with_eos)


@dataclass(frozen=True)
class BlockReader:
    """Threads may share it. It gives a block's rows in the order of the files or, with `members`, sorted by member."""

    pieces: PieceReader
    shards: Sequence[ShardParts]
    blocks: Blocks
    cache: Cache
    members: Members | None = None

    @property
    def pack(self) -> Pack | None:
        """The source's own options. Those of the recipe are right only in what all sources share."""
        packing = self.pieces.pipeline.packing
        return packing.options if packing else None

    @property
    def eos(self) -> int | None:
        """What packing appends to each document."""
        packing = self.pieces.pipeline.packing
        return packing.eos if packing else None

    def rows(self, block: int, columns: tuple[str, ...], mapped: bool = False) -> Iterator[tuple[Ints, list[pa.Array]]]:
        """The IDs of some rows at a time, and their columns."""
        if self.members is None:
            return self._stored_rows(block, columns, mapped)
        batches, order = self._to_sort(block, columns)
        return ((numbers_of(batch.column(0)), batch.columns[1:]) for batch in taken(batches, order))

    def member_rows(self, block: int) -> Ints | None:
        """How many rows the block has of each member that has any."""
        return None if self.members is None else self.members.entries.rows[self.members.in_block(block)]

    def _to_sort(self, block: int, columns: tuple[str, ...]) -> tuple[list[pa.RecordBatch], Ints]:
        """The rows as they are stored, each with its ID first, and the order that sorts them."""
        members, pipeline = self.members, self.pieces.pipeline
        assert members is not None
        batches, found = [], []
        for ids, arrays in self._stored_rows(block, (*columns, *pipeline.member_columns)):
            batches.append(pa.RecordBatch.from_arrays([as_array(ids), *arrays[: len(columns)]], ["", *columns]))
            made = dict(zip(pipeline.member_columns, arrays[len(columns) :], strict=True))
            found.append(members.of_rows(pipeline.partition, made.get(VALUE), made.get(LENGTH)))
        of_rows, (_, numbers, rows) = np.concatenate(found), members.entries
        order, entries = np.argsort(of_rows, kind="stable"), members.in_block(block)
        if not np.array_equal(of_rows[order], np.repeat(numbers[entries], rows[entries])):
            path = self.path_of_block(block)
            raise DataError(f"{path} no longer has the values or lengths that its scan found. Restore the file.")
        return batches, order

    def _stored_rows(
        self, block: int, columns: tuple[str, ...], mapped: bool = False
    ) -> Iterator[tuple[Ints, list[pa.Array]]]:
        for shard, part in self.blocks.parts_of(block):
            for numbers, arrays in self.shards[shard].read(self.cache, part, columns, mapped):
                yield row_ids(shard, numbers), arrays

    def unfinished(self, block: int) -> Ints:
        """The places in the block of documents that go on in another part."""
        if not self.blocks.unfinished[block]:
            return np.empty(0, np.int64)
        parts = self.blocks.parts_of(block)
        flags = [self.shards[shard].shard.scan.piece(part.piece).unfinished for shard, part in parts]
        places: Ints = (np.cumsum([part.rows for _, part in parts]) - 1)[np.array(flags, bool)]
        return places if self.members is None else np.argsort(self._to_sort(block, ())[1])[places]

    def documents(self, block: int) -> Documents:
        found = [self._documents(shard, part) for shard, part in self.blocks.parts_of(block)]
        order = slice(None) if self.members is None else self._to_sort(block, ())[1]
        return Documents(*(np.concatenate(each)[order] for each in zip(*found, strict=True)))

    def check(self, block: int) -> None:
        """Raises unless the block's shards are still what was scanned."""
        for shard in {shard for shard, _ in self.blocks.parts_of(block)}:
            self.pieces.check(self.shards[shard].shard)

    def path(self, shard: int) -> str:
        return self.pieces.open(self.shards[shard].shard).file.path

    def path_of_block(self, block: int) -> str:
        """That of its first shard."""
        return self.path(self.blocks.parts_of(block)[0][0])

    def _documents(self, number: int, part: Part) -> Documents:
        shard = self.shards[number]
        if shard.tokens:
            rows, lengths = shard.lengths(self.cache, part)
        else:
            rows = np.concatenate([numbers for numbers, _ in shard.read(self.cache, part, ())])
            lengths = np.zeros_like(rows)
        piece = shard.shard.scan.piece(part.piece)
        skips, ends_with_eos = np.zeros_like(rows), np.full_like(rows, self.eos is not None)
        skips[0] = piece.skip
        ends_with_eos[-1] &= not piece.unfinished
        return Documents(np.full_like(rows, number), rows, skips, lengths, ends_with_eos)


@dataclass(frozen=True)
class Snapshot:
    reader: BlockReader
    block_samples: Ints  # none is 0
    block_numbers: Ints  # in `reader.blocks`: a block of empty documents packs to nothing, and is left out
    real_tokens: int  # that a pass delivers, `eos` included and padding not
    token_bounds: tuple[int, int]
    companions: tuple[str, ...]  # columns that are packed with the tokens
    tokenized_bytes: int
    damage: tuple[str, ...]  # why each shard that `on_error: skip` leaves out is left out
    too_long: int | None = None  # documents that no sequence holds; None where their lengths were not read
    _scanned: Snapshot | None = None  # before `in_buckets`. The catalog knows it only while something holds it
    _bucketed: dict[tuple[float, ...], Snapshot] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def members(self) -> Members | None:
        return self.reader.members

    def runs_of(self, member: int) -> tuple[Ints, Ints, Ints]:
        """The blocks that hold any of a member's samples, how many each holds, and the place of the first there."""
        assert self.members is not None
        blocks, samples, places = self.members.runs(member)
        return self.block_numbers.searchsorted(blocks), samples, places

    def in_buckets(self, edges: tuple[float, ...]) -> Snapshot:
        """The scan counts many narrow buckets. This joins them into those that meet at `edges`."""
        assert self.members is not None
        if edges not in self._bucketed:
            reader = replace(self.reader, members=self.members.in_buckets(edges))
            self._bucketed.setdefault(edges, replace(self, reader=reader, _scanned=self))
        return self._bucketed[edges]

    @cached_property
    def samples(self) -> int:
        return int(self.block_samples.sum())

    @cached_property
    def rows(self) -> int:
        return int(self.reader.blocks.rows.sum() - self.reader.blocks.unfinished.sum())

    @cached_property
    def part_rows(self) -> PartRows:
        return part_rows(self.reader.shards, self.reader.blocks)

    @property
    def token_column(self) -> str | None:
        return self.reader.shards[0].tokens

    @cached_property
    def tokens(self) -> int | None:
        """None where they were not counted."""
        return int(self.reader.blocks.tokens.sum()) if self.token_column else None

    @property
    def block_count(self) -> int:
        return len(self.block_samples)

    def number_of(self, block: int) -> int:
        """As `reader` knows it."""
        return int(self.block_numbers[block])

    def samples_in(self, block: int) -> int:
        return int(self.block_samples[block])

    def bytes_in(self, block: int) -> int:
        return int(self.block_bytes[block])

    @cached_property
    def largest_block(self) -> int:
        return int(self.block_bytes.max(initial=0))

    @cached_property
    def sample_bytes(self) -> int:
        if clips := self.reader.pieces.pipeline.clips:  # in blocks they share their rows, but not once gathered
            return clip_bytes(clips.options.length, [each.shard for each in self.reader.shards])
        return max(1, self.size // max(self.samples, 1))

    @cached_property
    def block_bytes(self) -> Ints:
        return self.reader.blocks.sizes[self.block_numbers]

    @cached_property
    def size(self) -> int:
        return int(self.block_bytes.sum())

    @property
    def schema(self) -> pa.Schema:
        return self.reader.pieces.pipeline.schema

    @cached_property
    def listed(self) -> tuple[ListedShard, ...]:
        return tuple(each.shard.listed for each in self.reader.shards)

    @property
    def shard_count(self) -> int:
        return len(self.listed)

    @cached_property
    def is_local(self) -> bool:
        return all(remote_protocol(each.file.path) is None for each in self.listed)

    @cached_property
    def is_mappable(self) -> bool:
        """Whether blocks can be views of the files. Filtering, making and widening columns all copy."""
        pipeline = self.reader.pieces.pipeline
        in_runs = all(stage.keeps_runs for stage in pipeline.filters)
        if self.members is not None or not (
            self.is_local and in_runs and all(map(pipeline.stored_name, self.schema.names))
        ):
            return False
        shards = [each for each in self.reader.shards if not each.is_left_out]
        types = {field.name: field.type for field in pipeline.inputs(tuple(self.schema.names))}
        schemas = {id(each.shard.scan.schema): each.shard.scan.schema for each in shards}.values()
        as_stored = all(field.type == types.get(field.name, field.type) for schema in schemas for field in schema)
        return as_stored and all(each.shard.scan.mappable for each in shards)

    @cached_property
    def is_token_files(self) -> bool:
        return all(isinstance(each.shard.format, TokenFormat) for each in self.reader.shards)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        pieces, shards = self.reader.pieces, [each.shard for each in self.reader.shards]
        used = set(pieces.pipeline.inputs((*self.schema.names, *pieces.pipeline.member_columns)).names)
        damaged = (f"Left out a damaged shard: {cause}" for cause in self.damage)
        of_stages = (note for stage in pieces.pipeline.stages for note in stage.notes)
        return *damaged, *disagreements(pieces.source, shards, used), *of_stages, *self._drop_notes()

    def _drop_notes(self) -> Iterator[str]:
        pack, rows = self.reader.pack, int(self.reader.blocks.rows.sum())
        if pack and pack.too_long == "drop" and self.too_long and self.too_long > _NOTABLE_SHARE * rows:
            yield (
                f'Source "{self.reader.pieces.source.name}": `too_long: drop` leaves out {self.too_long:,} of its '
                f"{rows:,} documents ({self.too_long / rows:.0%}), which no sequence of {pack.length:,} tokens holds. "
                "Raise `pack.length` to keep them."
            )

    @cached_property
    def shard_facts(self) -> list[tuple[str, int, int, str]]:
        """Name, size, rows and digest of each shard: the same for a copy, wherever it lies."""
        shards = [each.shard for each in self.reader.shards]
        return [(shard.listed.name, shard.listed.file.size, shard.rows, shard.digest) for shard in shards]

    @cached_property
    def fingerprint(self) -> bytes:
        loaded = [stage.loaded.digest for stage in self.reader.pieces.pipeline.stages if stage.loaded] or [None]
        counts = records.digest_of_bytes(self.block_samples.astype("<i8").tobytes())
        return bytes.fromhex(records.digest_of(self.shard_facts, counts, *loaded))[:DIGEST_BYTES] + self.revision

    @property
    def revision(self) -> bytes:
        return self.listed[0].revision

    @property
    def identity(self) -> str:
        """What servers compare, to know that they have the same data."""
        return self.fingerprint.hex()
