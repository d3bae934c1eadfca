import json
import os
import sys

import numpy as np
import pytest

from riffle import CheckpointError, DataError, RecipeError
from riffle_server.formats.arrays.zarr import Zarr
from riffle_server.formats.contract import check_format
from tests.server.catalog.reading import Machine
from tests.support.streamed import advice, streamed

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr V3 specification")


def write(path, version=3, options=None, **arrays):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, data in arrays.items():
        group.create_array(name, data=np.asarray(data), **(options or {}).get(name, {}))
    return path


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("version", "layout"),
    [
        (2, {"chunks": (3, 100, 200), "order": "F", "compressors": {"id": "blosc"}}),
        (3, {"chunks": (3, 200, 200)}),
        (3, {"chunks": (2, 200, 200), "shards": (8, 200, 200)}),
    ],
)
def test_it_keeps_the_contract(tmp_path, version, layout):
    arrays = {
        "image": np.random.default_rng(0).integers(1, 9, (10, 200, 200)).astype(">i4"),
        "meta/reward": np.linspace(1, 2, 10),
        "meta/text": np.array([f"é {n}" for n in range(10)], np.dtypes.StringDType()),
    }
    path = write(tmp_path / "a.zarr", version, {"image": layout}, **arrays)
    check_format(Zarr(), path, [{name: array[n] for name, array in arrays.items()} for n in range(10)])


@pytest.mark.parametrize("version", [2, 3])
def test_stores_are_found_alone_in_folders_by_globs_and_on_s3(tmp_path, machine, s3, version):
    for name, ids in {"train-0": [1, 2], "train-1": [3], "test": [4]}.items():
        write(tmp_path / f"d/{name}.zarr", version, id=ids)
    (tmp_path / "d/notes.txt").write_text("How these were made")
    assert machine.read("d/test.zarr").rows == [{"id": 4}]
    assert machine.read("d/test.zarr/id").rows == [{"array": 4}]
    assert machine.read("d/train-*.zarr")["id"] == [1, 2, 3]
    for keys in ({"path": "d"}, {"path": s3.upload(tmp_path / "d"), "storage": s3.options}):
        assert machine.by_split("id", **keys) == {"train": [1, 2, 3], "test": [4]}


def test_a_table_beside_a_store_is_read_as_it_was_unless_the_format_is_stated(tmp_path, machine):
    write(tmp_path / "d/a.zarr", id=[1])
    (tmp_path / "d/a.jsonl").write_text('{"id": 2}')
    reading = machine.read("d")
    assert reading["id"] == [2]
    assert machine.read("d", **advice(reading.notes[0], "format"))["id"] == [1]


def test_episode_ends_give_each_row_its_episode(tmp_path, private_server):
    path = write(
        tmp_path / "a.zarr", 2, **{"data/x": np.ones((40, 3)), "data/y": range(40), "meta/episode_ends": [2, 40]}
    )
    [warning] = streamed(path).warnings
    rows, warnings = streamed(path, format=advice(warning, "episode_ends"))
    assert ([row["episode"] for row in rows], warnings) == ([0] * 2 + [1] * 38, [])
    assert rows[3] == {"data/x": [1.0] * 3, "data/y": 3, "episode": 1}
    with pytest.raises(DataError, match="does not hold where episodes end"):
        streamed(path, format={"episode_ends": "data/y", "arrays": "data/x"})


def test_named_dimensions_tell_coordinates_from_columns(tmp_path, machine):
    dimensions = {"heat": ["time", "lat"], "time": ["time"], "lat": ["lat"]}
    options = {name: {"dimension_names": names} for name, names in dimensions.items()}
    options["heat"]["attributes"] = {"scale_factor": 0.5}
    write(tmp_path / "a.zarr", 3, options, heat=[[1, 2], [3, 4]], time=[5, 6], lat=[7, 8])
    reading = machine.read("a.zarr")
    assert reading.rows == [{"heat": [1, 2], "time": 5}, {"heat": [3, 4], "time": 6}]
    assert ["lat" in reading.notes[0], "scale_factor" in reading.notes[1]] == [True, True]
    assert machine.read("a.zarr", format=advice(reading.notes[0], "arrays")).notes == ()


def test_absent_chunks_get_a_warning(tmp_path, machine):
    write(tmp_path / "a.zarr", 3, {"x": {"chunks": (2,)}}, x=[1, 2, 0, 0, 5])
    reading = machine.read("a.zarr")
    assert reading["x"] == [1, 2, 0, 0, 5]
    assert machine.read("a.zarr", format=advice(reading.notes[0], "absent_chunks")).notes == ()


def test_a_pickle_is_never_loaded(tmp_path, machine):
    path = write(tmp_path / "a.zarr", 2, x=[1])
    metadata = json.loads((path / "x/.zarray").read_text()) | {"compressor": {"id": "pickle"}}
    (path / "x/.zarray").write_text(json.dumps(metadata))
    (path / "x/0").write_text(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.")
    with pytest.raises(DataError, match="holds pickles"):
        _ = machine.read("a.zarr").rows
    assert not (tmp_path / "ran").exists()


def test_a_resume_takes_a_copy_and_refuses_an_edit(tmp_path, machine):
    before = machine.read(write(tmp_path / "old/a.zarr", x=[1, 2]).as_posix())
    assert machine.read(write(tmp_path / "new/a.zarr", x=[1, 2]).as_posix(), pin=before.pin)["x"] == [1, 2]
    zarr.open_group(tmp_path / "old/a.zarr")["x"][0] = 3
    os.utime(tmp_path / "old/a.zarr/x/c/0", (5e8, 5e8))
    with pytest.raises(CheckpointError, match=r"a\.zarr .* has changed"):
        machine.read("old/a.zarr", pin=before.pin)
    with pytest.raises(DataError, match=r"a\.zarr.* since it was scanned"):
        _ = before.rows


def test_what_is_no_store_or_lacks_the_extra_is_refused_with_the_fix(tmp_path, machine, monkeypatch):
    (tmp_path / "a.zarr.zip").write_bytes(b"PK")
    with pytest.raises(RecipeError, match="unzip"):
        machine.read("a.zarr.zip", format="zarr")
    with pytest.raises(RecipeError, match="holds no folder of format zarr"):
        machine.read(".", format="zarr")
    write(tmp_path / "a.zarr", x=[1])
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(RecipeError, match=r'pip install "riffle-data\[zarr\]"'):
        machine.read("a.zarr")
