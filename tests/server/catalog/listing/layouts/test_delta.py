import datetime
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from riffle import DataError, RecipeError
from tests.server.catalog.reading import Machine, advice

deltalake = pytest.importorskip("deltalake")


def append(path, ids, **options):
    deltalake.write_deltalake(path, pa.table({"id": ids}), mode="append", **options)
    return deltalake.DeltaTable(path)


@pytest.fixture
def table(tmp_path):
    """Version 0 has 1, 2 and 3, and version 1 lacks 2."""
    table = append(tmp_path / "t", [1, 2, 3])
    table.delete("id = 2")
    return table


def commit(folder, version, *actions):
    (folder / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def added(folder, version):
    lines = (folder / "_delta_log" / f"{version:020}.json").read_text().splitlines()
    return next(action["add"] for action in map(json.loads, lines) if "add" in action)


@pytest.mark.parametrize("keys", [{}, {"format": "delta"}, {"format": "parquet"}])
def test_deleted_rows_stay_deleted(table, machine, keys):
    reading = machine.read("t", **keys)
    assert (sorted(reading["id"]), reading.notes) == ([1, 3], ())


def test_splits_that_a_new_version_would_move_get_a_warning(tmp_path, machine):
    append(tmp_path / "t", list(range(40)))
    shares = {"train": 1, "test": 1}
    assert "`split_by: {column: NAME}`" in machine.read("t", splits=shares, split_by="content").notes[0]
    assert machine.read("t", splits=shares, split_by={"column": "id"}).notes == ()


def test_a_stated_version_is_read(table, machine):
    assert machine.read("t", format={"name": "delta", "version": 0})["id"] == [1, 2, 3]
    with pytest.raises(DataError, match="no version 7, but versions 0 to 1"):
        machine.read("t", format={"version": 7})
    with pytest.raises(RecipeError, match="whole number"):
        machine.read("t", format={"version": "latest"})


def test_a_table_on_s3_is_read_with_the_storage_of_its_source(table, tmp_path, machine, s3):
    assert sorted(machine.read(s3.upload(tmp_path / "t"), storage=s3.options)["id"]) == [1, 3]


def test_partition_columns_have_the_values_and_types_of_the_log(tmp_path, machine):
    day = datetime.date(2024, 2, 29)
    rows = [
        {"id": 1, "code": "01", "_day": day, "new": True},
        {"id": 2, "code": "a b/%20:", "_day": None, "new": False},
        {"id": 3, "code": None, "_day": day, "new": None},
    ]
    deltalake.write_deltalake(tmp_path / "t", pa.Table.from_pylist(rows), partition_by=["code", "_day", "new"])
    assert sorted(machine.read("t").rows, key=lambda row: row["id"]) == rows
    assert machine.read("t", where=[["code", "==", "01"]])["id"] == [1]


@pytest.mark.parametrize("has_state", [True, False])
def test_a_run_stays_on_the_version_that_it_began_with(table, tmp_path, machine, has_state):
    append(tmp_path / "held", [9])
    keys = {"path": {"train": "t", "test": "held"}}
    before, held_out = machine.read(**keys), machine.read(split="test", **keys)
    for number in range(3):
        append(tmp_path / "t", [10 + number]).create_checkpoint()
    append(tmp_path / "held", [8])
    deltalake.DeltaTable(tmp_path / "t").delete("id = 1")

    later = machine if has_state else Machine(tmp_path)
    assert later.read(pin=before.pin, **keys).rows == before.rows
    assert later.read(pin=held_out.pin, split="test", **keys)["id"] == [9]
    assert sorted(later.read(**keys)["id"]) == [3, 10, 11, 12]

    deltalake.DeltaTable(tmp_path / "t").vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match=r"is missing, but version 1 .* `accept_changes: \[data\]`"):
        later.read(pin=before.pin, **keys)


def test_column_mapping_is_refused_and_a_copy_is_read(tmp_path, machine):
    old = append(tmp_path / "t", [1, 2], configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(RecipeError, match=r"uses column mapping.*write_table\(pyarrow.table\(DeltaTable"):
        machine.read("t")
    pq.write_table(pa.table(old.scan()), tmp_path / "new.parquet")
    assert machine.read("new.parquet")["id"] == [1, 2]


def test_deletion_vectors_are_refused_once_a_file_has_one(tmp_path, machine):
    append(tmp_path / "t", [1, 2, 3], configuration={"delta.enableDeletionVectors": "true"})
    assert machine.read("t")["id"] == [1, 2, 3]
    file = added(tmp_path / "t", 0)
    vector = {"storageType": "u", "pathOrInlineDv": "a" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}
    remove = {"path": file["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(tmp_path / "t", 1, {"remove": remove}, {"add": file | {"deletionVector": vector}})
    with pytest.raises(RecipeError, match="uses deletion vectors"):
        machine.read("t")


def test_a_log_that_is_damaged_or_leads_elsewhere_is_refused(table, tmp_path, machine):
    for path in ("../other.parquet", f"file://{tmp_path}/other.parquet"):
        commit(tmp_path / "t", 2, {"add": added(tmp_path / "t", 0) | {"path": path}})
        with pytest.raises(RecipeError, match="files outside its folder"):
            machine.read("t")
    (tmp_path / "t/_delta_log" / f"{2:020}.json").write_text('{"add": {"pa')
    with pytest.raises(DataError, match=r"the log of Delta table .*/t cannot be read"):
        machine.read("t")


def test_a_path_that_is_not_the_table_itself_leads_to_it(table, machine):
    with pytest.raises(RecipeError, match="is a Delta table") as error:
        machine.read(".")
    alone, every_file = advice(error.value)
    assert sorted(machine.read(**alone)["id"]) == [1, 3]
    assert sorted(machine.read(**every_file)["id"]) == [1, 1, 2, 3, 3]
    assert advice(machine.read(**every_file).notes[0]) == [alone]


def test_without_the_extra_the_error_gives_the_command(table, machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(RecipeError, match=r'pip install "riffle-data\[delta\]"'):
        machine.read("t")
