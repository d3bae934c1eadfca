"""The snapshot of a lazy source. It knows its files and columns, and learns its blocks as the order comes to them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle._wire.columns import dtype_of, numbers_of
from riffle_server.catalog.index import records
from riffle_server.catalog.index.blocks import NO_BLOCKS
from riffle_server.catalog.index.disagreements import disagreements
from riffle_server.catalog.index.pieces import PieceReader
from riffle_server.catalog.index.scanner import Selection
from riffle_server.catalog.index.shards import is_damage
from riffle_server.catalog.index.snapshot import DIGEST_BYTES, BlockReader, Documents, Snapshot
from riffle_server.catalog.lazy.counter import BlockCounter
from riffle_server.catalog.lazy.extents import Extents, block_bytes, check_shards, is_plain
from riffle_server.catalog.lazy.parts import PartReader, StoredPart
from riffle_server.catalog.lazy.staging import Staging
from riffle_server.catalog.lazy.waiting import Threads
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.order import constants
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Source
from riffle_server.stages.rows import shards_and_rows
from riffle_server.stages.splits import SplitsStage
from riffle_server.stages.tokens.pack_layout import width
from riffle_server.stages.tokens.packer import list_lengths
from riffle_server.storage.cache.cache import Cache

_NONE = np.empty(0, np.int64)
_SAMPLED_SHARDS = 16  # at most, where they are small


@dataclass(frozen=True, kw_only=True)
class LazyReader(BlockReader):
    """It has no `shards` and no `blocks`."""

    counter: BlockCounter

    def rows(self, block: int, columns: tuple[str, ...], mapped: bool = False) -> Iterator[tuple[Ints, list[pa.Array]]]:
        places = [1 + self.counter.staging.columns.index(name) for name in columns]
        return (
            (numbers_of(batch.column(0)), [batch.column(at) for at in places]) for batch in self.counter.rows(block)
        )

    def unfinished(self, block: int) -> Ints:
        return _NONE

    def documents(self, block: int) -> Documents:
        pipeline = self.pieces.pipeline
        found = list(self.rows(block, (pipeline.packing.tokens,) if pipeline.packing else pipeline.tokenized[:1]))
        shards, rows = shards_and_rows(np.concatenate([ids for ids, _ in found]))
        lengths = np.concatenate([list_lengths(arrays[0]) if arrays else 0 * ids for ids, arrays in found])
        return Documents(shards, rows, 0 * rows, lengths, np.full_like(rows, self.eos is not None))

    def path(self, shard: int) -> str:
        return self.counter.parts.open(shard).path

    def path_of_block(self, block: int) -> str:
        return self.path(self.counter.parts_of(block)[0].shard)


@dataclass(frozen=True, kw_only=True)
class LazySnapshot(Snapshot):
    """Its blocks are the numbers that its extents may use. Arrays over blocks are empty, and sizes are estimates."""

    counter: BlockCounter

    @cached_property
    def listed(self) -> tuple[ListedShard, ...]:
        return tuple(self.counter.parts.shards)

    @cached_property
    def samples(self) -> int:
        return constants.UNCOUNTED

    @cached_property
    def tokens(self) -> None:
        return None

    @property
    def token_column(self) -> str | None:
        pipeline = self.reader.pieces.pipeline
        return pipeline.packing.tokens if pipeline.packing else next(iter(pipeline.tokenized), None)

    @property
    def block_count(self) -> int:
        return self.counter.extents.block_numbers

    def number_of(self, block: int) -> int:
        return block

    def samples_in(self, block: int) -> int:
        return self.counter.counts.here(block).samples

    def bytes_in(self, block: int) -> int:
        return self.largest_block

    @cached_property
    def largest_block(self) -> int:
        """As is usual, since no more is known."""
        pipeline, size = self.reader.pieces.pipeline, self.counter.extents.block_bytes
        tokens = size // constants.TEXT_BYTES_IN_TOKEN * constants.TOKEN_BYTES
        return size if not pipeline.tokenized else tokens if pipeline.packing else size + tokens

    @cached_property
    def size(self) -> int:
        return self.largest_block * self.likely_blocks

    @cached_property
    def likely_blocks(self) -> int:
        stored = (each.file.size * (1 if is_plain(each) else constants.ASSUMED_EXPANSION) for each in self.listed)
        return max(1, sum(stored) // self.counter.extents.block_bytes)

    @cached_property
    def sample_bytes(self) -> int:
        if pack := self.reader.pack:
            return width(pack) * constants.TOKEN_BYTES
        scans = [part.shard.scan for part in self.counter.staging.sample]
        size, rows = (sum(int(scan.each_piece(name).sum()) for scan in scans) for name in ("size", "rows"))
        return max(constants.MIN_ROW_BYTES, size // rows)

    @cached_property
    def is_mappable(self) -> bool:
        return False

    @cached_property
    def is_token_files(self) -> bool:
        return False

    @cached_property
    def notes(self) -> tuple[str, ...]:
        pieces, staging = self.reader.pieces, self.counter.staging
        used = set(pieces.pipeline.inputs(staging.columns).names)
        of_stages = (note for stage in pieces.pipeline.stages for note in stage.notes)
        return *disagreements(pieces.source, [part.shard for part in staging.sample], used), *of_stages

    @cached_property
    def shard_facts(self) -> list[tuple[str, int, int, str]]:
        return [(shard.name, shard.file.size, 0, "") for shard in self.listed]

    @cached_property
    def fingerprint(self) -> bytes:
        """It says nothing of content. A checkpoint has a digest of the blocks in its window instead."""
        loaded = [stage.loaded.digest for stage in self.reader.pieces.pipeline.stages if stage.loaded]
        return bytes.fromhex(records.digest_of(self.shard_facts, "lazy", *loaded))[:DIGEST_BYTES] + self.revision

    @property
    def identity(self) -> str:
        return records.digest_of(self.fingerprint.hex(), [part.shard.digest for part in self.counter.staging.sample])


def lazy_snapshot(selection: Selection, skip_damaged: bool, cache: Cache, threads: Threads) -> LazySnapshot:
    """It reads only the source's first rows."""
    source, shards = selection.source, selection.shards
    check_shards(source, shards)
    _check_splits(selection)
    parts = PartReader(source, shards)
    staging = Staging(selection, list(islice(_first_rows(source, parts, skip_damaged), _SAMPLED_SHARDS)))
    extents = Extents(source, shards, [at for at, shard in enumerate(shards) if not staging.is_left_out(shard)])
    counter = BlockCounter(source, extents, parts, staging, selection.dealt, skip_damaged, cache, threads)
    pipeline = staging.pipeline
    reader = LazyReader(PieceReader(source, pipeline), (), NO_BLOCKS, cache, counter=counter)
    real_tokens, bounds = 0, (0, 0)
    if packing := pipeline.packing:
        ids = np.iinfo(dtype_of(pipeline.schema.field(packing.tokens).type.value_type))
        real_tokens, bounds = constants.UNCOUNTED * packing.options.length, (ids.min, min(ids.max, 2**63 - 1))
    return LazySnapshot(reader, _NONE, _NONE, real_tokens, bounds, staging.companions, 0, (), counter=counter)


