"""The order, slowly and obviously: it walks from position 0 with lists and loops, and never seeks.

It shares only the keyed hash and the constants with `riffle_server.order`. A sample is (source name, row), where
rows are numbered through the source's blocks.

    mix = Mix([Source("a", [30]), Source("b", [7])], seed=1, weights=[3, 1])
    first_samples(mix, 100)
"""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import count, islice
from typing import NamedTuple

from riffle_server.order.constants import CYCLE, MAX_STRIPES, PERIOD, SORT_LIMIT, SOURCE_BITS
from riffle_server.order.keys import hash_one, key


@dataclass
class Source:
    name: str
    blocks: list  # the samples in each. Files of under 1 MiB in all make one block
    window: int | None = None  # in blocks. None: all of them; 0: unshuffled
    member_of: str | None = None  # the source whose blocks these are. They may then hold none of its samples

    @property
    def size(self):
        return sum(self.blocks)


class Turns(NamedTuple):
    """Round robin, in place of weights. Sources that share a turn are mixed by weight."""

    weights: list
    turns: list


@dataclass
class Mix:
    sources: list
    seed: int = 0
    weights: list | Turns | None = None  # exact numbers, on any scale. None: proportional
    epoch: int | str | None = None  # None: as many samples as the sources hold
    schedule: dict = field(default_factory=dict)  # weights by position
    reweights: dict = field(default_factory=dict)  # the same, for calls to `reweight`
    evaluation: bool = False
    buckets: list | None = None  # that of each source, if sources may share the steps of a bucket
    leaves: list | None = None  # for each source, the one of the recipe whose rows in one bucket it is

    @property
    def sizes(self):
        return [source.size for source in self.sources]


class Step(NamedTuple):
    epoch: int
    position: int
    samples: list
    full: int  # the samples that it would hold if it were not short


def first_samples(mix, number):
    return list(islice((sample for _, samples in _Walk(mix) for sample in samples), number))


def steps(mix, global_batch, drop=False):
    """The endless steps. `global_batch` is a list, by source, if each step holds one source."""
    if isinstance(global_batch, list):
        yield from _steps_of_one_source(mix, global_batch, drop)
        return
    walk = _Walk(mix)
    slots, waiting, position = iter(walk), [], 0
    for epoch in count():
        start = position
        while True:
            while len(waiting) < global_batch:
                waiting.append(next(slots))
            taken = [
                sample
                for at, (lap, (sample,)) in enumerate(waiting, position)
                if (at < start + walk.epoch if isinstance(walk.epoch, int) else lap <= epoch)
            ]
            if len(taken) < (global_batch if drop else 1):
                break
            yield Step(epoch, position, taken, global_batch)
            position, waiting = position + len(taken), waiting[len(taken) :]
        if position == start:
            raise ValueError("an epoch is shorter than a step")


def _steps_of_one_source(mix, widths, drop):
    position, names = 0, [source.name for source in mix.sources]
    for lap, samples in _Walk(mix, widths, drop):
        yield Step(lap, position, samples, widths[names.index(samples[0][0])])
        position += len(samples)


def rank_part(step, rank, world_size, pad=False):
    """A rank's (position, source, row) for its samples of a step, and the same for its fillers."""
    placed = [(position, *sample) for position, sample in enumerate(step.samples, step.position)]
    counts = [len(placed[each::world_size]) for each in range(world_size)]
    own = placed[sum(counts[:rank]) :][: counts[rank]]
    rows = step.full // world_size if pad else 1
    return own, placed[-1:] * (rows - len(own))


