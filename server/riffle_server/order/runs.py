"""A set of integers, kept as runs of consecutive ones."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from riffle_server.order.keys import Ints
from riffle_server.order.ranges import spread


@dataclass(frozen=True, eq=False)
class Runs:
    """Run i is `starts[i]` up to `stops[i]`. The runs rise, and none is empty or touches another."""

    starts: Ints
    stops: Ints

    @staticmethod
    def of(starts: Ints, lengths: Ints | int = 1) -> Runs:
        """These may come in any order, and overlap."""
        stops = starts + lengths
        filled = stops > starts
        starts, stops = np.sort(starts[filled]), np.sort(stops[filled])
        gaps = starts[1:] > stops[:-1]
        return Runs(np.append(starts[:1], starts[1:][gaps]), np.append(stops[:-1][gaps], stops[-1:]))

    @staticmethod
    def union(sets: Iterable[Runs]) -> Runs:
        starts, lengths = zip(*((each.starts, each.lengths) for each in (NOTHING, *sets)), strict=True)
        return Runs.of(np.concatenate(starts), np.concatenate(lengths))

    def __len__(self) -> int:
        return int(self._before[-1])

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    def contains(self, values: Ints) -> npt.NDArray[np.bool_]:
        return self.starts.searchsorted(values, "right") > self.stops.searchsorted(values, "right")

    def count(self, starts: Ints, stops: Ints) -> Ints:
        """How many members lie in each of these ranges."""
        return self._rank(stops) - self._rank(starts)

    def at(self, ranks: Ints) -> Ints:
        """The members that have so many smaller ones."""
        runs = self._before.searchsorted(ranks, "right") - 1
        members: Ints = self.starts[runs] + ranks - self._before[runs]
        return members

    def rank_of(self, member: int) -> int | None:
        values = np.array([member], np.int64)
        return int(self._rank(values)[0]) if self.contains(values)[0] else None

    def within(self, starts: Ints, stops: Ints) -> Runs:
        """The members that lie in any of these ranges."""
        firsts = self.stops.searchsorted(starts, "right")
        counts = np.maximum(self.starts.searchsorted(stops, "left") - firsts, 0)
        runs = spread(firsts, counts)
        lows = np.maximum(self.starts[runs], np.repeat(starts, counts))
        return Runs.of(lows, np.minimum(self.stops[runs], np.repeat(stops, counts)) - lows)

    def without(self, other: Runs) -> Runs:
        edges = np.unique(np.concatenate([self.starts, self.stops, other.starts, other.stops]))
        kept = self.contains(edges[:-1]) & ~other.contains(edges[:-1])
        return Runs.of(edges[:-1][kept], np.diff(edges)[kept])

    def digest(self) -> str:
        return hashlib.sha256(np.stack([self.starts, self.stops]).astype("<i8").tobytes()).hexdigest()

    @cached_property
    def _before(self) -> Ints:
        """The members before each run, and then all."""
        return np.append(0, np.cumsum(self.lengths))

    def _rank(self, values: Ints) -> Ints:
        if not len(self.starts):
            return np.zeros_like(values)
        runs = np.maximum(self.starts.searchsorted(values, "right") - 1, 0)
        starts = self.starts[runs]
        ranks: Ints = self._before[runs] + np.clip(values - starts, 0, self.stops[runs] - starts)
        return ranks


NOTHING = Runs(np.empty(0, np.int64), np.empty(0, np.int64))
