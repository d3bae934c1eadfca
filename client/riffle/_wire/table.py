"""One table of a span, as it is received."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from riffle._wire.columns import PlainColumns
from riffle._wire.packed import PACKING, PackedColumns


class SpanTable:
    """Rows that one or more batches share."""

    __slots__ = ("columns", "rows", "sources")

    def __init__(self, rows: pa.RecordBatch, sources: np.ndarray, memory: pa.Buffer | None = None) -> None:
        """`memory` is the writable buffer that `rows` was read from, if there is one."""
        self.rows, self.sources = rows, sources
        self.columns = PackedColumns(rows) if PACKING in (rows.schema.metadata or {}) else PlainColumns(rows, memory)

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
