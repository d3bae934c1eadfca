"""A table as an Arrow IPC stream in parts, so that large rows are copied only once, on their way out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from riffle_server.blocks.block import Block, Columns
from riffle_server.delivery.gather import gather
from riffle_server.delivery.in_place import LARGE_ROW_BYTES, Extent
from riffle_server.native import copy_ranges, view
from riffle_server.order.keys import Ints

Part: TypeAlias = pa.Buffer | bytes | Extent | memoryview  # the last is a view of a block
Payload = list[Part]
Column: TypeAlias = tuple[pa.Field, pa.Array]
_SHARED_COPIES = 8  # fewer are not worth waking a thread
_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False)


class _Sink:
    """Arrow writes to it. It gives Arrow stand-ins for large buffers, and swaps in their parts when they come by."""

    closed = False

    def __init__(self) -> None:
        self._payload: Payload = []
        self._parts: dict[int, Payload] = {}  # by the address of their stand-in

    def stand_in(self, parts: Payload) -> pa.Buffer:
        buffer = pa.py_buffer(np.empty(sum(map(len, parts)), np.uint8))  # never touched, so it takes no memory
        self._parts[buffer.address] = parts
        return buffer

    def write(self, data: pa.Buffer | bytes) -> None:
        address = data.address if isinstance(data, pa.Buffer) else 0
        if address in self._parts and sum(map(len, self._parts[address])) == len(data):
            self._payload += self._parts.pop(address)
        else:
            self._payload.append(data)

    def payload_of(self, batch: pa.RecordBatch, added: Sequence[Column]) -> Payload:
        for field, array in added:
            batch = batch.append_column(field, array)
        with pa.ipc.new_stream(pa.PythonFile(self, "w"), batch.schema, options=_OPTIONS) as writer:
            writer.write_batch(batch)
        if self._parts:
            raise RuntimeError(f"pyarrow {pa.__version__} copied a buffer that it was expected to pass on")
        return self._payload


def gather_payload(
    columns: Columns, blocks: Sequence[Block], which: Ints, rows: Ints, added: Sequence[Column] = ()
) -> Payload:
    sink = _Sink()

    def copy(addresses: Ints, lengths: Ints | int) -> pa.Buffer:
        total = lengths * len(addresses) if isinstance(lengths, int) else int(lengths.sum())
        if total < LARGE_ROW_BYTES * len(addresses):
            return copy_ranges(addresses, lengths)
        ranges = zip(addresses.tolist(), np.broadcast_to(lengths, addresses.shape).tolist(), strict=True)
        return sink.stand_in([memoryview(view(address, length, blocks)) for address, length in ranges if length])

    return sink.payload_of(gather(columns, blocks, which, rows, copy), added)


def in_place_payload(columns: Columns, rows: list[list[Extent]], added: Sequence[Column] = ()) -> Payload:
    sink = _Sink()

    def array(kind: pa.DataType, count: int, values: pa.Buffer) -> pa.Array:
        if not pa.types.is_fixed_size_list(kind):
            return pa.Array.from_buffers(kind, count, [None, values], 0)
        return pa.Array.from_buffers(
            kind, count, [None], 0, 0, [array(kind.value_type, count * kind.list_size, values)]
        )

    by_column = zip(columns.schema.types, zip(*rows, strict=True), strict=True)
    arrays = [array(kind, len(rows), sink.stand_in(list(extents))) for kind, extents in by_column]
    return sink.payload_of(pa.RecordBatch.from_arrays(arrays, schema=columns.schema), added)


class PayloadReader:
    """Copies a payload out, from its start to its end."""

    def __init__(self, parts: Iterable[Part], helpers: Executor | None = None) -> None:
        """A thread of `helpers`, if one is idle, shares the copying of many large parts."""
        self._parts, self._helpers = list(parts)[::-1], helpers
        self._taken = 0  # of the last part in the list
        self.left = sum(map(len, self._parts))

    @property
    def holds_blocks(self) -> bool:
        """Then it should be read at once, since the store cannot free them meanwhile."""
        return memoryview in map(type, self._parts)

    def read_into(self, target: memoryview) -> None:
        copies = deque(self._next_copies(target))
        if self._helpers is None or sum(len(each.target) >= LARGE_ROW_BYTES for each in copies) < _SHARED_COPIES:
            return _make(copies)
        helper = self._helpers.submit(_make, copies)
        try:
            _make(copies)
        finally:
            copies.clear()
            if not helper.cancel():
                helper.result()

    def _next_copies(self, target: memoryview) -> Iterator[_Copy]:
        while target:
            part = self._parts[-1]
            count = min(len(part) - self._taken, len(target))
            yield _Copy(part, self._taken, target[:count])
            target, self._taken, self.left = target[count:], self._taken + count, self.left - count
            if self._taken == len(part):
                self._parts.pop()
                self._taken = 0


class _Copy(NamedTuple):
    part: Part
    skip: int
    target: memoryview


def _make(copies: deque[_Copy]) -> None:
    """Two threads may take from one queue."""
    while True:
        try:
            part, skip, target = copies.popleft()
        except IndexError:
            return
        if isinstance(part, Extent):
            part.read_into(skip, target)
        elif target:  # NumPy lets other threads run while it copies
            np.frombuffer(target, np.uint8)[:] = np.frombuffer(part, np.uint8, len(target), skip)
