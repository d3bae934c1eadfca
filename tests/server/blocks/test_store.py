"""The store in this process, where it can be watched: budgets change the cost, and never the samples."""

import asyncio
import logging

import numpy as np
import pyarrow as pa
import pytest

from riffle import DataError, RecipeError
from riffle_server.blocks.store import BlockStore
from riffle_server.delivery.payload import PayloadReader
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.spans import ConsumerId
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.run_order import Geometry
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.service.state import Resources
from riffle_server.storage.cache.cache import Cache
from riffle_server.workers.pool import WorkerPool

MIB = 1 << 20
BLOCKS, ROWS_IN_BLOCK, WIDTH = 48, 64, 2048  # rows of int64
ROWS = BLOCKS * ROWS_IN_BLOCK


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    for number, ids in enumerate(np.split(np.arange(ROWS), 4)):
        np.save(folder / f"{number}.npy", np.repeat(ids[:, None], WIDTH, axis=1))
    return folder


def bytes_of(payload):
    reader = PayloadReader(payload)
    data = bytearray(reader.left)
    reader.read_into(memoryview(data))
    return data


class Run:
    def __init__(self, path, home, memory, disk, window="8MiB", reread=False, workers=None):
        catalog = Resources(str(home / "state"), home / "cache", disk=disk).catalog()
        recipe = parse_recipe({"sources": [str(path)], "shuffle": {"window": window}}, "/", "arrays")
        self.seeker = Seeker(ScannedRecipe(recipe, "train", catalog.find(recipe, "train")))
        self.store = BlockStore(memory, catalog.cache, reread, workers)
        self.most_memory = self.most_disk = 0

    def producer(self, rank=0, world_size=1):
        stream_state = self.seeker.start(Geometry(world_size, 64 // world_size))
        producer = SpanProducer(
            self.store, stream_state.run_order, stream_state.mark, ConsumerId(rank, world_size), self._ids
        )
        producer.start(0, 1)
        return producer

    def take(self, producers, steps=BLOCKS):
        async def in_step():
            return [each for _ in range(steps) for producer in producers for each in await producer.next()]

        return asyncio.run(in_step())

    def _ids(self, span, tables):
        self.most_memory = max(self.most_memory, self.store.used)
        self.most_disk = max(self.most_disk, self.store.disk.spilled)
        column = pa.ipc.open_stream(bytes_of(tables[0].payload)).read_next_batch().column(0)
        rows = column.flatten().to_numpy().reshape(-1, WIDTH)
        assert (rows == rows[:, :1]).all()
        return rows[:, 0].tolist()


@pytest.fixture(scope="module")
def expected(data, tmp_path_factory):
    run = Run(data, tmp_path_factory.mktemp("roomy"), 1 << 30, 0)
    ids = run.take([run.producer()], 2 * BLOCKS)
    assert sorted(ids) == sorted(2 * list(range(ROWS)))
    assert run.store.loads == BLOCKS, "data that fits is decoded once"
    return ids


def test_eight_ranks_decode_each_block_once_within_a_budget_smaller_than_the_data(data, tmp_path, expected):
    run = Run(data, tmp_path, 32 * MIB, 0)
    assert run.take([run.producer(rank, 8) for rank in range(8)], BLOCKS - 10) == expected[: ROWS - 640]
    assert run.store.loads <= BLOCKS
    assert run.most_memory <= 24 * MIB


def test_a_window_past_the_memory_goes_to_disk_and_is_still_decoded_once(data, tmp_path, expected):
    run = Run(data, tmp_path, 6 * MIB, 24 * MIB)
    assert run.take([run.producer()], BLOCKS - 10) == expected[: ROWS - 640]
    assert run.store.loads <= BLOCKS
    assert run.most_memory <= 6 * MIB
    assert 0 < run.most_disk <= 24 * MIB


def test_a_cache_folder_full_of_old_entries_makes_room_for_blocks(data, tmp_path, expected):
    earlier = Cache(tmp_path / "cache", 24 * MIB)
    for number in range(100):
        earlier.put("tokens", f"{number:02x}", bytes(MIB // 4))
    run = Run(data, tmp_path, 6 * MIB, 24 * MIB)
    assert run.take([run.producer()], BLOCKS - 10) == expected[: ROWS - 640]
    assert run.store.loads <= BLOCKS
    assert 0 < run.most_disk <= 24 * MIB


def test_what_workers_hold_is_taken_from_the_blocks(data, tmp_path, expected):
    pool = WorkerPool()
    run = Run(data, tmp_path, 16 * MIB, 24 * MIB, workers=pool)
    pool.run(abs, (0,), shard="none")
    assert run.take([run.producer()], 12) == expected[: 12 * 64]
    assert run.most_memory <= 8 * MIB  # three quarters, less the workers' quarter
    pool.end_idle(0)
    assert run.store.room == 12 * MIB - run.store.used


def test_a_consumer_that_gives_up_does_not_end_the_load_that_another_waits_for(data, tmp_path):
    run = Run(data, tmp_path, 1 << 30, 0)
    block_set = run.store.block_set(run.seeker.start(Geometry(1, 64)).run_order)

    async def both():
        first, second = (asyncio.ensure_future(run.store.get(block_set, range(BLOCKS))) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        return await second

    assert [block.rows for block in asyncio.run(both())] == [ROWS_IN_BLOCK] * BLOCKS
    assert run.store.loads == BLOCKS


def test_a_cache_folder_that_takes_nothing_costs_only_speed(data, tmp_path, expected, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    run = Run(data, tmp_path, 6 * MIB, 24 * MIB)
    with caplog.at_level(logging.WARNING):
        assert run.take([run.producer()], 12) == expected[: 12 * 64]
    assert run.most_memory <= 6 * MIB
    assert str(tmp_path / "cache") in caplog.text
    assert "--disk" in caplog.text


def test_a_lone_consumer_of_large_data_holds_little_more_than_its_window(data, tmp_path, expected):
    run = Run(data, tmp_path, 48 * MIB, 0)
    assert run.take([run.producer()], 2 * BLOCKS) == expected
    assert run.most_memory <= 28 * MIB  # two windows at a pass's edge, the lead, and what awaits the next sweep


def test_reread_decodes_every_block_in_every_pass(data, tmp_path, expected):
    run = Run(data, tmp_path, 1 << 30, 0, reread=True)
    assert run.take([run.producer()], 2 * BLOCKS) == expected
    assert run.store.loads >= 2 * BLOCKS


def test_a_window_that_fits_nowhere_is_refused_with_the_settings_to_change(data, tmp_path):
    with pytest.raises(RecipeError, match=r"--memory.*--disk.*window"):
        Run(data, tmp_path, 8 * MIB, 8 * MIB, window="40MiB").producer()


def test_a_perfect_shuffle_of_mapped_files_needs_no_budget(data, tmp_path):
    run = Run(data, tmp_path, 4 * MIB, 0, window="all")
    assert sorted(run.take([run.producer()])) == list(range(ROWS))
    assert run.store.loads == BLOCKS


def test_a_write_under_a_mapped_block_is_an_error_and_never_a_wrong_row(tmp_path):
    np.save(tmp_path / "rows.npy", np.repeat(np.arange(256)[:, None], WIDTH, axis=1))
    run = Run(tmp_path / "rows.npy", tmp_path, 64 * MIB, 0, window="all")
    producer = run.producer()
    run.take([producer], 1)
    with (tmp_path / "rows.npy").open("r+b") as file:
        file.seek(MIB)
        file.write(bytes(8))
    with pytest.raises(DataError, match=r"rows\.npy"):
        run.take([producer], 1)


def test_spans_hold_fewer_steps_once_a_schedule_moves_to_larger_samples(data, tmp_path):
    np.save(tmp_path / "small.npy", np.zeros((5000, 8), np.int64))
    sources = [{"name": "small", "path": str(tmp_path / "small.npy"), "weight": 1, "columns": {"small": "array"}}]
    sources.append({"name": "large", "path": str(data), "weight": 0})
    recipe = parse_recipe({"sources": sources, "schedule": [{"at": 1000, "weights": {"large": 1}}]}, "/", "mix")
    catalog = Resources(str(tmp_path / "state"), tmp_path / "cache").catalog()
    stream_state = Seeker(ScannedRecipe(recipe, "train", catalog.find(recipe, "train"))).start(Geometry(1, 4))
    producer = SpanProducer(
        BlockStore(1 << 30, catalog.cache),
        stream_state.run_order,
        stream_state.mark,
        ConsumerId(),
        lambda span, _: span,
    )
    producer.start(0, 1024)

    async def steps():
        return [len((await producer.next()).steps.ends) for _ in range(5)]

    assert asyncio.run(steps()) == [249, 1, 4, 4, 4]  # a large row has 256 times the bytes of a small one
