"""Seeded random recipes and jobs against the reference, resumed from every step and sought at every step."""

import os
import random
from dataclasses import replace
from fractions import Fraction
from itertools import product

import pytest

from riffle import CheckpointError, RecipeError
from tests.promises import checkers, reference, shapes
from tests.promises.shapes import EPOCHS, MIXES, expected_loops, random_job, random_recipe, without_checkpoints
from tests.promises.simulation import checkpoint_of, geometry, place, random_sources, run, seeker

ROUNDS = int(os.environ.get("PROMISE_ROUNDS", "1"))  # more for a longer search
STEPS = 30


def workable(seed, rule=None, epoch="any", single_source=None, evaluation=False, lasts=("short", "pad", "drop")):
    """A random shape whose epochs are long enough for its `last`."""
    rng = random.Random(repr((seed, rule, epoch, single_source)))
    while True:
        recipe, mix = random_recipe(rng, random_sources(rng), rule, epoch)
        if evaluation:
            mix.evaluation, mix.schedule = True, {}
        job = random_job(rng, mix, single_source)
        try:
            if job.last in lasts:
                expected_loops(mix, replace(job, world_size=1, batch_size=_global(job)), 2 * STEPS)
                return rng, recipe, mix, job
        except ValueError:
            continue


def _global(job):
    sizes = job.batch_size
    return {n: s * job.world_size for n, s in sizes.items()} if isinstance(sizes, dict) else sizes * job.world_size


def sizes_of(mix):
    return {source.name: source.size for source in mix.sources}


@pytest.mark.parametrize(("rule", "epoch"), list(product(MIXES, EPOCHS)))
def test_every_rank_gets_what_the_reference_gives(rule, epoch):
    for seed, single_source in product(range(ROUNDS), (False, True)):
        rng, recipe, mix, job = workable(seed, rule, epoch, single_source)
        loops = run(place(seeker(recipe), job), job, STEPS, rng.choice([1, 3, 50]))

        expected = expected_loops(mix, job, STEPS)
        for loop, wanted in zip(loops, expected, strict=True):
            assert without_checkpoints(loop) == wanted.batches, (recipe, job)
        order = [sample[1:] for sample in checkers.merged(expected)]
        checkers.check_one_order(loops, order if single_source else reference.first_samples(mix, len(order)))
        checkers.check_elastic([loops], order)
        checkers.check_once_per_pass(checkers.merged(loops), sizes_of(mix), shuffled=False)
        checkers.check_equal_steps(loops, STEPS)
        checkers.check_independent_consumers(loops)


@pytest.mark.parametrize(("epoch", "single_source"), list(product(EPOCHS, (False, True))))
def test_resuming_and_seeking_equal_walking_at_every_step(epoch, single_source):
    for seed in range(ROUNDS):
        rng, recipe, _, job = workable(seed, None, epoch, single_source)
        job, rank = replace(job, workers=1), [rng.randrange(job.world_size)]
        start, other_server = place(seeker(recipe), job), seeker(recipe)
        (unbroken,) = run(start, job, STEPS + 2, ranks=rank)
        checkpoints = [checkpoint_of(start), *(batch.checkpoint for batch in unbroken.batches)]
        end = place(other_server, job, checkpoints[-1])

        for step in range(STEPS):
            resumed = place(other_server, job, checkpoints[step])
            assert (checkpoint_of(resumed), resumed.warnings) == (checkpoints[step], ()), (recipe, job)
            checkers.check_exact_resume(
                run(resumed, job, 2, ranks=rank), replace(unbroken, batches=unbroken.batches[step : step + 2])
            )
            for origin in (start, end):
                assert checkpoint_of(other_server.seek(origin, step)) == checkpoints[step], (recipe, job, step)
            epoch_steps = [batch for batch in unbroken.batches if batch.epoch == resumed.mark.epoch]
            if resumed.mark.epoch < unbroken.batches[-1].epoch:
                assert resumed.run_order.epoch_steps(resumed.mark) == len(epoch_steps)


@pytest.mark.parametrize("epoch", EPOCHS)
def test_any_job_goes_on_from_any_other_and_reweights_as_the_reference_does(epoch):
    for seed in range(4 * ROUNDS):
        rng, recipe, mix, _ = workable(seed, None, epoch, False)
        runs, checkpoint, server = [], None, seeker(recipe)
        for _ in range(6):
            job = random_job(rng, mix, single_source=False)
            weights = [rng.choice([0, 1, 4]) for _ in mix.sources]
            try:
                stream_state = place(server, job, checkpoint)
                if reweights := any(weights) and rng.random() < 0.4:
                    named = {each.name: Fraction(weight) for each, weight in zip(mix.sources, weights, strict=True)}
                    stream_state = server.reweight(geometry(job), stream_state, named)
                runs.append(run(stream_state, job, rng.randint(1, 6), span_steps=1))
            except RecipeError as error:
                assert job.last == "drop" and "shorter than one step" in str(error)
                continue
            if reweights:
                mix.reweights[stream_state.mark.position] = weights
            checkpoint = rng.choice(runs[-1]).batches[-1].checkpoint
        checkers.check_elastic(runs, reference.first_samples(mix, 1000))


