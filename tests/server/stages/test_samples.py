"""What a sample stage can rely on, tried with one that adds each sample's seed and refuses some samples."""

import asyncio
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import riffle
from riffle._wire.table import SpanTable
from riffle_server.blocks.store import BlockStore
from riffle_server.catalog.catalog import Catalog
from riffle_server.delivery.payload import PayloadReader
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.spans import ConsumerId
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run import scanned_recipe
from riffle_server.run.run_order import Geometry
from riffle_server.run.seeker import Seeker
from riffle_server.stages.samples import SampleStage
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.state.store import Store
from tests.editing.data import write_row_set, write_source


class Seeding(SampleStage):
    key, makes_fillers, parse = "seeding", True, None

    @classmethod
    def of(cls, source):
        return True

    def apply(self, samples):
        rows = samples.rows.append_column("seed", pa.array(samples.seeds))
        return samples._replace(rows=rows, valid=samples.valid & (rows["kind"].to_numpy() != 3))


def received(span, tables):
    for table in tables:
        payload = PayloadReader(table.payload)
        payload.read_into(memoryview(data := bytearray(payload.left)))
        yield SpanTable.from_part(bytes(data), table.sources)


@pytest.mark.parametrize("single_source", [False, True])
def test_a_stage_gets_the_samples_seeds_and_may_add_columns_and_fillers(
    tmp_path, monkeypatch, private_server, single_source
):
    sources = [write_source(tmp_path / "a", [20]), write_source(tmp_path / "b", [20])]
    recipe = {"sources": sources, "ban": write_row_set(tmp_path / "ban.jsonl", [1001])}
    with riffle.Stream(recipe, 2, rank=1, world_size=2, single_source=single_source) as stream:
        batches = list(stream)[:9]
    kept = [(id, seed) for b in batches for id, seed in zip(b["id"], b.seed, strict=True) if id and id % 5 != 3]

    parsed, cache = parse_recipe(recipe, "/", "mix"), Cache(tmp_path / "cache", 1 << 30)
    found = Catalog(Store(str(tmp_path / "state")), cache).find(parsed, "train")
    monkeypatch.setattr(scanned_recipe, "STAGES", (*scanned_recipe.STAGES, Seeding))
    scanned = scanned_recipe.ScannedRecipe(parsed, "train", replace(found, loaded=found.loaded | {"seeding": {}}))
    start = Seeker(scanned).start(Geometry(2, 2, single_source=single_source))

    async def read():
        producer = SpanProducer(BlockStore(1 << 28, cache), start.run_order, start.mark, ConsumerId(1, 2), received)
        producer.start(0, 9, prefetch=False)
        tables = []
        while sum(len(each.rows) for each in tables) < 18:
            producer._cutter.span_steps = 9 - sum(len(each.rows) for each in tables) // 2
            tables += await producer.next()
        return tables

    tables = asyncio.run(read())
    ids, seeds = (np.concatenate([each.rows[name] for each in tables]) for name in ("id", "seed"))
    valid = np.concatenate([each.about["valid"].to_pylist() for each in tables])
    assert sorted(zip(ids[valid], seeds[valid], strict=True)) == sorted(kept)
    assert 0 < len(kept) < 18 and not ids[~valid].any() and not seeds[~valid].any()
