"""One Read call, from its Open to its end. While it waits it holds no thread."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
import numpy as np

from riffle import RecipeError, RiffleError, Unavailable
from riffle.v1 import riffle_pb2 as pb
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.replicas import ReplicaAssignment
from riffle_server.delivery.spans import ConsumerId
from riffle_server.order.keys import key
from riffle_server.recipe.values import Recipe
from riffle_server.run.run_order import StreamState
from riffle_server.run.saved import read_checkpoint
from riffle_server.run.versions import read_as_released
from riffle_server.service.access.recipes import Located
from riffle_server.service.jobs.jobs import Consumer, Job, is_alone, reading_of, separate_name
from riffle_server.service.read.frames import Delivery, Packager
from riffle_server.service.read.replies import Replies, abandon
from riffle_server.service.read.run_ahead import FlowWindow
from riffle_server.service.read.shared_slots import SharedSlots
from riffle_server.service.requests import MAX_BATCH, MAX_WORKERS, Stopping, check_open, parse, sendable
from riffle_server.service.state import ServerState

_OPEN_SECONDS = 30  # for which a call may stay silent before its Open
_MOST_REPLICAS = 1024
_CACHE_IS_FULL = (
    "The server's memory and cache folder are full, so it reads blocks again and again. That costs only speed. Raise "
    "--memory or --disk (RIFFLE_MEMORY or RIFFLE_DISK for a private server), or free some of its disk."
)


class ReadCall:
    def __init__(self, state: ServerState, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._state, self._context = state, context
        self._replies = Replies(context, state.engine.gatherers)
        self._cleanup = contextlib.ExitStack()
        self._orders: asyncio.Queue[pb.Request] = asyncio.Queue(2)
        self._credit = asyncio.Semaphore(0)
        self._ended: asyncio.Future[RiffleError] = asyncio.get_running_loop().create_future()
        self._warnings: list[str] = []
        self._consumer: Consumer | None = None
        self._producer: SpanProducer[Delivery] | None = None
        self._slots: SharedSlots | None = None

    async def run(self, locate: Callable[[pb.RecipeRef], Located]) -> None:
        """`locate` raises unless the caller may read the recipe."""
        try:
            data: Any = await asyncio.wait_for(self._context.read(), _OPEN_SECONDS)
        except TimeoutError:
            data = None
        first = parse(pb.Request, data if isinstance(data, bytes) else b"")
        if not first.HasField("open"):
            raise RecipeError("a Read call must begin with an Open.")
        self._locate: Callable[[], Located] = lambda: locate(first.open.recipe)
        located = self._locate()
        check_open(first.open)
        with self._cleanup:
            self._take_a_seat()
            tasks: list[asyncio.Future[Any]]
            tasks = [asyncio.ensure_future(self._serve(located, first.open)), asyncio.ensure_future(self._listen())]
            try:
                done, _ = await asyncio.wait([*tasks, self._ended], return_when=asyncio.FIRST_COMPLETED)
                for error in [task.exception() or task.result() for task in done]:
                    if error:
                        raise error
            finally:
                for task in tasks:
                    task.cancel()

    def end(self, error: RiffleError) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    def check_access(self) -> None:
        """A stream may last for weeks, so it ends if its secret is withdrawn."""
        try:
            self._locate()
        except RiffleError as error:
            self.end(error)

    def _take_a_seat(self) -> None:
        state = self._state
        if state.is_stopping:
            raise Stopping
        if len(state.reads) >= state.max_consumers:
            raise Unavailable(
                f"the server is full: it has {len(state.reads):,} consumers, and each rank and each worker is one. "
                "Raise --max-consumers, or use fewer workers."
            )
        state.reads.add(self)
        self._cleanup.callback(state.reads.discard, self)

    async def _listen(self) -> None:
        while isinstance(data := await self._context.read(), bytes):
            request = parse(pb.Request, data)
            if not request.HasField("ack"):
                await self._orders.put(request)
            elif self._consumer and self._producer:
                self._producer.touch()
                self._note(self._consumer, request.ack)

    def _note(self, consumer: Consumer, ack: pb.Ack) -> None:
        spans = min(ack.spans, len(consumer.unacknowledged))
        if spans and self._slots:
            self._slots.acknowledge(spans, ack.kept)
        for _ in range(spans):
            consumer.earlier_base, consumer.base = consumer.base, consumer.unacknowledged.popleft()
            self._credit.release()
        consumer.step, consumer.heard_at = ack.step, time.time()
        waited = min(ack.waited_seconds, 86_400) if ack.waited_seconds > 0 else 0
        consumer.waited_seconds += waited
        self._state.jobs.totals.waited_seconds += waited

    async def _serve(self, located: Located, request: pb.Open) -> None:
        state = self._state
        job, stream_state = await self._open(located, request)
        consumer_id = ConsumerId(
            request.rank, request.world_size, request.worker, max(request.workers, 1), request.last == pb.LAST_PAD
        )
        consumer = self._consumer = Consumer(
            consumer_id, stream_state.run_order, stream_state.mark.step, stream_state.mark, stream_state.mark
        )
        job.consumers.add(consumer)
        flow_window = state.run_ahead.flow_window(stream_state, consumer_id, self._may_share_memory())
        packager = Packager(stream_state, state.engine.gatherers)
        producer = self._producer = SpanProducer(
            state.engine, stream_state.run_order, stream_state.mark, consumer_id, packager.package
        )
        self._cleanup.callback(producer.close)
        slots = self._offer_memory(flow_window)
        with state.run_ahead.offering(flow_window):
            opened = await self._replies.with_heartbeat(state.opener.quickly(lambda: _describe(stream_state)))
            opened.MergeFrom(pb.Opened(job=job.name, replica=state.replica, span_steps=flow_window.span_steps))
            opened.warnings.extend(self._warnings)
            if slots:
                opened.shared_memory.CopyFrom(slots.offer)
            await self._replies.send(opened=opened)
            order = await self._orders.get()

        if slots:
            slots.withdraw_offer()
        consumer.passing = not order.HasField("start") or order.start.once
        consumer.reading, consumer.heard_at = not consumer.passing, time.time()
        if not order.HasField("start"):
            return await self._answer_fetches(producer, stream_state, order)
        packager.slots = self._slots = slots if order.start.shared_memory else None
        del slots
        flow_window = flow_window.as_started(order.start.span_steps, shares_memory=self._slots is not None)
        await self._send_spans(consumer, producer, flow_window, order.start)

    async def _open(self, located: Located, request: pb.Open) -> tuple[Job, StreamState]:
        opener = self._state.opener
        saved = read_checkpoint(request.checkpoint) if request.HasField("checkpoint") else None
        seeker = opener.known(located.scope, request.identity, saved)
        recipe = read_as_released(seeker.scanned_recipe.recipe, ()) if seeker else await self._recipe(located, request)
        job = self._state.jobs.enter(located.scope, request, recipe)
        self._cleanup.callback(lambda: self._state.jobs.leave(job, self._consumer))
        if not saved and not is_alone(request):
            seeker = job.navigators.get(reading_of(request))
        if seeker is None:
            scan = opener.scan(job, recipe, request, saved)
            seeker = await self._replies.with_heartbeat(scan.result(), scan.progress)
        stream_state = await self._replies.with_heartbeat(
            opener.quickly(partial(opener.place, job.scope, seeker, request, saved))
        )
        job.navigators.setdefault(reading_of(request), seeker)
        return job, stream_state

    async def _recipe(self, located: Located, request: pb.Open) -> Recipe:
        """A late rank takes its job's recipe, whatever has become of the served file, but never in silence."""
        served: Recipe | RecipeError
        try:
            served = await self._replies.with_heartbeat(self._state.opener.quickly(located.load))
        except RecipeError as error:
            served = error
        job = self._state.jobs.joined_by(located.scope, request) if request.recipe.name else None
        if job and (served == job.recipe or request.recipe.local_digest in (b"", job.local_digest)):
            if served != job.recipe:
                self._warnings.append(
                    f"The server's recipe {job.scope!r} has changed, but job {job.name!r} is open and keeps the one "
                    "that it began with. If this is a new run, give it a `job` name of its own."
                )
            request.job = job.name
            return job.recipe
        if isinstance(served, RecipeError):
            raise served
        if job and request.job:
            raise RecipeError(
                f"job {job.name!r} is open with an earlier version of recipe {job.scope!r} than your file. Give a new "
                "run a `job` name of its own, or restore the file to join this one."
            )
        if job:
            request.job = separate_name(request, served)
            self._warnings.append(
                f"Job {job.name!r} reads an earlier version of the recipe, so this is a separate job."
            )
        return served

    def _may_share_memory(self) -> bool:
        return self._context.peer().startswith("unix") and hasattr(os, "memfd_create")

    def _offer_memory(self, flow_window: FlowWindow) -> SharedSlots | None:
        if not self._may_share_memory() or flow_window.is_large:
            return None
        try:
            slots = SharedSlots(flow_window.depth, flow_window.spare, flow_window.span_bytes * 3 // 2 + (32 << 10))
        except OSError:
            return None
        self._cleanup.callback(slots.withdraw_offer)
        return slots

    async def _send_spans(
        self, consumer: Consumer, producer: SpanProducer[Delivery], flow_window: FlowWindow, start: pb.Start
    ) -> None:
        replica, replicas = self._state.replica, tuple(start.replicas)
        if start.skip >= MAX_WORKERS or len(replicas) > _MOST_REPLICAS or (replicas and replica not in replicas):
            raise RecipeError("Start names replicas without this one, or skips too many steps.")
        self._state.run_ahead.reserve(flow_window)
        self._cleanup.callback(self._state.run_ahead.release, flow_window)
        producer.start(
            start.skip,
            flow_window.span_steps,
            ReplicaAssignment(replica, replicas) if len(replicas) > 1 else None,
            not start.once,
        )
        self._credit = asyncio.Semaphore(flow_window.depth)
        upcoming: asyncio.Future[Delivery] | None = None
        warns = not consumer.consumer_id.rank and not consumer.consumer_id.worker
        try:
            while True:
                if upcoming is None:
                    await self._credit.acquire()
                delivery, upcoming = await self._replies.with_heartbeat(upcoming or producer.next()), None
                consumer.unacknowledged.append(delivery.before)
                if not (start.once or flow_window.is_large or self._credit.locked()):  # gather while this one is sent
                    await self._credit.acquire()
                    upcoming = asyncio.ensure_future(producer.next())
                if warns and self._state.engine.cache.is_full:
                    warns = False
                    await self._replies.send(warning=_CACHE_IS_FULL)
                await self._deliver(delivery)
                if start.once:
                    await asyncio.Future()
        finally:
            abandon(upcoming)

    async def _answer_fetches(
        self, producer: SpanProducer[Delivery], stream_state: StreamState, order: pb.Request
    ) -> None:
        steps, mark = stream_state.run_order.steps, stream_state.mark
        producer.start(0, 1, prefetch=False)
        while True:
            indexes = order.fetch.indexes
            if (
                steps.single_source
                or not 0 < len(indexes) <= MAX_BATCH
                or max(indexes) >= steps.epoch_end(mark) - mark.position
            ):
                raise RecipeError("after Opened comes one Start, or Fetches of indexes within the epoch.")
            await self._deliver(
                await self._replies.with_heartbeat(producer.fetch(mark.position + np.array(indexes, np.int64)))
            )
            order = await self._orders.get()

    async def _deliver(self, delivery: Delivery) -> None:
        totals = self._state.jobs.totals
        totals.samples += delivery.samples
        totals.bytes += delivery.size
        await self._replies.deliver(delivery)


def _describe(stream_state: StreamState) -> pb.Opened:
    run_order, scanned_recipe = stream_state.run_order, stream_state.run_order.scanned_recipe
    opened = pb.Opened(
        checkpoint=run_order.checkpoint(stream_state.mark, stream_state.anchor),
        identity=scanned_recipe.identity,
        epoch_steps=run_order.epoch_steps(stream_state.mark),
        warnings=[sendable(text) for text in (*scanned_recipe.notes, *stream_state.warnings)],
        seed_key=key(run_order.rules.seed, "sample"),
    )
    for number, (source, snapshot) in enumerate(zip(scanned_recipe.sources, scanned_recipe.snapshots, strict=True)):
        opened.sources.add(
            name=sendable(source.name),
            key=source.key,
            shards=snapshot.shard_count,
            rows=snapshot.rows,
            samples=snapshot.samples,
            tokens=snapshot.tokens,
            sample_size=scanned_recipe.sample_size(number),
        )
    return opened
