"""Gathers whole steps once for a job whose spans are small, and slices each consumer's rows from them.

Planning and gathering a span costs about the same however few rows it has. Slicing costs far less, and needs no thread.

The job's spans follow the median of its consumers. One that is too far ahead or behind gathers for itself meanwhile, so
nobody waits for another, and little is gathered in vain. Either way a consumer gets the same spans.
"""

from __future__ import annotations

import asyncio
import time
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from operator import attrgetter
from statistics import median_low
from typing import Generic, NamedTuple, TypeVar

from riffle import Unavailable
from riffle_server.blocks.budget import window_bytes
from riffle_server.blocks.store import BlockStore
from riffle_server.delivery.job_spans import JobSpan, job_span, rows_at
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.replicas import ReplicaAssignment
from riffle_server.delivery.spans import ConsumerId
from riffle_server.order.samples import MAX_SPAN_POSITIONS
from riffle_server.order.steps import Mark
from riffle_server.run.run_order import RunOrder

T = TypeVar("T")
SMALL_SPAN_BYTES = 1 << 20  # copying this much once more costs about what a consumer's own gather does
_LEAST_BYTES, _MOST_BYTES = 4 << 20, 64 << 20  # in a job's span
_SPANS_HELD = 5  # of each consumer: those that it may have on their way, and some slack
_SPANS_ALONE = 8  # before a job shares, so that a stream which soon seeks or reweights wastes little
_REST_SECONDS = 30  # after an error, which each consumer then meets in its own samples or not at all
_START = attrgetter("start")


class Reading(NamedTuple):
    """What consumers have in common if they can share."""

    job: Hashable
    run_order: RunOrder
    assignment: ReplicaAssignment | None
    with_origins: bool
    consumers: int  # in the whole job


def can_share(run_order: RunOrder) -> bool:
    """Whether positions alone tell a span's rows, they only ever rise, and no sample needs work of its own."""
    scanned = run_order.scanned_recipe
    return not (run_order.steps.single_source or run_order.lazy or scanned.evaluation or scanned.changing_stages)


