"""Clients other than today's: one that was written from proto/ alone, and that of release 1.0."""

import json
import os
import random
import subprocess
import sys
from itertools import chain, islice, repeat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from riffle_server.service.read.frames import FRAME_BYTES
from tests.server.service.helpers import write_recipes
from tests.support.numbered_rows import write_shards
from tests.support.servers import write_recipe

PROTO = Path(__file__).resolve().parents[4] / "proto"
STORED = {"labels": [-100, 5, 6], "loss_mask": [0, 1], "weights": [0.5, 2.0]}


@pytest.fixture(scope="module")
def address(common):
    """Serves rows in short epochs, rows whose spans take several frames, and two kinds of packing."""
    chance, folder = random.Random(1), common.folder
    documents = [chance.choices(range(2, 70_000), k=chance.randint(1, 20)) for _ in range(25)]
    stored = {name: [chance.choices(values, k=len(each)) for each in documents] for name, values in STORED.items()}
    pq.write_table(pa.table({"input_ids": documents}), folder / "bare.parquet")
    pq.write_table(pa.table({"input_ids": documents, **stored}), folder / "stored.parquet")
    write_recipes(folder, "short-epochs", epoch=14, schedule=[{"at": 20, "weights": {"web": 1, "code": 5}}])
    recipes = {
        "large-rows": {"sources": [{"path": write_shards(folder / "large", 1, 12, FRAME_BYTES // 5)}]},
        "shifted": {"sources": [{"path": folder / "bare.parquet"}], "pack": {"length": 16, "shift": True, "eos": 1}},
        "stored": {"sources": [{"path": folder / "stored.parquet"}], "pack": {"length": 24, "method": "best_fit"}},
    }
    for name, recipe in recipes.items():
        write_recipe(common.recipes / f"{name}.yaml", recipe)
    return common.address


@pytest.fixture(scope="module")
def stock_client(tmp_path_factory):
    stubs = tmp_path_factory.mktemp("stubs")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", f"--python_out={stubs}"]
    subprocess.run([*protoc, *PROTO.rglob("*.proto")], check=True)
    (stubs / "riffle" / "__init__.py").touch()  # this package now hides Riffle's own

    def read(*arguments):
        command = [sys.executable, Path(__file__).with_name("stock_client.py"), *map(str, arguments)]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(stubs)}, timeout=200)
        return [json.loads(line) for line in printed.splitlines()]

    return read


def own_client(address, recipe, batch_size, steps, checkpoint=None):
    with riffle.Stream(recipe, batch_size, server=address, resume=checkpoint) as stream:
        batches = islice(chain.from_iterable(repeat(stream)), steps)
        return [{"rows": each.rows(), "source": each.source, "checkpoint": each.checkpoint} for each in batches]


@pytest.mark.parametrize(("recipe", "steps"), [("short-epochs", 12), ("large-rows", 3), ("shifted", 9), ("stored", 9)])
def test_a_stock_client_gets_the_same_batches_and_checkpoints(address, stock_client, recipe, steps):
    batches = stock_client(address, recipe, 4, steps)
    assert len(batches) == steps
    assert batches == own_client(address, recipe, 4, steps)


def test_a_checkpoint_that_a_stock_client_made_resumes_in_either_client(address, stock_client):
    batches = stock_client(address, "short-epochs", 4, 10)
    for step, batch in enumerate(batches[:-1], 1):
        assert own_client(address, "short-epochs", 4, 10 - step, batch["checkpoint"]) == batches[step:]
    assert stock_client(address, "short-epochs", 4, 5, batches[4]["checkpoint"]) == batches[5:]


@pytest.mark.parametrize("recipe", ["large-rows", "shifted"])
def test_the_client_of_release_1_0_reads_from_this_server(address, release, recipe):
    for old, new in zip(
        release.read(recipe, 3, batch_size=4, server=address), own_client(address, recipe, 4, 3), strict=True
    ):
        assert old["columns"] == {name: [row[name] for row in new["rows"]] for name in new["rows"][0]}
        assert old["checkpoint"] == new["checkpoint"]
