"""One table of a span, as it is received."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from riffle._wire.columns import PlainColumns, numbers_of
from riffle._wire.packed import PACKING, PackedColumns

# Field metadata on the columns that follow the recipe's and describe its samples: "shard", "row" or "valid".
ABOUT = b"riffle.about"


class SpanTable:
    """Rows that one or more batches share."""

    __slots__ = ("about", "columns", "rows", "sources", "valid")

    def __init__(self, rows: pa.RecordBatch, sources: np.ndarray, memory: pa.Buffer | None = None) -> None:
        """`memory` is the writable buffer that `rows` was read from, if there is one."""
        self.rows, self.sources = rows, sources
        self.about: dict[str, pa.Array] = {}
        count = rows.num_columns
        while count and (kind := (rows.schema.field(count - 1).metadata or {}).get(ABOUT)):
            count -= 1
            self.about[kind.decode()] = rows.column(count)
        own = rows.select(range(count)) if self.about else rows
        self.columns = PackedColumns(own) if PACKING in (own.schema.metadata or {}) else PlainColumns(own, memory)
        self.valid = self.columns.valid() if isinstance(self.columns, PackedColumns) else None  # None if all are
        if "valid" in self.about and self.about["valid"].false_count:
            self.valid = numbers_of(self.about["valid"]) & (True if self.valid is None else self.valid)

    def part(self, start: int, stop: int) -> tuple[bytes, np.ndarray]:
        """Some rows alone, as `from_part` takes them."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
            writer.write_batch(self.rows.slice(start, stop - start))
        return sink.getvalue().to_pybytes(), self.sources[start:stop].copy()

    @classmethod
    def from_part(cls, rows: bytes, sources: np.ndarray) -> SpanTable:
        return cls(read_rows(pa.py_buffer(rows)), sources)


def read_rows(data: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()