class JobSpans:
    """The latest whole steps of one job. For the event loop only."""

    def __init__(self, store: BlockStore, reading: Reading, span_bytes: int, span_steps: int) -> None:
        """`span_bytes` and `span_steps` are those of one consumer's span, with the steps that it leaves to others."""
        self._store, self._reading = store, reading
        self._bytes_of_all = span_bytes * reading.consumers
        global_batch, step_bytes = reading.run_order.steps.global_batch, max(1, self._bytes_of_all // span_steps)
        self._position_bytes = step_bytes / global_batch
        spare = min(2 * store.budget.run_ahead, (store.limit - window_bytes(reading.run_order)) // 2)
        self._limit = min(spare, _SPANS_HELD * (self._bytes_of_all + _LEAST_BYTES))
        size = min(max(self._bytes_of_all, _LEAST_BYTES), _MOST_BYTES, self._limit // 5)
        self._steps = max(1, min(size // step_bytes, MAX_SPAN_POSITIONS // global_batch))
        self.positions: dict[Hashable, int] = {}  # of each consumer's next span
        self._held: list[JobSpan] = []
        self._producer: SpanProducer[JobSpan] | None = None
        self._start = self._stop = self._bytes = 0  # the positions that are held, and their size
        self._gathering: asyncio.Future[None] | None = None
        self._rests_until, self._spans_alone = 0.0, 0

    def covering(self, mark: Mark, stop: int) -> Sequence[JobSpan]:
        """Those that hold all positions from the mark up to `stop`, if any do."""
        if not self._start <= mark.position < stop <= self._stop or self._differs_at(mark):
            return ()
        first, last = (bisect_right(self._held, each, key=_START) for each in (mark.position, stop - 1))
        return self._held[first - 1 : last]

    async def gather(self, mark: Mark, stop: int) -> Sequence[JobSpan]:
        """As `covering`, after gathering what is missing if enough consumers will use it."""
        while not (found := self.covering(mark, stop)):
            if self._gathering is None:
                if not self._make_room(mark, stop):
                    break
                self._gathering = asyncio.ensure_future(self._gather_until(mark, stop))
                self._gathering.add_done_callback(lambda task: task.cancelled() or task.exception())
            elif mark.position < self._start or self._size(self._start, stop) > 2 * self._limit:
                break
            await asyncio.shield(self._gathering)
        return found

    def touch(self) -> None:
        if self._producer:
            self._producer.touch()

    def close(self) -> None:
        if self._gathering:
            self._gathering.cancel()
        self._clear()

    def _differs_at(self, mark: Mark) -> bool:
        """Whether the mark's position is held, but in another order, as it is after `reweight`."""
        is_held = self._start <= mark.position < self._stop
        return is_held and self._held[bisect_right(self._held, mark.position, key=_START) - 1].phase != mark.phase

    def _make_room(self, mark: Mark, stop: int) -> bool:
        """Whether to gather up to `stop`. It drops what has been passed, and begins anew if the job has moved."""
        self._spans_alone = 0 if self._differs_at(mark) else self._spans_alone + 1
        are_enough = len(self.positions) * SMALL_SPAN_BYTES >= self._bytes_of_all
        if not are_enough or self._spans_alone <= _SPANS_ALONE or time.monotonic() < self._rests_until:
            self._clear()
            return False
        middle = median_low(self.positions.values())
        if len(self.positions) >= self._reading.consumers:  # or those that are yet to open would miss their start
            self._drop_before(min(self.positions.values()))
        if self._size(self._start, stop) > self._limit:
            self._drop_before(min(middle, mark.position))
        is_followed = self._producer and self._start <= middle and self._size(self._stop, middle) <= self._limit * 2 / 3
        if not is_followed:
            self._clear()
            if mark.position > middle or self._size(mark.position, middle) > self._limit * 2 / 3:
                return False
            self._start = self._stop = mark.position
        is_ahead = self._start <= mark.position and self._stop < stop
        return is_ahead and self._size(self._start, stop) <= self._limit and self._has_room()

    async def _gather_until(self, mark: Mark, stop: int) -> None:
        try:
            if self._producer is None:
                _, run_order, assignment, with_origins, _ = self._reading
                self._producer = SpanProducer(self._store, run_order, mark, ConsumerId(), job_span, with_origins)
                self._producer.start(0, self._steps, assignment)
            while self._stop < stop and self._has_room():
                self._held.append(span := await self._producer.next())
                self._stop = span.stop
                self._count(span.size)
        except Exception as error:
            self._clear()
            if isinstance(error, Unavailable):  # or each consumer would wait out the same fault again
                raise
            self._rests_until = time.monotonic() + _REST_SECONDS
        finally:
            self._gathering = None

    def _has_room(self) -> bool:
        return self._bytes <= self._limit and self._store.shared <= 2 * self._store.budget.run_ahead

    def _size(self, start: int, stop: int) -> float:
        return (stop - start) * self._position_bytes

    def _drop_before(self, position: int) -> None:
        while self._held and self._held[0].stop <= position:
            span = self._held.pop(0)
            self._start = span.stop
            self._count(-span.size)

    def _clear(self) -> None:
        self._drop_before(self._stop)
        if self._producer:
            self._producer.close()
        self._producer = None

    def _count(self, size: int) -> None:
        self._bytes += size
        self._store.shared += size


class SharingProducer(Generic[T]):
    """Gives the spans of `own`, sliced from the job's where it can."""

    def __init__(
        self, own: SpanProducer[T], jobs: dict[Reading, JobSpans], reading: Reading, span_bytes: int, span_steps: int
    ) -> None:
        """`jobs` holds the spans of each job for as long as any of its consumers is open."""
        if reading not in jobs:
            jobs[reading] = JobSpans(own.store, reading, span_bytes, span_steps)
        self._own, self._jobs, self._reading, self._job = own, jobs, reading, jobs[reading]
        self._reach = self._look_ahead()

    def touch(self) -> None:
        self._own.touch()
        self._job.touch()

    def next(self) -> asyncio.Future[T]:
        self.touch()
        if found := self._job.covering(*self._reach):
            done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            done.set_result(self._slice(found))
            return done
        return asyncio.ensure_future(self._wait_or_gather())

    def close(self) -> None:
        del self._job.positions[self]
        if not self._job.positions:
            self._jobs.pop(self._reading).close()

    async def _wait_or_gather(self) -> T:
        if found := await self._job.gather(*self._reach):
            return self._slice(found)
        made = await self._own.next()
        self._reach = self._look_ahead()
        return made

    def _slice(self, found: Sequence[JobSpan]) -> T:
        span = self._own.pass_over()
        self._reach = self._look_ahead()
        return self._own.finish(span, [rows_at(found, span.positions(0))] if len(span.steps.rows) else [])

    def _look_ahead(self) -> tuple[Mark, int]:
        mark, stop = self._own.reach()
        self._job.positions[self] = mark.position
        return mark, stop
