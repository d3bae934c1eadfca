"""Moves batches out of memory, into a mapped file that has no name and so outlives no process."""

from __future__ import annotations

import contextlib
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa


class DiskFault(Exception):
    """The spill's own file failed, as opposed to whatever makes its batches."""


class _Lease:
    """Lives as long as any buffer of one spill."""

    def __init__(self, mapped: pa.Buffer) -> None:
        self.mapped = mapped


def write_and_map(
    folder: Path,
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    reserve: Callable[[int], None],
    release: Callable[[], None],
) -> list[pa.RecordBatch]:
    """`reserve` is told the size that the file is about to have, and may raise.

    `release` is called once, from any thread: when this fails, or when the last buffer is gone.
    """
    try:
        lease = _Lease(_write(folder, batches, schema, reserve))
    except BaseException:
        release()
        raise
    weakref.finalize(lease, release)
    return list(pa.ipc.open_stream(pa.foreign_buffer(lease.mapped.address, lease.mapped.size, base=lease)))


def _write(
    folder: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema, reserve: Callable[[int], None]
) -> pa.Buffer:
    with contextlib.ExitStack() as stack:
        with _disk_faults():
            folder.mkdir(parents=True, exist_ok=True)
            # Arrow opens files only by name. Unlike Python's, its maps keep no descriptor.
            name = f"/dev/fd/{stack.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()}"
            sink = stack.enter_context(pa.OSFile(name, "wb"))
            writer = pa.ipc.new_stream(sink, schema)  # the stream format lets each batch have its own dictionaries
        for batch in batches:
            reserve(sink.tell() + pa.ipc.get_record_batch_size(batch))
            with _disk_faults():
                writer.write_batch(batch)
        with _disk_faults():
            writer.close()
            reserve(sink.tell())
            sink.close()
            with pa.memory_map(name) as mapped:
                return mapped.read_buffer()


@contextlib.contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskFault(error.strerror or str(error)) from None
