"""Pins the order under `partition` and `buckets`, with the edges that Riffle chooses. If one fails, fix the code.

`python -m tests.golden.test_partitions` adds the entries that partitions.json lacks, and never replaces one.
"""

import json
import tempfile
from pathlib import Path

import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.cases.streams import write_jsonl
from tests.golden.cases import digest
from tests.promises.checkers import take

pytestmark = pytest.mark.usefixtures("private_server")

RECORDED = Path(__file__).with_name("partitions.json")
BY_KIND, SLIDING = {"partition": {"by": "kind"}}, {"shuffle": {"window": "3MiB"}}
BUCKETS = {"by": "seconds", "budget": 60}
TOKENS = BY_KIND | {"columns": ["input_ids"]}
# The keys of each source, and those of the recipe.
CASES = {
    "values": ([BY_KIND], {}),
    "values_in_a_sliding_window": ([BY_KIND | SLIDING | {"mix": {"temperature": 2}}, {}], {}),
    "values_unshuffled": ([BY_KIND | {"mix": "equal", "shuffle": False}], {}),
    "values_with_weights": ([{"partition": {"by": "kind", "weights": {"x": 1, "y": 0, "é": 3}}}], {}),
    "ranges": ([{"partition": {"by": "seconds", "edges": [2.5, 9], "weights": [0, 1, 3]}}], {}),
    "scheduled_members": ([BY_KIND, {}], {"schedule": [{"at": 100, "weights": {"a/y": 2, "b": 1}}]}),
    "members_concatenated": ([TOKENS], {"pack": {"length": 16}}),
    "members_best_fit": ([TOKENS], {"pack": {"length": 16, "method": "best_fit"}}),
    "default_buckets": ([SLIDING], {"buckets": BUCKETS}),
    "counted_buckets_of_lists": ([{}], {"buckets": {"by": "input_ids", "budget": 40, "count": 3}}),
    "buckets_of_two_columns": ([{}], {"buckets": BUCKETS | {"by": ["seconds", "input_ids"]}}),
    "buckets_of_two_sources": ([SLIDING, {}], {"buckets": BUCKETS | {"edges": [3, 10]}}),
    "buckets_of_weighted_members": ([BY_KIND | {"mix": "equal"}], {"buckets": BUCKETS | {"count": 4}}),
}


def open_stream(folder, name, resume=None):
    sources, settings = CASES[name]
    entries = [{"name": "ab"[n], "path": str(folder), "columns": ["id"], **keys} for n, keys in enumerate(sources)]
    return riffle.Stream({"sources": entries, "seed": 11, **settings}, 12, rank=1, world_size=2, resume=resume)


def write_data(folder):
    """Each shard is a block."""
    for shard in range(7):
        rows = [
            {
                "id": n,
                "kind": "xxxyxéy"[n * n % 11 % 7],
                "seconds": 1 + n**3 % 193 / 10,
                "input_ids": [n] * (1 + n % 13),
            }
            for n in range(60 * shard, 60 * shard + 40 + shard)
        ]
        write_jsonl(folder / f"{shard}.jsonl", [rows[0] | {"pad": "x" * 900_000}, *rows[1:]])
    return folder


def entry_of(folder, name):
    with open_stream(folder, name) as stream:
        return {"start": digest(take(stream, 11)), "checkpoint": stream.checkpoint(), "then": digest(take(stream, 60))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("rows"))


@pytest.mark.parametrize("name", CASES)
def test_the_order_and_its_checkpoint_are_as_recorded(folder, name):
    entry, found = json.loads(RECORDED.read_text())[name], entry_of(folder, name)
    assert (found["start"], found["then"]) == (entry["start"], entry["then"])
    assert decode(found["checkpoint"]).order_version == 2
    with open_stream(folder, name, entry["checkpoint"]) as stream:
        assert digest(take(stream, 60)) == entry["then"]


if __name__ == "__main__":
    entries = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        entries |= {name: entry_of(write_data(Path(scratch)), name) for name in CASES if name not in entries}
    RECORDED.write_text(json.dumps(entries, indent=2) + "\n")
