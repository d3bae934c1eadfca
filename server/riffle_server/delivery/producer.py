"""Makes one consumer's spans: plans ahead, prefetches their blocks, waits for them and gathers."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from riffle import RiffleError
from riffle_server.blocks.block import Block, Columns
from riffle_server.blocks.block_set import BlockSet, Needs, Reservation
from riffle_server.blocks.budget import window_bytes
from riffle_server.blocks.store import BlockStore
from riffle_server.catalog.lazy.waiting import NotCounted, once_counted
from riffle_server.delivery.fillers import Picked
from riffle_server.delivery.gather import gather
from riffle_server.delivery.in_place import Extent, InPlace, announce
from riffle_server.delivery.payload import Payload
from riffle_server.delivery.replicas import ReplicaAssignment
from riffle_server.delivery.spans import ConsumerId, Span, SpanCutter
from riffle_server.delivery.staging import Staging
from riffle_server.delivery.tables import OwnSamples, Slices, TableMaker
from riffle_server.machine import CORES
from riffle_server.order.keys import Ints
from riffle_server.order.samples import MAX_SPAN_POSITIONS, Samples
from riffle_server.order.steps import Mark
from riffle_server.order.window import ROW_BITS
from riffle_server.run.run_order import RunOrder

T = TypeVar("T")
U = TypeVar("U")
_PLANS_AT_ONCE = 6  # the first batch should not wait for all the planning
_MOST_PLANS = 64
GATHERERS = ThreadPoolExecutor(min(max(2, CORES), 16), "gather")
_IN_PLACE: WeakKeyDictionary[BlockSet, InPlace] = WeakKeyDictionary()  # the consumers of a set share one
_STAGING: WeakKeyDictionary[BlockSet, Staging] = WeakKeyDictionary()


@dataclass(slots=True)
class GatheredTable:
    sources: Ints  # of all its rows, by the numbers of the scanned recipe's leaves
    places: Ints | None  # of the rows that this replica gives, unless it gives all
    payload: Payload | None = None
    extents: list[list[Extent]] | None = None  # of each row, if no blocks are needed
    bad_samples: list[str] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class PlannedTable(GatheredTable):
    columns: Columns
    own: OwnSamples
    needs: Needs
    slices: Slices | None = None  # once they are on their way through the sample stages

    @property
    def is_gathered(self) -> bool:
        return bool(self.payload or self.slices)


@dataclass(frozen=True, slots=True)
class _Plan:
    span: Span
    tables: list[PlannedTable]
    size: int  # about how many bytes all the job's consumers take meanwhile


class SpanProducer(Generic[T]):
    """`finish` turns a gathered span into what is sent. It runs in a gathering thread, for one span at a time."""

    def __init__(
        self,
        store: BlockStore,
        run_order: RunOrder,
        mark: Mark,
        consumer_id: ConsumerId,
        finish: Callable[[Span, Sequence[GatheredTable]], T],
        with_origins: bool = False,
    ) -> None:
        self._tables = TableMaker(run_order, with_origins)
        self.store, self._run_order, self._consumer_id, self.finish = store, run_order, consumer_id, finish
        self._block_set = store.block_set(run_order)
        if self._block_set not in _IN_PLACE:
            _IN_PLACE[self._block_set] = InPlace(run_order.scanned_recipe, self._block_set.columns)
        self._in_place = _IN_PLACE[self._block_set]
        if run_order.scanned_recipe.changing_stages and self._block_set not in _STAGING:
            _STAGING[self._block_set] = Staging(run_order.scanned_recipe, store.budget.decoding)
        self._staging, self._stages_ahead = _STAGING.get(self._block_set), False
        self._reservation = Reservation(run_order, mark, mark, consumer_id.world_size * consumer_id.workers)
        self._plans: deque[_Plan] = deque()
        self._planned_bytes = self._lead = 0  # of the job's samples, over all its consumers
        self._span_steps = 1
        self._first_sample_bytes = run_order.mean_sample_bytes(mark)
        self._sample_bytes = mark.phase, self._first_sample_bytes
        self._cutter: SpanCutter | None = None
        self._assignment: ReplicaAssignment | None = None

    def start(
        self,
        skip: int,
        span_steps: int,
        assignment: ReplicaAssignment | None = None,
        prefetch: bool = True,
        stages_ahead: bool = False,
    ) -> None:
        """With `stages_ahead`, the next span enters the sample stages early, so that they never idle."""
        # The first span lies well within one window, yet touches most of it, so that the second does not stall.
        step_bytes = self._first_sample_bytes * max(
            self._run_order.rules.widths or (self._run_order.steps.global_batch,)
        )
        opening = window_bytes(self._run_order) // 64 // (step_bytes * self._consumer_id.workers)
        first_steps = max(1, min(span_steps, opening)) if prefetch else span_steps
        self._cutter = SpanCutter(self._run_order, self._reservation.head, self._consumer_id, skip, first_steps)
        self._span_steps, self._assignment, self._stages_ahead = span_steps, assignment, stages_ahead
        sharing_blocks = len(assignment.replicas) if assignment and not self._staging else 1
        self._lead = self.store.budget.lead(self._run_order) * sharing_blocks if prefetch else 0
        self._reservation.in_order = prefetch
        self._block_set.reservations.add(self._reservation)

    def touch(self) -> None:
        """The consumer is alive, so its blocks should stay."""
        self._reservation.active_at = time.monotonic()

    def close(self) -> None:
        self._tables.is_closed = True
        self._block_set.reservations.discard(self._reservation)

    async def next(self) -> T:
        self.touch()
        return await self._complete(self._next_plan)

    def reach(self) -> tuple[Mark, int]:
        """Where the next span starts, and a position that it does not pass. Not for `single_source`."""
        assert self._cutter
        if self._plans:
            return self._plans[0].span.before, self._plans[0].span.after.position
        return self._cutter.mark, self._cutter.furthest_position

    def pass_over(self) -> Span:
        """The steps of the next span, whose rows the caller finds elsewhere."""
        span = self._pop_plan().span if self._plans else self._cut_span(with_samples=False)
        self._reservation.head = span.before
        return span

    async def fetch(self, positions: Ints) -> T:
        """The samples at any positions from the producer's start on, as one table."""
        mark = self._reservation.head

        def plan() -> _Plan:
            rising = np.argsort(positions)
            samples = self._run_order.order.samples(mark.phase, positions[rising]).take(np.argsort(rising))
            samples = self._run_order.lazy.located(mark, samples)
            return _Plan(Span(mark, mark, False, tables=[samples]), [self._table(samples, positions)], 0)

        return await self._complete(plan)

    async def _complete(self, next_plan: Callable[[], _Plan]) -> T:
        def attempt() -> tuple[_Plan, list[T]]:
            plan = next_plan()
            self._gather_what_is_there(plan)
            if all(table.payload for table in plan.tables):
                return plan, [self.finish(plan.span, plan.tables)]
            if self._lead:  # there is time, and storage should not idle once these blocks have come
                self._plan_ahead(_MOST_PLANS)
            return plan, []

        # One trip to a thread is enough when the blocks are there.
        plan, finished = await once_counted(attempt, self._in_thread)
        if finished:
            return finished[0]
        for table in plan.tables:
            end = plan.span.after if table is plan.tables[-1] else None
            if not table.is_gathered and self.store.is_full:
                async with self._block_set.when_full:
                    await self._load_and_gather(table, end)
            elif not table.is_gathered:
                await self._load_and_gather(table, end)
        if self._stages_ahead and self._plans:
            await self._in_thread(partial(self._gather_what_is_there, self._plans[0]))
        for table in plan.tables:
            if table.slices:
                slices = [await asyncio.wrap_future(each) for each in table.slices]
                table.bad_samples = [problem for each in slices for problem in each.bad.values()]
                table.payload = await self._in_thread(partial(self._tables.from_stages, table.own, slices))
        return await self._in_thread(lambda: self.finish(plan.span, plan.tables))

    def _gather_what_is_there(self, plan: _Plan) -> None:
        for table in plan.tables:
            if table.extents:
                table.payload = self._tables.from_files(table.columns, table.own, table.extents)
            elif not table.is_gathered and all(blocks := list(map(self._block_set.blocks.get, table.needs.keys))):
                self._gather(table, cast(list[Block], blocks))

    def _next_plan(self) -> _Plan:
        self._plan_ahead(_PLANS_AT_ONCE, not self._plans)
        return self._pop_plan()

    def _pop_plan(self) -> _Plan:
        plan = self._plans.popleft()
        self._planned_bytes -= plan.size
        self._reservation.head = plan.span.before
        return plan

    def _plan_ahead(self, most: int, is_due: bool = False) -> None:
        """`is_due`: the consumer waits for the first of them."""
        for _ in range(most):
            has_lead = len(self._plans) > 1 and self._planned_bytes - self._plans[0].size >= self._lead
            if has_lead or len(self._plans) >= (_MOST_PLANS if self._lead else 1):
                break
            try:
                self._plans.append(self._cut())
            except (NotCounted, RiffleError):
                if is_due:
                    raise
                return  # the spans before it come first
            is_due = False
            self._planned_bytes += self._plans[-1].size
            for table in self._plans[-1].tables:
                if table.extents:
                    announce(table.extents)
                else:
                    self.store.prefetch(self._block_set, table.needs.keys)

    def _cut_span(self, with_samples: bool) -> Span:
        cutter = self._cutter
        assert cutter
        if cutter.mark.phase is not self._sample_bytes[0]:
            self._sample_bytes = cutter.mark.phase, self._run_order.mean_sample_bytes(cutter.mark)
        # Spans were sized for the first phase. In one with larger samples they hold fewer steps.
        sample_bytes = self._sample_bytes[1]
        cutter.span_steps = min(cutter.span_steps, max(1, self._span_steps * self._first_sample_bytes // sample_bytes))
        span = cutter.next(with_samples)
        cutter.span_steps, self._reservation.tail = self._span_steps, cutter.mark
        return span

    def _cut(self) -> _Plan:
        span, sample_bytes = self._cut_span(with_samples=True), self._sample_bytes[1]
        positions = int(span.steps.rows.sum()) * self._consumer_id.world_size * self._consumer_id.workers
        # Tiny samples count for more, so that the lead stays within the positions that the order keeps.
        size = positions * max(sample_bytes, self._lead // (2 * MAX_SPAN_POSITIONS))
        seeded = self._staging is not None
        return _Plan(
            span, [self._table(each, span.positions(n) if seeded else None) for n, each in enumerate(span.tables)], size
        )

    def _table(self, samples: Samples, positions: Ints | None) -> PlannedTable:
        sources, places = self._run_order.source_numbers[samples.sources], None
        leaves = self._run_order.leaf_numbers[samples.sources]
        if self._assignment:
            # Sample stages cost more than reading, and a table of paths may be a single block.
            dealt = positions if self._staging and positions is not None else samples.addresses >> ROW_BITS
            places = np.flatnonzero(self._assignment.owns(dealt))
            samples, positions = samples.take(places), None if positions is None else positions[places]
        own = OwnSamples(sources if places is None else sources[places], samples.addresses, positions)
        needs = self._block_set.needs(self._run_order, samples)
        table = PlannedTable(leaves, places, columns=self._block_set.columns[sources[0]], own=own, needs=needs)
        if self._in_place and self._tables.may_stay_in_files(own):
            table.extents = self._in_place.rows(samples.addresses)
        return table

    def _gather(self, table: PlannedTable, blocks: Sequence[Block]) -> None:
        keys, which, rows = table.needs
        if self._block_set.has_mapped_blocks:  # copied first, so that the check covers what is sent
            self._block_set.check_mapped(keys)
            blocks = [
                Block(table.columns, [gather(self._tables.stored(table.columns, table.own), blocks, which, rows)])
            ]
            which, rows = np.zeros_like(which), np.arange(len(rows), dtype=np.int64)
            self._block_set.check_mapped(keys)
        if self._staging:
            table.slices = self._tables.start_stages(
                self._staging, table.columns, table.own, Picked(blocks, which, rows)
            )
        else:
            table.payload = self._tables.from_blocks(table.columns, table.own, Picked(blocks, which, rows))

    async def _load_and_gather(self, table: PlannedTable, end: Mark | None) -> None:
        """`end` is that of the span, if no other table of it is left to gather."""
        keys, which, rows = table.needs
        blocks = list(map(self._block_set.blocks.get, keys))

        async def keep_only_wanted_rows(group: list[int]) -> None:
            chosen = np.flatnonzero(np.isin(which, group))
            whole, places = [cast(Block, blocks[index]) for index in group], np.searchsorted(group, which[chosen])
            stored = self._tables.stored(table.columns, table.own)
            extract = Block(
                table.columns, [await self._in_thread(partial(gather, stored, whole, places, rows[chosen]))]
            )
            rows[chosen] = np.arange(len(chosen))
            for index in group:
                blocks[index] = extract

        missing = [index for index, block in enumerate(blocks) if block is None]
        groups = self._groups(missing, keys)
        is_long_wait = 0 < self._lead < sum(self._block_set.estimate(keys[index]) for index in missing)
        if end and is_long_wait and len(missing) < len(keys) and not self._block_set.has_mapped_blocks:
            # Where a pass ends, a span needs its last window and the next one's first. They need not be held together.
            await keep_only_wanted_rows([index for index, block in enumerate(blocks) if block])
            self._reservation.head = end
        for group in groups:
            for index, block in zip(
                group, await self.store.get(self._block_set, [keys[n] for n in group]), strict=True
            ):
                blocks[index] = block
            self.touch()
            if len(groups) > 1:  # too many to hold if the store has no room
                await keep_only_wanted_rows(group)
        await self._in_thread(lambda: self._gather(table, cast(list[Block], blocks)))

    def _groups(self, indexes: list[int], keys: list[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        room = 0
        for index in indexes:
            size = self._block_set.estimate(keys[index])
            if size > room:
                groups.append([])
                room = self.store.budget.blocks // 4
            groups[-1].append(index)
            room -= size
        return groups

    def _in_thread(self, work: Callable[[], U]) -> asyncio.Future[U]:
        return asyncio.get_running_loop().run_in_executor(GATHERERS, work)
