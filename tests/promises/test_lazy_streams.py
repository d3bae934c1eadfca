"""The promises under `scan: lazy`, through real streams and against the slow reference."""

import gzip
import json
import random
from collections import Counter
from itertools import islice

import pytest

from riffle import Stream
from tests.promises import checkers, reference
from tests.promises.checkers import merged, record, take
from tests.promises.corpus import write_source
from tests.promises.reference_lazy import LazySource
from tests.promises.shapes import Job, expected_loops, random_job, without_checkpoints
from tests.promises.test_streams import last_checkpoint, run

pytestmark = pytest.mark.usefixtures("private_server")

BLOCK_BYTES, LINE_BYTES = 4096, 1000


def write_lazy(folder, shard_rows, window, suffix):
    """Returns the recipe's entry and the reference's source. Every shard fills a block or more."""
    folder.mkdir()
    extents, first = [], 0
    for number, rows in enumerate(shard_rows):
        text = "".join(json.dumps({"id": first + row}).ljust(LINE_BYTES - 1) + "\n" for row in range(rows)).encode()
        (folder / f"{number:02}.{suffix}").write_bytes(text if suffix == "jsonl" else gzip.compress(text, 0))
        count = len(text) // BLOCK_BYTES
        bounds = [len(text) * place // count // 4 * 4 for place in range(1, count)]
        # A row belongs to the block in which the line before it ends.
        sizes = Counter(sum(bound < row * LINE_BYTES for bound in bounds) for row in range(rows))
        blocks = [sizes[place] for place in range(count)]
        extents += [[size] for size in blocks] if suffix == "jsonl" else [blocks]
        first += rows
    stored = sum(path.stat().st_size for path in folder.iterdir())
    at_once = min(window, max(2, window * BLOCK_BYTES * len(extents) // stored)) or 1
    shuffle = {"window": f"{window * BLOCK_BYTES}B"} if window else False
    entry = {"name": folder.name, "path": str(folder), "scan": "lazy", "shuffle": shuffle}
    return entry, LazySource(folder.name, extents, window, at_once)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return [
        write_lazy(folder / "plain", [30, 5, 17], 4, "jsonl"),
        write_lazy(folder / "gzip", [25, 9, 14, 5, 21], 3, "jsonl.gz"),
        write_lazy(folder / "whole", [5, 6], 8, "jsonl"),
        write_lazy(folder / "stored", [9, 5], 0, "jsonl.gz"),
        write_source(folder / "counted", [7, 4]),
    ]


def mixed(pairs, weights, seed=0, epoch="endless"):
    entries = [entry | {"weight": weight} for (entry, _), weight in zip(pairs, weights, strict=True)]
    mix = reference.Mix([source for _, source in pairs], seed, weights, epoch)
    return {"sources": entries, "seed": seed, "epoch": epoch}, mix


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_keep_the_promises_across_a_resume(sources, seed):
    rng = random.Random(seed)
    pairs = [sources[seed % 2], *rng.sample(sources[2:], rng.randint(0, 2))]
    recipe, mix = mixed(pairs, [7, *rng.sample([1, 2, 3], len(pairs) - 1)], seed, rng.choice(["endless", 83]))
    mix.schedule[90] = [1, *[0] * (len(pairs) - 1)]
    recipe["schedule"] = [{"at": 90, "weights": {pairs[0][0]["name"]: 1}}]
    job, cut = random_job(rng, mix, single_source=seed % 3 == 2), rng.randint(1, 25)
    job = Job(min(job.world_size, 3), job.batch_size, min(job.workers, 2), job.last, job.single_source)

    before = run(recipe, job, cut)
    after = run(recipe, job, 40 - cut, last_checkpoint(before, job.world_size - 1))
    for expected in expected_loops(mix, job, 40):
        own = (batch for loop in before + after if loop.rank == expected.rank for batch in without_checkpoints(loop))
        assert sorted(own) == expected.batches
    checkers.check_equal_steps(before + after, 40)
    checkers.check_once_per_pass(merged(before + after), {each.name: each.size for each in mix.sources})


def test_any_step_resumes_exactly_and_on_any_number_of_ranks(sources):
    recipe, mix = mixed(sources, [5, 4, 1, 1, 1])
    expected = reference.first_samples(mix, 900)

    (unbroken,) = run(recipe, Job(1, 9), 30)
    pieces = []
    for _ in range(30):
        with Stream(recipe, 9, resume=pieces[-1].batches[-1].checkpoint if pieces else None) as stream:
            pieces.append(record(take(stream, 1)))
    checkers.check_exact_resume(pieces, unbroken)

    wider = run(recipe, Job(3, 5, workers=2), 20, last_checkpoint([unbroken]))
    narrower = run(recipe, Job(2, 4), 30, last_checkpoint(wider, 2))
    checkers.check_elastic([[unbroken], wider, narrower], expected)
    shares = {source.name: weight for source, weight in zip(mix.sources, mix.weights, strict=True)}
    checkers.check_true_shares([sample.source for sample in merged([unbroken, *wider, *narrower])], shares)
    checkers.check_independent_consumers(wider, shares)


def test_reweighting_and_seeking_both_ways_find_the_samples_of_an_unbroken_run(sources):
    recipe, mix = mixed(sources[:2], [1, 1])
    mix.reweights[200] = [1, 3]
    expected = reference.first_samples(mix, 3000)

    with Stream(recipe, 5) as stream:
        checkers.check_one_order([record([stream.batch_at(33)])], expected, 165)
        list(islice(stream, 20))
        checkpoint = stream.checkpoint()
    with Stream(recipe, 5, resume=checkpoint) as stream:
        for step in (19, 2, 39):
            stream.seek(step)
            checkers.check_one_order([record(take(stream, 1))], expected, 5 * step)
        stream.reweight({"plain": 1, "gzip": 3})
        stream.seek(590)
        checkers.check_one_order([record(take(stream, 10))], expected, 2950)
        assert len(stream.batch_at(10**9)["id"]) == 5