class _Walk:
    """Yields the lap and the samples of each slot: one sample, or with `widths` a whole step of one source.

    Where sources share the steps of a bucket, the methods that take a source get a bucket instead.
    """

    def __init__(self, mix, widths=None, drop=False):
        self.mix, self.sizes, self.widths, self.drop = mix, mix.sizes, widths, drop
        self.epoch = "each_once" if mix.evaluation else mix.epoch or sum(self.sizes)
        self.slot = self.position = self.lap = self.lap_position = self.turn = 0
        self.drawn, self.lap_drawn = [0] * len(self.sizes), [0] * len(self.sizes)
        self.weights = self.turns = None
        self._set(None if mix.evaluation else mix.schedule.get(0, mix.weights))

    def __iter__(self):
        mix, before = self.mix, 0
        rows = [source_rows(mix.seed, source, mix.evaluation) for source in mix.sources]
        while True:
            self._end_lap_if_over()
            due = [weights for at, weights in sorted(mix.schedule.items()) if before < at <= self.position]
            for weights in due[-1:] + ([mix.reweights[self.position]] if self.position in mix.reweights else []):
                self._set(weights)
                self._end_lap_if_over()
            source, self.turn = self._next_source()
            width = self._width(source)
            samples = []
            for _ in range(width):
                giver = self._giver(source)
                samples.append((mix.sources[giver].name, next(rows[giver])))
                self.drawn[giver] += 1
            yield self.lap, samples
            self.slot, before, self.position = self.slot + 1, self.position, self.position + width

    def _set(self, weights):
        weights, turns = weights if isinstance(weights, Turns) else (weights or self.sizes, None)
        weights = integer_weights([weight * bool(n) for weight, n in zip(weights, self.sizes, strict=True)], self.sizes)
        if (weights, turns) != (self.weights, self.turns):
            self.weights, self.turns, self.turn = weights, turns, 0

    def _rule(self):
        proportional = self.epoch == sum(self.sizes) and self.weights == self.sizes
        return "each_once" if self.widths and proportional else self.epoch

    def _share_steps(self):
        """Sources that drop out share steps if the weights are their sizes. No test changes weights in such a lap."""
        if self.mix.buckets is None or self.mix.evaluation or self.turns is not None:
            return False
        return self._rule() != "each_once" or all(w in (0, n) for w, n in zip(self.weights, self.sizes, strict=True))

    def _within(self, source):
        if not self._share_steps():
            return [source] if self.weights[source] else []
        return [each for each, bucket in enumerate(self.mix.buckets) if bucket == source and self.weights[each]]

    def _giver(self, source):
        within = self._within(source)
        if len(within) == 1:
            return within[0]
        slot = sum(self.drawn[each] for each in within)
        return within[source_at(self.mix.seed, [self.weights[each] for each in within], slot, f"bucket {source}")]

    def _full(self, source):
        return self.widths[self._within(source)[0]]

    def _owed(self, source):
        """What a source has yet to give in this lap, if it then drops out."""
        within = self._within(source)
        size, given = sum(self.sizes[each] for each in within), sum(self.drawn[i] - self.lap_drawn[i] for i in within)
        if self.drop:
            return size - size % self._full(source) - given
        return size - sum(self.lap_drawn[each] % self.sizes[each] for each in within) - given

    def _candidates(self):
        return range(max(self.mix.buckets) + 1 if self._share_steps() else len(self.sizes))

    def _active(self):
        active = [source for source in self._candidates() if self._within(source)]
        if self._rule() == "each_once":
            active = [source for source in active if self._owed(source) > 0]
        return active[:1] if self.mix.evaluation else active

    def _end_lap_if_over(self):
        rule, within = self._rule(), [each for source in self._active() for each in self._within(source)]
        leaves, owed = self.mix.leaves or range(len(self.sizes)), {}
        for each in within:
            owed[leaves[each]] = owed.get(leaves[each], 0) + self.sizes[each] - self.drawn[each] + self.lap_drawn[each]
        done = [count <= 0 for count in owed.values()]
        if isinstance(rule, int):
            needed = self._full(self._next_source()[0]) if self.drop else 1
            over = self.widths and self.position + needed > self.lap_position + rule
        else:
            over = {"endless": False, "first_exhausted": any(done), "all_exhausted": all(done), "each_once": not done}
            over = over[rule]
        if over:
            self.lap, self.lap_position, self.lap_drawn = self.lap + 1, self.position, list(self.drawn)
            self.turn = 0 if rule == "each_once" else self.turn

    def _next_source(self):
        """The source of this slot, and the turn that comes after it."""
        active = self._active()
        weights = [sum(self.weights[i] for i in self._within(each)) * (each in active) for each in self._candidates()]
        if self.widths and len({self._full(source) for source in active}) > 1:
            weights = integer_weights([w and Fraction(w, self._full(source)) for source, w in enumerate(weights)])
        if self.turns is None:
            return source_at(self.mix.seed, weights, self.slot), 0
        turns = sorted({self.turns[source] for source in active})
        turn = next((each for each in turns if each >= self.turn), turns[0])
        rounds = (self.slot + (turns.index(turn) - self.slot) % len(turns)) // len(turns)
        group = [weight if each == turn else 0 for weight, each in zip(weights, self.turns, strict=True)]
        return source_at(self.mix.seed, group, rounds, f"turn {turn}"), turn + 1

    def _width(self, source):
        rule = self._rule()
        if not self.widths:
            return 1
        if isinstance(rule, int):
            return min(self._full(source), self.lap_position + rule - self.position)
        return min(self._full(source), self._owed(source)) if rule == "each_once" else self._full(source)


