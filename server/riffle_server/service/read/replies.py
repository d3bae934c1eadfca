"""Writes the replies of one Read call, and heartbeats while the client waits."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

import grpc

from riffle.v1 import riffle_pb2 as pb
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.delivery.producer import GATHERERS
from riffle_server.service.read.frames import Delivery, data_frame

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1.0


class Replies:
    """For one task at a time."""

    def __init__(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._context = context

    async def send(self, **reply: Any) -> None:
        await self._context.write(pb.Reply(**reply).SerializeToString())

    async def deliver(self, delivery: Delivery) -> None:
        def read_frame() -> asyncio.Future[bytes] | None:
            loop, unread = asyncio.get_running_loop(), delivery.unread
            return loop.run_in_executor(GATHERERS, data_frame, unread) if unread.left else None

        upcoming = read_frame()
        try:
            while delivery.frames:  # each is let go as it is sent
                await self._context.write(delivery.frames.popleft())
            while upcoming:
                frame = await self.with_heartbeat(upcoming)
                upcoming = read_frame()
                await self._context.write(frame)
        finally:
            abandon(upcoming)

    async def with_heartbeat(self, work: Awaitable[T], progress: Progress | None = None) -> T:
        """Waits for `work`, and meanwhile shows the client that the server is alive."""
        task = asyncio.ensure_future(work)
        try:
            while not (task.done() or (await asyncio.wait([task], timeout=_HEARTBEAT_SECONDS))[0]):
                await self.send(progress=(progress or Progress()).message())
            return task.result()
        finally:
            task.cancel()


def abandon(work: asyncio.Future[Any] | None) -> None:
    if work and not work.cancel() and not work.cancelled():
        work.exception()  # or asyncio would log it as never retrieved
