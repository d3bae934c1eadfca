"""Reads and counts the blocks of a lazy source.

Counts go into the cache, which --state shares. The rows behind them stay on this machine's disk, for as long as --disk
has room: the order asks for a count well before it gives the block's samples.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.shards import is_damage
from riffle_server.catalog.lazy.extents import Extents, is_plain
from riffle_server.catalog.lazy.parts import Part, PartReader
from riffle_server.catalog.lazy.staging import Staging
from riffle_server.catalog.lazy.waiting import Results, Threads
from riffle_server.catalog.runners.tasks import JsonTask
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.registry import find_format
from riffle_server.order.keys import key
from riffle_server.recipe.values import Source
from riffle_server.stages.rows import shards_and_rows
from riffle_server.stages.tokens.pack_layout import lay_out, packed_lengths, width
from riffle_server.stages.tokens.packer import list_lengths
from riffle_server.storage.cache.cache import Cache

log = logging.getLogger(__name__)
_MOST_WARNINGS = 1000


class Count(NamedTuple):
    samples: int
    digest: int  # of what is stored, whatever the stages make of it
    rows: int
    tokens: int  # 0 unless the source is tokenized or packed
    stored_rows: int  # before any stage drops some


class BlockCounter:
    """The Counts of order/lazy.py. Threads may share it."""

    def __init__(
        self,
        source: Source,
        extents: Extents,
        parts: PartReader,
        staging: Staging,
        settings: object,
        skip_damaged: bool,
        cache: Cache,
        threads: Threads,
    ) -> None:
        """`settings` are whatever else decides the rows of a block."""
        self.extents, self.parts, self.staging = extents, parts, staging
        self.warnings: list[str] = []  # of what was met in mid-run. It only grows
        self._source, self._skip_damaged, self._cache = source, skip_damaged, cache
        pipeline = staging.pipeline
        types = [str(pipeline.schema.field(name).type) for name in staging.columns]
        self._digest = records.digest_of(pipeline.digest(staging.columns), types, settings)
        self._blocks = Results(self._find_blocks, threads, f"checking {source.name}")
        self.counts = Results(
            self._count, threads, f"{'tokenizing' if pipeline.tokenized else 'reading'} {source.name}"
        )

    def blocks_in(self, extents: Sequence[int]) -> list[range]:
        numbers = {extent: self.extents[extent].blocks for extent in extents}
        unknown = [extent for extent, blocks in numbers.items() if len(blocks) > 1]
        for extent, blocks in zip(unknown, self._blocks.of(unknown), strict=True):
            numbers[extent] = numbers[extent][: len(blocks)]
        return list(numbers.values())

    def samples_in(self, blocks: Sequence[int]) -> list[tuple[int, int]]:
        return [(count.samples, count.digest) for count in self.counts.of(blocks)]

    def parts_of(self, block: int) -> list[Part]:
        extent = self.extents.of_block(block)
        return self._blocks.here(extent)[block - self.extents[extent].blocks.start]

    def rows(self, block: int) -> list[pa.RecordBatch]:
        """As Staging gives them."""
        parts = self.parts_of(block)
        header, batches = self._rows(parts)
        if header["digest"] != self.counts.here(block).digest:
            path = self.parts.open(parts[0].shard).path
            raise DataError(f"{path} has changed since it was counted. Restore the file.")
        return batches

    def _find_blocks(self, number: int) -> list[list[Part]]:
        extent, size = self.extents[number], self.extents.block_bytes
        if len(extent.blocks) == 1:
            return self.parts.blocks_of(extent, size)

        def find() -> dict[str, Any]:
            try:
                return {"blocks": [part[1:] for [part] in self.parts.blocks_of(extent, size)], "damage": []}
            except DataError as error:
                return {"blocks": [], "damage": [self._cause(error)]}

        [shard] = extent.shards
        found = self._remembered(find, self._file_facts(shard), extent.place, extent.of, len(extent.blocks), size)
        return [[Part(shard, *each)] for each in found["blocks"]]

    def _count(self, block: int) -> Count:
        parts, packing = self.parts_of(block), self.staging.pipeline.packing

        def count() -> dict[str, Any]:
            header, batches = self._rows(parts)
            samples, rows, tokens = self._measure(batches)
            return header | {"count": Count(samples, header["digest"], rows, tokens, header["rows"])}

        return Count(*self._remembered(count, self._key(parts), packing and (packing.options, packing.eos))["count"])

    def _measure(self, batches: Sequence[pa.RecordBatch]) -> tuple[int, int, int]:
        """Samples, rows and tokens."""
        pipeline, rows = self.staging.pipeline, sum(map(len, batches))
        column = pipeline.packing.tokens if pipeline.packing else next(iter(pipeline.tokenized), None)
        if not (rows and column):
            return rows, rows, 0
        lengths = np.concatenate([list_lengths(batch[column]) for batch in batches])
        if not pipeline.packing:
            return rows, rows, int(lengths.sum())
        pack, eos = pipeline.packing.options, np.full_like(lengths, pipeline.packing.eos is not None)
        if pack.too_long == "error" and (longest := (lengths + eos).max()) > width(pack):
            ids = np.concatenate([batch.column(0).to_numpy() for batch in batches])
            shard, row = (int(each[lengths.argmax()]) for each in shards_and_rows(ids))
            raise Ambiguous(
                f"{'the row at byte' if is_plain(self.parts.shards[shard]) else 'row'} {row:,} of "
                f"{self.parts.open(shard).path} has {longest:,} tokens, more than a sequence holds ({width(pack):,}). "
                "Raise `pack.length`, or set `too_long` to drop, truncate or split."
            )
        return len(lay_out(pack, packed_lengths(pack, lengths, eos), None).counts), rows, int(lengths.sum())

    def _rows(self, parts: Sequence[Part]) -> tuple[dict[str, Any], list[pa.RecordBatch]]:
        name = self._key(parts)
        if record := self._cache.get("rows", name, share=False):
            header, [data] = records.decode(record)
            return header, list(pa.ipc.open_stream(data)) if data else []
        header, batches = self._make_rows(parts)
        sink = pa.BufferOutputStream()
        if batches:
            with pa.ipc.new_stream(sink, batches[0].schema) as writer:
                writer.write_table(pa.Table.from_batches(batches))
        self._cache.put("rows", name, records.encode(header, sink.getvalue()), share=False)
        return header, batches

    def _make_rows(self, parts: Sequence[Part]) -> tuple[dict[str, Any], list[pa.RecordBatch]]:
        batches, digests, damage, notes, rows = [], [], [], [], 0
        pipeline = self.staging.pipeline
        used = pipeline.inputs(self.staging.columns).names
        for part in parts:
            try:
                stored = self.parts.read(part)
                own = list(self.staging.rows(stored, part.shard))
                for batch in own if pipeline.packing and not pipeline.tokenized else ():
                    self.staging.check_packable(stored.file.path, batch)
            except DataError as error:
                damage.append(self._cause(error))
                continue
            batches += own
            rows += len(stored.numbers)
            digests.append(stored.shard.digest)
            notes += [text for text, column in stored.shard.scan.warnings if not column or column in used]
        return {"digest": key(*digests), "rows": rows, "damage": damage, "notes": list(dict.fromkeys(notes))}, batches

    def _remembered(self, work: Any, *facts: object) -> Any:
        task = JsonTask(work, records.cache_key("lazy", *facts), True)
        found = task.cached(self._cache) or task.run(self._cache)
        for cause in found["damage"]:  # a recipe that skips may have found it
            self._warn(f"Left out a damaged block: {self._cause(DataError(cause))}")
        for note in found.get("notes", ()):
            self._warn(f'Source "{self._source.name}": {note}')
        return found

    def _cause(self, error: DataError) -> str:
        """Raises, unless it is damage that is to be skipped."""
        if not is_damage(error):
            raise error
        if not self._skip_damaged:
            raise DataError(f"{error} To go on without what is damaged, set `on_error: skip` and resume.") from None
        return str(error)

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            log.warning("%s", text)
            self.warnings += [text] * (len(self.warnings) < _MOST_WARNINGS)

    def _key(self, parts: Sequence[Part]) -> str:
        return records.cache_key(self._digest, [(self._file_facts(part.shard), part) for part in parts])

    def _file_facts(self, shard: int) -> str:
        listed = self.parts.shards[shard]
        file, version = listed.file, find_format(listed.format).version
        return json.dumps(
            [file.path, file.size, file.version, file.inode, listed.name, listed.format, version, listed.partition],
            default=records.plain,
        )
