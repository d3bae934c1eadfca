"""Spans that are sliced from a job's are the same as those that each consumer would gather for itself."""

import asyncio
import json
import random
from contextlib import ExitStack
from itertools import chain, islice, product, repeat

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from riffle import DataError
from riffle_server.blocks.store import BlockStore
from riffle_server.delivery import sharing
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.replicas import ReplicaAssignment
from riffle_server.delivery.sharing import Reading, SharingProducer
from riffle_server.delivery.spans import ConsumerId
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.run_order import Geometry
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.service.state import Resources
from tests.server.blocks.test_store import bytes_of
from tests.support.servers import write_recipe

SAMPLE_BYTES = 256


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    for source, first, shards in ("a", 0, 80), ("b", 1000, 3):
        (folder / source).mkdir()
        for shard in range(shards):
            ids = range(first + 5 * shard, first + 5 * shard + 5)
            rows = [
                {"id": n, "text": None if n % 7 == 0 else "x" * (n % 9), "input_ids": [n] * (n % 4 + 1)} for n in ids
            ]
            pq.write_table(pa.Table.from_pylist(rows), folder / source / f"{shard}.parquet")
    (folder / "ban.jsonl").write_text(json.dumps({"source": "b", "shard": "1.parquet", "row": 1, "rows": 3}))
    return folder


@pytest.fixture(autouse=True)
def _short_spans(monkeypatch):
    """So that consumers' spans often cross those of the job."""
    monkeypatch.setattr(sharing, "_LEAST_BYTES", 40 * SAMPLE_BYTES)


def as_sent(span, tables):
    described = [
        (
            pa.ipc.open_stream(bytes_of(table.payload)).read_next_batch().to_pylist(),
            table.sources.tolist(),
            None if table.places is None else table.places.tolist(),
        )
        for table in tables
    ]
    return span.before, span.after, span.ends_epoch, [each.tolist() for each in span.steps], described


class Job:
    def __init__(self, data, geometry, workers=1, pad=False, assignment=None, span_steps=2, **keys):
        catalog = Resources(str(data / "state"), data / "cache").catalog()
        recipe = parse_recipe({"sources": [{"name": name, "path": name} for name in "ab"], **keys}, str(data), "mix")
        self.seeker = Seeker(ScannedRecipe(recipe, "train", catalog.find(recipe, "train")))
        self.start, self.store, self.jobs = self.seeker.start(geometry), BlockStore(1 << 30, catalog.cache), {}
        pairs = product(range(geometry.world_size), range(workers))
        self.ids = [ConsumerId(rank, geometry.world_size, worker, workers, pad) for rank, worker in pairs]
        self.assignment, self.span_steps, self.batch_size = assignment, span_steps, geometry.batch_size
        self.gathered_alone = 0

    def alone(self, consumer, start=None):
        start = start or self.start
        own = SpanProducer(self.store, start.run_order, start.mark, consumer, as_sent, with_origins=True)
        own.start(consumer.worker, self.span_steps, self.assignment)
        return own

    def sharing(self, consumer, start=None):
        own = self.alone(consumer, start)
        gather, reading = own.next, Reading("job", self.start.run_order, self.assignment, True, len(self.ids))

        def counted():
            self.gathered_alone += 1
            return gather()

        own.next, size = counted, self.span_steps * self.batch_size * SAMPLE_BYTES
        return SharingProducer(own, self.jobs, reading, size, self.span_steps * consumer.workers)


async def take(producer, spans):
    return [await producer.next() for _ in range(spans)]


async def in_step(producers, spans):
    return [await asyncio.gather(*(each.next() for each in producers)) for _ in range(spans)]


RECIPES = [
    {},
    {"epoch": 101},
    {"epoch": "each_once", "mix": "equal"},
    {"epoch": "endless", "schedule": [{"at": 77, "weights": {"a": 1, "b": 9}}]},
    {"ban": "ban.jsonl", "mix": "equal"},
    {"pack": {"length": 6}},
]


@pytest.mark.parametrize("seed", range(2 * len(RECIPES)))
def test_consumers_at_any_pace_get_the_spans_that_they_would_alone(data, seed):
    chance = random.Random(seed)
    last, assignment = ("short", "pad", "drop")[seed % 5 % 3], ReplicaAssignment(1, (1, 2)) if seed % 4 == 1 else None
    geometry = Geometry(chance.randint(2, 4), chance.randint(1, 5), last == "drop")
    job = Job(
        data, geometry, chance.randint(1, 2), last == "pad", assignment, chance.randint(1, 3), **RECIPES[seed // 2]
    )

    async def compare():
        pairs = [(job.sharing(each), job.alone(each)) for each in job.ids]
        for _ in range(12):
            counts = [chance.choice([1, 2, 2, 2, 3]) for _ in pairs]
            shared, alone = [await asyncio.gather(*map(take, side, counts)) for side in zip(*pairs, strict=True)]
            assert shared == alone
        for shared, _ in pairs:
            shared.close()

    asyncio.run(compare())
    assert job.gathered_alone < 16 * len(job.ids), "most spans were sliced"
    assert (job.store.shared, job.jobs) == (0, {})


def test_ranks_in_step_soon_stop_gathering_and_one_that_stalls_holds_nothing_back(data):
    job = Job(data, Geometry(8, 2), epoch="endless")

    async def read():
        late, *others = map(job.sharing, job.ids)
        await in_step(others, 10)
        gathered, held = job.gathered_alone, []
        for _ in range(40):
            await in_step(others, 1)
            held.append(job.store.shared)
        assert job.gathered_alone == gathered and 0 < max(held[20:]) < 1.5 * max(held[:20])
        assert await take(late, 3) == await take(job.alone(job.ids[0]), 3)

    asyncio.run(read())


def test_a_shard_that_cannot_be_read_fails_only_the_ranks_that_need_it(tmp_path):
    for source in "ab":
        (tmp_path / source).mkdir()
        pq.write_table(pa.table({"id": range(500)}), tmp_path / source / "0.parquet")
    schedule = [{"at": 0, "weights": {"a": 1, "b": 0}}, {"at": 81, "weights": {"a": 0, "b": 1}}]
    job = Job(tmp_path, Geometry(2, 1), span_steps=1, schedule=schedule)
    (tmp_path / "b/0.parquet").unlink()

    async def read():
        first, second = producers = list(map(job.sharing, job.ids))
        await in_step(producers, 40)
        await first.next()
        with pytest.raises(DataError, match=r"0\.parquet"):
            await second.next()

    asyncio.run(read())


def test_ranks_with_small_spans_get_one_order_through_a_seek_and_a_reweight(data, serve, tmp_path, private_server):
    sources = [{"name": name, "path": data / name} for name in "ab"]
    path = write_recipe(tmp_path / "mix.yaml", {"sources": sources, "epoch": 60})

    def read(recipe, world_size, **options):
        with ExitStack() as stack:
            streams = [
                stack.enter_context(riffle.Stream(recipe, 12 // world_size, rank=n, world_size=world_size, **options))
                for n in range(world_size)
            ]
            batches = []
            for move in lambda each: None, lambda each: each.reweight({"a": 1, "b": 5}), lambda each: each.seek(300):
                for stream in streams:
                    move(stream)
                loops = [islice(chain.from_iterable(repeat(stream)), 83) for stream in streams]
                batches += chain.from_iterable(zip(*loops, strict=True))
            return [each for batch in batches for each in zip(batch["id"], batch.shard, batch["text"], strict=True)]

    assert read("mix", 4, server=serve(path, "--memory", "16MiB").address) == read(path, 1)
