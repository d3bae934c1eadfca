"""Cuts a consumer's steps into spans, and says which samples of which blocks each needs. No I/O."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from riffle_server.order.keys import Ints
from riffle_server.order.ranges import spread
from riffle_server.order.samples import Samples
from riffle_server.order.steps import Mark
from riffle_server.run.run_order import RunOrder, within_reach


@dataclass(frozen=True, slots=True)
class ConsumerId:
    """A consumer's part of each step, and of the steps."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    pad: bool = False


class StepTable(NamedTuple):
    """One entry for each step, as the protocol's Span describes them."""

    positions: Ints
    samples: Ints
    rows: Ints
    ends: Ints
    tables: Ints


_NO_STEPS = StepTable(*[np.empty(0, np.int64)] * 5)


@dataclass(frozen=True, slots=True)
class Span:
    before: Mark  # at its first step
    after: Mark  # after its last
    ends_epoch: bool
    steps: StepTable = _NO_STEPS
    tables: list[Samples] = field(default_factory=list)  # one, or one for each source with `single_source`

    def positions(self, table: int) -> Ints:
        """Of each sample in one of the tables."""
        positions, steps = _positions(self.steps), self.steps
        return positions[np.repeat(steps.tables, steps.rows) == table] if len(steps.tables) else positions


class SpanCutter:
    """The endless spans of one consumer. The checkpoints after a span's steps differ only in step and position."""

    def __init__(self, run_order: RunOrder, mark: Mark, consumer_id: ConsumerId, skip: int, span_steps: int) -> None:
        self._run_order, self._consumer_id = run_order, consumer_id
        self.span_steps = span_steps  # the most in the next span
        self.mark, self._skip = mark, skip

    @property
    def furthest_position(self) -> int:
        """The next span does not pass it, if all steps are equally large."""
        steps = self._skip + (self.span_steps - 1) * self._consumer_id.workers + 1
        return self.mark.position + steps * self._run_order.steps.global_batch

    def next(self, with_samples: bool = True) -> Span:
        with within_reach():
            span = self._cut(with_samples)
        self.mark = span.after
        self._skip = self._consumer_id.worker if span.ends_epoch else self._consumer_id.workers - 1
        return span

    def _cut(self, with_samples: bool) -> Span:
        run_order, mark, stride = self._run_order, self.mark, self._consumer_id.workers
        left = run_order.steps.left(mark)
        if self._skip >= left:
            after, ends_epoch = run_order.advance(mark, left)
            return Span(mark, run_order.lazy.counted(after), ends_epoch)
        if self._skip:
            mark = run_order.advance(mark, self._skip)[0]
        alike = min(left - self._skip - 1, run_order.steps.left_in_phase(mark))
        offsets = np.arange(0, max(1, min(alike, self.span_steps * stride)), stride, dtype=np.int64)
        if run_order.lazy:
            mark = run_order.lazy.counted(mark)
            offsets = self._in_same_rounds(mark, offsets)
        after, ends_epoch = run_order.advance(mark, int(offsets[-1]) + 1)
        if run_order.steps.single_source:
            steps, tables = self._one_source_each(mark, offsets)
        else:
            steps = self._mixed(mark, offsets)
            tables = [run_order.order.samples(mark.phase, _positions(steps))] if with_samples else []
        tables = [run_order.lazy.located(mark, each) for each in tables]
        return Span(mark, run_order.lazy.counted(after), ends_epoch, steps, tables)

    def _in_same_rounds(self, mark: Mark, offsets: Ints) -> Ints:
        """Those steps after which the lazy sources are in the same rounds as after the first."""
        advance, lazy = self._run_order.steps.advance, self._run_order.lazy
        first = lazy.counted(advance(mark, 1))
        return offsets[: bisect_left(offsets, True, key=lambda at: lazy.has_left(first, advance(mark, int(at) + 1)))]

    def _mixed(self, mark: Mark, offsets: Ints) -> StepTable:
        size = self._run_order.steps.global_batch
        starts = mark.position + offsets * size
        counts = np.minimum(size, self._run_order.steps.epoch_end(mark) - starts)
        return self._own_part(starts, counts, size, np.empty(0, np.int64))

    def _one_source_each(self, mark: Mark, offsets: Ints) -> tuple[StepTable, list[Samples]]:
        order = self._run_order.order
        sources, draws, counts = order.source_steps(mark.phase, mark.step, mark.step + int(offsets[-1]) + 1)
        starts = (mark.position + np.cumsum(counts) - counts)[offsets]
        present, tables = np.unique(sources[offsets], return_inverse=True)
        widths = self._run_order.timeline.stretch(mark.phase).widths[sources[offsets]]
        steps = self._own_part(starts, counts[offsets], widths, tables)
        row_draws = _positions(steps) + np.repeat(draws[offsets] - starts, steps.rows)
        row_tables = np.repeat(tables, steps.rows)
        samples = [
            order.samples_of(mark.phase, each, row_draws[row_tables == n]) for n, each in enumerate(present.tolist())
        ]
        if self._run_order.has_own_columns:
            return steps, samples
        in_steps = np.argsort(np.argsort(row_tables, kind="stable"))
        return steps._replace(tables=np.empty(0, np.int64)), [Samples.join(samples).take(in_steps)]

    def _own_part(self, starts: Ints, counts: Ints, full: Ints | int, tables: Ints) -> StepTable:
        """The ranks share each step evenly. A rank that is left with nothing gets a filler."""
        consumer_id = self._consumer_id
        each, extra = np.divmod(counts, consumer_id.world_size)
        samples = each + (consumer_id.rank < extra)
        positions = np.where(
            samples > 0, starts + consumer_id.rank * each + np.minimum(consumer_id.rank, extra), starts + counts - 1
        )
        rows = np.maximum(samples, full // consumer_id.world_size if consumer_id.pad else 1)
        return StepTable(positions, samples, rows, starts + counts, tables)


def _positions(steps: StepTable) -> Ints:
    positions = spread(steps.positions, steps.rows)
    if (steps.rows == steps.samples).all():
        return positions
    is_filler = positions >= np.repeat(steps.positions + steps.samples, steps.rows)
    return np.where(is_filler, np.repeat(steps.ends - 1, steps.rows), positions)
