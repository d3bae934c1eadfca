import os

import h5py
import numpy as np
import pytest

import riffle
from tests.support.servers import write_recipe

SHAPE = (3, 100, 121)  # of float32: over the size from which rows are read in place, and no multiple of 8 bytes


def row(number):
    return np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE) + number


def write_shards(folder, **storage):
    folder.mkdir()
    for shard, ids in enumerate(np.split(np.arange(45), [20, 21])):
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            file.create_dataset("x", data=np.stack([row(number) for number in ids]), **storage)
            file["id"] = ids.astype(np.int16)
    return folder


def ids_of(stream):
    ids = []
    for batch in stream:
        assert all((image == row(number)).all() for image, number in zip(batch["image"], batch["id"], strict=True))
        ids += batch["id"].tolist()
    return ids


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_rows_read_in_place_are_those_that_blocks_give(tmp_path, serve, transport):
    columns = {"image": "x", "id": "id"}
    for name, storage in {"plain": {}, "swapped": {"dtype": ">f4"}}.items():
        source = {"path": write_shards(tmp_path / name, **storage), "columns": columns}
        write_recipe(tmp_path / "recipes" / f"{name}.yaml", {"sources": [source]})
        write_recipe(tmp_path / "recipes" / f"{name}-split.yaml", {"sources": [source], "splits": "2,1"})
    listen = f"unix:{os.environ['XDG_RUNTIME_DIR']}/in-place" if transport == "unix" else "127.0.0.1:0"
    server = serve(tmp_path / "recipes", listen=listen)

    for suffix, count in (("", 45), ("-split", 30)):
        with riffle.Stream(f"plain{suffix}", 11, server=server.address) as in_place:
            ids = ids_of(in_place)
        with riffle.Stream(f"swapped{suffix}", 4, server=server.address) as from_blocks:
            assert ids == ids_of(from_blocks)
        assert sorted(ids) == list(range(count))


def test_a_file_that_is_written_to_is_named_and_gives_no_wrong_row(tmp_path, private_server):
    folder = write_shards(tmp_path / "data")
    with riffle.Stream({"sources": [{"path": folder, "columns": {"image": "x", "id": "id"}}]}, 4) as stream:
        with h5py.File(folder / "2.h5", "r+") as file:
            file["x"][:] = 0
        with pytest.raises(riffle.DataError, match=r"2\.h5"):
            ids_of(stream)
