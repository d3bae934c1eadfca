"""The promises hold under `seen` and under ramps."""

import random
from collections import Counter

import pytest

from tests.cases.streams import write_jsonl
from tests.promises import checkers, reference, reference_edits
from tests.promises.corpus import write_source
from tests.promises.shapes import Job
from tests.promises.test_streams import last_checkpoint, run

pytestmark = pytest.mark.usefixtures("private_server")

SHARDS = {"a": ([9, 4, 12, 7, 11, 3], 2), "b": ([25], None)}


def sources(folder):
    written = [write_source(folder / name, *SHARDS[name]) for name in SHARDS]
    entries = [entry | {"weight": weight} for (entry, _), weight in zip(written, (3, 1), strict=True)]
    return entries, [source for _, source in written]


def check_across_a_resume(recipe, order, steps):
    before = run(recipe, Job(2, 8, workers=2), steps)
    after, same = (run(recipe, job, 10, last_checkpoint(before)) for job in (Job(3, 8), Job(2, 8)))
    unbroken = run(recipe, Job(2, 8), steps + 10)[0].batches[steps:]
    checkers.check_one_order(before, order)
    checkers.check_exact_resume(same[:1], checkers.Loop(0, 2, unbroken))
    checkers.check_elastic([before, after], order)
    checkers.check_equal_steps(before, steps)
    checkers.check_independent_consumers(before)
    return checkers.merged(before + after)


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_sit_out_a_pass_keep_the_promises(tmp_path, seed):
    rng, (entries, described) = random.Random(seed), sources(tmp_path)
    seen = {"a": {*range(9, 13), *rng.sample(range(46), 12)}, "b": set(rng.sample(range(25), [0, 7, 25][seed]))}
    named = []
    for name, (shards, _) in SHARDS.items():
        places = [(f"part-{shard:04}.jsonl", row) for shard, rows in enumerate(shards) for row in range(rows)]
        named += [{"source": name, "shard": places[row][0], "row": places[row][1]} for row in seen[name]]
    file = write_jsonl(tmp_path / "seen.jsonl", named)
    recipe = {"sources": entries, "seed": seed, "epoch": "endless", "seen": str(file)}
    order = reference_edits.with_seen(reference.Mix(described, seed, [3, 1], "endless"), seen, 300)

    samples = check_across_a_resume(recipe, order, 1 + seed)
    checkers.check_once_per_pass(samples, {"a": 46, "b": 25}, seen=seen)
    checkers.check_true_shares([sample.source for sample in samples], {"a": 3, "b": 1})


@pytest.mark.parametrize(("at", "over"), [(0, 200), (30, 333), (90, 20)])
def test_a_ramp_keeps_the_promises(tmp_path, at, over):
    entries, described = sources(tmp_path)
    recipe = {"sources": entries, "epoch": "endless", "schedule": [{"at": at, "over": over, "weights": {"b": 1}}]}
    mix = reference.Mix(described, 0, [3, 1], "endless", reference_edits.ramp(at, over, [3, 1], [0, 1]))

    samples = check_across_a_resume(recipe, reference.first_samples(mix, 400), 6)
    checkers.check_once_per_pass(samples, {"a": 46, "b": 25})
    assert {sample.source for sample in samples[at + over :]} <= {"b"}


def test_the_shares_in_a_ramp_move_in_a_line(tmp_path):
    entries, _ = sources(tmp_path)
    recipe = {"sources": entries, "epoch": "endless", "schedule": [{"at": 0, "over": 65_536, "mix": "equal"}]}
    for quarter, batch in enumerate(run(recipe, Job(1, 16_384), 5)[0].batches):
        due = 0.75 - 0.25 * min(1, (quarter * 16 + 8.5) / 64)
        assert Counter(sample.source for sample in batch.samples)["a"] == pytest.approx(due * 16_384, abs=40)
