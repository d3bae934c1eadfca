"""Turns a gathered span into replies. Its tables go through shared memory where they can, or else in frames."""

from __future__ import annotations

import ctypes
import io
from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass

from riffle.v1 import checkpoint_pb2
from riffle.v1 import riffle_pb2 as pb
from riffle_server.delivery.payload import PayloadReader
from riffle_server.delivery.producer import Table
from riffle_server.delivery.spans import Span
from riffle_server.order.steps import Mark
from riffle_server.run.run_order import StreamState
from riffle_server.service.read.shared_slots import SharedSlots

FRAME_BYTES = 4_000_000  # under the 4 MiB that a gRPC client takes by default
# With None, it gives bytes that have not been zeroed.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@dataclass(frozen=True, slots=True)
class Delivery:
    frames: deque[bytes]  # serialized replies: the span, and its data unless that lies in shared memory or in files
    unread: PayloadReader  # rows in files. Each frame is read just in time, to be in the processor's cache
    before: Mark
    samples: int
    size: int


def data_frame(payload: PayloadReader) -> bytes:
    """A Reply with `more` and `data`, written by hand: protobuf would copy the data twice."""
    size = min(payload.left, FRAME_BYTES)
    length = [*(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28]
    prefix = bytes([0x08, payload.left > size, 0x12, *length])
    # gRPC takes only `bytes`. BytesIO lets them be filled in place, and then hands them over without a copy.
    frame = io.BytesIO(_new_bytes(None, len(prefix) + size))
    frame.write(prefix)
    with frame.getbuffer() as memory:
        payload.read_into(memory[len(prefix) :])
    return frame.getvalue()


class Packager:
    """Packages one consumer's spans, in order."""

    def __init__(self, stream_state: StreamState, helpers: Executor) -> None:
        self._run_order, self._anchor, self._told = stream_state.run_order, stream_state.anchor, stream_state.mark
        self._helpers = helpers
        self.slots: SharedSlots | None = None

    def package(self, span: Span, tables: list[Table]) -> Delivery:
        steps, after = span.steps, span.after
        message = pb.Span(
            first_step=span.before.step,
            epoch=span.before.epoch,
            positions=steps.positions.tolist(),
            samples=steps.samples.tolist(),
            rows=steps.rows.tolist(),
            ends=steps.ends.tolist(),
            step_tables=steps.tables.tolist(),
            ends_epoch=span.ends_epoch,
            checkpoint=self._news(after, span.ends_epoch),
        )
        if message.HasField("checkpoint"):
            message.epoch_steps = self._run_order.epoch_steps(after)
        for table in tables:
            places = b"" if table.places is None else table.places.astype("<u4").tobytes()
            size = sum(map(len, table.payload or []))
            message.tables.add(size=size, sources=table.sources.astype("<u4").tobytes(), places=places)
        payload = PayloadReader((part for table in tables for part in table.payload or []), self._helpers)
        size, samples = payload.left, sum(len(table.needs.rows) for table in tables)
        if self.slots and (offset := self.slots.put(payload)) is not None:
            message.shared_offset = offset
        frames = deque([pb.Reply(span=message).SerializeToString()])
        while payload.left and not all(table.extents for table in tables):
            frames.append(data_frame(payload))
        return Delivery(frames, payload, span.before, samples, size)

    def _news(self, after: Mark, ends_epoch: bool) -> checkpoint_pb2.Checkpoint | None:
        if not ends_epoch and after.phase == self._told.phase:
            return None
        self._told = after
        return self._run_order.checkpoint(after, self._anchor)
