"""The order of a source whose blocks are counted only as they enter the window.

Invariant: a pass gives each sample exactly once, and a round depends only on the blocks in its window. So a Round is
enough to go on from, whatever came before it.

The listing cuts a source into extents, each of which turns out to hold some blocks. A pass permutes the extents and
takes them a group at a time. A group's extents are interleaved, but each gives its blocks in order, since a compressed
file can only be read that way. Over these blocks slides the window of window.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from riffle_server.order.constants import MAX_STRIPES
from riffle_server.order.keys import Ints, hash_one, key
from riffle_server.order.permutation import permutation
from riffle_server.order.ranges import spread
from riffle_server.order.window import ROW_BITS, UNSHUFFLED

_KEPT_WALKS = 64


class Counts(Protocol):
    """Either method may raise, if it does not know yet. The order is then as it was, and can be asked again."""

    def blocks_in(self, extents: Sequence[int]) -> list[range]:
        """The numbers of each extent's blocks."""

    def samples_in(self, blocks: Sequence[int]) -> list[tuple[int, int]]:
        """For each block, its samples and a digest of its content."""


class Entry(NamedTuple):
    """A place among the blocks of a pass, in the order in which they enter the window."""

    number: int  # of the pass
    group: int = 0
    block: int = 0  # within the group


class Round(NamedTuple):
    """Draws `start` up to `stop`. Until it is counted, the two are equal."""

    oldest: Entry  # the first block in its window
    start: int
    stop: int
    digest: int = 0  # of the blocks in its window


class OtherBlocks(ValueError):
    """The blocks in a round's window are not those that it was counted on."""


class NoSamples(ValueError):
    """A whole pass gave none."""


class _Window(NamedTuple):
    cohorts: list[tuple[Entry, list[int]]]  # oldest first
    end: Entry
    following: Entry  # where the next round's window starts


