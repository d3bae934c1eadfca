"""Which sample a run has at a position or step, and where it has a given sample. It searches, and never replays."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from riffle import CheckpointError, RecipeError
from riffle_server.engine.contents import Contents
from riffle_server.engine.course import Course, Geometry, Standing
from riffle_server.engine.navigator import Navigator
from riffle_server.engine.saved import Saved
from riffle_server.engine.spans import Seat, Span, SpanCutter
from riffle_server.order.steps import Mark
from riffle_server.order.window import ROW_BITS

_LAST_POSITION = 1 << 58
_SPAN_POSITIONS = 1 << 14


class Visit(NamedTuple):
    """One sample at its place in a run."""

    position: int
    step: int | None  # None where no checkpoint says how positions were cut into steps
    pass_number: int
    address: int


@dataclass(frozen=True, slots=True)
class _Leg:
    """A part of the run that one course describes."""

    start: Standing
    stop: int  # a position
    has_steps: bool

    @property
    def course(self) -> Course:
        return self.start.course

    @property
    def width(self) -> int:
        """Of its largest step."""
        return max(self.course.rules.widths or (self.course.steps.global_batch,))


class History:
    """A run as far back as a checkpoint describes it, and on from there. Without one, a run that starts now."""

    def __init__(self, contents: Contents, saved: Saved | None, seed: int | None) -> None:
        self._contents, self._navigator = contents, Navigator(contents)
        stop = int(contents.sizes.sum()) if contents.evaluation else _LAST_POSITION
        if saved is None:
            self._now = self._navigator.start(Geometry(), seed)
            self._legs = [_Leg(self._now, stop, False)]
        else:
            self._now = self._navigator.resume(_geometry_of(saved, contents), saved, seed)
            earliest = self._earliest()
            self._legs = [_Leg(earliest, stop, True)]
            # A new global batch cuts the same order into other steps, so earlier positions are still known.
            if earliest.mark.position and not self._now.anchor.order_changed and not saved.rules.widths:
                origin = self._navigator.start(Geometry(), self.seed, self._now.course.members)
                self._legs.insert(0, _Leg(origin, earliest.mark.position, False))

    @property
    def seed(self) -> int:
        return self._now.course.rules.seed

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
        start = self._navigator.seek(self._now, first)
        end = self._navigator.seek(start, last - 1)
        return self.at_positions(start.mark.position, end.course.steps.advance(end.mark, 1).position)

    def visits(self, source: int, addresses_in: Callable[[int], Iterable[int]]) -> Iterator[Visit]:
        """Where a source gives the samples that `addresses_in` names for each pass.

        It looks as far as the end of the checkpoint's epoch or, if that is endless, of the source's pass.
        """
        size = int(self._contents.sizes[source])
        for leg in self._legs:
            course, at = leg.course, leg.start
            member = course.source_numbers.tolist().index(source)
            last_step, last = self._horizon(leg, member, size)
            first = int(course.drawn(at.mark)[member])
            for number in range(first // size, -(-last // size)):
                for draw in sorted(course.order.draw_of(member, number, each) for each in addresses_in(number)):
                    if first <= draw < last:
                        at = self._step_of(at, member, draw, last_step)
                        yield from self._with_draw(leg, at.mark, member, draw)

    def _earliest(self) -> Standing:
        def is_described(step: int) -> bool:
            try:
                return bool(self._navigator.seek(self._now, step))
            except CheckpointError:
                return False

        steps = range(self._now.anchor.step, self._now.mark.step)
        skipped = 0 if is_described(steps.start) else bisect_left(steps, True, key=is_described)
        return self._navigator.seek(self._now, steps.start + skipped)

    def _horizon(self, leg: _Leg, member: int, size: int) -> tuple[int, int]:
        """The step at which a search of the leg ends, and the first draw that it leaves out."""
        course, mark = leg.course, self._now.mark
        if leg is not self._legs[-1]:
            mark = self._navigator.seek(leg.start, leg.stop).mark
        elif course.rules.epoch == "endless":
            return _LAST_POSITION // leg.width, max(1, -(-int(course.drawn(mark)[member]) // size)) * size
        elif not 0 < mark.step == mark.epoch_step:  # a checkpoint between two epochs belongs to the earlier
            mark = course.steps.advance(mark, course.steps.left(mark))
        return mark.step, int(course.drawn(mark)[member])

    def _between(self, leg: _Leg, first: int, last: int) -> Iterator[Visit]:
        near = self._now if leg is self._legs[-1] and self._now.mark.position <= first else leg.start
        if leg.has_steps:
            near = self._last_step(near, lambda mark: mark.position <= first, near.mark.step + first)
        else:
            near = self._navigator.seek(near, first)
        steps = max(1, min(last - first, _SPAN_POSITIONS) // leg.width)
        cutter = SpanCutter(leg.course, near.mark, Seat(), 0, steps)
        while cutter.mark.position < last:
            span = cutter.next()
            yield from (visit for visit in self._visits_in(leg, span) if first <= visit.position < last)
            if span.ends_epoch and self._contents.evaluation:  # it would start again
                return

    def _step_of(self, standing: Standing, member: int, draw: int, limit: int) -> Standing:
        return self._last_step(standing, lambda mark: bool(standing.course.drawn(mark)[member] <= draw), limit - 1)

    def _last_step(self, standing: Standing, holds: Callable[[Mark], bool], limit: int) -> Standing:
        """The last step up to `limit` at which `holds` is true. Strides double until one overshoots, then halve."""
        mark, stride, growing = standing.mark, 1, True
        while stride:
            later = standing.course.steps.seek(mark, mark.step + stride) if mark.step + stride <= limit else None
            if later and holds(later):
                mark = later
            else:
                growing = False
            stride = stride * 2 if growing else stride // 2
        return replace(standing, mark=mark)

    def _with_draw(self, leg: _Leg, mark: Mark, member: int, draw: int) -> Iterator[Visit]:
        """Nothing if the source never gets that far."""
        (samples,) = SpanCutter(leg.course, mark, Seat(), 0, 1).next().tables
        for place in np.flatnonzero((samples.sources == member) & (samples.draws == draw)).tolist():
            step = mark.step if leg.has_steps else None
            yield self._visit(mark.position + place, step, draw, int(samples.addresses[place]))

    def _visits_in(self, leg: _Leg, span: Span) -> Iterator[Visit]:
        tables = [zip(table.draws.tolist(), table.addresses.tolist(), strict=True) for table in span.tables]
        steps = span.steps
        for number, (start, end) in enumerate(zip(steps.positions.tolist(), steps.ends.tolist(), strict=True)):
            table = tables[steps.tables[number] if len(steps.tables) else 0]
            for position in range(start, end):
                yield self._visit(position, span.before.step + number if leg.has_steps else None, *next(table))

    def _visit(self, position: int, step: int | None, draw: int, address: int) -> Visit:
        source = self._contents.locate(address >> ROW_BITS)[0]
        return Visit(position, step, draw // int(self._contents.sizes[source]), address)


def _geometry_of(saved: Saved, contents: Contents) -> Geometry:
    """One rank that takes each step whole."""
    anchor = saved.message.anchor
    if saved.rules.widths is None:
        return Geometry(1, max(anchor.global_batch, 1), anchor.drop_last)
    widths = {state.key: state.width for state in saved.message.phase.sources}
    return Geometry(1, 1, anchor.drop_last, True, {each.name: widths.get(each.key, 1) for each in contents.sources})
