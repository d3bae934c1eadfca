"""Cuts the order into phases, and says how many samples each source has given at any slot.

A phase uses its own stretch of its weights' pattern: a source's count is its count at the phase's start plus its
occurrences since. So every prefix of the order uses a prefix of each source, and no change of weights repeats or
skips a sample. One phase and the rules fix all that follows it, which is why a checkpoint holds just one.

Where the order itself decides when an epoch ends, because sources run out, that trip is a lap.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from riffle_server.order.bucket_mixture import BucketMixture
from riffle_server.order.constants import PERIOD
from riffle_server.order.keys import Ints
from riffle_server.order.mixture import Mixture, Pattern, RoundRobin
from riffle_server.order.shares import integer_weights

Epoch = int | Literal["endless", "first_exhausted", "all_exhausted", "each_once"]
LAST_SLOT = 1 << 62
_MOST_PHASES_KEPT = 2048


@dataclass(frozen=True, slots=True)
class Weighting:
    weights: tuple[int, ...]  # shares of samples, one for each source; 0 once removed
    turns: tuple[int, ...] | None = None  # under round robin, the turn in which each source comes


@dataclass(frozen=True)
class Phase:
    """A stretch of slots with constant weights."""

    start: int  # its first slot
    position: int  # its first position: the same, unless each slot is a step
    weighting: Weighting
    drawn: tuple[int, ...]  # samples that each source gave before `start`
    lap: int
    lap_position: int  # where the lap began
    lap_drawn: tuple[int, ...]  # `drawn` as it was there
    turn: int = 0  # under round robin, the turn that comes first

    @cached_property
    def _hash(self) -> int:
        return hash((self.start, self.weighting, self.drawn, self.lap))

    def __hash__(self) -> int:
        return self._hash

    def next_lap(self) -> Phase:
        return replace(self, lap=self.lap + 1, lap_position=self.position, lap_drawn=self.drawn)

    def weighted(self, weighting: Weighting) -> Phase:
        return self if weighting == self.weighting else replace(self, weighting=weighting, turn=0)


@dataclass(frozen=True, slots=True)
class Rules:
    """All that decides which phase follows which."""

    seed: int
    sizes: tuple[int, ...]  # samples in a pass of each source; 0 once removed
    epoch: Epoch
    schedule: tuple[tuple[int, Weighting], ...] = ()  # by position
    widths: tuple[int, ...] | None = None  # if each slot is a step of one source: the samples in it, by source
    whole_steps: bool = False  # with widths: a lap leaves out what would make a short step
    sequential: bool = False  # with each_once: one source after another
    buckets: tuple[int, ...] | None = None  # with widths: sources that have the same number here may share a step
    leaves: tuple[int, ...] | None = None  # sources that have the same number here are exhausted as one

    @property
    def has_laps(self) -> bool:
        return self.widths is not None if isinstance(self.epoch, int) else self.epoch != "endless"

    def epoch_under(self, weighting: Weighting) -> Epoch:
        """Whole steps cannot follow the sizes exactly, so there it takes sources that drop out to give each once."""
        each_once = self.widths is not None and weighting.weights == self.sizes and self.epoch == sum(self.sizes)
        return "each_once" if each_once else self.epoch

    def next_change(self, position: int) -> int:
        """The position of the first schedule entry after `position`, or LAST_SLOT."""
        return next((at for at, _ in self.schedule if position < at < LAST_SLOT), LAST_SLOT)


class Stretch:
    """A phase under its rules: its pattern, where it ends and what follows.

    Where sources share the steps of a bucket, `widths`, `pattern` and `draws` speak of buckets in place of sources.
    """

    def __init__(self, rules: Rules, phase: Phase) -> None:
        self.rules, self.phase = rules, phase
        self.epoch = rules.epoch_under(phase.weighting)
        self.widths = np.array(rules.widths or 1, np.int64)
        weights, drawn = np.array(phase.weighting.weights, np.int64), np.array(phase.drawn, np.int64)
        sizes, lap_drawn = np.array(rules.sizes, np.int64), np.array(phase.lap_drawn, np.int64)
        passes = lap_drawn // np.maximum(sizes, 1)
        self.mixture = self._share_steps(weights, drawn, sizes, passes)
        total = self.mixture.total if self.mixture else np.asarray
        self._weights, self._drawn, self._has_weight = total(weights), total(drawn), weights > 0
        self._active = self._weights > 0
        if self.mixture:
            widths, self.widths = self.widths, np.ones_like(self._weights)
            self.widths[self.mixture.buckets] = widths
        if self.epoch != "each_once":
            self._goals = lap_drawn + sizes
        elif rules.whole_steps:
            self._goals = total(lap_drawn) + total(sizes) // self.widths * self.widths
        else:
            self._goals = total((passes + 1) * sizes)
        if self.epoch == "each_once":
            self._active &= self._drawn < self._goals
        if rules.sequential:
            self._active &= np.cumsum(self._active) == 1

    def _share_steps(self, weights: Ints, drawn: Ints, sizes: Ints, passes: Ints) -> BucketMixture | None:
        """None if each step holds one source. Sources that drop out share a bucket only if they end together."""
        rules, has_weight = self.rules, weights > 0
        drop_out = self.epoch == "each_once"
        if rules.buckets is None or rules.sequential or self.phase.weighting.turns is not None:
            return None
        if drop_out and (weights != sizes)[has_weight].any():
            return None
        if not drop_out or rules.whole_steps:
            return BucketMixture(rules.seed, rules.buckets, weights, drawn, np.zeros_like(drawn))
        # The weights are the sizes, so a cycle of a bucket's pattern is one pass of each of its sources.
        mixture = BucketMixture(rules.seed, rules.buckets, weights, drawn, (passes - passes[has_weight].min()) * sizes)
        return mixture if mixture.is_aligned else None

    @cached_property
    def weights(self) -> tuple[int, ...]:
        """The phase's weights, but 0 for sources that have dropped out or wait their turn."""
        active = self._active[self.mixture.buckets] if self.mixture else self._active
        return tuple(np.where(active, self.phase.weighting.weights, 0).tolist())

    @cached_property
    def pattern(self) -> Pattern:
        turns, weights = self.phase.weighting.turns, self._weights * self._active
        if self.rules.widths is not None and np.ptp(self.widths[self._active]):
            pairs = zip(weights.tolist(), self.widths.tolist(), strict=True)
            weights = np.array(integer_weights([Fraction(*pair) for pair in pairs]), np.int64)
        if turns is None:
            return Mixture(self.rules.seed, weights)
        return RoundRobin(self.rules.seed, weights.tolist(), turns, self.phase.start, self.phase.turn)

    @cached_property
    def _draw_offsets(self) -> Ints:
        return self._drawn - self.pattern.counts(self.phase.start) * self.widths

    def draws(self, first: int, last: int) -> tuple[Ints, Ints]:
        """What each source has given before slot `first`, and the sources of slots `first` to `last`."""
        counts, sources = self.pattern.stretch(first, last)
        return self._draw_offsets + counts * self.widths, sources

    def drawn_at(self, slot: int) -> Ints:
        """What each source has given before `slot`, if every slot so far was full."""
        return self._by_source(self._given(slot))

    def _by_source(self, given: Ints) -> Ints:
        return self.mixture.by_source(given) if self.mixture else given

    def _given(self, slot: int) -> Ints:
        return self._draw_offsets + self.pattern.counts(slot) * self.widths

    def position_at(self, slot: int) -> int:
        if self.rules.widths is None:
            return slot
        return self.phase.position + int((self._given(slot) - self._drawn).sum())

    def first_slot(self, holds: Callable[[int], bool], limit: int = LAST_SLOT) -> int:
        """The first slot after the start at which `holds` is true, as it must then stay; or else `limit`."""
        horizon = min(limit, LAST_SLOT // int(self.widths.max()))  # later draws could not be counted
        low, reach = self.phase.start + 1, PERIOD // 4
        while low + reach < horizon and not holds(low + reach):
            low, reach = low + reach + 1, reach * 4
        found = low + bisect_left(range(low, min(low + reach, horizon)), True, key=holds)
        return found if found < horizon else limit

    @cached_property
    def end(self) -> int:
        """The first slot of the next phase, or LAST_SLOT."""
        at = change = self.rules.next_change(self.phase.position)
        if at < LAST_SLOT and self.rules.widths is not None:
            change = self.first_slot(lambda slot: self.position_at(slot) >= at)
        if self.epoch == "each_once":
            return self.first_slot(lambda slot: bool(self._exhausted(slot).any()), change)
        return self.first_slot(self.lap_is_over, change) if self.rules.has_laps else change

    @property
    def known_end_of_lap(self) -> int | None:
        """Where sources drop out and each slot is one sample, the lap lasts for as many slots as samples are left."""
        if self.epoch != "each_once" or self.rules.widths is not None:
            return None
        end = self.phase.start + int(np.maximum(self._goals - self._drawn, 0)[self._has_weight].sum())
        return end if self.phase.start < end <= self.rules.next_change(self.phase.position) else None

    def lap_is_over(self, slot: int) -> bool:
        epoch = self.epoch
        if not self.rules.has_laps:
            return False
        if isinstance(epoch, int) and self.rules.whole_steps:
            return self.position_at(slot + 1) > self.phase.lap_position + epoch
        if isinstance(epoch, int):
            return self.position_at(slot) >= self.phase.lap_position + epoch
        if epoch == "each_once":
            return not self._active.any()
        return bool(self._exhausted(slot).any() if epoch == "first_exhausted" else self._exhausted(slot).all())

    def _exhausted(self, slot: int) -> np.ndarray:
        if self.epoch == "each_once":
            return (self._given(slot) >= self._goals)[self._active]
        owed = (self._goals - self.drawn_at(slot))[self._has_weight]
        if self.rules.leaves is not None:
            leaves, totals = np.array(self.rules.leaves)[self._has_weight], np.zeros_like(self._goals)
            np.add.at(totals, leaves, owed)
            owed = totals[leaves]
        return owed <= 0

    def phase_from(self, slot: int) -> Phase:
        """The phase that would start at `slot` with the same weights. A lap's last step may be short."""
        drawn, epoch = self._given(slot), self.epoch
        if epoch == "each_once":
            drawn = np.where(self._active, np.minimum(drawn, self._goals), drawn)
        elif isinstance(epoch, int) and self.rules.has_laps and slot > self.phase.start:
            last_source = self.pattern.stretch(slot - 1, slot)[1][0]
            drawn[last_source] -= max(0, self.position_at(slot) - self.phase.lap_position - epoch)
        position, turn = self.phase.position + int((drawn - self._drawn).sum()), self.phase.turn
        if isinstance(self.pattern, RoundRobin) and slot > self.phase.start:
            turn = self.pattern.turn_after(slot)
        return replace(
            self.phase, start=slot, position=position, drawn=tuple(self._by_source(drawn).tolist()), turn=turn
        )


class Timeline:
    """Walks from phase to phase. It keeps recent ones, so that consumers of one job share the work."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        drop_out = rules.epoch == "each_once" or (rules.widths is not None and rules.epoch == sum(rules.sizes))
        self.phases_in_lap = len(rules.sizes) if drop_out else 1  # at most, apart from the schedule's
        kept = lru_cache(min(64 + 2 * self.phases_in_lap, _MOST_PHASES_KEPT))
        self.stretch: Callable[[Phase], Stretch] = kept(lambda phase: Stretch(rules, phase))
        self.following: Callable[[Phase], Phase] = kept(self._following)
        self.end_of_lap: Callable[[Phase, int], int] = lru_cache(64)(self._end_of_lap)

    def origin(self, weighting: Weighting) -> Phase:
        nothing = (0,) * len(self.rules.sizes)
        return Phase(0, 0, self._scheduled(-1, 0) or weighting, nothing, 0, 0, nothing)

    def settled(self, phase: Phase) -> Phase:
        """`phase`, moved into the next lap if its own is over before it starts."""
        stretch = self.stretch(phase)
        if not stretch.lap_is_over(phase.start):
            return phase
        return replace(phase.next_lap(), turn=0) if stretch.epoch == "each_once" else phase.next_lap()

    def phase_at(self, phase: Phase, slot: int) -> Phase:
        """The phase that holds `slot`, walking on from `phase`."""
        while self.stretch(phase).end <= slot:
            phase = self.following(phase)
        return phase

    def _end_of_lap(self, phase: Phase, lap: int) -> int:
        """The first slot after a lap; LAST_SLOT if it waits for a source that is too rare ever to run out."""
        while phase.lap <= lap:
            if phase.lap == lap and (end := self.stretch(phase).known_end_of_lap):
                return end
            if self.stretch(phase).end == LAST_SLOT:
                return LAST_SLOT
            phase = self.following(phase)
        return phase.start

    def _following(self, phase: Phase) -> Phase:
        stretch = self.stretch(phase)
        # The old weights judge the lap first: a schedule entry at an epoch's edge must not prolong that epoch.
        after = self.settled(stretch.phase_from(stretch.end))
        weighting = self._scheduled(phase.position, after.position)
        return self.settled(after.weighted(weighting)) if weighting else after

    def _scheduled(self, after: int, up_to: int) -> Weighting | None:
        return next((weighting for at, weighting in reversed(self.rules.schedule) if after < at <= up_to), None)
