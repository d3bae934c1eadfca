"""Bare Read calls. A thousand fit in one process, since they have no thread and throw their data away."""

import asyncio
import resource
from collections.abc import Iterable
from typing import Self

import grpc

from benchmarks.processes import Failed
from benchmarks.workloads import RECIPE_NAME
from riffle.v1 import riffle_pb2 as pb

PATIENCE_SECONDS = 180
WAVE = 64
_LAST_DATA = pb.Reply(more=False).SerializeToString()
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own, as each rank of a real job has
]


class BareConsumer:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._call = self._channel.stream_stream("/riffle.v1.Riffle/Read", pb.Request.SerializeToString)()
        self.step = 0  # the first that has not arrived
        self.spans = self.bytes = 0

    async def start(self, batch_size: int, rank: int = 0, world_size: int = 1, span_steps: int = 0) -> Self:
        """With no `span_steps`, the server chooses."""
        recipe = pb.RecipeRef(name=RECIPE_NAME)
        request = pb.Open(recipe=recipe, split="train", batch_size=batch_size, rank=rank, world_size=world_size)
        await self._call.write(pb.Request(open=request))
        await self._reply("opened")
        await self._call.write(pb.Request(start=pb.Start(span_steps=span_steps)))
        return self

    async def take(self, step: int) -> None:
        """Receives and acknowledges spans until `step` has arrived. Like a stream, it reports its step in any case."""
        if self.step > step:
            await self._call.write(pb.Request(ack=pb.Ack(step=step)))
        while self.step <= step:
            span = (await self._reply("span")).span
            if span.first_step != self.step:
                raise Failed(f"step {span.first_step} came where step {self.step} was due")
            while not (await self._read()).startswith(_LAST_DATA):
                pass
            self.step += len(span.positions)
            self.spans += 1
            self.bytes += sum(table.size for table in span.tables)
            await self._call.write(pb.Request(ack=pb.Ack(step=step, spans=1)))

    @property
    def is_open(self) -> bool:
        return not self._call.done()

    async def close(self) -> None:
        await self._channel.close()

    async def _reply(self, kind: str) -> pb.Reply:
        while not (reply := pb.Reply.FromString(await self._read())).HasField(kind):
            pass
        return reply

    async def _read(self) -> bytes:
        if (raw := await asyncio.wait_for(self._call.read(), PATIENCE_SECONDS)) is grpc.aio.EOF:
            raise Failed("the server ended a call")
        return raw


async def join_job(
    address: str, batch_size: int, ranks: range, world_size: int, span_steps: int = 0
) -> list[BareConsumer]:
    """Starts these ranks in waves, since a bare call that is turned away does not try again, and takes step 0."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    consumers = []
    for first in range(0, len(ranks), WAVE):
        wave = ranks[first : first + WAVE]
        starts = [BareConsumer(address).start(batch_size, rank, world_size, span_steps) for rank in wave]
        consumers += await asyncio.gather(*starts)
    await take_step(consumers, 0)
    return consumers


async def take_step(consumers: Iterable[BareConsumer], step: int) -> None:
    await asyncio.gather(*(consumer.take(step) for consumer in consumers))


async def close_all(consumers: Iterable[BareConsumer]) -> None:
    await asyncio.gather(*(consumer.close() for consumer in consumers))
