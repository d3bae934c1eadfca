"""Pins the order of clips over several blocks, and its checkpoints. If one fails, fix the code.

`python -m tests.golden.test_clips` adds the entries that clips.json lacks, and never replaces one.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.promises.checkers import take

pytestmark = pytest.mark.usefixtures("private_server")

RECORDED = Path(__file__).with_name("clips.json")
CASES = {
    "overlapping": {"clips": {"length": 3}},
    "in_episodes": {"clips": {"length": 4, "stride": 3, "within": "episode"}, "where": [["id", "!=", 30]]},
    "limited": {"clips": {"length": 2, "within": "episode"}, "limit": 25},
    "in_members": {"clips": {"length": 3, "within": "episode"}, "partition": {"by": "task"}, "mix": "equal"},
}


def write_data(folder):
    for shard, ids in enumerate([np.arange(70), np.arange(70, 120)]):
        padding = np.zeros((len(ids), 50_000), np.uint8)
        np.savez(folder / f"{shard}.npz", id=ids, episode=ids // 13, task=ids // 13 % 2, padding=padding)
    return folder


def open_stream(folder, name, resume=None):
    source = {"name": "a", "path": str(folder), "columns": ["id"], "shuffle": {"window": "3MiB"}, **CASES[name]}
    return riffle.Stream({"sources": [source], "seed": 11}, 5, resume=resume)


def ids(stream):
    return [clip for batch in take(stream, 8) for clip in batch["id"][:, 0].tolist()]


def entry_of(folder, name):
    with open_stream(folder, name) as stream:
        return {"start": ids(stream), "checkpoint": stream.checkpoint(), "then": ids(stream)}


@pytest.mark.parametrize("name", CASES)
def test_the_order_and_its_checkpoint_are_as_recorded(tmp_path, name):
    entry, found = json.loads(RECORDED.read_text())[name], entry_of(write_data(tmp_path), name)
    assert (found["start"], found["then"]) == (entry["start"], entry["then"])
    assert decode(found["checkpoint"]).order_version == 2
    with open_stream(tmp_path, name, entry["checkpoint"]) as stream:
        assert ids(stream) == entry["then"]


if __name__ == "__main__":
    entries = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        entries |= {name: entry_of(write_data(Path(folder)), name) for name in CASES if name not in entries}
    RECORDED.write_text(
        "{\n" + ",\n".join(f'  "{name}": {json.dumps(each)}' for name, each in entries.items()) + "\n}\n"
    )
