"""One checker for each promise. Each is a plain function over records of what loops received.

    loops = [record(stream, rank, 2) for rank, stream in enumerate(streams)]
    check_one_order(loops, reference.first_samples(mix, 1000))

A failure raises BrokenPromise, whose message starts with the promise's name. So does a record with nothing to judge.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import combinations, islice, pairwise
from typing import Any, NamedTuple

from riffle_server.order.constants import PERIOD

PROMISES = (
    "One order",
    "Exact resume",
    "Elastic",
    "Once per pass",
    "True shares",
    "Equal steps",
    "Independent consumers",
    "Bounded",
)


class BrokenPromise(AssertionError):
    pass


class Sample(NamedTuple):
    position: int
    source: str
    row: Any  # whatever tells it from the other samples of its source


class Received(NamedTuple):
    """One batch."""

    step: int
    epoch: int
    samples: list
    fillers: list
    checkpoint: str


@dataclass
class Loop:
    """The batches that one consumer received, in order."""

    rank: int = 0
    world_size: int = 1
    batches: list = field(default_factory=list)
    worker: int = 0

    @property
    def samples(self):
        return [sample for batch in self.batches for sample in batch.samples]


def row_ids(batch):
    return batch["id"].tolist()


def received(batch, identify=row_ids):
    """`identify` gives a value for each row of a batch."""
    rows = [Sample(*each) for each in zip(batch.position.tolist(), batch.source, identify(batch), strict=True)]
    valid = batch.valid.tolist()
    samples = [row for row, is_valid in zip(rows, valid, strict=True) if is_valid]
    fillers = [row for row, is_valid in zip(rows, valid, strict=True) if not is_valid]
    return Received(batch.step, batch.epoch, samples, fillers, batch.checkpoint)


def record(batches, rank=0, world_size=1, worker=0, identify=row_ids):
    return Loop(rank, world_size, [received(batch, identify) for batch in batches], worker)


def take(stream, steps):
    """The next `steps` batches, over as many loops as that needs."""
    while steps:
        for batch in islice(stream, steps):
            steps -= 1
            yield batch


def merged(loops):
    """The samples of a run as one rank would have got them: by step, then by rank."""
    batches = sorted(
        ((batch.step, loop.rank, batch.samples) for loop in loops for batch in loop.batches), key=lambda each: each[:2]
    )
    return [sample for *_, samples in batches for sample in samples]


def check_one_order(loops, expected, start=0):
    """All consumers together got the positions from `start` on, and `expected[position]`, a (source, row), at each."""
    _check_order(1, merged(loops), expected, start)
    for loop in loops:
        steps = [batch.step for batch in loop.batches]
        _require(1, all(a < b for a, b in pairwise(steps)), f"rank {loop.rank} got its steps out of order")
        for filler in (filler for batch in loop.batches for filler in batch.fillers):
            _require(1, filler[1:] == tuple(expected[filler.position]), f"the filler {filler} is no copy")


def check_exact_resume(pieces, unbroken):
    """Loops of one consumer, each resumed from the last checkpoint of the one before, equal one that never stopped."""
    batches = [batch for piece in pieces for batch in piece.batches]
    _require(2, batches, "no batch was received")
    for got, wanted in zip(batches, unbroken.batches, strict=False):
        for name, a, b in zip(Received._fields, got, wanted, strict=True):
            _require(2, a == b, f"at step {wanted.step}, `{name}` is {a}, but {b} in the unbroken run")
    _require(2, len(batches) == len(unbroken.batches), f"{len(batches)} batches, not {len(unbroken.batches)}")


def check_elastic(runs, expected, start=0):
    """Each run, a list of loops of any shape, resumed from one rank's last checkpoint of the run before."""
    checkpoints = {}
    for loop in (loop for run in runs for loop in run):
        for batch in loop.batches:
            same = checkpoints.setdefault(batch.step, batch.checkpoint) == batch.checkpoint
            _require(3, same, f"rank {loop.rank} has a checkpoint of its own at step {batch.step}")
    _check_order(3, [sample for run in runs for sample in merged(run)], expected, start)
    _require(3, max(checkpoints) - min(checkpoints) + 1 == len(checkpoints), "the steps do not count on")


def check_once_per_pass(samples, sizes, shuffled=True, seen=None):
    """`samples` start at position 0. `sizes` are by name. Sources so small that orders recur by chance may repeat.

    `seen` has, by name, the rows that sit out the first pass. That pass is judged as if they had come before it.
    """
    _require(4, samples, "no sample was received")
    by_source = defaultdict(list, {name: sorted(rows) for name, rows in (seen or {}).items()})
    for sample in samples:
        by_source[sample.source].append(sample.row)
    for name, rows in by_source.items():
        passes = [tuple(rows[first : first + sizes[name]]) for first in range(0, len(rows), sizes[name])]
        for number, each in enumerate(passes):
            _require(4, len(set(each)) == len(each), f"pass {number} of {name} holds a sample twice")
            _require(4, set(each) <= set(passes[0]), f"pass {number} of {name} holds a sample that pass 0 lacked")
        whole = [each for each in passes if len(each) == sizes[name]]
        if shuffled and sizes[name] >= 16:
            _require(4, len(set(whole)) == len(whole), f"two passes of {name} have the same order")


