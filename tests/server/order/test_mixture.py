import math
import random
from fractions import Fraction

import numpy as np
import pytest

from riffle_server.order.constants import CYCLE, PERIOD
from riffle_server.order.mixture import Mixture, RoundRobin
from riffle_server.order.timeline import Rules, Timeline, Weighting
from tests.promises import reference


@pytest.mark.parametrize("seed", range(12))
def test_any_stretch_equals_the_walk_from_the_start(seed):
    rng = random.Random(seed)
    largest = rng.choice([3, 200, CYCLE // 8])
    weights = [rng.choice([0, 1, rng.randint(1, largest)]) for _ in range(rng.randint(0, 8))] + [largest]
    walked = [reference.source_at(seed, weights, slot) for slot in range(2200)]
    mixture = Mixture(seed, weights)

    for first, last in [
        (0, 0),
        (0, 2200),
        (256, 512),
        (2048, 2049),
        *(sorted(rng.sample(range(2200), 2)) for _ in range(9)),
    ]:
        before, sources = mixture.stretch(first, last)
        assert sources.tolist() == walked[first:last]
        assert (
            before.tolist() == mixture.counts(first).tolist() == [walked[:first].count(n) for n in range(len(weights))]
        )


@pytest.mark.parametrize("sources", [2, 3, 100, 1000])
def test_the_error_is_as_small_far_into_a_run(sources):
    rng = random.Random(sources)
    weights = [rng.randint(1, 2 * CYCLE // sources) >> rng.choice([0, 0, 10, 25]) or 1 for _ in range(sources)]
    mixture, cycle = Mixture(1, weights), sum(weights)

    for edge in (PERIOD * 10**4, PERIOD * (cycle // PERIOD), 1000 * cycle + PERIOD * 10**9):
        before, drawn = mixture.stretch(edge, edge + 3 * PERIOD)
        errors = [abs(count - Fraction(edge * w, cycle)) for count, w in zip(before.tolist(), weights, strict=True)]
        assert max(errors) < math.log2(sources) + 1
        assert (before + np.bincount(drawn, minlength=sources) == mixture.counts(edge + 3 * PERIOD)).all()


def test_a_rare_source_reaches_every_rank_even_if_its_stride_is_the_global_batch():
    ranks, batch_size = 16, 256
    rare = CYCLE // (ranks * batch_size)
    positions = np.flatnonzero(Mixture(0, [CYCLE - rare, rare]).stretch(0, 320 * ranks * batch_size)[1])

    assert len(positions) == 320
    assert np.bincount(positions // batch_size % ranks, minlength=ranks).min() >= 7  # of 20 each


def test_phases_too_short_to_owe_a_source_one_sample_still_give_it_its_share():
    # Rounding in each phase would give the rare source nothing, or one in seven.
    weightings = [Weighting((CYCLE - CYCLE // part, CYCLE // part)) for part in (20, 50)]
    schedule = tuple((7 * number, weightings[number % 2]) for number in range(1, 401))
    counts = []
    for seed in range(5):
        timeline = Timeline(Rules(seed, (9, 9), "endless", schedule))
        counts.append(timeline.phase_at(timeline.origin(weightings[0]), 2800).drawn[1])

    due = 5 * 1400 * (1 / 20 + 1 / 50)
    assert abs(sum(counts) - due) < 3 * math.sqrt(due)


def test_round_robin_takes_turns_from_the_one_that_is_next_and_mixes_a_group_by_weight():
    pattern = RoundRobin(0, [1, 0, 3, 1, 5], turns=[0, 1, 2, 2, 3], start=10, first_turn=1)
    sources = pattern.stretch(10, 1210)[1]

    assert (set(sources[0::3]), set(sources[1::3]), set(sources[2::3])) == ({2, 3}, {4}, {0})
    assert abs((sources == 2).sum() - 300) <= 2
    assert (pattern.counts(1210) - pattern.counts(10)).tolist() == np.bincount(sources).tolist()
