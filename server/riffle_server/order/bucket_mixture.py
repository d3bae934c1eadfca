"""Mixes the sources that share the steps of a bucket.

Each step holds one bucket. A bucket's draws go to its sources by a pattern of their weights, at the slot that is the
sum of their draws. So that pattern goes on from phase to phase, whatever the size of a step.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from riffle_server.order.keys import Ints
from riffle_server.order.mixture import Mixture


class BucketMixture:
    """For one phase. Sources of weight 0 count in no bucket."""

    def __init__(self, seed: int, buckets: Sequence[int], weights: Ints, drawn: Ints, extra: Ints) -> None:
        """`drawn` is what each source gave before the phase. `extra` of those draws do not count as slots."""
        self.buckets, self._drawn, self._extra = np.array(buckets, np.int64), drawn, extra
        self._sources = [np.flatnonzero((self.buckets == each) & (weights > 0)) for each in range(max(buckets) + 1)]
        self._patterns = {
            bucket: _pattern(seed, tuple(weights[own].tolist()), bucket)
            for bucket, own in enumerate(self._sources)
            if len(own)
        }
        self._starts, self._shifts = self.total(drawn), self.total(extra)
        self._offsets = drawn.copy()  # from a source's count in its pattern to its draws
        for bucket, pattern in self._patterns.items():
            slot = int(self._starts[bucket] - self._shifts[bucket])
            self._offsets[self._sources[bucket]] -= pattern.stretch(slot, slot)[0]

    @property
    def is_aligned(self) -> bool:
        """Whether each source is where it would be, had its bucket's pattern always held."""
        return all((self._offsets[own] == self._extra[own]).all() for own in self._sources)

    def total(self, values: Ints) -> Ints:
        """The sum over each bucket's sources."""
        return np.array([values[own].sum() for own in self._sources], np.int64)

    def by_source(self, bucket_draws: Ints) -> Ints:
        """What each source has given once each bucket has given so many."""
        drawn = self._drawn.copy()
        for bucket in np.flatnonzero(bucket_draws != self._starts).tolist():
            own, draw = self._sources[bucket], int(bucket_draws[bucket])
            drawn[own] = self.draws(bucket, draw, draw)[0][own]
        return drawn

    def draws(self, bucket: int, first: int, last: int) -> tuple[Ints, Ints]:
        """What the bucket's sources have given before its draw `first`, and the sources of draws `first` to `last`."""
        own, shift, drawn = self._sources[bucket], int(self._shifts[bucket]), self._offsets.copy()
        counts, sources = self._patterns[bucket].stretch(first - shift, last - shift)
        drawn[own] += counts
        return drawn, own[sources]


@lru_cache(1024)
def _pattern(seed: int, weights: tuple[int, ...], bucket: int) -> Mixture:
    return Mixture(seed, weights, f"bucket {bucket}")