class LazyOrder:
    """Threads may share it."""

    def __init__(self, seed: int, source: str, extents: int, group: int, window: int, counts: Counts) -> None:
        """`group` counts the extents that are read at once, and `window` blocks."""
        self._key, self._extents, self._counts = key(seed, "lazy source", source), extents, counts
        self._is_shuffled = window != UNSHUFFLED
        self._group_extents = group
        self.cohort_blocks = max(1, -(-window // MAX_STRIPES))
        self._stripes = max(1, window // self.cohort_blocks)
        self._size = 0  # of a pass, once one has been walked through
        self._walks: dict[Round, tuple[Round, int | None]] = {}  # how far each got, and where its pass began
        self._pass = lru_cache(2)(self._permute_extents)
        self._group = lru_cache(2 * window + 8)(self._interleave)
        self._window = lru_cache(256)(self._find_window)
        self._counted = lru_cache(1024)(self._count)
        self._cohort = lru_cache(self._stripes + 2)(self._permute_cohort)
        self.addresses = lru_cache(2)(self._permute_round)

    def holding(self, draw: int, earlier: Round) -> Round:
        """The round of a draw. All blocks between `earlier` and it are counted, at most those of two passes."""
        if draw < earlier.stop:
            return earlier
        current, pass_start = self._walks.get(earlier, (earlier, None))
        if current.start > draw:
            current, pass_start = earlier, None
        while draw >= (current := self.checked(current)).stop:
            if current.oldest == Entry(current.oldest.number):
                pass_start = current.start
            following, start = self._window(current.oldest).following, current.stop
            if following.number > current.oldest.number:
                if start == pass_start:
                    raise NoSamples
                self._size = self._size if pass_start is None else start - pass_start
                passes = (draw - start) // self._size if self._size else 0
                following, start = Entry(following.number + passes), start + passes * self._size
            current = Round(following, start, start)
            if len(self._walks) >= _KEPT_WALKS:
                self._walks.clear()
            self._walks[earlier] = current, pass_start
        return current

    def checked(self, stated: Round) -> Round:
        """The round, counted. Raises OtherBlocks if it had been counted to something else."""
        size, digest = self._counted(stated.oldest)
        counted = stated._replace(stop=stated.start + size, digest=digest)
        if stated.start < stated.stop and counted != stated:
            raise OtherBlocks
        return counted

    def blocks_in_use(self, first: Round, last: Round) -> Iterator[tuple[int, list[int]]]:
        """The passes and blocks of the windows from one round to another, over two passes at most."""
        entry = first.oldest
        while entry <= last.oldest and entry.number <= first.oldest.number + 2:
            window = self._window(entry)
            yield entry.number, [block for _, blocks in window.cohorts for block in blocks]
            entry = window.following

    def upcoming(self, current: Round) -> Iterator[int]:
        """The blocks that enter after a round's window, up to the end of the next pass."""
        entry = self._window(current.oldest).end
        while entry.number <= current.oldest.number + 1:
            blocks, entry = self._take(entry, 1)
            yield from blocks

    def _permute_extents(self, number: int) -> Ints:
        if not self._is_shuffled:
            return np.arange(self._extents, dtype=np.int64)
        return permutation(self._key_for(0, Entry(number)), self._extents)

    def _interleave(self, number: int, group: int) -> list[int]:
        extents = self._pass(number)[group * self._group_extents : (group + 1) * self._group_extents]
        ranges = self._counts.blocks_in(extents.tolist())
        turns = np.repeat(np.arange(len(ranges)), [len(each) for each in ranges])
        if self._is_shuffled:
            turns = turns[permutation(self._key_for(1, Entry(number, group)), len(turns))]
        readers = list(map(iter, ranges))
        return [next(readers[turn]) for turn in turns.tolist()]

    def _take(self, entry: Entry, count: int) -> tuple[list[int], Entry]:
        """So many blocks, or the rest of the pass, and the place after them."""
        number, taken = entry.number, list[int]()
        while len(taken) < count and entry.number == number:
            group = self._group(number, entry.group)
            stop = entry.block + count - len(taken)
            taken += group[entry.block : stop]
            if stop < len(group):
                entry = entry._replace(block=stop)
            elif (entry.group + 1) * self._group_extents < self._extents:
                entry = Entry(number, entry.group + 1)
            else:
                entry = Entry(number + 1)
        return taken, entry

    def _find_window(self, oldest: Entry) -> _Window:
        cohorts, entry = list[tuple[Entry, list[int]]](), oldest
        while len(cohorts) < self._stripes and entry.number == oldest.number:
            blocks, after = self._take(entry, self.cohort_blocks)
            cohorts.append((entry, blocks))
            entry = after
        return _Window(cohorts, entry, cohorts[1][0] if entry.number == oldest.number and cohorts[1:] else entry)

    def _dealt(self, oldest: Entry, index: int, size: int) -> slice:
        """What a round takes of a cohort. A pass's first also takes the earlier stripes, and its last the later."""
        stripe = self._stripes - 1 - index
        low = 0 if oldest == Entry(oldest.number) else stripe
        high = self._stripes if self._window(oldest).end.number > oldest.number else stripe + 1
        return slice(low * size // self._stripes, high * size // self._stripes)

    def _count(self, oldest: Entry) -> tuple[int, int]:
        cohorts = self._window(oldest).cohorts
        counts = self._counts.samples_in([block for _, blocks in cohorts for block in blocks])
        size = 0
        for index in range(len(cohorts)):
            own = counts[index * self.cohort_blocks : (index + 1) * self.cohort_blocks]
            dealt = self._dealt(oldest, index, sum(samples for samples, _ in own))
            size += dealt.stop - dealt.start
        return size, key(*(number for count in counts for number in count)) >> 32

    def _permute_cohort(self, entry: Entry, blocks: tuple[int, ...]) -> Ints:
        sizes = np.array([samples for samples, _ in self._counts.samples_in(blocks)], np.int64)
        return self._shuffled(spread(np.array(blocks, np.int64) << ROW_BITS, sizes), 2, entry)

    def _permute_round(self, current: Round) -> Ints:
        """The samples of its draws, with blocks numbered as `counts` does."""
        oldest, stripes = self.checked(current).oldest, []
        for index, (entry, blocks) in enumerate(self._window(oldest).cohorts):
            samples = self._cohort(entry, tuple(blocks))
            stripes.append(samples[self._dealt(oldest, index, len(samples))])
        return self._shuffled(np.concatenate(stripes), 3, oldest)

    def _shuffled(self, samples: Ints, purpose: int, entry: Entry) -> Ints:
        return samples[permutation(self._key_for(purpose, entry), len(samples))] if self._is_shuffled else samples

    def _key_for(self, purpose: int, entry: Entry) -> int:
        return hash_one(hash_one(hash_one(hash_one(self._key, entry.number), purpose), entry.group), entry.block)
