"""Buckets through shared servers."""

import json
import random

import pytest

import riffle
from riffle._wire.checkpoint import decode, encode
from tests.cases.streams import batches, recipe_of, write_parquet
from tests.server.run.test_saved import forge
from tests.support.servers import ServerProcess, write_recipe


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    home = tmp_path_factory.mktemp("buckets")
    for shard in range(6):  # each is a block
        ids = range(20 * shard, 20 * shard + 20)
        columns = {"id": ids, "kind": [n % 3 for n in ids], "length": [1 + n % 7 for n in ids]}
        write_parquet(home / "data" / f"{shard}.parquet", columns | {"x": [f"{n:40000}" for n in ids]})
    source = {"partition": {"by": "kind"}, "columns": ["id"]}
    recipe = write_recipe(home / "r.yaml", recipe_of(home / "data", source, buckets={"by": "length", "budget": 21}))
    flags = "--state", home / "state"
    with ServerProcess(recipe, home / "a", *flags) as first, ServerProcess(recipe, home / "b", *flags) as second:
        yield first.address, second.address


def described(server):
    return [[batch["id"].tolist(), batch.source] for batch in batches("r", 8, server=server, last="pad")]


def test_two_replicas_give_the_batches_of_one(replicas):
    expected = described(replicas[0])
    assert {row for ids, _ in expected for row in ids} == set(range(120))
    assert described(",".join(replicas)) == expected


def test_a_client_of_the_first_release_reads_and_resumes_them(replicas, release):
    code = """import json, sys
stream = riffle.Stream("r", 8, server=sys.argv[1], last="pad")
found = [next(iter(stream)), *riffle.Stream("r", 8, server=sys.argv[1], last="pad", resume=stream.checkpoint())]
print(json.dumps([[batch["id"].tolist(), batch.source] for batch in found]))"""
    assert json.loads(release.python(code, replicas[0])) == described(replicas[0])


def test_a_forged_checkpoint_is_refused_or_gives_batches_within_the_budget(replicas):
    rng, honest, refused = random.Random(0), batches("r", 8, server=replicas[0])[3].checkpoint, 0
    for _ in range(30):
        forge(rng, message := decode(honest))
        try:
            with riffle.Stream("r", 8, server=replicas[0], resume=encode(message)) as stream:
                lengths = 1 + next(iter(stream))["id"] % 7
            assert len(lengths) * lengths.max() <= 21
        except riffle.CheckpointError:
            refused += 1
    assert 5 < refused < 30
