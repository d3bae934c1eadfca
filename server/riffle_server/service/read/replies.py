"""The server's side of one Read call: what it writes, and the signs of life that it gives while the client waits."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import Any, TypeVar

import grpc

from riffle.v1 import riffle_pb2 as pb
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.service.read.frames import Delivery, data_frame

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1.0


class Replies:
    """For one task at a time."""

    def __init__(self, context: grpc.aio.ServicerContext[bytes, bytes], readers: Executor) -> None:
        self._context, self._readers = context, readers

    async def send(self, **reply: Any) -> None:
        await self._context.write(pb.Reply(**reply).SerializeToString())

    async def deliver(self, delivery: Delivery) -> None:
        upcoming = self._read_frame(delivery)
        try:
            while delivery.frames:  # each is let go as it is sent
                await self._context.write(delivery.frames.popleft())
            while upcoming:
                frame = await self.with_heartbeat(upcoming)
                upcoming = self._read_frame(delivery)
                await self._context.write(frame)
        finally:
            abandon(upcoming)

    async def with_heartbeat(self, work: Awaitable[T], progress: Progress | None = None) -> T:
        """Waits for `work`, and meanwhile shows the client that the server is alive."""
        task = asyncio.ensure_future(work)
        try:
            while not (task.done() or (await asyncio.wait([task], timeout=_HEARTBEAT_SECONDS))[0]):
                counts = progress or Progress()
                await self.send(
                    progress=pb.Progress(activity=counts.activity, shards_done=counts.done, shards=counts.total)
                )
            return task.result()
        finally:
            task.cancel()

    def _read_frame(self, delivery: Delivery) -> asyncio.Future[bytes] | None:
        if not delivery.unread.left:
            return None
        return asyncio.get_running_loop().run_in_executor(self._readers, data_frame, delivery.unread)


def abandon(work: asyncio.Future[Any] | None) -> None:
    if work and not work.cancel() and not work.cancelled():
        work.exception()  # nobody is left to hear of it
