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
from riffle_server.engine.course import Standing
from riffle_server.engine.feed import Feed
from riffle_server.engine.saved import read_checkpoint
from riffle_server.engine.share import Share
from riffle_server.engine.spans import Seat
from riffle_server.order.keys import key
from riffle_server.recipe.values import Recipe
from riffle_server.service.frames import Delivery, Packager
from riffle_server.service.jobs import Consumer, Job, is_alone, reading_of, separate_name
from riffle_server.service.recipes import Located
from riffle_server.service.replies import Replies, abandon
from riffle_server.service.requests import MAX_BATCH, MAX_WORKERS, Stopping, check_open, parse, sendable
from riffle_server.service.run_ahead import Allowance
from riffle_server.service.shared_slots import SharedSlots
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
        self._feed: Feed[Delivery] | None = None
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
            elif self._consumer and self._feed:
                self._feed.touch()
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
        job, standing = await self._open(located, request)
        seat = Seat(
            request.rank, request.world_size, request.worker, max(request.workers, 1), request.last == pb.LAST_PAD
        )
        consumer = self._consumer = Consumer(seat, standing.course, standing.mark.step, standing.mark, standing.mark)
        job.consumers.add(consumer)
        allowance = state.run_ahead.allowance(standing, seat, self._may_share_memory())
        packager = Packager(standing, state.engine.gatherers)
        feed = self._feed = Feed(state.engine, standing.course, standing.mark, seat, packager.package)
        self._cleanup.callback(feed.close)
        slots = self._offer_memory(allowance)
        with state.run_ahead.offering(allowance):
            opened = await self._replies.patiently(state.opener.quickly(lambda: _describe(standing)))
            opened.MergeFrom(pb.Opened(job=job.name, replica=state.replica, span_steps=allowance.span_steps))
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
            return await self._answer_fetches(feed, standing, order)
        packager.slots = self._slots = slots if order.start.shared_memory else None
        del slots
        allowance = allowance.as_started(order.start.span_steps, shares_memory=self._slots is not None)
        await self._send_spans(consumer, feed, allowance, order.start)

    async def _open(self, located: Located, request: pb.Open) -> tuple[Job, Standing]:
        opener = self._state.opener
        saved = read_checkpoint(request.checkpoint) if request.HasField("checkpoint") else None
        navigator = opener.known(located.scope, request.identity)
        recipe = navigator.contents.recipe if navigator else await self._recipe(located, request)
        job = self._state.jobs.enter(located.scope, request, recipe)
        self._cleanup.callback(lambda: self._state.jobs.leave(job, self._consumer))
        if not saved and not is_alone(request):
            navigator = job.navigators.get(reading_of(request))
        if navigator is None:
            scan = opener.scan(job, recipe, request, saved)
            navigator = await self._replies.patiently(scan.result(), scan.progress)
        standing = await self._replies.patiently(
            opener.quickly(partial(opener.place, job.scope, navigator, request, saved))
        )
        job.navigators.setdefault(reading_of(request), navigator)
        return job, standing

    async def _recipe(self, located: Located, request: pb.Open) -> Recipe:
        """A late rank takes its job's recipe, whatever has become of the served file, but never in silence."""
        served: Recipe | RecipeError
        try:
            served = await self._replies.patiently(self._state.opener.quickly(located.load))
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

    def _offer_memory(self, allowance: Allowance) -> SharedSlots | None:
        if not self._may_share_memory() or allowance.is_large:
            return None
        try:
            slots = SharedSlots(allowance.depth, allowance.spare, allowance.span_bytes * 3 // 2 + (32 << 10))
        except OSError:
            return None
        self._cleanup.callback(slots.withdraw_offer)
        return slots

    async def _send_spans(
        self, consumer: Consumer, feed: Feed[Delivery], allowance: Allowance, start: pb.Start
    ) -> None:
        replica, replicas = self._state.replica, tuple(start.replicas)
        if start.skip >= MAX_WORKERS or len(replicas) > _MOST_REPLICAS or (replicas and replica not in replicas):
            raise RecipeError("Start names replicas without this one, or skips too many steps.")
        self._state.run_ahead.reserve(allowance)
        self._cleanup.callback(self._state.run_ahead.release, allowance)
        feed.start(
            start.skip, allowance.span_steps, Share(replica, replicas) if len(replicas) > 1 else None, not start.once
        )
        self._credit = asyncio.Semaphore(allowance.depth)
        upcoming: asyncio.Future[Delivery] | None = None
        warns = not consumer.seat.rank and not consumer.seat.worker
        try:
            while True:
                if upcoming is None:
                    await self._credit.acquire()
                delivery, upcoming = await self._replies.patiently(upcoming or feed.next()), None
                consumer.unacknowledged.append(delivery.before)
                if not (start.once or allowance.is_large or self._credit.locked()):  # gather while this one is sent
                    await self._credit.acquire()
                    upcoming = asyncio.ensure_future(feed.next())
                if warns and self._state.engine.cache.is_full:
                    warns = False
                    await self._replies.send(warning=_CACHE_IS_FULL)
                await self._deliver(delivery)
                if start.once:
                    await asyncio.Future()
        finally:
            abandon(upcoming)

    async def _answer_fetches(self, feed: Feed[Delivery], standing: Standing, order: pb.Request) -> None:
        steps, mark = standing.course.steps, standing.mark
        feed.start(0, 1, prefetch=False)
        while True:
            indexes = order.fetch.indexes
            if (
                steps.single_source
                or not 0 < len(indexes) <= MAX_BATCH
                or max(indexes) >= steps.epoch_end(mark) - mark.position
            ):
                raise RecipeError("after Opened comes one Start, or Fetches of indexes within the epoch.")
            await self._deliver(await self._replies.patiently(feed.fetch(mark.position + np.array(indexes, np.int64))))
            order = await self._orders.get()

    async def _deliver(self, delivery: Delivery) -> None:
        totals = self._state.jobs.totals
        totals.samples += delivery.samples
        totals.bytes += delivery.size
        await self._replies.deliver(delivery)


def _describe(standing: Standing) -> pb.Opened:
    course, contents = standing.course, standing.course.contents
    opened = pb.Opened(
        checkpoint=course.checkpoint(standing.mark, standing.anchor),
        identity=contents.identity,
        epoch_steps=course.epoch_steps(standing.mark),
        warnings=[sendable(text) for text in (*contents.notes, *standing.warnings)],
        seed_key=key(course.rules.seed, "sample"),
    )
    for number, (source, snapshot) in enumerate(zip(contents.sources, contents.snapshots, strict=True)):
        opened.sources.add(
            name=sendable(source.name),
            key=source.key,
            shards=snapshot.shard_count,
            rows=snapshot.rows,
            samples=snapshot.samples,
            tokens=snapshot.tokens,
            sample_size=contents.sample_size(number),
        )
    return opened
