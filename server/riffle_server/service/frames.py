"""Turns a gathered span into replies. Its tables go through shared memory where they can, or else in frames."""

from __future__ import annotations

import mmap
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from riffle.v1 import checkpoint_pb2
from riffle.v1 import riffle_pb2 as pb
from riffle_server.engine.course import Standing
from riffle_server.engine.feed import Table
from riffle_server.engine.payload import Payload
from riffle_server.engine.spans import Span
from riffle_server.order.steps import Mark

FRAME_BYTES = 1 << 20  # gRPC is fastest near this size


class SharedSlots:
    """Nameless memory with one slot for each span that may be on its way. Pages cost nothing until written."""

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._slots, self._slot_bytes = slots, -(-slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._descriptor: int | None = os.memfd_create("riffle")
        try:
            os.ftruncate(self._descriptor, slots * self._slot_bytes)
            self._memory = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        except OSError:
            self.withdraw_offer()
            raise
        proof = secrets.token_bytes(16)
        self._memory[: len(proof)] = np.frombuffer(proof, np.uint8)
        self.offer = pb.SharedMemory(
            path=f"/proc/{os.getpid()}/fd/{self._descriptor}", size=len(self._memory), proof=proof
        )

    def withdraw_offer(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def put(self, number: int, payload: Payload) -> int | None:
        """Writes span `number` into its slot and gives the offset, if it fits. Credit ensures that the slot is free."""
        if sum(map(len, payload)) > self._slot_bytes:
            return None
        start = offset = number % self._slots * self._slot_bytes
        for part in payload:
            self._memory[offset : offset + len(part)] = np.frombuffer(part, np.uint8)
            offset += len(part)
        return start


@dataclass(frozen=True, slots=True)
class Delivery:
    header: bytes
    payload: Payload  # empty if it lies in shared memory
    before: Mark
    samples: int
    size: int

    def replies(self) -> Iterator[bytes]:
        yield self.header
        left = sum(map(len, self.payload))
        parts: list[memoryview] = []
        filled = 0
        for buffer in self.payload:
            part = memoryview(buffer)
            while len(part):
                parts.append(part[: FRAME_BYTES - filled])
                filled, part = filled + len(parts[-1]), part[len(parts[-1]) :]
                if filled in (FRAME_BYTES, left):
                    left -= filled
                    yield b"".join([_data_prefix(filled, left > 0), *parts])
                    parts, filled = [], 0


def _data_prefix(size: int, more: bool) -> bytes:
    """Reply.more and the start of Reply.data, by hand: protobuf would copy the data twice."""
    return bytes([0x08, more, 0x12, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28])


class Packager:
    """Packages one consumer's spans, in order."""

    def __init__(self, standing: Standing) -> None:
        self._course, self._anchor, self._told = standing.course, standing.anchor, standing.mark
        self.slots: SharedSlots | None = None
        self._count = 0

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
            message.epoch_steps = self._course.epoch_steps(after)
        payload: Payload = []
        for table in tables:
            payload += table.payload or []
            places = b"" if table.places is None else table.places.astype("<u4").tobytes()
            size = sum(map(len, table.payload or []))
            message.tables.add(size=size, sources=table.sources.astype("<u4").tobytes(), places=places)
        offset = self.slots.put(self._count, payload) if self.slots and payload else None
        self._count += 1
        if offset is not None:
            message.shared_offset, payload = offset, []
        samples = sum(len(table.needs.rows) for table in tables)
        size = sum(table.size for table in message.tables)
        return Delivery(pb.Reply(span=message).SerializeToString(), payload, span.before, samples, size)

    def _news(self, after: Mark, ends_epoch: bool) -> checkpoint_pb2.Checkpoint | None:
        if not ends_epoch and after.phase == self._told.phase:
            return None
        self._told = after
        return self._course.checkpoint(after, self._anchor)
