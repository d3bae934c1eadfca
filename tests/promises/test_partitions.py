"""The promises under `partition` and `buckets`, through real streams and against the slow reference."""

import json
import random
from dataclasses import replace
from fractions import Fraction
from itertools import islice

import pytest

from riffle import Stream
from tests.promises import checkers, reference
from tests.promises.checkers import Loop, Received, Sample, merged, record, take
from tests.promises.corpus import BLOCK_FILE_BYTES
from tests.promises.shapes import EPOCHS, Job, planned_shares, without_checkpoints
from tests.promises.test_streams import last_checkpoint, run

pytestmark = pytest.mark.usefixtures("private_server")

EDGES, BUDGET, LONGEST = [2, 5], 12, 9
RANGES = ["..2", "2..5", "5.."]
RULES = ("proportional", "equal", {"temperature": 2}, "weights")


class Table:
    """Rows with `id`, `kind` and `length`, in shards that each make a block. Some blocks lack some kinds."""

    def __init__(self, folder, shards, window):
        rng, ids = random.Random(folder.name), iter(range(10**6))
        self.name, self.window, self.blocks = folder.name, window, []
        folder.mkdir()
        for number in range(shards):
            kinds = rng.choice(["xxxxyyz", "xxy", "x", "yz"])
            rows = [{"kind": rng.choice(kinds), "length": rng.randint(1, LONGEST)} for _ in range(rng.randint(4, 20))]
            self.blocks.append([row | {"id": next(ids)} for row in rows])
            lines = [self.blocks[-1][0] | {"pad": "x" * BLOCK_FILE_BYTES}, *self.blocks[-1][1:]]
            (folder / f"{number:02}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        shuffle = window != 0 and {"window": "all" if window is None else f"{int((window + 0.5) * BLOCK_FILE_BYTES)}B"}
        self.entry = {"name": self.name, "path": str(folder), "columns": ["id", "length"], "shuffle": shuffle}

    def part(self, kind=None, bucket=None):
        """The reference's Source for these rows, and their IDs."""

        def holds(row):
            return kind in (None, row["kind"]) and bucket in (None, sum(row["length"] > edge for edge in EDGES))

        name = "/".join(filter(None, [self.name, kind, None if bucket is None else RANGES[bucket]]))
        blocks = [[row["id"] for row in block if holds(row)] for block in self.blocks]
        source = reference.Source(name, list(map(len, blocks)), self.window, self.name)
        return source, [row for block in blocks for row in block]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return [Table(folder / name, *shape) for name, shape in {"a": (9, 3), "b": (4, None), "c": (4, 0)}.items()]


class Case:
    """A recipe of two sources, the first of which has a partition, and what the reference makes of it."""

    def __init__(self, rng, first, second, rule, epoch, with_buckets):
        leaves = [(first, kind) for kind in "xyz"] + [(second, None)]
        sizes = [table.part(kind)[0].size for table, kind in leaves]
        entries = [first.entry | {"partition": {"by": "kind"}, "mix": rule}, dict(second.entry)]
        if rule == "weights":
            entries[0] = first.entry | {"partition": {"by": "kind", "weights": {"x": 1, "y": 0, "z": 3}}}
        inner = [Fraction(1, 4), 0, Fraction(3, 4)] if rule == "weights" else planned_shares(rule, sizes[:3])
        shares = [share * sum(sizes[:3]) for share in inner] + sizes[3:]
        self.recipe = {"seed": rng.randrange(1000), "sources": entries}
        self.recipe |= {"buckets": {"by": "length", "budget": BUDGET, "edges": EDGES}} if with_buckets else {}
        self.sizes = {table.part(kind)[0].name: size for (table, kind), size in zip(leaves, sizes, strict=True)}
        self.shares = dict(zip(self.sizes, shares, strict=True))

        buckets = range(len(RANGES)) if with_buckets else [None]
        parts = [
            (leaf, bucket, *table.part(kind, bucket)) for leaf, (table, kind) in enumerate(leaves) for bucket in buckets
        ]
        self._parts = [part for part in parts if part[2].size]
        self.buckets = [bucket for _, bucket, *_ in self._parts] if with_buckets else None
        self.mix = reference.Mix([part[2] for part in self._parts], self.recipe["seed"], self._spread(shares))
        self.mix.leaves = [leaf for leaf, *_ in self._parts]
        if epoch:
            self.recipe["epoch"] = self.mix.epoch = rng.randint(30, 90) if epoch == "number" else epoch
        if epoch not in (None, "each_once"):
            names, at = list(self.sizes), rng.randint(20, 60)
            self.recipe["schedule"] = [{"at": at, "weights": {names[1]: 2, names[3]: 1}}]
            self.mix.schedule[at] = self._spread([0, 2, 0, 1])

    def _spread(self, shares):
        sizes = list(self.sizes.values())
        return [Fraction(shares[leaf]) * source.size / sizes[leaf] for leaf, _, source, _ in self._parts]

    def expected(self, job, steps):
        names = list(self.sizes)
        rows = {source.name: (names[leaf], ids) for leaf, _, source, ids in self._parts}
        mix, widths = replace(self.mix, buckets=None if job.single_source else self.buckets), job.global_batch(self.mix)
        if self.buckets:
            widths = [job.world_size * min(job.batch_size, BUDGET // [*EDGES, LONGEST][each]) for each in self.buckets]
        loops = [Loop(rank, job.world_size) for rank in range(job.world_size)]
        for number, step in enumerate(islice(reference.steps(mix, widths, job.last == "drop"), steps)):
            for loop in loops:
                parts = reference.rank_part(step, loop.rank, job.world_size, job.last == "pad")
                named = ([Sample(at, rows[name][0], rows[name][1][row]) for at, name, row in part] for part in parts)
                loop.batches.append(Received(number, step.epoch, *named, ""))
        return loops

    def by_part(self, samples):
        """The samples under the names of the reference's sources, and the sizes of those."""
        names = list(self.sizes)
        parts = {(names[leaf], row): source.name for leaf, _, source, ids in self._parts for row in ids}
        renamed = [sample._replace(source=parts[sample[1:]]) for sample in samples]
        return renamed, {source.name: source.size for source in self.mix.sources}


@pytest.mark.parametrize("with_buckets", [False, True], ids=["partition", "buckets"])
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_keep_the_promises_across_resumes(tables, seed, with_buckets):
    rng = random.Random(seed)
    rule, epoch = ("proportional" if seed < 6 else RULES[1 + seed % 3]), EPOCHS[seed % 6]
    case = Case(rng, *rng.sample(tables, 2), rule, epoch, with_buckets)
    single_source = seed % 5 == 3
    last = rng.choice(["short", "pad"] if single_source or epoch == "each_once" else ["short", "pad", "drop"])
    job, cut, steps = Job(rng.randint(1, 3), rng.randint(3, 7), rng.randint(1, 2), last, single_source), 17, 90
    expected = case.expected(job, steps)

    before = run(case.recipe, job, cut)
    after = run(case.recipe, replace(job, workers=1), steps - cut, last_checkpoint(before, job.world_size - 1))

    order = [sample[1:] for sample in merged(expected)]
    checkers.check_one_order(before + after, order)
    checkers.check_elastic([before, after], order)
    checkers.check_equal_steps(before + after, steps)
    checkers.check_independent_consumers(before + after)
    assert [without_checkpoints(loop) for loop in after] == [loop.batches[cut:] for loop in expected]

    # On other ranks, a partition keeps its order. Buckets come in another, and each goes on where it was.
    elsewhere = run(case.recipe, Job(job.world_size % 3 + 1, 4, 1, "pad", single_source), 40, last_checkpoint(after))
    samples = merged(before + after + elsewhere)
    assert [sample.position for sample in samples] == list(range(len(samples)))
    checkers.check_once_per_pass(*case.by_part(samples), shuffled=False)
    if not (with_buckets or single_source):
        whole = case.expected(Job(1, 1), len(samples))
        checkers.check_elastic([before, after, elsewhere], [sample[1:] for sample in merged(whole)])


def test_members_keep_their_shares_reshuffle_and_reach_every_rank(tables):
    case = Case(random.Random(0), *tables[:2], {"temperature": 2}, None, False)
    loops = run(case.recipe, Job(2, 25), 40)

    checkers.check_true_shares([sample.source for sample in merged(loops)], case.shares)
    checkers.check_once_per_pass(merged(loops), case.sizes)
    checkers.check_independent_consumers(loops, case.shares)


@pytest.mark.parametrize("with_buckets", [False, True], ids=["partition", "buckets"])
def test_resuming_and_seeking_equal_an_unbroken_run(tables, with_buckets):
    case = Case(random.Random(1), *tables[:2], "proportional", None, with_buckets)
    pieces, checkpoint = [], None
    for steps in (7, 0, 45, 248):
        with Stream(case.recipe, 5, resume=checkpoint) as stream:
            pieces.append(record(take(stream, steps)))
            checkpoint = stream.checkpoint()
    (unbroken,) = run(case.recipe, Job(1, 5), 300)
    checkers.check_exact_resume(pieces, unbroken)
    with Stream(case.recipe, 5) as stream:
        assert record([stream.batch_at(299)]).batches == unbroken.batches[-1:]


@pytest.mark.parametrize("last", ["short", "drop"])
def test_a_far_seek_among_mixed_buckets_equals_the_walk(tables, last):
    case = Case(random.Random(2), *tables[:2], "proportional", None, True)
    (expected,) = case.expected(Job(1, 5, last=last), 400)
    with Stream(case.recipe, 5, last=last) as stream:
        assert without_checkpoints(record([stream.batch_at(399)])) == expected.batches[-1:]


def test_every_epoch_of_mixed_buckets_gives_each_row_once_though_the_ranks_change(tables):
    case = Case(random.Random(3), *tables[:2], "proportional", None, True)
    before = run(case.recipe, Job(2, 6), 9)
    after = run(case.recipe, Job(3, 4), resume=last_checkpoint(before))
    following = run(case.recipe, Job(1, 6), resume=last_checkpoint(after))

    for samples in (merged(before + after), merged(following)):
        assert len({sample[1:] for sample in samples}) == len(samples) == sum(case.sizes.values())
    for loops in (after, following):
        assert any(len({sample.source for sample in batch.samples}) > 1 for batch in loops[0].batches)


def test_bucketed_sources_keep_their_shares(tables):
    case = Case(random.Random(4), *tables[:2], "equal", None, True)
    (loop,) = run(case.recipe | {"epoch": "endless"}, Job(1, 6), 3 * 256)
    sources, total = [sample.source for sample in loop.samples], sum(case.shares.values())
    for name, share in case.shares.items():
        assert sources.count(name) / len(sources) == pytest.approx(share / total, abs=0.01)
