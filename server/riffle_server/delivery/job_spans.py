"""Some whole steps of a job, gathered in the order of their positions, and a consumer's rows taken from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle._wire.columns import as_array
from riffle._wire.table import read_rows
from riffle_server.delivery.payload import PayloadReader
from riffle_server.delivery.producer import GatheredTable
from riffle_server.delivery.spans import Span
from riffle_server.order.keys import Ints
from riffle_server.order.timeline import Phase

_OPTIONS = pa.ipc.IpcWriteOptions(use_threads=False)
_FEW_NAMES = 64
_MOST_BYTES = 1 << 30  # in larger spans a column may have wider offsets, and then they could not be joined


class JobSpan(NamedTuple):
    start: int  # positions
    stop: int
    phase: Phase
    rows: pa.RecordBatch
    sources: Ints  # for each position
    row_numbers: Ints | None  # with replicas: each position's row, or -1 where another replica sends it
    named: list[int]  # the columns that have a large dictionary
    size: int


def job_span(span: Span, tables: Sequence[GatheredTable]) -> JobSpan:
    (table,), row_numbers = tables, None
    payload = PayloadReader(table.payload or [])
    if payload.left > _MOST_BYTES:
        raise OverflowError("these rows are far larger than most")
    data = pa.allocate_buffer(payload.left)
    payload.read_into(memoryview(data).cast("B"))
    rows = read_rows(data)
    if table.places is not None:
        row_numbers = np.full(len(table.sources), -1, np.int64)
        row_numbers[table.places] = np.arange(len(rows))
    columns = enumerate(rows.columns)
    named = [at for at, each in columns if pa.types.is_dictionary(each.type) and len(each.dictionary) > _FEW_NAMES]
    start, size = span.before.position, data.size + 16 * len(table.sources)
    return JobSpan(start, span.after.position, span.before.phase, rows, table.sources, row_numbers, named, size)


def rows_at(spans: Sequence[JobSpan], positions: Ints) -> GatheredTable:
    """`positions` never fall, and lie within the consecutive `spans`."""
    stops = positions.searchsorted([span.stop for span in spans]).tolist()
    batches, sources, owned, first = [], [], [], 0
    for span, stop in zip(spans, stops, strict=True):
        if stop > first:
            rows, first = positions[first:stop] - span.start, stop
            sources.append(span.sources[rows])
            if span.row_numbers is not None:
                rows = span.row_numbers[rows]
                owned.append(rows >= 0)
                rows = rows[owned[-1]]
            batches.append(_take(span, rows))
    sink = pa.BufferOutputStream()
    with pa.ipc.RecordBatchStreamWriter(sink, batches[0].schema, options=_OPTIONS) as writer:
        writer.write_batch(batches[0] if len(batches) == 1 else pa.concat_batches(batches))
    places = np.flatnonzero(np.concatenate(owned)) if owned else None
    return GatheredTable(np.concatenate(sources), places, [sink.getvalue()])


def _take(span: JobSpan, rows: Ints) -> pa.RecordBatch:
    batch = span.rows.take(as_array(rows))
    for number in span.named:  # or every consumer would get the names of all the shards in the job's span
        names = batch.column(number).dictionary_decode().dictionary_encode()
        batch = batch.set_column(number, batch.schema.field(number), names)
    return batch
