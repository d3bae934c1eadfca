"""Which sample a run has at a position or step, and where it has a given sample. It searches, and never replays."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from riffle import CheckpointError, RecipeError
from riffle_server.delivery.spans import ConsumerId, Span, SpanCutter
from riffle_server.order.steps import Mark
from riffle_server.run.run_order import Geometry, RunOrder, StreamState
from riffle_server.run.saved import Saved
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker

_LAST_POSITION = 1 << 58
_SPAN_POSITIONS = 1 << 14


class Visit(NamedTuple):
    """One occurrence of a sample in a run."""

    position: int
    step: int | None  # None where no checkpoint says how positions were cut into steps
    pass_number: int
    address: int


@dataclass(frozen=True, slots=True)
class _Leg:
    """A part of the run that one RunOrder describes."""

    start: StreamState
    stop: int  # a position
    has_steps: bool

    @property
    def run_order(self) -> RunOrder:
        return self.start.run_order


class History:
    """A run as far back as a checkpoint describes it, and on from there. Without one, a run that starts now."""

    def __init__(self, scanned: ScannedRecipe, saved: Saved | None, seed: int | None) -> None:
        self._scanned, self._seeker = scanned, Seeker(scanned)
        stop = int(scanned.seen.sizes.sum()) if scanned.evaluation else _LAST_POSITION
        if saved is None and scanned.bucket_edges:
            raise RecipeError("with `buckets` the order depends on the ranks and the batch size. Give a checkpoint.")
        if saved is None:
            self._now = self._seeker.start(Geometry(), seed)
            self._legs = [_Leg(self._now, stop, False)]
        else:
            self._now = self._seeker.resume(geometry_of(saved), saved, seed)
            earliest = self._earliest()
            self._legs = [_Leg(earliest, stop, True)]
            # A new global batch cuts the same order into other steps, so earlier positions are still known.
            if earliest.mark.position and not self._now.anchor.order_changed and not saved.rules.widths:
                origin = self._seeker.start(Geometry(), self.seed, self._now.run_order.members)
                self._legs.insert(0, _Leg(origin, earliest.mark.position, False))

    @property
    def seed(self) -> int:
        return self._now.run_order.rules.seed

    @property
    def first_position(self) -> int:
        return self._legs[0].start.mark.position

    def at_positions(self, first: int, last: int) -> Iterator[Visit]:
        if first < self.first_position:
            raise CheckpointError(
                f"position {first:,} lies before a change of weights or sources, and the checkpoint describes only "
                f"positions from {self.first_position:,} on. Use an earlier checkpoint."
            )
        if last > self._legs[-1].stop:
            raise RecipeError(f"there is no position {last - 1:,}: the last is {self._legs[-1].stop - 1:,}.")
        for leg in self._legs:
            if (low := max(first, leg.start.mark.position)) < (high := min(last, leg.stop)):
                yield from self._between(leg, low, high)

    def at_steps(self, first: int, last: int) -> Iterator[Visit]:
        start = self._seeker.seek(self._now, first)
        end = self._seeker.seek(start, last - 1)
        return self.at_positions(start.mark.position, end.run_order.steps.advance(end.mark, 1).position)

    def visits(self, source: int, addresses_in: Callable[[int, bool], Iterable[int]]) -> Iterator[Visit]:
        """Where a source gives the samples of one row, which `addresses_in` names for a pass, short or not.

        It looks as far as the end of the checkpoint's epoch or, if that is endless, of the source's pass.
        """
        own = map(self._scanned.subset_at, addresses_in(0, False))
        subset = self._scanned.subsets[next(own, self._scanned.subsets_of(source).start)]
        size = max(subset.samples, 1)
        for leg in self._legs:
            run_order, at = leg.run_order, leg.start
            member = [each.key for each in run_order.members].index(subset.key)
            last_step, last = self._horizon(leg, member, size)
            first = int(run_order.drawn(at.mark)[member])
            for number in range(first // size, -(-last // size)):
                addresses = addresses_in(number, run_order.is_short(member, number))
                draws = (run_order.order.draw_of(member, number, each) for each in addresses)
                for draw in sorted(each for each in draws if each is not None):
                    if first <= draw < last:
                        at = self._step_of(at, member, draw, last_step)
                        yield from self._with_draw(leg, at.mark, member, draw)

    def _earliest(self) -> StreamState:
        def is_described(step: int) -> bool:
            try:
                return bool(self._seeker.seek(self._now, step))
            except CheckpointError:
                return False

        steps = range(self._now.anchor.step, self._now.mark.step)
        skipped = 0 if is_described(steps.start) else bisect_left(steps, True, key=is_described)
        return self._seeker.seek(self._now, steps.start + skipped)

    def _horizon(self, leg: _Leg, member: int, size: int) -> tuple[int, int]:
        """The step at which a search of the leg ends, and the first draw that it leaves out."""
        run_order, mark = leg.run_order, self._now.mark
        if leg is not self._legs[-1]:
            mark = self._seeker.seek(leg.start, leg.stop).mark
        elif run_order.rules.epoch == "endless":
            passes_begun = max(1, -(-int(run_order.drawn(mark)[member]) // size))
            return _LAST_POSITION // run_order.largest_step, passes_begun * size
        elif not 0 < mark.step == mark.epoch_step:  # a checkpoint between two epochs belongs to the earlier
            mark = run_order.steps.advance(mark, run_order.steps.left(mark))
        return mark.step, int(run_order.drawn(mark)[member])

    def _between(self, leg: _Leg, first: int, last: int) -> Iterator[Visit]:
        near = self._now if leg is self._legs[-1] and self._now.mark.position <= first else leg.start
        if leg.has_steps:
            near = self._last_step(near, lambda mark: mark.position <= first, near.mark.step + first)
        else:
            near = self._seeker.seek(near, first)
        steps = max(1, min(last - first, _SPAN_POSITIONS) // leg.run_order.largest_step)
        cutter = SpanCutter(leg.run_order, near.mark, ConsumerId(), 0, steps)
        while cutter.mark.position < last:
            span = cutter.next()
            yield from (visit for visit in self._visits_in(leg, span) if first <= visit.position < last)
            if span.ends_epoch and self._scanned.evaluation:  # it would start again
                return

    def _step_of(self, stream: StreamState, member: int, draw: int, limit: int) -> StreamState:
        return self._last_step(stream, lambda mark: bool(stream.run_order.drawn(mark)[member] <= draw), limit - 1)

    def _last_step(self, stream: StreamState, holds: Callable[[Mark], bool], limit: int) -> StreamState:
        """The last step up to `limit` at which `holds` is true. Strides double until one overshoots, then halve."""
        mark, stride, growing = stream.mark, 1, True
        while stride:
            later = stream.run_order.steps.seek(mark, mark.step + stride) if mark.step + stride <= limit else None
            if later and holds(later):
                mark = later
            else:
                growing = False
            stride = stride * 2 if growing else stride // 2
        return replace(stream, mark=mark)

    def _with_draw(self, leg: _Leg, mark: Mark, member: int, draw: int) -> Iterator[Visit]:
        """Nothing if the source never gets that far."""
        (samples,) = SpanCutter(leg.run_order, mark, ConsumerId(), 0, 1).next().tables
        for offset in np.flatnonzero((samples.sources == member) & (samples.draws == draw)).tolist():
            step = mark.step if leg.has_steps else None
            number = draw // leg.run_order.members[member].samples
            yield Visit(mark.position + offset, step, number, int(samples.addresses[offset]))

    def _visits_in(self, leg: _Leg, span: Span) -> Iterator[Visit]:
        passes = (table.draws // leg.run_order.sizes[table.sources] for table in span.tables)
        tables = [
            zip(each.tolist(), table.addresses.tolist(), strict=True)
            for each, table in zip(passes, span.tables, strict=True)
        ]
        steps = span.steps
        for number, (start, end) in enumerate(zip(steps.positions.tolist(), steps.ends.tolist(), strict=True)):
            table = tables[steps.tables[number] if len(steps.tables) else 0]
            for position in range(start, end):
                yield Visit(position, span.before.step + number if leg.has_steps else None, *next(table))


def geometry_of(saved: Saved) -> Geometry:
    """One rank that takes each step whole."""
    anchor = saved.message.anchor
    if saved.rules.widths is None:
        return Geometry(1, max(anchor.global_batch, 1), anchor.drop_last)
    widths = {state.key: state.width for state in saved.message.phase.sources}
    return Geometry(1, 1, anchor.drop_last, saved.rules.buckets is None, widths=widths)
