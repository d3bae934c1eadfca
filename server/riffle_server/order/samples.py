"""Joins the mixture and the sources' own orders: from positions to samples."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from riffle_server.order.keys import Ints
from riffle_server.order.runs import Runs
from riffle_server.order.short_pass import ShortPass
from riffle_server.order.timeline import Phase, Timeline
from riffle_server.order.window import SourceOrder

_KEPT_POSITIONS = 1 << 21  # so that consumers which run some steps apart share the work
MAX_SPAN_POSITIONS = _KEPT_POSITIONS // 8


class Samples(NamedTuple):
    """Equally long arrays, with one entry for each sample."""

    sources: Ints
    draws: Ints  # pass * the source's size + place in the pass
    addresses: Ints

    def take(self, indexes: Ints | slice) -> Samples:
        return Samples(self.sources[indexes], self.draws[indexes], self.addresses[indexes])

    @staticmethod
    def join(parts: Sequence[Samples]) -> Samples:
        return parts[0] if len(parts) == 1 else Samples(*(np.concatenate(each) for each in zip(*parts, strict=True)))


class SourceSteps(NamedTuple):
    """Steps that hold one source each, or one bucket where sources share those."""

    sources: Ints
    draws: Ints  # the first of each step
    counts: Ints  # of samples


class Order:
    """The one global order. Threads may share it."""

    def __init__(
        self, timeline: Timeline, sources: Sequence[SourceOrder | ShortPass | None], block_samples: int = 1024
    ) -> None:
        """A source that cannot be drawn is None. `block_samples`, a block's usual size, only sets units of work."""
        self.timeline = timeline
        self._sources = sources
        self._lock = threading.Lock()
        # Each source costs a call in each chunk, and so does each round, which is short where blocks hold few samples.
        self._chunk_size = min(max(1 << 15, len(sources) << 8), 1 << 18, 256 * block_samples * len(sources))
        self._chunk = lru_cache(min(512, _KEPT_POSITIONS // self._chunk_size))(self._compute_chunk)

    def samples(self, phase: Phase, positions: Ints) -> Samples:
        """The samples at `positions`, which never fall, and lie in `phase` or later."""
        parts, done = [], 0
        while done < len(positions):
            position = int(positions[done])
            phase = self.timeline.phase_at(phase, position)
            with self._lock:
                start, chunk = self._chunk(phase, position // self._chunk_size)
            stop = int(np.searchsorted(positions, start + len(chunk.sources)))
            wanted, first = positions[done:stop], position - start
            is_run = wanted[-1] - position + 1 == len(wanted) and (wanted[1:] != wanted[:-1]).all()
            parts.append(chunk.take(slice(first, first + len(wanted)) if is_run else wanted - start))
            done = stop
        return Samples.join(parts) if parts else Samples(positions, positions, positions)

    def source_steps(self, phase: Phase, first: int, last: int) -> SourceSteps:
        """Steps `first` to `last` of a timeline with widths, which all lie in `phase`."""
        stretch = self.timeline.stretch(phase)
        drawn, sources = stretch.draws(first, last)
        by_source, totals = _group(sources, len(drawn))
        earlier = np.empty_like(sources)
        earlier[by_source] = np.arange(len(sources)) - np.repeat(np.cumsum(totals) - totals, totals)
        counts = stretch.widths[sources]
        draws = drawn[sources] + earlier * counts
        if last == stretch.end:
            counts[-1] = self.timeline.following(phase).position - stretch.position_at(last - 1)
        return SourceSteps(sources, draws, counts)

    def samples_of(self, phase: Phase, source: int, draws: Ints) -> Samples:
        """`source` and `draws` are those of some of the phase's `source_steps`."""
        first, last, mixture = int(draws.min()), int(draws.max()) + 1, self.timeline.stretch(phase).mixture
        with self._lock:
            if mixture:
                return self._drawn_from(*mixture.draws(source, first, last)).take(draws - first)
            addresses = self._source(source).addresses(first, last)
        return Samples(np.full(len(draws), source, np.int64), draws, addresses[draws - first])

    def draw_of(self, source: int, pass_number: int, address: int) -> int | None:
        """The draw at which a sample comes in one pass of its source; None if it sits out that pass."""
        with self._lock:
            return self._source(source).draw_of(pass_number, address)

    def given(self, source: int, draw: int) -> Runs:
        """The addresses that a source has given before `draw`, in the pass of that draw."""
        with self._lock:
            return self._source(source).given(draw)

    def blocks_in_use(self, first: Ints, last: Ints) -> Iterator[tuple[int, Ints]]:
        """The passes and blocks that are open at any time while the sources go from `first` to `last` draws."""
        for order, low, high in zip(self._sources, first.tolist(), last.tolist(), strict=True):
            if order is not None:
                with self._lock:
                    found = list(order.blocks_in_use(low, min(high, low + 2 * order.size)))
                yield from found

    def _source(self, source: int) -> SourceOrder | ShortPass:
        order = self._sources[source]
        assert order is not None, "a source without samples has weight"
        return order

    def _compute_chunk(self, phase: Phase, number: int) -> tuple[int, Samples]:
        """The chunk's first position within the phase, and its samples from there."""
        stretch, first = self.timeline.stretch(phase), max(number * self._chunk_size, phase.start)
        return first, self._drawn_from(*stretch.draws(first, min((number + 1) * self._chunk_size, stretch.end)))

    def _drawn_from(self, drawn: Ints, sources: Ints) -> Samples:
        """The next sample of each of `sources` in turn, after each has given `drawn`."""
        by_source, totals = _group(sources, len(drawn))
        present = np.flatnonzero(totals)
        runs = zip(present.tolist(), drawn[present].tolist(), (drawn + totals)[present].tolist(), strict=True)
        draws, addresses = np.empty_like(sources), np.empty_like(sources)
        addresses[by_source] = np.concatenate([self._source(source).addresses(low, high) for source, low, high in runs])
        draws[by_source] = np.arange(len(sources)) + np.repeat(drawn - np.cumsum(totals) + totals, totals)
        return Samples(sources, draws, addresses)


def _group(sources: Ints, count: int) -> tuple[Ints, Ints]:
    """The indexes of `sources`, grouped by source and otherwise in order, and the size of each group."""
    narrow = sources.astype(np.min_scalar_type(count))  # NumPy sorts narrow integers by radix
    return np.argsort(narrow, kind="stable"), np.bincount(sources, minlength=count)
