import random
from itertools import islice

import numpy as np
import pytest

import riffle
from riffle_server.delivery.replicas import ReplicaAssignment
from tests.server.service.helpers import write_rows
from tests.support.servers import write_recipe

BLOCKS = np.arange(1024)


def owners(replicas, evenly=True):
    owned = np.array([ReplicaAssignment(each, tuple(replicas), evenly).owns(BLOCKS) for each in replicas])
    assert (owned.sum(axis=0) == 1).all()
    return np.array(replicas, np.uint64)[owned.argmax(axis=0)]


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_replicas_get_equal_numbers_of_blocks_and_keep_most_when_one_leaves(count):
    chance = random.Random(count)
    replicas = sorted(chance.getrandbits(64) for _ in range(count))
    before, after = owners(replicas), owners(replicas[1:])

    assert np.unique(before, return_counts=True)[1].max() <= 1.02 * len(BLOCKS) / count
    assert (before == after)[before != replicas[0]].mean() > 0.9


def test_the_dealing_that_replicas_of_all_versions_share_does_not_change():
    assert "".join(map(str, owners([1, 2, 3])[::37])) == "3312231231313321233232213221"


def test_a_replica_of_the_release_serves_beside_one_of_today(tmp_path, serve, release):
    for shard in range(12):
        write_rows(tmp_path / f"{shard}/rows.jsonl", range(3), f"s{shard}")
    sources = [{"name": f"s{shard}", "path": tmp_path / str(shard)} for shard in range(12)]
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": sources})
    today, released = serve(recipe).address, serve(recipe, env=release.env).address

    def read(server):
        with riffle.Stream("mix", 6, server=server) as stream:
            return [batch["id"] for batch in islice(stream, 6)]

    assert read(f"{released},{today}") == read(released)
