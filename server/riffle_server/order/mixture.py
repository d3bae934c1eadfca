"""Maps slots to sources. A slot is a position, or a whole step when each step holds one source.

Each vector of weights defines one endless pattern. It repeats its counts every sum(weights) slots, a cycle. A binary
tree over the sources divides the slots before each period's edge, so there no count is off by the tree's depth or
more. Inside a period the sources are permuted. Any stretch can be computed alone.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from riffle_server.order.constants import PERIOD, SOURCE_BITS
from riffle_server.order.keys import Hashes, Ints, hash_many, key
from riffle_server.order.permutation import sort_by_hash

_PAGE_PERIODS = 8  # searches ask for counts at slots that lie close together


class Pattern(Protocol):
    def stretch(self, first: int, last: int) -> tuple[Ints, Ints]:
        """How often each source came before slot `first`, and the sources of slots `first` to `last`."""

    def counts(self, slot: int) -> Ints:
        """How often each source came before `slot`."""


class _Page(NamedTuple):
    """Whole periods."""

    first: int
    before: Ints
    sources: Ints


class Mixture:
    """The random pattern. Sources of weight 0 have no part in it."""

    def __init__(self, seed: int, weights: Sequence[int] | Ints, label: str = "") -> None:
        all_weights = np.array(weights, np.int64)
        self._count, self._active = len(all_weights), np.flatnonzero(all_weights)
        self._weights = all_weights[self._active]
        self._cycle = int(self._weights.sum())
        self._periods_in_cycle = -(-self._cycle // PERIOD)
        self._tree_key, self._period_key = key(seed, "tree", label), key(seed, "period", label)
        self._depth = (len(self._active) - 1).bit_length()
        tree = np.zeros(2 << self._depth, np.int64)  # the children of node n are 2n and 2n + 1
        tree[1 << self._depth :][: len(self._active)] = self._weights
        for first in (1 << level for level in reversed(range(self._depth))):
            np.add(tree[2 * first : 4 * first : 2], tree[2 * first + 1 : 4 * first : 2], out=tree[first : 2 * first])
        left, right = tree[0::2], tree[1::2]
        self._lighter, self._totals = np.minimum(left, right), np.maximum(left + right, 1)
        self._left_is_lighter = left <= right
        self._page: _Page | None = None

    def counts(self, slot: int) -> Ints:
        if len(self._active) == 1:
            return self.stretch(slot, slot)[0]
        page = self._page
        if page is None:  # where sources drop out, most phases end within a few slots of their start
            page = self._page = self._page_of(self._period_of(slot), self._period_of(slot + PERIOD // 2) + 1)
        elif not 0 <= slot - page.first <= len(page.sources):
            first = self._period_of(slot) // _PAGE_PERIODS * _PAGE_PERIODS
            page = self._page = self._page_of(first, first + _PAGE_PERIODS)
        return page.before + np.bincount(page.sources[: slot - page.first], minlength=self._count)

    def stretch(self, first: int, last: int) -> tuple[Ints, Ints]:
        if len(self._active) == 1:
            before = np.zeros(self._count, np.int64)
            before[self._active] = first
            return before, np.full(last - first, self._active[0], np.int64)
        page = self._page
        if page is None or first < page.first or last > page.first + len(page.sources):
            page = self._page_of(self._period_of(first), self._period_of(max(first, last - 1)) + 1)
        skipped, sources = page.sources[: first - page.first], page.sources[first - page.first : last - page.first]
        return page.before + np.bincount(skipped, minlength=self._count), sources

    def _page_of(self, first_period: int, end_period: int) -> _Page:
        periods = np.arange(first_period, end_period + 1, dtype=np.int64)
        edges, before = self._counts_at_edges(periods), np.zeros(self._count, np.int64)
        before[self._active] = edges[0]
        sources = self._permute(periods[:-1], edges[1:] - edges[:-1])
        sources.flags.writeable = False  # callers get views of it
        return _Page(int(edges[0].sum()), before, sources)

    def _period_of(self, slot: int) -> int:
        cycle, offset = divmod(slot, self._cycle)
        return cycle * self._periods_in_cycle + offset // PERIOD

    def _counts_at_edges(self, periods: Ints) -> Ints:
        cycles, period_in_cycle = np.divmod(periods[:, None], self._periods_in_cycle)
        cycle_keys = hash_many(self._tree_key, cycles[:1] if cycles[0, 0] == cycles[-1, 0] else cycles)
        keys = hash_many(cycle_keys, np.arange(1 << self._depth, dtype=np.int64))
        slots = period_in_cycle * PERIOD
        for nodes in (slice(1 << level, 2 << level) for level in range(self._depth)):
            lighter = _lighter_side(keys[:, nodes], slots, self._lighter[nodes], self._totals[nodes])
            divided = np.empty((len(periods), nodes.stop), np.int64)
            divided[:, 0::2] = left = np.where(self._left_is_lighter[nodes], lighter, slots - lighter)
            np.subtract(slots, left, out=divided[:, 1::2])
            slots = divided
        counts: Ints = slots[:, : len(self._active)] + cycles * self._weights
        return counts

    def _permute(self, periods: Ints, counts: Ints) -> Ints:
        # A cycle's last period may be short. Blanks fill it up, so that all periods sort as lines of one array.
        width, blank = min(PERIOD, self._cycle), (1 << SOURCE_BITS) - 1
        blanks = width - counts.sum(axis=1, keepdims=True)
        labels = np.tile(np.append(self._active, blank), len(periods))
        lines = np.repeat(labels, np.hstack([counts, blanks]).ravel()).reshape(-1, width)
        hashes = hash_many(hash_many(self._period_key, periods[:, None]), np.arange(width, dtype=np.int64))
        sources = sort_by_hash(hashes, lines, SOURCE_BITS).ravel()
        return sources[sources != blank] if blanks.any() else sources


def _lighter_side(keys: Hashes, slots: Ints, weight: Ints, total: Ints) -> Ints:
    """How many of a node's first `slots` slots go to its lighter side: slots * weight / total, rounded by a hash.

    The side gets one slot in each stratum of total / weight. Without the jitter a rare source would recur at a fixed
    stride, and some ranks would never see it. A stratum's first slot never rounds up, so no count jumps by two.
    """
    # slots * weight can pass 64 bits. A float gets close, and the remainder, which wraps harmlessly, makes it exact.
    estimate = (slots * (weight / total)).astype(np.int64)
    correction, remainder = np.divmod(slots * weight - estimate * total, total)
    stratum = estimate + correction
    threshold = (hash_many(keys, stratum) % total.view(np.uint64)).view(np.int64)
    count: Ints = stratum + ((remainder >= weight) & (remainder > threshold))
    return count


class RoundRobin:
    """The regular pattern: turns follow each other, and the sources that share a turn are mixed by weight."""

    def __init__(self, seed: int, weights: Sequence[int], turns: Sequence[int], start: int, first_turn: int) -> None:
        """At slot `start` comes `first_turn`, or the next turn that has any weight."""
        all_weights, all_turns = np.array(weights, np.int64), np.array(turns, np.int64)
        self._sources = len(weights)
        active = np.flatnonzero(all_weights)
        self._turns, firsts, members = np.unique(all_turns[active], return_index=True, return_counts=True)
        self._source_of_turn = active[firsts]
        self._shift = (int(np.searchsorted(self._turns, first_turn)) - start) % len(self._turns)
        self._groups = {
            index: Mixture(seed, np.where(all_turns == turn, all_weights, 0).tolist(), f"turn {turn}")
            for index, turn in enumerate(self._turns.tolist())
            if members[index] > 1
        }

    def turn_after(self, slot: int) -> int:
        """The turn that follows that of the slot before `slot`."""
        return int(self._turns[(slot - 1 + self._shift) % len(self._turns)]) + 1

    def counts(self, slot: int) -> Ints:
        rounds = self._rounds_before(slot)
        counts = np.zeros(self._sources, np.int64)
        counts[self._source_of_turn] = rounds
        for index, group in self._groups.items():
            counts[self._source_of_turn[index]] = 0
            counts += group.counts(int(rounds[index]))
        return counts

    def stretch(self, first: int, last: int) -> tuple[Ints, Ints]:
        indexes = (np.arange(first, last, dtype=np.int64) + self._shift) % len(self._turns)
        sources = self._source_of_turn[indexes]
        before, after = self._rounds_before(first), self._rounds_before(last)
        for index, group in self._groups.items():
            sources[indexes == index] = group.stretch(int(before[index]), int(after[index]))[1]
        return self.counts(first), sources

    def _rounds_before(self, slot: int) -> Ints:
        rounds, taken = divmod(slot + self._shift, len(self._turns))
        return rounds + (np.arange(len(self._turns), dtype=np.int64) < taken).astype(np.int64)
