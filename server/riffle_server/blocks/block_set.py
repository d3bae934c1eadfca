"""The decoded blocks of one scanned recipe, which all its consumers share."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.blocks.block import Block, Columns
from riffle_server.order.keys import Ints
from riffle_server.order.samples import Samples
from riffle_server.order.steps import Mark
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.run.run_order import RunOrder
from riffle_server.run.scanned_recipe import ScannedRecipe

STALLED_SECONDS = 30  # a consumer that takes nothing for this long no longer keeps blocks in memory
_BLOCK_BITS = 32


@dataclass(eq=False, slots=True)
class Reservation:
    """The stretch of a run that one consumer is about to read."""

    run_order: RunOrder
    head: Mark
    tail: Mark
    consumers: int  # of its job: ranks times workers
    in_order: bool = True  # or it may come back to any block
    active_at: float = field(default_factory=time.monotonic)


class Needs(NamedTuple):
    """Sample i is row `rows[i]` of the block `keys[which[i]]`."""

    keys: list[int]
    which: Ints
    rows: Ints


class BlockSet:
    """A key is a block's number and, where each pass has its own version of a block, the pass above it."""

    def __init__(self, scanned_recipe: ScannedRecipe, single_source: bool, seed: int, reread: bool) -> None:
        self.scanned_recipe, self.seed = scanned_recipe, seed
        self._repacked = scanned_recipe.seen.repacked
        schemas = scanned_recipe.columns(single_source)
        self.columns = list(map(Columns, schemas)) if single_source else [Columns(schemas[0])] * len(schemas)
        self._has_members = [snapshot.members is not None for snapshot in scanned_recipe.snapshots]
        self.has_members = any(self._has_members)
        repacks = scanned_recipe.recipe.pack is not None and not scanned_recipe.evaluation
        self._is_by_pass = np.array([reread or (repacks and not each) for each in self._has_members])  # by source
        self._by_pass = bool(self._is_by_pass.any())
        self.size = sum(snapshot.size for snapshot in scanned_recipe.snapshots)
        self.has_mapped_blocks = not scanned_recipe.recipe.pack and any(
            map(scanned_recipe.is_mapped, range(len(scanned_recipe.sources)))
        )
        self.blocks: dict[int, Block] = {}  # changed by the store, under its lock. Anyone may look a block up
        self.reservations: set[Reservation] = set()  # changed on the event loop, so threads read a copy
        self.when_full = asyncio.Lock()  # blocks that found no room are outside the budget, so consumers take turns
        self.is_forgotten = False
        self.loaded_at = 0.0

    def needs(self, run_order: RunOrder, samples: Samples) -> Needs:
        blocks, rows = samples.addresses >> ROW_BITS, samples.addresses & ROW_MASK
        if not self._by_pass:
            keys, which = np.unique(blocks, return_inverse=True)
            return Needs(keys.tolist(), which, rows)
        passes = samples.draws // run_order.sizes[samples.sources]
        passes *= self._is_by_pass[run_order.source_numbers[samples.sources]]
        distinct_passes, pass_ranks = np.unique(passes, return_inverse=True)
        ranked, which = np.unique(pass_ranks << _BLOCK_BITS | blocks, return_inverse=True)
        pairs = zip(distinct_passes[ranked >> _BLOCK_BITS].tolist(), (ranked & ROW_MASK).tolist(), strict=True)
        return Needs([number << _BLOCK_BITS | block for number, block in pairs], which, rows)

    def locate(self, key: int) -> tuple[int, int]:
        """The source of a key's block, and the block's number in it."""
        return self.scanned_recipe.locate(key & ROW_MASK)

    def estimate(self, key: int) -> int:
        source, block = self.locate(key)
        return self.scanned_recipe.snapshots[source].bytes_in(block)

    def columns_of(self, key: int) -> Columns:
        return self.columns[self.locate(key)[0]]

    def is_mapped(self, key: int) -> bool:
        return self.has_mapped_blocks and self.scanned_recipe.is_mapped(self.locate(key)[0])

    def read(self, key: int) -> Iterator[pa.RecordBatch]:
        source, block = self.locate(key)
        packed = self.scanned_recipe.recipe.pack is not None
        packing_key = self.scanned_recipe.packing_key(self.seed, source, block, key >> _BLOCK_BITS) if packed else None
        is_repacked = bool(key & self._repacked)
        return self.scanned_recipe.read(source, block, self.columns[source].schema, packing_key, is_repacked)

    def check_rows(self, key: int, rows: int) -> None:
        source, block = self.locate(key)
        snapshot, seen = self.scanned_recipe.snapshots[source], self.scanned_recipe.seen
        if rows != (seen.block_samples[source][block] if key & self._repacked else snapshot.samples_in(block)):
            path = snapshot.reader.path_of_block(snapshot.number_of(block))
            raise DataError(f"{path} no longer gives the samples that its scan found. Restore the file.")

    def check_mapped(self, keys: Iterable[int]) -> None:
        """Raises if a file has been written to under the views that were just read."""
        for source, block in map(self.locate, keys):
            if self.scanned_recipe.is_mapped(source):
                snapshot = self.scanned_recipe.snapshots[source]
                snapshot.reader.check(int(snapshot.block_numbers[block]))

    def keeps_spares(self, room: int) -> bool:
        """Whether a block that no consumer is about to read is likely to be read again while it is still held."""
        held = list(self.reservations)
        if (self.size <= room and not self._by_pass) or not held:
            return True
        # Not if all the consumers of the job are here and keep together, since then nobody comes by later.
        since = time.monotonic() - STALLED_SECONDS
        together = all(each.in_order and each.consumers <= len(held) and each.active_at > since for each in held)
        return not together or len(list(self._reserved_stretches())) > 1

    def spare_keys(self, ahead: int = 0) -> list[int]:
        """The blocks that no active consumer is about to read, oldest first.

        Members of partitions also count as about to read the next `ahead` bytes of their sources' blocks.
        """
        wanted: set[int] = set()
        in_any_pass = np.zeros(self.scanned_recipe.first_blocks[-1], bool)
        for run_order, head, tail in self._reserved_stretches():
            first, last = run_order.drawn(head), run_order.drawn(tail)
            last = self._further(run_order, tail, np.maximum(first, last), ahead) if ahead else np.maximum(first, last)
            for number, blocks in (
                *run_order.order.blocks_in_use(first, last),
                *run_order.lazy.blocks_in_use(head, tail),
            ):
                if self._by_pass and len(blocks) and self._is_by_pass[self.locate(int(blocks[0]))[0]]:
                    wanted.update(map((number << _BLOCK_BITS).__or__, blocks.tolist()))
                else:
                    in_any_pass[blocks & ~self._repacked] = True
        return [key for key in self.blocks if key not in wanted and not in_any_pass[key & ROW_MASK & ~self._repacked]]

    def _further(self, run_order: RunOrder, mark: Mark, drawn: Ints, ahead: int) -> Ints:
        """The draws of each member once it has gone through `ahead` more bytes of blocks."""
        scanned, sizes, sources = self.scanned_recipe, run_order.sizes, run_order.source_numbers
        size = sum(snapshot.size for snapshot in scanned.snapshots if snapshot.members is not None)
        shares = np.array(self._has_members)[sources] & (np.array(mark.phase.weighting.weights) > 0)
        more = np.ceil(sizes * min(1.0, ahead / max(size, 1))).astype(np.int64) * shares
        # Members that keep pace end their passes together. To keep blocks for the next would only fill the disk.
        keeps_pace = np.array(scanned.windows_at_once)[sources] == 1
        left = sizes - 1 - drawn % np.maximum(sizes, 1)
        further: Ints = drawn + np.where(keeps_pace, np.clip(left, 0, more), more)
        return further

    def _reserved_stretches(self) -> Iterator[tuple[RunOrder, Mark, Mark]]:
        """Overlapping reservations are joined, so that a thousand ranks cost no more than one."""
        since = time.monotonic() - STALLED_SECONDS
        active = [(each.run_order, each.head, each.tail) for each in list(self.reservations) if each.active_at > since]
        joined: list[tuple[RunOrder, Mark, Mark]] = []
        for run_order, head, tail in sorted(active, key=lambda each: (id(each[0]), each[1].position)):
            if tail.position < head.position:  # an evaluation that starts again
                yield from ((run_order, head, head), (run_order, run_order.origin, tail))
            elif joined and joined[-1][0] is run_order and head.position <= joined[-1][2].position:
                joined[-1] = run_order, joined[-1][1], max(joined[-1][2], tail, key=lambda mark: mark.position)
            else:
                joined.append((run_order, head, tail))
        yield from joined