def check_true_shares(sources, shares, start=0, cycle=None):
    """`sources` are the names drawn in one phase from position `start` on, and `shares` their weights by name.

    Periods start anew with each cycle, which matters only if the weights follow the sizes: then it is their sum.
    """
    _require(5, len(sources), "no sample was received")
    total = sum(shares.values())
    shares = {name: float(share / total) for name, share in shares.items() if share}
    at_edge = math.log2(len(shares)) + 1
    between = at_edge + PERIOD / 4
    if start:  # the error at the phase's start counts too
        at_edge, between = at_edge + between, 2 * between
    counts = Counter()
    for taken, name in enumerate(sources, 1):
        if name not in shares:
            _require(5, False, f"{name} has no weight, but came at position {start + taken - 1}")
        # A count is lowest just before its source comes, and highest just after.
        due, counts[name] = taken * shares[name], counts[name] + 1
        if counts[name] - due > between or due - shares[name] - (counts[name] - 1) > between:
            _require(5, False, f"{name} gave {counts[name]} of {taken} samples, not about {due:.1f}")
        is_edge = (start + taken) % (cycle or math.inf) % PERIOD == 0
        if is_edge or taken == len(sources):
            for each, share in shares.items():
                error = abs(counts[each] - taken * share)
                within = error < at_edge if is_edge else error <= between
                _require(5, within, f"{each} is off by {error:.1f} after {taken} samples")


def check_equal_steps(loops, length=None):
    """Every rank got the same steps, once each and none empty, and `length` of them if that is given."""
    _require(6, loops, "no loop was recorded")
    steps = {rank: [] for rank in range(loops[0].world_size)}
    for loop in loops:
        steps[loop.rank] += [(batch.step, batch.epoch) for batch in loop.batches]
        _require(6, all(b.samples or b.fillers for b in loop.batches), f"rank {loop.rank} got an empty batch")
    for rank, own in steps.items():
        same = sorted(own) == sorted(set(steps[0]))
        _require(6, same, f"rank {rank} got {len(own)} batches, which are not the {len(steps[0])} steps of rank 0")
    _require(6, steps[0], "no batch was received")
    _require(6, length in (None, len(steps[0])), f"each rank got {len(steps[0])} batches, not {length}")


def check_independent_consumers(loops, shares=None):
    """No position came twice. With `shares`, by name: all meet every source, and agree on it only by chance."""
    positions = Counter(sample.position for loop in loops for sample in loop.samples)
    _require(7, positions, "no sample was received")
    position, times = positions.most_common(1)[0]
    _require(7, times == 1, f"position {position} came {times} times")
    if shares is None:
        return
    shares = {name: float(share / sum(shares.values())) for name, share in shares.items()}
    drawn = {f"rank {loop.rank}, worker {loop.worker}": [sample.source for sample in loop.samples] for loop in loops}
    for consumer, sources in drawn.items():
        for name, share in shares.items():
            _require(7, _by_chance(sources.count(name), len(sources), share), f"{consumer} is tied to or from {name}")
    chance = sum(share**2 for share in shares.values())
    for one, other in combinations(drawn, 2):
        agreed = [a == b for a, b in zip(drawn[one], drawn[other], strict=False)]
        fair = _by_chance(sum(agreed), len(agreed), chance)
        _require(7, fair, f"{one} and {other} agree on {sum(agreed)} of {len(agreed)} sources")


def check_bounded(readings, limits):
    """`readings` is a list of dicts, such as {"memory": bytes, "threads": count}; `limits` has the most for each."""
    for name, limit in limits.items():
        values = [reading[name] for reading in readings if name in reading]
        _require(8, values, f"{name} was never measured")
        _require(8, max(values) <= limit, f"{name} reached {max(values):,}, past its limit of {limit:,}")


def _check_order(promise, samples, expected, start):
    _require(promise, samples, "no sample was received")
    _require(promise, start + len(samples) <= len(expected), f"{len(samples)} samples came, more than were expected")
    for position, sample in enumerate(samples, start):
        if sample != (position, *expected[position]):
            _require(promise, False, f"got {sample}, but {expected[position]} at position {position} was due")


def _by_chance(hits, trials, chance):
    """Within five standard deviations, with some slack for small counts."""
    return abs(hits - trials * chance) <= 5 * math.sqrt(trials * chance * (1 - chance)) + 2


def _require(promise, holds, problem):
    if not holds:
        raise BrokenPromise(f"{PROMISES[promise - 1]} (promise {promise}): {problem}")
