"""The life of a decoded block, under one budget for memory and one for disk.

    wanted -> loading -> held in memory      if there is room, or spare blocks make some
                      -> spilled to disk     otherwise, or if it is huge
                      -> used once           if neither has room
    held or spilled -> dropped               once it is spare, and unlikely to be read again or in the way

A block is spare when no consumer's reservation covers it. No other is dropped, since that would only trade one read
for the next. The order says which blocks a reservation covers, so nothing here guesses.

The members of a partition need a block at different times. It is kept for the later ones while there is room.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator

import pyarrow as pa

from riffle import Unavailable
from riffle_server import native
from riffle_server.blocks.block import Block
from riffle_server.blocks.block_set import BlockSet
from riffle_server.blocks.budget import Budget
from riffle_server.blocks.queue import LoadQueue
from riffle_server.blocks.spill import spill
from riffle_server.recipe.sizes import format_size
from riffle_server.run.run_order import RunOrder
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.storage.cache.cache import Cache, CacheFull
from riffle_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_BLOCK_OVERHEAD = 4 << 10  # bytes of Python and Arrow objects
_SWEEP_BYTES = 12 << 20  # of new blocks between two sweeps. Spare ones stay in memory meanwhile
_JOINED_BYTES = 16 << 20  # the chunks of a block up to this size are joined, if they are small
_SMALL_CHUNK_BYTES = 512 << 10
_FULL_SECONDS = 5  # how long after a block found no room nothing is prefetched


class BlockStore:
    """All streams of a server share it, and so may threads."""

    def __init__(self, memory: int, disk: Cache, reread: bool = False, workers: WorkerPool | None = None) -> None:
        """With `reread`, no decoded block serves two passes. What `workers` hold is taken from the blocks' memory."""
        self.budget, self.disk, self._reread, self._workers = Budget(memory), disk, reread, workers
        self.limit = self.budget.blocks
        self.used = 0  # bytes of memory
        self.lent = 0  # to open streams, and to batches on their way beyond the budget for those
        self.shared = 0  # steps that were gathered once for all the consumers of a job
        self.loads = 0  # blocks decoded so far
        self._queue = LoadQueue(self._load, self.budget.decoding, lambda: self.is_full)
        self._lock = threading.Lock()
        self._sets: dict[tuple[ScannedRecipe, bool, int], BlockSet] = {}
        self._since_sweep = 0
        self._swept_at = self._trimmed_at = self._full_at = -math.inf

    @property
    def is_full(self) -> bool:
        return time.monotonic() - self._full_at < _FULL_SECONDS

    @property
    def room(self) -> int:
        return self.limit - self.used - self.lent - self.shared - self._of_workers()

    def block_set(self, run_order: RunOrder) -> BlockSet:
        """Raises if the run's columns cannot be joined or its windows cannot be held."""
        self.budget.check_fit(run_order, self.disk.limit)
        scanned_recipe = run_order.scanned_recipe
        key = scanned_recipe, run_order.has_own_columns, run_order.rules.seed if scanned_recipe.recipe.pack else 0
        with self._lock:
            if key not in self._sets:
                self._sets[key] = BlockSet(*key, self._reread)
            return self._sets[key]

    def forget(self, scanned_recipe: ScannedRecipe) -> None:
        with self._lock:
            for block_set in [self._sets.pop(key) for key in list(self._sets) if key[0] is scanned_recipe]:
                block_set.is_forgotten = True
                self._drop(block_set, list(block_set.blocks))

    def prefetch(self, block_set: BlockSet, keys: Iterable[int]) -> None:
        """A failure is dropped. It comes again when the block is needed."""
        self._queue.prefetch(block_set, keys)

    async def get(self, block_set: BlockSet, keys: Iterable[int]) -> list[Block]:
        futures = self._queue.need(block_set, keys)
        for future in reversed(futures):  # the last is likely to land last, so this seldom wakes twice
            if not future.done():
                with contextlib.suppress(Exception):
                    await asyncio.wrap_future(future)
            if future.exception():
                break
        return [future.result() for future in futures if future.done()]  # all, unless one of them raises

    def _load(self, block_set: BlockSet, key: int) -> Block:
        """Decodes a block, and keeps it if there is room."""
        block = self._decode(block_set, key)
        block_set.check_rows(key, block.rows)
        self.loads += 1
        if self._keep(block_set, key, block):
            return block
        if self.disk.room() < 2 * block_set.estimate(key) and self._keep(block_set, key, block, urgent=True):
            return block
        if not block_set.is_mapped(key):
            with contextlib.suppress(CacheFull):
                block = self._spill(block_set, key, block.chunks)
                self._keep(block_set, key, block)
                return block
        if self._full_at == -math.inf:
            log.warning(
                "The blocks in use fit neither in memory (%s of --memory) nor in the cache folder %s (--disk), so they "
                "are read again and again. Raise one of them, free some disk, or lower `shuffle: {window: ...}`.",
                format_size(self.limit),
                self.disk.folder,
            )
        self._full_at = time.monotonic()
        return block

    def _decode(self, block_set: BlockSet, key: int, may_spill: bool = True) -> Block:
        """A huge block goes to disk bit by bit."""
        chunks, memory, batches = list[pa.RecordBatch](), _BLOCK_OVERHEAD, block_set.read(key)
        mapped, estimate = block_set.is_mapped(key), block_set.estimate(key)
        for batch in batches:
            chunks.append(batch)
            memory += _own_bytes(batch) if mapped else batch.get_total_buffer_size()
            if may_spill and not mapped and max(estimate, memory) > self.limit // 4:
                try:
                    return self._spill(block_set, key, _drain(chunks, batches))
                except CacheFull:
                    return self._decode(block_set, key, may_spill=False)
            if not may_spill and memory > self.limit:
                name = block_set.scanned_recipe.sources[block_set.locate(key)[0]].name
                raise Unavailable(
                    f'a block of source "{name}" fits neither in memory nor in the cache folder {self.disk.folder}. '
                    "Free some disk there, or raise --memory or --disk."
                )
        if len(chunks) > 1 and memory < min(_JOINED_BYTES, len(chunks) * _SMALL_CHUNK_BYTES) and not mapped:
            chunks = [pa.concat_batches(chunks)]
            memory = _BLOCK_OVERHEAD + chunks[0].get_total_buffer_size()
        return Block(block_set.columns_of(key), chunks, memory)

    def _spill(self, block_set: BlockSet, key: int, batches: Iterable[pa.RecordBatch]) -> Block:
        if self.disk.room() < 2 * block_set.estimate(key):  # spare blocks go before the cache's entries do
            with self._lock:
                self._sweep(on_disk=True)
                if self.disk.room() < 2 * block_set.estimate(key):
                    self._sweep(on_disk=True, urgent=True)
        return spill(self.disk, block_set.columns_of(key), batches)

    def _keep(self, block_set: BlockSet, key: int, block: Block, urgent: bool = False) -> bool:
        with self._lock:
            if urgent:
                self._sweep(room=block.memory + self.limit // 16, urgent=True)
            else:
                self._since_sweep += block.memory or block_set.estimate(key)
            due = self._since_sweep >= min(_SWEEP_BYTES, self.limit // 16)
            if due or (block.memory > self.room and time.monotonic() - self._swept_at > 0.02):
                self._sweep(room=block.memory + self.limit // 16)
            if block_set.is_forgotten:
                return True
            if block.memory > max(self.room, 0):
                return False
            block_set.blocks[key], block_set.loaded_at = block, time.monotonic()
            self.used += block.memory
            return True

    def _sweep(self, room: int = 0, on_disk: bool = False, urgent: bool = False) -> None:
        """Drops spare blocks: all that are unlikely to be read again, and others until there is room.

        Only an `urgent` sweep drops those that are kept for the members of a partition that come later.
        """
        for block_set in sorted(self._sets.values(), key=lambda each: each.loaded_at):
            if urgent and not block_set.has_members:
                continue
            keeps = urgent or block_set.keeps_spares(self.limit)
            ahead = 0 if urgent or not block_set.has_members else self.limit + self.disk.spilled + self.disk.room()
            if keeps and not on_disk and room <= self.room:
                continue
            for key in block_set.spare_keys(ahead):
                if not keeps or (room > self.room if block_set.blocks[key].memory else on_disk):
                    self._drop(block_set, [key])
        self._since_sweep, self._swept_at = 0, time.monotonic()
        if self.room < self.limit * 3 // 4 and self._swept_at - self._trimmed_at > self._seconds_between_trims():
            self._trimmed_at = self._swept_at
            native.release_free_memory()

    def _seconds_between_trims(self) -> float:
        """Free memory that the allocator keeps spares the next blocks their page faults, if the budget has room."""
        if (own := native.private_memory(os.getpid())) is None:
            return 1
        taken = own + self._of_workers()
        if taken > self.budget.memory:
            return 0.05
        return 1 if taken + self.lent > self.limit * 9 // 10 else math.inf

    def _drop(self, block_set: BlockSet, keys: list[int]) -> None:
        self.used -= sum(block_set.blocks.pop(key).memory for key in keys)

    def _of_workers(self) -> int:
        return min(self._workers.memory, self.budget.workers) if self._workers else 0


def _drain(chunks: list[pa.RecordBatch], rest: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while chunks:
        yield chunks.pop(0)
    yield from rest


def _own_bytes(batch: pa.RecordBatch) -> int:
    """Leaves out views of mapped files, which are the read-only buffers."""
    return sum(buffer.size for column in batch.columns for buffer in column.buffers() if buffer and buffer.is_mutable)
