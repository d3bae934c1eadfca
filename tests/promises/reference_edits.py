"""`seen` and ramps, slowly and obviously, on top of reference.py."""

from dataclasses import replace
from fractions import Fraction
from itertools import chain, count, islice

from tests.promises import reference


def with_seen(mix, seen, number):
    """The first samples of an endless mix in which the rows in `seen`, by name, sit out the first pass."""
    rows = {source.name: _rows(mix.seed, source, seen.get(source.name, ())) for source in mix.sources}
    return [(name, next(rows[name])) for name, _ in reference.first_samples(mix, number)]


def _rows(seed, source, seen):
    """The first pass is that of a source which holds only the other rows, in the same blocks."""
    numbers = count()
    blocks = [[row for row in islice(numbers, size) if row not in seen] for size in source.blocks]
    left = [row for block in blocks for row in block]
    short = reference.source_rows(seed, replace(source, blocks=[len(block) for block in blocks if block]))
    later = islice(reference.source_rows(seed, source), source.size, None)
    return chain((left[place] for place in islice(short, len(left))), later)


def ramp(at, over, before, after):
    """The entries of a plain schedule that does the same."""
    before, after = ([Fraction(each, sum(weights)) for each in weights] for weights in (before, after))
    return {
        at + step * over // 64: [(old * (63 - step) + new * (step + 1)) for old, new in zip(before, after, strict=True)]
        for step in range(64)
    }
