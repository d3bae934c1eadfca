"""Each checker passes a true record, and names its promise when shown a bad one."""

import random
from itertools import islice

import pytest

from tests.promises import checkers, reference
from tests.promises.checkers import BrokenPromise, Loop, Received, Sample

MIX = reference.Mix([reference.Source("a", [40]), reference.Source("b", [30])], 1, weights=[3, 1], epoch="endless")
ORDER = reference.first_samples(MIX, 2048)
SAMPLES = [Sample(position, *sample) for position, sample in enumerate(ORDER)]
SHARES, SIZES = {"a": 3, "b": 1}, {"a": 40, "b": 30}


def true_run(world_size=2, batch_size=4, first=0, last=256):
    loops = [Loop(rank, world_size) for rank in range(world_size)]
    for number, step in islice(enumerate(reference.steps(MIX, world_size * batch_size)), first, last):
        for loop in loops:
            samples = [Sample(*each) for each in reference.rank_part(step, loop.rank, world_size)[0]]
            loop.batches.append(Received(number, step.epoch, samples, [], f"after {number}"))
    return loops


def broken(promise):
    return pytest.raises(BrokenPromise, match=f"^{promise}")


def test_one_order_catches_a_wrong_row_a_lost_batch_swapped_batches_and_a_false_filler():
    checkers.check_one_order(true_run(), ORDER)
    wrong, lost, swapped, filled = (true_run() for _ in range(4))
    wrong[1].batches[5].samples[0] = wrong[1].batches[5].samples[0]._replace(row=-1)
    del lost[0].batches[7]
    swapped[0].batches[:2] = swapped[0].batches[1::-1]
    filled[0].batches[0].fillers.append(Sample(7, "a", -1))
    for loops in (wrong, lost, swapped, filled, []):
        with broken("One order"):
            checkers.check_one_order(loops, ORDER)


def test_exact_resume_catches_a_skipped_a_repeated_and_a_missing_batch():
    unbroken, before = true_run(last=20)[0], true_run(last=8)[0]
    checkers.check_exact_resume([before, true_run(first=8, last=20)[0]], unbroken)
    for first, last in ((9, 21), (7, 19), (8, 19)):
        with broken("Exact resume"):
            checkers.check_exact_resume([before, true_run(first=first, last=last)[0]], unbroken)


def test_elastic_catches_a_gap_and_a_checkpoint_that_differs_between_ranks():
    checkers.check_elastic([true_run(2, 4, last=5), true_run(4, 2, 5, 9)], ORDER)
    own = true_run(2, 4, last=5)
    own[1].batches[2] = own[1].batches[2]._replace(checkpoint="mine")
    for runs in ([true_run(2, 4, last=5), true_run(4, 2, 6, 9)], [own]):
        with broken("Elastic"):
            checkers.check_elastic(runs, ORDER)


def test_once_per_pass_catches_an_early_repeat_a_stranger_and_a_frozen_order():
    checkers.check_once_per_pass(SAMPLES, SIZES)
    frozen = [Sample(position, "a", position % 40) for position in range(80)]
    checkers.check_once_per_pass(frozen, SIZES, shuffled=False)
    for samples in ([*SAMPLES[:9], SAMPLES[0]], [*frozen[:40], Sample(40, "a", 99)], frozen):
        with broken("Once per pass"):
            checkers.check_once_per_pass(samples, SIZES)


def test_once_per_pass_catches_a_row_that_does_not_sit_out():
    def samples(rows):
        return [Sample(position, "a", row) for position, row in enumerate(rows)]

    checkers.check_once_per_pass(samples([*range(39, 9, -1), 3]), SIZES, seen={"a": range(10)})
    with broken("Once per pass"):
        checkers.check_once_per_pass(samples([*range(39, 10, -1), 3]), SIZES, seen={"a": range(10)})


def test_true_shares_catches_independent_draws_a_source_without_weight_and_a_long_run():
    names = [name for name, _ in ORDER]
    checkers.check_true_shares(names, SHARES)
    checkers.check_true_shares(names[100:], SHARES, start=100)
    for sources in (random.Random(0).choices("ab", [3, 1], k=2048), [*names, "c"], ["b"] * 100):
        with broken("True shares"):
            checkers.check_true_shares(sources, SHARES)


def test_equal_steps_catches_a_short_rank_a_silent_rank_an_empty_batch_and_a_wrong_length():
    checkers.check_equal_steps(true_run(last=6), 6)
    short, empty = true_run(last=6), true_run(last=6)
    short[1].batches.pop()
    empty[1].batches[-1].samples.clear()
    for loops in (short, true_run(last=6)[:1], empty, true_run(last=5)):
        with broken("Equal steps"):
            checkers.check_equal_steps(loops, 6)


def test_independent_consumers_catches_twins_a_shared_generator_and_a_tied_rank():
    checkers.check_independent_consumers(true_run(), SHARES)

    def second_rank_draws(names):
        samples = [Sample(-1 - place, name, 0) for place, name in enumerate(names)]
        return [true_run()[0], Loop(1, 2, [Received(0, 0, samples, [], "")])]

    shared_generator = second_rank_draws([sample.source for sample in true_run()[0].samples])
    for loops in (true_run()[:1] * 2, shared_generator, second_rank_draws("a" * 1024)):
        with broken("Independent consumers"):
            checkers.check_independent_consumers(loops, SHARES)


def test_bounded_catches_a_peak_and_a_limit_that_was_never_measured():
    readings = [{"threads": 8}, {"threads": 30}, {"threads": 9}]
    checkers.check_bounded(readings, {"threads": 30})
    for limits in ({"threads": 29}, {"memory": 1}):
        with broken("Bounded"):
            checkers.check_bounded(readings, limits)
