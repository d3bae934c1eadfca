"""Decides which scans and reads run in a worker process.

A plug-in's always do, since its library is unknown. A built-in format begins in the serving process, where nothing has
to be copied, and calls `require_worker` before it does something that may crash or would hold Python's lock for long.
That scan or read then starts again in a worker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

import pyarrow as pa

from riffle_server.formats.base import Format, Piece, Scan, Shard, TokenFormat
from riffle_server.formats.columnar import as_stream
from riffle_server.formats.registry import find_format, is_built_in
from riffle_server.recipe.values import FormatChoice
from riffle_server.workers.pool import POOL

T = TypeVar("T")

LONG_TEXT_BYTES = 4 << 20  # Python's parsers take up to a fifth of a second for this much, in one call

_may_move = ContextVar("may_move", default=False)


class _MoveToWorker(BaseException):
    """Not an Exception, so that no format takes it for damage."""


def require_worker() -> None:
    if _may_move.get():
        raise _MoveToWorker


def row_bytes_in_memory() -> int:
    """The longest row of text to gather: half of --memory, as for a batch, and at least 64 MiB."""
    return max(2 * POOL.budget, 64 << 20)


def scan_shard(choice: FormatChoice, shard: Shard, for_packing: bool) -> Scan:
    if is_built_in(choice.name):
        try:
            return _try_here(lambda: _scan(choice, shard, for_packing, POOL.budget))
        except _MoveToWorker:
            pass
    return POOL.run(_scan, (choice, shard, for_packing, POOL.budget), shard=shard.file.path)


def read_piece(
    choice: FormatChoice, reader: Format, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str], mapped: bool
) -> Iterator[pa.RecordBatch]:
    """`reader` is the format of `choice`. Views of a `mapped` file can only be made in this process."""
    given = 0
    if mapped or is_built_in(choice.name):
        try:
            batches = _try_here(lambda: iter(reader.read(shard, scan, piece, columns)))
            while (batch := _try_here(lambda: next(batches, None))) is not None:
                given += len(batch)
                yield batch
            return
        except _MoveToWorker:
            pass
    for data in POOL.stream(_read, (choice, shard, scan, piece, columns, given, POOL.budget), shard=shard.file.path):
        yield from pa.ipc.open_stream(data)


def _try_here(work: Callable[[], T]) -> T:
    token = _may_move.set(not POOL.is_in_worker)
    try:
        return work()
    finally:
        _may_move.reset(token)


def _scan(choice: FormatChoice, shard: Shard, for_packing: bool, budget: int) -> Scan:
    POOL.budget = budget  # a worker learns the server's
    reader = find_format(choice)
    return reader.scan_for_packing(shard) if for_packing and isinstance(reader, TokenFormat) else reader.scan(shard)


def _read(
    choice: FormatChoice, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str], skip: int, budget: int
) -> Iterator[pa.Buffer]:
    """In Arrow's stream format, since the pickle of a slice would hold all that it was cut from."""
    POOL.budget = budget
    for batch in find_format(choice).read(shard, scan, piece, columns):
        if skip < len(batch):
            yield as_stream(batch.slice(skip))
        skip = max(0, skip - len(batch))
