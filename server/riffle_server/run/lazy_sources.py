"""Keeps the rounds of a run's lazy sources in its marks, and finds those sources' samples.

A mark holds, for each lazy source, the round of the last sample that it gave, or at least an earlier one. Only the
former goes into a checkpoint, so that all ranks have the same. Anything here may have blocks counted, and so may wait
or raise NotCounted: see catalog/lazy/waiting.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from riffle import CheckpointError, RecipeError, RiffleError
from riffle.v1 import checkpoint_pb2 as pb
from riffle_server.catalog.lazy.snapshot import LazySnapshot
from riffle_server.catalog.lazy.waiting import NotCounted, without_waiting
from riffle_server.machine import CORES
from riffle_server.order.constants import UNCOUNTED
from riffle_server.order.keys import Ints
from riffle_server.order.lazy import Entry, LazyOrder, NoSamples, OtherBlocks, Round
from riffle_server.order.samples import Samples
from riffle_server.order.steps import Mark
from riffle_server.order.timeline import Timeline
from riffle_server.order.window import ROW_BITS
from riffle_server.recipe.values import Source

T = TypeVar("T")
_PASSES = 1 << 30  # after so many, packing repeats itself. More would overflow a draw


class LazySource(NamedTuple):
    snapshot: LazySnapshot
    order: LazyOrder
    first_block: int  # among those of the scanned recipe

    @property
    def source(self) -> Source:
        return self.snapshot.reader.pieces.source

    def holding(self, draw: int, earlier: Round) -> Round:
        with self._naming_it():
            return self.order.holding(draw, earlier)

    def addresses(self, current: Round) -> Ints:
        with self._naming_it():
            return self.order.addresses(current)

    def count_ahead(self, current: Round) -> None:
        """Starts on the blocks that enter next, enough to keep every core busy. A fault is met when they are needed."""
        blocks: list[int] = []
        with without_waiting():
            with suppress(NotCounted, RiffleError):
                blocks += islice(self.order.upcoming(current), 2 * max(self.order.cohort_blocks, CORES))
            with suppress(NotCounted, RiffleError):
                self.snapshot.counter.samples_in(blocks)

    @contextmanager
    def _naming_it(self) -> Iterator[None]:
        source = self.source
        try:
            yield
        except NoSamples:
            raise RecipeError(
                f'{source.place}: source "{source.name}" has a share of the mix, but `where`, `splits` or damage '
                "leaves it no samples. Loosen the filter, give it weight 0, or remove it."
            ) from None
        except OtherBlocks:
            raise CheckpointError(f"{self.difference}. Restore its files.") from None

    @property
    def difference(self) -> str:
        return f'the blocks that source "{self.source.name}" had open when this checkpoint was made now hold other rows'


class LazySources:
    """By the indexes of a RunOrder's members. Threads may share it."""

    def __init__(self, sources: Mapping[int, LazySource], timeline: Timeline) -> None:
        self.sources, self._timeline = sources, timeline

    def __bool__(self) -> bool:
        return bool(self.sources)

    def counted(self, mark: Mark) -> Mark:
        """The mark with the rounds that a checkpoint has."""
        if not self.sources:
            return mark
        drawn = self._drawn(mark).tolist()
        found = self._for_each(lambda index, source: source.holding(drawn[index] - 1, _round(mark, index)))
        return replace(mark, rounds=tuple(found.get(index, each) for index, each in enumerate(mark.rounds)))

    def can_reach(self, mark: Mark) -> bool:
        """Whether the mark has a round for each source, and none that lies ahead of it."""
        drawn, rounds = self._drawn(mark) if self else (), dict(enumerate(mark.rounds))
        return all((own := rounds.get(at)) and own.start + (own.start < own.stop) <= drawn[at] for at in self.sources)

    def has_left(self, rounds: Mark, later: Mark) -> bool:
        """Whether any source has gone past its round in the first mark by the second."""
        drawn = self._drawn(later)
        return any(drawn[index] > _round(rounds, index).stop for index in self.sources)

    def with_other_blocks(self, mark: Mark) -> list[int]:
        """The sources in use whose windows are not what they were at the mark."""

        def differs(index: int, source: LazySource) -> bool:
            stated = _round(mark, index)
            try:
                if mark.phase.weighting.weights[index] and stated.start < stated.stop:
                    source.order.checked(stated)
            except OtherBlocks:
                return True
            return False

        return [index for index, found in self._for_each(differs).items() if found]

    def located(self, mark: Mark, samples: Samples) -> Samples:
        """Fills in the addresses of lazy sources, from the mark on. Their draws then tell only the pass."""
        if not self.sources:
            return samples
        draws, addresses = samples.draws.copy(), samples.addresses.copy()

        def locate(index: int, source: LazySource) -> None:
            left, current = np.flatnonzero(samples.sources == index), _round(mark, index)
            while len(left):
                current = source.holding(int(samples.draws[left].min()), current)
                own, left = left[samples.draws[left] < current.stop], left[samples.draws[left] >= current.stop]
                found = source.addresses(current)[samples.draws[own] - current.start]
                addresses[own] = found + (source.first_block << ROW_BITS)
                draws[own] = current.oldest.number % _PASSES * UNCOUNTED
                source.count_ahead(current)

        self._for_each(locate)
        return Samples(samples.sources, draws, addresses)

    def blocks_in_use(self, head: Mark, tail: Mark) -> list[tuple[int, Ints]]:
        """The passes and blocks that are open between two marks, as far as that is known."""
        found: list[tuple[int, Ints]] = []
        for index, source in self.sources.items():
            first, last = _round(head, index), _round(tail, index)
            if last.start < last.stop:
                with without_waiting(), suppress(NotCounted, RiffleError):
                    for number, blocks in source.order.blocks_in_use(first, last):
                        found.append((number % _PASSES, np.array(blocks, np.int64) + source.first_block))
        return found

    def _drawn(self, mark: Mark) -> Ints:
        slot = mark.position if self._timeline.rules.widths is None else mark.step
        return self._timeline.stretch(mark.phase).drawn_at(slot)

    def _for_each(self, work: Callable[[int, LazySource], T]) -> dict[int, T]:
        """Asks all sources before it raises NotCounted, so that their blocks are counted side by side."""
        found, waits = {}, []
        for index, source in self.sources.items():
            try:
                found[index] = work(index, source)
            except NotCounted as wait:
                waits.append(wait)
        if waits:
            raise NotCounted(waits[0].activity, [each for wait in waits for each in wait.work])
        return found


def round_message(stated: Round | None) -> pb.Round | None:
    if stated is None:
        return None
    (number, group, block), start, stop, digest = stated
    return pb.Round(pass_number=number, group=group, block=block, start=start, draws=stop - start, digest=digest)


def read_round(state: pb.SourceState) -> Round | None:
    own = state.round
    entry = Entry(own.pass_number, own.group, own.block)
    return Round(entry, own.start, own.start + own.draws, own.digest) if state.HasField("round") else None


def _round(mark: Mark, index: int) -> Round:
    found = mark.rounds[index]
    assert found is not None
    return found