def integer_weights(rates, sizes=None):
    shares = [Fraction(rate) / sum(map(Fraction, rates)) for rate in rates]
    if sizes:
        drawn = [size if share else 0 for size, share in zip(sizes, shares, strict=True)]
        if shares == [Fraction(size, sum(drawn)) for size in drawn]:
            return drawn
    return [max(1, round(share * CYCLE)) if share else 0 for share in shares]


def source_at(seed, weights, slot, label=""):
    known, rest = _pattern(seed, tuple(weights), label)
    while len(known) <= slot:
        known += next(rest)
    return known[slot]


@lru_cache(256)
def _pattern(seed, weights, label):
    return [], _periods(seed, weights, label)


def _periods(seed, weights, label):
    """Sends each slot down the tree of sources, then permutes each period."""
    active = [source for source, weight in enumerate(weights) if weight]
    leaves = [weights[source] for source in active]
    leaves += [0] * (2 ** (len(active) - 1).bit_length() - len(active))
    periods, period_key = count(), key(seed, "period", label)
    for cycle in count():
        cycle_key, seen = hash_one(key(seed, "tree", label), cycle), {}
        for start in range(0, sum(weights), PERIOD):
            slots = range(start, min(start + PERIOD, sum(weights)))
            sources = sorted(active[_descend(cycle_key, leaves, seen)] for _ in slots)
            yield _sorted_by_hash(hash_one(period_key, next(periods)), sources, SOURCE_BITS)


def _descend(cycle_key, leaves, seen):
    node, first = 1, 0
    while len(leaves) > 1:
        half = len(leaves) // 2
        left, right = sum(leaves[:half]), sum(leaves[half:])
        slots, to_lighter = seen.get(node, (0, 0))
        stratum, rest = divmod((slots + 1) * min(left, right), left + right)
        threshold = hash_one(hash_one(cycle_key, node), stratum) % (left + right)
        due = stratum + (rest >= min(left, right) and rest > threshold)
        seen[node] = slots + 1, due
        if (due > to_lighter) == (left <= right):
            node, leaves = 2 * node, leaves[:half]
        else:
            node, leaves, first = 2 * node + 1, leaves[half:], first + half
    return first


def source_rows(seed, source, unshuffled=False):
    """The endless rows of one source, pass after pass."""
    if hasattr(source, "extents"):  # see reference_lazy.py
        yield from source.rows(seed)
    source_key, rows = key(seed, "source", source.name), count()
    blocks = [list(islice(rows, size)) for size in source.blocks]
    for number in count():
        if unshuffled or source.window == 0:
            yield from range(source.size)
        elif source.window is None or source.window >= len(blocks):
            assert source.size <= SORT_LIMIT, "the reference has no Feistel network"
            yield from _permuted(hash_one(source_key, number), range(source.size))
        else:
            shared_key = hash_one(key(seed, "source", source.member_of or source.name), number)
            yield from _sliding_pass(hash_one(source_key, number), shared_key, blocks, source.window)


def _sliding_pass(pass_key, shared_key, blocks, window):
    block_key, cohort_key, round_key = hash_one(shared_key, 0), hash_one(pass_key, 1), hash_one(pass_key, 2)
    blocks = _permuted(hash_one(block_key, 0), blocks)
    together = -(-window // MAX_STRIPES)
    stripes = window // together
    cohorts = [blocks[first : first + together] for first in range(0, len(blocks), together)]
    rounds = {}  # by their first ticks
    for number, cohort in enumerate(cohorts):
        rows = _permuted(hash_one(cohort_key, number), [row for block in cohort for row in block])
        for stripe in range(stripes):
            tick = number + stripe
            dealt = rows[stripe * len(rows) // stripes : (stripe + 1) * len(rows) // stripes]
            rounds.setdefault(0 if tick < stripes else min(tick, len(cohorts)), []).extend(dealt)
    return [row for tick in sorted(rounds) for row in _permuted(hash_one(round_key, tick), rounds[tick])]


def _permuted(base, items):
    return [items[place] for place in _sorted_by_hash(base, range(len(items)), len(items).bit_length())]


def _sorted_by_hash(base, values, bits):
    return [value for _, value in sorted((hash_one(base, place) >> bits, value) for place, value in enumerate(values))]
