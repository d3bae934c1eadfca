"""Holds decoded blocks within the budgets: in memory, past that in mapped files, and past that not at all.

A block that a consumer is about to read is never evicted for another, which would only trade one read for the next.
The order says which blocks those are, so nothing here guesses.
"""

from __future__ import annotations

import itertools
import logging
import math
import mmap
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from riffle import DataError, Unavailable
from riffle_server.blocks.block import Block
from riffle_server.blocks.shelf import Shelf
from riffle_server.recipe.sizes import format_size
from riffle_server.storage.cache.cache import Cache, CacheFull

log = logging.getLogger(__name__)

_BLOCK_OVERHEAD = 4 << 10  # bytes of Python and Arrow objects
_SWEEP_BYTES = 32 << 20
_JOINED_BYTES = 16 << 20  # the chunks of a block up to this size are joined
_FULL_SECONDS = 5  # how long after a block found no room nothing is prefetched


class BlockCache:
    """Threads may share it."""

    def __init__(self, limit: int, disk: Cache, process_limit: int) -> None:
        self.limit, self.disk, self._process_limit = limit, disk, process_limit
        self._lock = threading.Lock()
        self.used = 0  # bytes of memory
        self.lent = 0  # to large batches on their way, beyond the budget for those
        self.loads = 0  # blocks decoded so far
        self._shelves: dict[Shelf, None] = {}  # the one that loaded least recently first
        self._since_sweep = 0
        self._swept_at = self._trimmed_at = self._full_at = float("-inf")
        self._warned = False

    @property
    def is_full(self) -> bool:
        return time.monotonic() - self._full_at < _FULL_SECONDS

    @property
    def room(self) -> int:
        return self.limit - self.lent - self.used

    def clear(self, shelf: Shelf) -> None:
        with self._lock:
            shelf.is_forgotten = True
            self._drop(shelf, list(shelf.blocks))
            self._shelves.pop(shelf, None)

    def load(self, shelf: Shelf, key: int) -> Block:
        """Decodes a block, and keeps it if there is room."""
        source, number = shelf.locate(key)
        snapshot, columns = shelf.scanned_recipe.snapshots[source], shelf.columns[source]
        mapped = shelf.has_mapped_blocks and shelf.scanned_recipe.is_mapped(source)
        chunks, memory = self._decode(shelf, key, mapped)
        if sum(map(len, chunks)) != snapshot.block_samples[number]:
            path = snapshot.reader.path(snapshot.reader.blocks.parts_of(snapshot.block_numbers[number])[0][0])
            raise DataError(f"{path} no longer gives the samples that its scan found. Restore the file.")
        block = Block(columns, chunks, memory)
        self.loads += 1
        if self._keep(shelf, key, block):
            return block
        try:
            spilled = Block(columns, self._spill(iter(chunks), memory)) if memory and not mapped else None
        except CacheFull:
            spilled = None
        if spilled is None or not self._keep(shelf, key, spilled):
            self._note_full()
        return spilled or block

    def _decode(self, shelf: Shelf, key: int, mapped: bool) -> tuple[list[pa.RecordBatch], int]:
        """A block's chunks, and the memory that they take. A huge one goes to disk bit by bit."""
        chunks, memory, batches = list[pa.RecordBatch](), _BLOCK_OVERHEAD, shelf.read(key)
        huge = shelf.estimate(key) > self.limit // 4
        for batch in batches:
            chunks.append(batch)
            memory += _own_bytes(batch) if mapped else batch.get_total_buffer_size()
            if not mapped and (huge or memory > self.limit // 4):
                try:
                    return self._spill(itertools.chain(_drain(chunks), batches), shelf.estimate(key)), 0
                except CacheFull:
                    return self._decode_in_memory(shelf, key)
        if len(chunks) > 1 and memory < _JOINED_BYTES and not mapped:
            chunks = [pa.concat_batches(chunks)]
            memory = _BLOCK_OVERHEAD + chunks[0].get_total_buffer_size()
        return chunks, memory

    def _decode_in_memory(self, shelf: Shelf, key: int) -> tuple[list[pa.RecordBatch], int]:
        chunks, memory = [], _BLOCK_OVERHEAD
        for batch in shelf.read(key):
            chunks.append(batch)
            memory += batch.get_total_buffer_size()
            if memory > self.limit:
                name = shelf.scanned_recipe.sources[shelf.locate(key)[0]].name
                raise Unavailable(
                    f'a block of source "{name}" fits neither in memory nor in the cache folder {self.disk.folder}. '
                    "Free some disk there, or raise --memory or --disk."
                )
        return chunks, memory

    def _spill(self, batches: Iterator[pa.RecordBatch], size: int) -> list[pa.RecordBatch]:
        if self.disk.room() < 2 * size:
            with self._lock:
                self._sweep(on_disk=True)
        first = [next(batches)]
        return self.disk.spill(itertools.chain(_drain(first), batches), first[0].schema)

    def _keep(self, shelf: Shelf, key: int, block: Block) -> bool:
        with self._lock:
            self._since_sweep += block.memory or shelf.estimate(key)
            short = block.memory > self.room
            due = self._since_sweep >= min(_SWEEP_BYTES, self.limit // 16)
            if due or (short and time.monotonic() - self._swept_at > 0.02):
                self._sweep(room=block.memory + self.limit // 16)
            if shelf.is_forgotten:
                return True
            if block.memory > max(self.room, 0):
                return False
            self._shelves[shelf] = self._shelves.pop(shelf, None)
            self._drop(shelf, [key] if key in shelf.blocks else [])
            shelf.blocks[key] = block
            self.used += block.memory
            return True

    def _sweep(self, room: int = 0, on_disk: bool = False) -> None:
        """Drops spare blocks: all that are unlikely to be read again, and others until there is room."""
        for shelf in self._shelves:
            keeps = shelf.keeps_spares(self.limit)
            if keeps and not on_disk and room <= self.room:
                continue
            for key in shelf.spare_keys():
                in_memory = shelf.blocks[key].memory > 0
                if not keeps or (room > self.room if in_memory else on_disk):
                    self._drop(shelf, [key])
        self._since_sweep, self._swept_at = 0, time.monotonic()
        if self.room < self.limit // 2 and self._swept_at - self._trimmed_at > self._seconds_between_trims():
            self._trimmed_at = self._swept_at
            pa.default_memory_pool().release_unused()

    def _seconds_between_trims(self) -> float:
        """Free memory that the allocator keeps spares the next blocks their page faults, if the budget has room."""
        try:
            _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
        except OSError:
            return 1
        taken = (int(resident) - int(shared)) * mmap.PAGESIZE
        if taken > self._process_limit:
            return 0.05
        return 1 if taken + self.lent > self.limit * 9 // 10 else math.inf

    def _drop(self, shelf: Shelf, keys: list[int]) -> None:
        self.used -= sum(shelf.blocks.pop(key).memory for key in keys)

    def _note_full(self) -> None:
        self._full_at = time.monotonic()
        if not self._warned:
            self._warned = True
            log.warning(
                "The blocks in use fit neither in memory (%s of --memory) nor in the cache folder %s (--disk), so they "
                "are read again and again. Raise one of them, free some disk, or lower `shuffle: {window: ...}`.",
                format_size(self.limit),
                self.disk.folder,
            )


def _drain(chunks: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while chunks:
        yield chunks.pop(0)


def _own_bytes(batch: pa.RecordBatch) -> int:
    """Leaves out views of mapped files, which are the read-only buffers."""
    return sum(buffer.size for column in batch.columns for buffer in column.buffers() if buffer and buffer.is_mutable)
