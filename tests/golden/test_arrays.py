"""Pins the order under the array options of order version 2. If this fails, users' runs would change: fix the code."""

import hashlib

import h5py
import numpy as np
import pytest

import riffle

pytestmark = pytest.mark.usefixtures("private_server")

# The files, the format's options, and the digest of the first batches.
CASES = {
    "groups": ("*.h5", {"groups": "demo_*"}, "9cc80c8d7841ad7d"),
    "a group a sample": ("*.h5", {"groups": "demo_*", "sample": "group"}, "4457241503dc88e4"),
    "an HDF5 file a sample": ("*.h5", {"sample": "file", "datasets": "demo_2"}, "28b2a230cc83ebbd"),
    "an archive a sample": ("*.npz", {"sample": "file"}, "b480373aec7c3435"),
    "an array a sample": ("wide*.npy", {"sample": "file"}, "b480373aec7c3435"),
    "files": ("*.npy", {"files": {"wide": "wide*.npy", "id": "id*.npy"}}, "fbbd936c10bef960"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    for shard in range(4):
        ids = np.arange(300) + 1000 * shard
        wide = np.zeros((300, 1024), np.int64)  # so that each file has several blocks
        wide[:, 0] = ids
        np.savez(folder / f"{shard}.npz", id=ids, wide=wide)
        np.save(folder / f"wide{shard}.npy", wide)
        np.save(folder / f"id{shard}.npy", ids)
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            for name, rows in (("demo_10", slice(0, 20)), ("demo_2", slice(20, 300))):
                file[f"{name}/id"], file[f"{name}/wide"] = ids[rows], wide[rows]
    return folder


def open_stream(folder, name, **options):
    files, choice, _ = CASES[name]
    column = "array" if name == "an array a sample" else "demo_2/id" if "datasets" in choice else "id"
    source = {"name": "data", "path": f"{folder}/{files}", "format": choice, "columns": [column]}
    return riffle.Stream(
        {"seed": 11, "shuffle": {"window": "3MiB"}, "epoch": "endless", "sources": [source]}, 4, **options
    )


def first_values(stream, steps):
    return [[int(np.ravel(row)[0]) for row in next(iter(next(stream).values()))] for _ in range(steps)]


@pytest.mark.parametrize("name", CASES)
def test_the_order_stays_and_a_checkpoint_resumes_it(folder, name):
    with open_stream(folder, name) as stream:
        batches = iter(stream)
        start = first_values(batches, 3)
        checkpoint, rest = stream.checkpoint(), first_values(batches, 5)
    with open_stream(folder, name, resume=checkpoint) as stream:
        assert first_values(iter(stream), 5) == rest
    assert hashlib.sha256(repr(start + rest).encode()).hexdigest()[:16] == CASES[name][2]
