"""The members of a partition share decoded blocks, within the store's budgets."""

import asyncio

import numpy as np
import pyarrow as pa
import pytest

from riffle_server.blocks.store import BlockStore
from riffle_server.delivery.producer import SpanProducer
from riffle_server.delivery.spans import ConsumerId
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.run_order import Geometry
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.service.state import Resources
from tests.cases.streams import recipe_of, write_parquet
from tests.promises.checkers import check_bounded
from tests.server.blocks.test_store import MIB, bytes_of
from tests.support.commands import run_here
from tests.support.servers import write_recipe

BLOCKS, ROWS_IN_BLOCK, BATCH_SIZE = 60, 256, 64
ROWS = BLOCKS * ROWS_IN_BLOCK
BY_LABEL = {"partition": {"by": "label"}, "shuffle": {"window": "4MiB"}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("labelled"), np.random.default_rng(0)
    for number, ids in enumerate(np.split(np.arange(ROWS), BLOCKS)):
        labels = rng.choice(4, len(ids), p=[0.55, 0.25, 0.15, 0.05])
        columns = {"id": ids, "label": labels, "x": pa.array([bytes(4000)] * len(ids), pa.binary(4000))}
        write_parquet(folder / f"{number:02}.parquet", columns, use_dictionary=False)
    return folder


def epoch(recipe, home, memory, disk, steps=ROWS // BATCH_SIZE):
    """The IDs, and how many blocks were decoded for them."""
    catalog, parsed = (
        Resources(str(home / "state"), home / "cache", disk=disk).catalog(),
        parse_recipe(recipe, "/", "r"),
    )
    state = Seeker(ScannedRecipe(parsed, "train", catalog.find(parsed, "train"))).start(Geometry(1, BATCH_SIZE))
    store, readings = BlockStore(memory, catalog.cache), []

    def ids(span, tables):
        readings.append({"memory": store.used, "disk": store.disk.spilled})
        return pa.ipc.open_stream(bytes_of(tables[0].payload)).read_next_batch()["id"].to_pylist()

    async def take():
        return [each for _ in range(steps) for each in await producer.next()]

    producer = SpanProducer(store, state.run_order, state.mark, ConsumerId(0, 1), ids)
    producer.start(0, 1)
    found = asyncio.run(take())
    check_bounded(readings, {"memory": memory, "disk": disk})
    return found, store.loads


def test_proportional_members_decode_each_block_about_once_though_few_fit(data, tmp_path):
    ids, loads = epoch(recipe_of(data, BY_LABEL), tmp_path, 12 * MIB, 4 * MIB)
    assert sorted(ids) == list(range(ROWS))
    assert loads <= 1.25 * BLOCKS


def test_balanced_classes_decode_each_block_once_if_all_fit_and_come_the_same_if_not(data, tmp_path):
    recipe = recipe_of(data, BY_LABEL | {"mix": "equal"})
    ids, loads = epoch(recipe, tmp_path / "roomy", 24 * MIB, 100 * MIB, steps=60)
    assert loads <= BLOCKS
    again, loads = epoch(recipe, tmp_path / "tight", 24 * MIB, 4 * MIB, steps=60)
    assert again == ids and loads > BLOCKS


def test_plan_warns_of_balanced_classes_only_where_they_do_not_fit(data, tmp_path):
    def warnings(source, disk):
        file = write_recipe(tmp_path / "r.yaml", recipe_of(data, source))
        return run_here("plan", file, "--memory", "24MiB", "--disk", disk)[1]

    assert "heavy reading of data" in warnings(BY_LABEL | {"mix": "equal"}, "4MiB")
    assert "heavy reading" not in warnings(BY_LABEL | {"mix": "equal"}, "100MiB") + warnings(BY_LABEL, "4MiB")