@pytest.mark.parametrize("epoch", EPOCHS)
def test_after_any_change_each_source_goes_on_and_a_seek_is_right_or_refused(epoch):
    refused = found = 0
    for seed in range(3 * ROUNDS):
        rng, recipe, mix, job = workable(seed, None, epoch, lasts=("short", "pad"))
        runs, checkpoint, known, server = [], None, {}, seeker(recipe)
        for _ in range(5):
            job = random_job(rng, mix) if rng.random() < 0.5 else job
            try:
                stream_state = place(server, job, checkpoint)
                if rng.random() < 0.3:
                    weights = {each.name: Fraction(rng.randint(1, 3)) for each in rng.choices(mix.sources, k=2)}
                    stream_state = server.reweight(geometry(job), stream_state, weights)
                runs.append(run(stream_state, job, rng.randint(1, 8), span_steps=1))
            except RecipeError as error:
                assert job.last == "drop" and "shorter than one step" in str(error)
                continue
            known[stream_state.mark.step] = checkpoint_of(stream_state)
            known |= {batch.step + 1: batch.checkpoint for batch in runs[-1][0].batches}
            checkpoint = known[max(known)]
            end = place(seeker(recipe), job, checkpoint)
            assert checkpoint_of(end) == checkpoint
            for step in known:
                try:
                    assert checkpoint_of(server.seek(end, step)) == known[step], (recipe, job, step)
                    found += 1
                except CheckpointError:
                    assert step < end.anchor.step or (end.anchor.order_changed and step < max(known))
                    refused += 1

        samples = [sample for loops in runs for sample in checkers.merged(loops)]
        assert [sample.position for sample in samples] == list(range(len(samples)))
        for source in mix.sources:
            rows = [sample.row for sample in samples if sample.source == source.name]
            assert rows == [row for _, row in reference.first_samples(reference.Mix([source], mix.seed), len(rows))]
    assert found and refused


@pytest.mark.parametrize(("epoch", "single_source"), list(product(EPOCHS, (False, True))))
def test_an_entry_added_for_the_future_leaves_the_past_alone(epoch, single_source):
    for seed, rule in product(range(ROUNDS), ("proportional", None)):
        rng, recipe, mix, job = workable(seed, rule, epoch, single_source, lasts=("short", "pad"))
        job = replace(job, workers=1)
        recipe.pop("schedule", None)
        before = run(place(seeker(recipe), job), job, rng.randint(1, 20))
        at = len(checkers.merged(before)) + rng.choice([0, 0, 1, 9])
        later = recipe | {"schedule": [{"at": at, "weights": {mix.sources[-1].name: 1}}]}

        after = run(place(seeker(later), job, before[0].batches[-1].checkpoint), job, 12)

        unbroken = run(place(seeker(later), job), job, len(before[0].batches) + 12)
        for first, second, whole in zip(before, after, unbroken, strict=True):
            assert without_checkpoints(first) + without_checkpoints(second) == without_checkpoints(whole), (later, job)
        assert after[0].batches[-1].samples + after[0].batches[-1].fillers
        assert checkers.merged(after)[-1].source == mix.sources[-1].name


@pytest.mark.parametrize("single_source", [False, True])
def test_an_evaluation_gives_each_sample_once_in_order_across_a_resume(single_source):
    for seed in range(8 * ROUNDS):
        rng, recipe, mix, job = workable(seed, single_source=single_source, evaluation=True)
        server = seeker(recipe, evaluation=True)
        everything = [(source.name, row) for source in mix.sources for row in range(source.size)]
        start = place(server, job)
        loops = run(start, job, 1000)

        assert list(map(without_checkpoints, loops)) == [loop.batches for loop in expected_loops(mix, job, 400)]
        assert [sample[1:] for sample in checkers.merged(loops)] == everything
        checkers.check_equal_steps(loops, start.run_order.epoch_steps(start.mark))
        assert loops[0].batches[-1].checkpoint == checkpoint_of(start)

        other = random_job(rng, mix)
        resumed = place(server, other, rng.choice(loops[0].batches).checkpoint)
        rest = run(resumed, other, 1000)
        assert [sample[1:] for sample in checkers.merged(rest)] == everything[resumed.mark.position :]
        for again in (place(server, other, rest[0].batches[-1].checkpoint), server.seek(resumed, 0)):
            assert checkpoint_of(again) == checkpoint_of(place(server, other))


def test_drop_is_refused_exactly_where_the_reference_finds_an_epoch_too_short():
    refused = 0
    for seed in range(40 * ROUNDS):
        rng = random.Random(seed)
        recipe, mix = random_recipe(rng, random_sources(rng, 2), schedule=False)
        job = shapes.Job(1, rng.randint(5, 30), last="drop", single_source=rng.random() < 0.4)
        try:
            (expected,) = expected_loops(mix, job, 6)
        except ValueError:
            refused += 1
            with pytest.raises(RecipeError, match="shorter than one step"):
                run(place(seeker(recipe), job), job, 6, span_steps=1)
        else:
            assert without_checkpoints(run(place(seeker(recipe), job), job, 6, span_steps=1)[0]) == expected.batches
    assert refused
