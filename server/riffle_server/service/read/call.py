"""Carries out one Read call: it feeds protocol.py the requests, and does what that says. Waiting holds no thread."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np

from riffle import DataError, RecipeError, RiffleError, Unavailable
from riffle.v1 import riffle_pb2 as pb
from riffle_server.catalog.lazy.waiting import once_counted
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.replicas import ReplicaAssignment
from riffle_server.delivery.sharing import SMALL_SPAN_BYTES, Reading, SharingProducer, can_share
from riffle_server.delivery.spans import ConsumerId
from riffle_server.order.keys import key
from riffle_server.recipe.values import Recipe
from riffle_server.run.run_order import StreamState
from riffle_server.run.saved import read_checkpoint
from riffle_server.run.seeker import Seeker
from riffle_server.run.versions import read_as_released
from riffle_server.service.access.recipes import Located
from riffle_server.service.jobs.jobs import Consumer, Job, is_alone, reading_of
from riffle_server.service.read.frames import Delivery, Packager
from riffle_server.service.read.protocol import Gather, Need, ReadProtocol, Send, Terms
from riffle_server.service.read.replies import Replies, abandon
from riffle_server.service.read.run_ahead import FlowWindow
from riffle_server.service.read.shared_slots import SharedSlots
from riffle_server.service.requests import Stopping, check_open, parse, sendable
from riffle_server.service.state import ServerState

log = logging.getLogger(__name__)
T = TypeVar("T")
_Producer = SpanProducer[Delivery] | SharingProducer[Delivery]
_NAMED_BAD_SAMPLES = 100  # to a client. Later ones are reported whenever their count has doubled
_OPEN_SECONDS = 30  # for which a call may stay silent before its Open
_CACHE_IS_FULL = (
    "The server's memory and cache folder are full, so it reads blocks again and again. That costs only speed. Raise "
    "--memory or --disk (RIFFLE_MEMORY or RIFFLE_DISK for a private server), or free some of its disk."
)


class ReadCall:
    def __init__(
        self,
        state: ServerState,
        context: grpc.aio.ServicerContext[bytes, bytes],
        locate: Callable[[pb.RecipeRef], Located],
    ) -> None:
        """`locate` raises unless the caller may read the recipe."""
        self._state, self._context, self._locate = state, context, locate
        self._protocol: ReadProtocol[Delivery] = ReadProtocol()
        self._changed = asyncio.Event()  # the protocol has taken or given an event
        self._replies = Replies(context)
        self._cleanup = contextlib.ExitStack()
        self._ended: asyncio.Future[RiffleError] = asyncio.get_running_loop().create_future()
        self._recipe = pb.RecipeRef()
        self._consumer: Consumer | None = None
        self._bad_samples = 0
        self._producer: _Producer | None = None

    async def run(self) -> None:
        try:
            data: Any = await asyncio.wait_for(self._context.read(), _OPEN_SECONDS)
        except TimeoutError:
            data = None
        self._protocol.receive(parse(pb.Request, data if isinstance(data, bytes) else b""))
        request = self._protocol.next_event()
        assert isinstance(request, pb.Open)
        self._recipe, located = request.recipe, self._locate(request.recipe)
        check_open(request)
        with self._cleanup:
            self._admit()
            tasks: list[asyncio.Future[Any]]
            tasks = [asyncio.ensure_future(self._serve(located, request)), asyncio.ensure_future(self._listen())]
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
            self._locate(self._recipe)
        except RiffleError as error:
            self.end(error)

    def _admit(self) -> None:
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
            spans = self._protocol.receive(request)
            if request.HasField("ack") and self._consumer and self._producer:
                self._producer.touch()
                self._state.jobs.totals.waited_seconds += self._consumer.acknowledge(request.ack, spans)
            self._changed.set()
            while self._protocol.is_paused:
                await self._change()

    async def _next_event(self) -> object:
        while (event := self._protocol.next_event()) is Need.REQUEST:
            await self._change()
        self._changed.set()
        return event

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _serve(self, located: Located, request: pb.Open) -> None:
        state = self._state
        job, stream, warnings = await self._open(located, request)
        run_order, mark = stream.run_order, stream.mark
        if run_order.scanned_recipe.makes_fillers and pb.FEATURE_FILLERS_ANYWHERE not in request.understands:
            raise RecipeError(
                f"recipe {run_order.scanned_recipe.recipe.name!r} can give fillers anywhere in a batch, as `ban` does, "
                "and this client would take them for samples. Upgrade it: pip install --upgrade riffle-data"
            )
        consumer_id = ConsumerId(
            request.rank, request.world_size, request.worker, max(request.workers, 1), request.last == pb.LAST_PAD
        )
        consumer = self._consumer = Consumer(consumer_id, run_order, mark.step, mark, mark)
        job.consumers.add(consumer)
        is_local = self._context.peer().startswith("unix") and hasattr(os, "memfd_create")
        window = state.run_ahead.flow_window(stream, consumer_id, is_local)
        slots = self._shared_slots(window) if is_local and not window.is_large else None
        packager = Packager(stream, slots)
        with_origins = pb.FEATURE_ORIGINS in request.understands
        producer = SpanProducer(state.blocks, run_order, mark, consumer_id, packager.package, with_origins)
        self._producer = producer
        self._cleanup.callback(producer.close)

        with state.run_ahead.offering(window):
            opened = await self._quickly(partial(_describe, stream))
            opened.MergeFrom(pb.Opened(job=job.name, replica=state.replica, span_steps=window.span_steps))
            opened.MergeFrom(pb.Opened(warnings=warnings, shared_memory=slots.offer if slots else None))
            await self._replies.send(opened=opened)
            offsets = slots.offsets if slots else ()
            self._protocol.opened(Terms(state.replica, window.depth, not window.is_large, offsets, _fetchable(stream)))
            event = await self._next_event()
        if slots:
            slots.withdraw_offer()

        consumer.reading = isinstance(event, pb.Start) and not event.once
        consumer.passing, consumer.heard_at = not consumer.reading, time.time()
        if isinstance(event, pb.Start):
            window = window.as_started(event.span_steps, bool(slots) and event.shared_memory)
            replicas = tuple(event.replicas)
            assignment = ReplicaAssignment(state.replica, replicas, event.deal_evenly) if len(replicas) > 1 else None
            reading = Reading(job, run_order, assignment, with_origins, consumer_id.world_size * consumer_id.workers)
            self._producer = self._start(producer, window, event, reading, consumer_id.workers)
            return await self._send_spans(consumer, self._producer, packager)
        producer.start(0, 1, prefetch=False)
        while isinstance(event, pb.Fetch):
            fetching = producer.fetch(mark.position + np.array(event.indexes, np.int64))
            await self._deliver(await self._replies.with_heartbeat(fetching))
            event = await self._next_event()

    async def _open(self, located: Located, request: pb.Open) -> tuple[Job, StreamState, list[str]]:
        """Joins the job, and finds where the stream starts. Also gives warnings about the recipe."""
        opener, jobs = self._state.opener, self._state.jobs
        saved = read_checkpoint(request.checkpoint) if request.HasField("checkpoint") else None
        warnings: list[str] = []
        if seeker := opener.known(located.scope, request.identity, saved):
            recipe = read_as_released(seeker.scanned_recipe.recipe, ())
        else:
            served: Recipe | RecipeError
            try:
                served = await self._quickly(located.load)
            except RecipeError as error:
                served = error
            recipe, warnings = jobs.recipe_for(located.scope, request, served)
        is_late = jobs.is_late(located.scope, request, recipe)
        job = jobs.enter(located.scope, request, recipe)
        self._cleanup.callback(lambda: jobs.leave(job, self._consumer))
        if not saved and not is_alone(request):
            seeker = job.seekers.get(reading_of(request))

        async def scanned() -> Seeker:
            scan = opener.scan(job, recipe, request, saved)
            return await self._replies.with_heartbeat(scan.result(), scan.progress)

        seeker = seeker or await scanned()
        may_be_outdated = seeker.scanned_recipe.row_sets and not request.identity
        if may_be_outdated and (path := await self._quickly(seeker.scanned_recipe.changed_row_set)):
            warnings += _about_new_rows(job, request, path, is_late)
            job.forget(seeker)
            seeker = await scanned()
        seek, progress = partial(opener.seek, job.scope, seeker, request, saved), Progress()
        stream = await self._replies.with_heartbeat(once_counted(seek, opener.quickly, progress), progress)
        job.seekers.setdefault(reading_of(request), seeker)
        return job, stream, warnings

    async def _quickly(self, work: Callable[[], T]) -> T:
        return await self._replies.with_heartbeat(self._state.opener.quickly(work))

    def _shared_slots(self, window: FlowWindow) -> SharedSlots | None:
        try:
            slots = SharedSlots(window.depth, window.spare, window.span_bytes * 3 // 2 + (32 << 10))
        except OSError:
            return None
        self._cleanup.callback(slots.withdraw_offer)
        return slots

    def _start(
        self, own: SpanProducer[Delivery], window: FlowWindow, start: pb.Start, reading: Reading, workers: int
    ) -> _Producer:
        run_ahead = self._state.run_ahead
        run_ahead.reserve(window)
        self._cleanup.callback(run_ahead.release, window)
        own.start(start.skip, window.span_steps, reading.assignment, not start.once, bool(window.staged))
        if start.once or window.span_bytes > SMALL_SPAN_BYTES or not can_share(reading.run_order):
            return own
        sharing = SharingProducer(own, run_ahead.job_spans, reading, window.span_bytes, window.span_steps * workers)
        self._cleanup.callback(sharing.close)
        return sharing

    async def _send_spans(self, consumer: Consumer, producer: _Producer, packager: Packager) -> None:
        gathering: asyncio.Future[Delivery] | None = None
        warns = not consumer.consumer_id.rank and not consumer.consumer_id.worker
        # What lazy sources meet in mid-run, such as damage that is skipped, and how much of it has been sent.
        met = [each.counter.warnings for each in consumer.run_order.scanned_recipe.lazy.values()] if warns else []
        sent = [0] * len(met)
        try:
            while True:
                match await self._next_event():
                    case Gather(slot):
                        packager.slot = slot
                        gathering = asyncio.ensure_future(producer.next())
                    case Need.SPAN if gathering:
                        self._protocol.gathered(await self._replies.with_heartbeat(gathering))
                    case Send(delivery):
                        consumer.unacknowledged.append(delivery.before)
                        if warns and self._state.blocks.is_full:
                            warns = False
                            await self._replies.send(warning=_CACHE_IS_FULL)
                        for number, warnings in enumerate(met):
                            for warning in warnings[sent[number] :]:
                                sent[number] += 1
                                await self._replies.send(warning=sendable(warning))
                        await self._deliver(delivery)
        finally:
            abandon(gathering)

    async def _deliver(self, delivery: Delivery) -> None:
        totals = self._state.jobs.totals
        totals.samples += delivery.samples
        totals.bytes += delivery.size
        totals.bad_samples += len(delivery.bad_samples)
        for problem in delivery.bad_samples:
            log.warning("%s", problem)
            count = self._bad_samples = self._bad_samples + 1
            if count <= _NAMED_BAD_SAMPLES or count.bit_count() == 1:
                await self._replies.send(warning=sendable(f"{problem} Bad samples so far: {count:,}."))
        await self._replies.deliver(delivery)


def _about_new_rows(job: Job, request: pb.Open, path: str, is_late: bool) -> list[str]:
    """A row set changed while its job was open. A resume takes that up, but ranks that start together cannot."""
    if is_late:
        raise DataError(
            f"{path} has changed since other ranks of job {job.name!r} read it, so the ranks would not agree on its "
            "rows. Start all ranks again."
        )
    if all(each.consumer_id.rank == request.rank for each in job.consumers):
        return []
    return [f"{path} has changed. Other ranks of job {job.name!r} keep its earlier rows until they resume too."]


def _fetchable(stream: StreamState) -> int:
    steps = stream.run_order.steps
    return 0 if steps.single_source else steps.epoch_end(stream.mark) - stream.mark.position


def _describe(stream: StreamState) -> pb.Opened:
    run_order, scanned_recipe = stream.run_order, stream.run_order.scanned_recipe
    opened = pb.Opened(
        checkpoint=run_order.checkpoint(stream.mark, stream.anchor),
        identity=scanned_recipe.identity,
        edits_digest=scanned_recipe.edits_digest,
        epoch_steps=run_order.epoch_steps(stream.mark),
        warnings=[sendable(text) for text in (*scanned_recipe.notes, *stream.warnings)],
        can_deal_evenly=True,
        seed_key=key(run_order.rules.seed, "sample"),
    )
    for number, leaf in enumerate(scanned_recipe.leaves):
        opened.sources.add(
            name=sendable(leaf.name),
            key=leaf.subsets[0].key,
            more_keys=[subset.key for subset in leaf.subsets[1:]],
            shards=scanned_recipe.snapshots[leaf.source].shard_count,
            rows=leaf.rows,
            samples=0 if leaf.source in scanned_recipe.lazy else leaf.samples,
            tokens=leaf.tokens,
            sample_size=scanned_recipe.sample_size(number),
        )
    return opened