def _check_splits(selection: Selection) -> None:
    source, splits = selection.source, SplitsStage.of(selection.source)
    if not (splits and selection.dealt) or splits.by == "column":
        return
    plain = next(filter(is_plain, selection.shards), None)
    if plain or splits.by == "range":
        cause = f"a range of {plain.name} does not know its rows' numbers" if plain else "no total is known"
        others = "" if plain else " or `split_by: hash`"
        raise RecipeError(
            f'{source.place}: with `scan: lazy`, {cause}, so `splits` cannot deal source "{source.name}" by '
            f"{'those' if plain else 'ranges'}. Set `split_by: {{column: NAME}}`{others}, or `scan: full`."
        )


def _first_rows(source: Source, parts: PartReader, skip_damaged: bool) -> Iterator[StoredPart]:
    wanted = left = min(block_bytes(source), constants.BLOCK_BYTES)
    cause = ""
    for shard in range(len(parts.shards)):
        try:
            head = parts.head(shard, wanted)
        except DataError as error:
            if not (skip_damaged and is_damage(error)):
                raise
            cause = cause or f" {error}"
            continue
        if len(head.numbers):
            yield head
            if (left := left - max(1, int(head.shard.scan.each_piece("size").sum()))) <= wanted // 2:
                return
    if left == wanted:
        raise DataError(
            f'{source.place}: source "{source.name}" is empty: there are no rows at the start of any of its '
            f"{len(parts.shards):,} shards.{cause} Check its `path`, or remove the source."
        )
