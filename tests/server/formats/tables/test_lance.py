import numpy as np
import pyarrow as pa
import pytest

from riffle import DataError
from riffle_server.formats.contract import check_format
from riffle_server.formats.tables.lance import Lance
from riffle_server.workers.pool import POOL
from tests.server.catalog.reading import Machine
from tests.support.streamed import advice

lance = pytest.importorskip("lance")


def append(path, ids, **options):
    return lance.write_dataset(pa.table({"id": ids}), path, mode="append", **options)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_keeps_the_contract_through_deletions_and_changes_of_columns(tmp_path):
    generator = np.random.default_rng(0)
    rows = [{"id": n, "old": generator.bytes(100_000), "gone": 1, "meta": {"tags": ["a"] * n}} for n in range(30)]
    dataset = lance.write_dataset(pa.Table.from_pylist(rows), tmp_path / "a.lance", max_rows_per_file=25)
    dataset.delete("id IN (0, 3, 12, 29)")
    dataset.add_columns({"twice": "id * 2"})
    dataset.drop_columns(["gone"])
    dataset.alter_columns({"path": "old", "name": "new name"})
    kept = [row for row in rows if row["id"] not in (0, 3, 12, 29)]
    expected = [{"id": row["id"], "new name": row["old"], "meta": row["meta"], "twice": row["id"] * 2} for row in kept]
    check_format(Lance(), tmp_path / "a.lance", expected)


@pytest.mark.parametrize("options", [{}, {"data_storage_version": "2.0", "enable_v2_manifest_paths": False}])
def test_a_run_stays_on_its_version_and_a_new_run_takes_the_latest(tmp_path, machine, options):
    dataset = append(tmp_path / "t", [1, 2, 3], **options)
    before = machine.read("t")
    dataset.delete("id = 2")
    append(tmp_path / "t", [4])
    assert Machine(tmp_path).read("t", pin=before.pin)["id"] == [1, 2, 3]
    assert machine.read("t")["id"] == [1, 3, 4]
    assert machine.read("t", format={"version": 2})["id"] == [1, 3]
    with pytest.raises(DataError, match="no version 7, but versions 1 to 3"):
        machine.read("t", format={"version": 7})


def test_a_folder_on_s3_gives_its_splits_whatever_the_environment_names(tmp_path, machine, s3, monkeypatch):
    append(tmp_path / "d/train.lance", [1, 2, 3]).delete("id = 2")
    append(tmp_path / "d/test.lance", [4])
    url = s3.upload(tmp_path / "d")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"):
        monkeypatch.setenv(name, s3.options["endpoint_url"])
    POOL.end_idle(0)
    assert machine.by_split("id", url, storage=s3.options) == {"train": [1, 3], "test": [4]}


def test_blobs_come_as_bytes_unless_they_may_name_other_files(tmp_path, machine):
    schema = pa.schema([pa.field("video", pa.large_binary(), metadata={"lance-encoding:blob": "true"})])
    lance.write_dataset(pa.table({"video": [b"abc"]}, schema), tmp_path / "old", data_storage_version="2.0")
    assert machine.read("old").rows == [{"video": b"abc"}]
    table = pa.table({"id": [1], "video": lance.blob_array([b"abc"])})
    lance.write_dataset(table, tmp_path / "new", data_storage_version="2.2")
    reading = machine.read("new")
    assert reading.rows == [{"id": 1}]
    assert machine.read("new", format=advice(reading.notes[0], "blobs")).notes == ()


def test_a_dataset_whose_files_are_elsewhere_or_gone_is_refused(tmp_path, machine):
    append(tmp_path / "t", [1]).shallow_clone(str(tmp_path / "clone"), 1)
    with pytest.raises(DataError, match="files outside its folder"):
        machine.read("clone")
    [file] = (tmp_path / "t/data").iterdir()
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(DataError, match=r"/t cannot be read as Lance") as error:
        _ = machine.read("t").rows
    assert "127.0.0.1" not in str(error.value)
    file.unlink()
    with pytest.raises(DataError, match=f"{file.name} is missing"):
        machine.read("t")
