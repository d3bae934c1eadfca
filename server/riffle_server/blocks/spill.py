"""Moves a block out of memory, into a mapped file that has no name and so outlives no process."""

from __future__ import annotations

import contextlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import pyarrow as pa

from riffle_server.blocks.block import Block, Columns
from riffle_server.storage.cache.cache import Cache

MOST_MAPS = 30_000  # Linux allows a process 65,530 in all
_mapped: weakref.WeakSet[Block] = weakref.WeakSet()


def spill(disk: Cache, columns: Columns, batches: Iterable[pa.RecordBatch]) -> Block:
    """Raises CacheFull unless the cache folder has room. The block takes that room until nothing refers to it."""
    if len(_mapped) >= MOST_MAPS:
        raise disk.full(f"it holds {MOST_MAPS:,} mapped files, the most that is safe")
    with contextlib.ExitStack() as reservations, contextlib.ExitStack() as files:
        with _faults_of(disk):
            disk.folder.mkdir(parents=True, exist_ok=True)
            # Arrow opens files only by name. Unlike Python's, its maps keep no descriptor.
            name = f"/dev/fd/{files.enter_context(tempfile.TemporaryFile(dir=disk.folder)).fileno()}"
            sink, writer = files.enter_context(pa.OSFile(name, "wb")), None
        for batch in batches:
            size = pa.ipc.get_record_batch_size(batch) + (0 if writer else batch.schema.serialize().size)
            reservations.enter_context(disk.reserving(size))
            with _faults_of(disk):
                writer = writer or pa.ipc.new_stream(sink, batch.schema)
                writer.write_batch(batch)
        with _faults_of(disk), pa.memory_map(name) as mapped:
            block = Block(columns, list(pa.ipc.open_stream(mapped.read_buffer())))
        weakref.finalize(block, reservations.pop_all().close)
    _mapped.add(block)
    return block


@contextlib.contextmanager
def _faults_of(disk: Cache) -> Iterator[None]:
    """As opposed to those of whatever makes the batches."""
    try:
        yield
    except OSError as error:
        raise disk.full(error.strerror or str(error)) from None
