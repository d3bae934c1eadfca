"""Gathers rows as an Arrow IPC stream that is a list of buffers, so large rows go from block to wire uncopied."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from riffle_server.engine.gather import Block, Columns, gather
from riffle_server.order.keys import Ints
from riffle_server.transforms.ranges import copy_ranges, view

Payload = list[pa.Buffer | bytes]
_WORTH_A_VIEW = 128 << 10  # bytes in a range, on average


class _Sink:
    """Arrow writes to it. For large ranges it gives Arrow a stand-in, and swaps in views when that comes by."""

    closed = False

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.payload: Payload = []
        self.stand_ins: dict[int, Payload] = {}
        self._blocks = blocks

    def copy(self, addresses: Ints, lengths: Ints | int) -> pa.Buffer:
        total = lengths * len(addresses) if isinstance(lengths, int) else int(lengths.sum())
        if total < _WORTH_A_VIEW * len(addresses):
            return copy_ranges(addresses, lengths)
        stand_in = pa.py_buffer(np.empty(total, np.uint8))  # never touched, so it takes no memory
        ranges = zip(addresses.tolist(), np.broadcast_to(lengths, addresses.shape).tolist(), strict=True)
        self.stand_ins[stand_in.address] = [view(address, length, self._blocks) for address, length in ranges if length]
        return stand_in

    def write(self, data: pa.Buffer | bytes) -> None:
        views = self.stand_ins.get(data.address) if isinstance(data, pa.Buffer) else None
        if views is not None and sum(map(len, views)) == len(data):
            self.payload += self.stand_ins.pop(data.address)  # type: ignore[union-attr]
        else:
            self.payload.append(data)


def gather_payload(columns: Columns, blocks: Sequence[Block], which: Ints, rows: Ints) -> Payload:
    sink = _Sink(blocks)
    batch = gather(columns, blocks, which, rows, sink.copy)
    with pa.ipc.new_stream(pa.PythonFile(sink, "w"), batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch)
    if sink.stand_ins:
        raise RuntimeError(f"pyarrow {pa.__version__} copied a buffer that it was expected to pass on")
    return sink.payload


_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False)
