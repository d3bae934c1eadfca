"""A span as the client holds it: the tables of some steps, merged from the replicas' parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle._transport.call import Received
from riffle._wire.columns import as_array
from riffle._wire.errors import RiffleError
from riffle._wire.table import SpanTable, read_rows


class Step(NamedTuple):
    table: SpanTable
    start: int  # its rows in the table
    stop: int
    position: int  # of its first sample
    samples: int  # its rows without the fillers at its end
    end: int  # the position after the whole step
    kept: tuple[int, ...] = ()  # if an adapter has taken rows out: where those that are left stood


def tables_of(parts: Sequence[Received]) -> list[SpanTable]:
    each = [_split(part) for part in parts]
    tables = []
    for number, described in enumerate(parts[0].span.tables):
        sources = np.frombuffer(described.sources, "<u4")
        if len(parts) == 1:
            tables.append(SpanTable(each[0][number], sources, parts[0].data))
            continue
        places = np.frombuffer(b"".join(part.span.tables[number].places for part in parts), "<u4")
        order = np.argsort(places)
        if not np.array_equal(places[order], np.arange(len(sources))):
            raise RiffleError("the replicas disagree on who sends which sample. Run the same Riffle on all of them.")
        tables.append(SpanTable(_merge([found[number] for found in each], order), sources))
    return tables


def steps_of(parts: Sequence[Received]) -> list[Step]:
    span = parts[0].span
    for other in parts[1:]:
        if (other.span.first_step, other.span.ends) != (span.first_step, span.ends):
            raise RiffleError("the replicas cut their spans differently. Run the same Riffle on all of them.")
    tables = tables_of(parts)
    filled, steps = [0] * len(tables), []
    numbers = span.step_tables or [0] * len(span.rows)
    for number, rows, position, samples, end in zip(
        numbers, span.rows, span.positions, span.samples, span.ends, strict=True
    ):
        steps.append(Step(tables[number], filled[number], filled[number] + rows, position, samples, end))
        filled[number] += rows
    return steps


def _split(part: Received) -> list[pa.RecordBatch]:
    batches, offset = [], 0
    for table in part.span.tables:
        batches.append(read_rows(part.data[offset : offset + table.size]))
        offset += table.size
    return batches


def _merge(batches: list[pa.RecordBatch], order: np.ndarray) -> pa.RecordBatch:
    shared = min(batch.num_columns for batch in batches)  # a replica of release 1.0 adds no shard and row at the end
    try:
        return pa.concat_batches([batch.select(range(shared)) for batch in batches]).take(as_array(order))
    except pa.ArrowException as error:
        raise RiffleError(f"a batch this large cannot be merged from replicas ({error}). Lower batch_size.") from None
