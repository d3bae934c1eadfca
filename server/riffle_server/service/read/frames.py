"""Turns a gathered span into replies. Its tables go through shared memory where they can, or else in frames."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from riffle._wire.frames import data_header
from riffle.v1 import checkpoint_pb2
from riffle.v1 import riffle_pb2 as pb
from riffle_server import native
from riffle_server.delivery.payload import PayloadReader
from riffle_server.delivery.producer import GATHERERS, GatheredTable
from riffle_server.delivery.spans import Span
from riffle_server.order.steps import Mark
from riffle_server.run.run_order import StreamState
from riffle_server.service.read.shared_slots import SharedSlots

FRAME_BYTES = 2_000_000  # larger ones leave the processor's cache, and a gRPC client takes only 4 MiB by default


@dataclass(frozen=True, slots=True)
class Delivery:
    frames: deque[bytes]  # serialized replies: the span, and its data if that could not wait
    unread: PayloadReader  # frames that are made just in time reuse memory, which spares them page faults
    before: Mark
    samples: int
    size: int
    bad_samples: list[str]  # what was wrong with each that became a filler


def data_frame(payload: PayloadReader) -> bytes:
    """A serialized Reply with the payload's next data."""
    size = min(payload.left, FRAME_BYTES)
    prefix = data_header(size, more=payload.left > size)
    # gRPC takes only `bytes`. BytesIO lets them be filled in place, and then hands them over without a copy.
    frame = io.BytesIO(native.unwritten_bytes(len(prefix) + size))
    frame.write(prefix)
    with frame.getbuffer() as memory:
        payload.read_into(memory[len(prefix) :])
    return frame.getvalue()


class Packager:
    """Packages one consumer's spans, in order."""

    def __init__(self, stream: StreamState, slots: SharedSlots | None) -> None:
        self._run_order, self._anchor, self._last_sent = stream.run_order, stream.anchor, stream.mark
        self._slots = slots
        self.slot: int | None = None  # the offset in shared memory that the next span may take

    def package(self, span: Span, tables: Sequence[GatheredTable]) -> Delivery:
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
            checkpoint=self._new_checkpoint(after, span.ends_epoch),
        )
        if message.HasField("checkpoint"):
            message.epoch_steps = self._run_order.epoch_steps(after)
        for table in tables:
            places = b"" if table.places is None else table.places.astype("<u4").tobytes()
            size = sum(map(len, table.payload or []))
            message.tables.add(size=size, sources=table.sources.astype("<u4").tobytes(), places=places)
        payload = PayloadReader((part for table in tables for part in table.payload or []), GATHERERS)
        size, samples = (
            payload.left,
            sum(len(table.sources if table.places is None else table.places) for table in tables),
        )
        if self._slots and self.slot is not None and 0 < size <= len(memory := self._slots.slot(self.slot)):
            payload.read_into(memory[:size])
            message.shared_offset = self.slot
        frames = deque([pb.Reply(span=message).SerializeToString()])
        is_urgent = size <= FRAME_BYTES or payload.holds_blocks  # one frame is not worth another trip to a thread
        while payload.left and is_urgent:
            frames.append(data_frame(payload))
        return Delivery(
            frames, payload, span.before, samples, size, [each for table in tables for each in table.bad_samples]
        )

    def _new_checkpoint(self, after: Mark, ends_epoch: bool) -> checkpoint_pb2.Checkpoint | None:
        if not ends_epoch and (after.phase, after.rounds) == (self._last_sent.phase, self._last_sent.rounds):
            return None
        self._last_sent = after
        return self._run_order.checkpoint(after, self._anchor)
