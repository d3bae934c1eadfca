import math
import random
from fractions import Fraction
from itertools import combinations, pairwise

import numpy as np
import pytest

from riffle_server.order.bucket_edges import choose_edges, rounded_up, samples_within


def cost(edges, rows, budget):
    total = 0
    for low, high in pairwise([0, *edges, max(rows)]):
        held = sum(count for length, count in rows.items() if low < length <= high)
        total += held * high + math.ceil(held / (budget // high)) * budget
    return total


@pytest.mark.parametrize("seed", range(10))
def test_no_other_edges_cost_less_and_the_default_is_the_fewest_that_come_close(seed):
    rng = random.Random(seed)
    rows = {length: rng.choice([1, 10, 1000]) for length in sorted(rng.sample(range(1, 60), 8))}
    budget = rng.choice([60, 200, 5000])
    given = np.array([*rows], float), np.array([*rows.values()]), float(max(rows)), Fraction(budget)
    best = [min(cost(edges, rows, budget) for edges in combinations([*rows][:-1], cuts)) for cuts in range(8)]

    assert [cost(choose_edges(*given, count), rows, budget) for count in range(1, 9)] == best
    assert len(choose_edges(*given, None)) == [each <= 1.02 * min(best) for each in best].index(True)
    assert len(choose_edges(*given, 100)) == 7


def test_lengths_round_up_by_little_and_small_whole_numbers_stay():
    lengths = np.random.default_rng(0).lognormal(0, 5, 1000)
    assert ((lengths <= rounded_up(lengths)) & (rounded_up(lengths) < lengths * 33 / 32)).all()
    assert rounded_up(np.arange(65.0)).tolist() == list(range(65))


def test_an_edge_counts_as_it_is_written():
    assert [samples_within(Fraction(1), edge) for edge in (0.1, 0.3, 1.0)] == [10, 3, 1]
