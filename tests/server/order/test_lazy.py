import random
from itertools import accumulate, islice

import pytest

from riffle_server.order.lazy import Entry, LazyOrder, NoSamples, OtherBlocks, Round
from riffle_server.order.window import ROW_BITS, ROW_MASK
from tests.promises.reference_lazy import LazySource

START = Round(Entry(0), 0, 0)


class Counts:
    """It notes which blocks it was asked about. With `fails`, it refuses each question the first time."""

    def __init__(self, extents, fails=False):
        self.sizes = [size for blocks in extents for size in blocks]
        self.edges = [0, *accumulate(map(len, extents))]
        self.counted, self.fails, self.refused = set(), fails, set()

    def blocks_in(self, extents):
        self._refuse("extents", *extents)
        return [range(*self.edges[extent : extent + 2]) for extent in extents]

    def samples_in(self, blocks):
        self._refuse("blocks", *blocks)
        self.counted.update(blocks)
        return [(self.sizes[block], 0) for block in blocks]

    def _refuse(self, *question):
        if self.fails and question not in self.refused:
            self.refused.add(question)
            raise BlockingIOError


def random_source(rng):
    extents = [
        [rng.choice([0, 1, 3, 9, 20]) for _ in range(rng.choice([0, 1, 1, 4]))] for _ in range(rng.randint(0, 30))
    ]
    extents.insert(rng.randint(0, len(extents)), [2])
    window = rng.choice([0, 1, 2, 5, 16, 17, 35, 500])
    return LazySource("web", extents, window, rng.randint(1, 4) if window else 1)


def order_of(source, seed=0, **options):
    counts = Counts(source.extents, **options)
    return LazyOrder(seed, source.name, len(source.extents), source.at_once, source.window, counts), counts


def drawn(order, counts, current, draws):
    """The row of each draw, and its round."""
    for draw in draws:
        while True:
            try:
                current = order.holding(draw, current)
                address = int(order.addresses(current)[draw - current.start])
                break
            except BlockingIOError:
                continue
        yield sum(counts.sizes[: address >> ROW_BITS]) + (address & ROW_MASK), current


@pytest.mark.parametrize("seed", range(60))
def test_it_is_the_reference_whether_or_not_counts_are_at_hand_and_any_round_is_enough_to_go_on(seed):
    rng = random.Random(seed)
    source = random_source(rng)
    expected = list(islice(source.rows(seed), 3 * source.size))
    assert sorted(expected) == sorted(3 * list(range(source.size)))

    rows, rounds = zip(*drawn(*order_of(source, seed, fails=seed % 2), START, range(len(expected))), strict=True)
    assert list(rows) == expected

    at = rng.randrange(len(expected))
    order, counts = order_of(source, seed)
    assert next(drawn(order, counts, rounds[at], [at]))[0] == expected[at]
    assert len(counts.counted) <= max(source.window, 1)
    assert [row for row, _ in drawn(order, counts, rounds[at], range(at, len(expected)))] == expected[at:]


def test_a_far_draw_jumps_over_whole_passes():
    source = LazySource("web", [[3, 4], [5], [2, 2]], 2, 2)

    far = order_of(source)[0].holding(10**15 * source.size + 1, START)
    assert (far.oldest, far.start) == (Entry(10**15), 10**15 * source.size)
    [(row, _)] = drawn(*order_of(source), START, [40 * source.size + 9])
    assert row == next(islice(source.rows(0), 40 * source.size + 9, None))


def test_a_source_without_samples_is_an_error_and_not_an_endless_search():
    with pytest.raises(NoSamples):
        order_of(LazySource("web", [[0], [], [0, 0]], 2))[0].holding(0, START)


def test_a_round_knows_when_its_blocks_are_others():
    current = order_of(LazySource("web", [[3], [5]], 2))[0].holding(0, START)

    with pytest.raises(OtherBlocks):
        order_of(LazySource("web", [[5], [3]], 2))[0].addresses(current)
