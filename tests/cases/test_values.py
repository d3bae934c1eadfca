"""No stored value changes on its way to a batch, and no two become one."""

import datetime as dt
import json
import re
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pytest

import riffle
from tests.cases.streams import batches, in_order, recipe_of, rows, write, write_jsonl, write_parquet

FAR = [dt.datetime(9999, 12, 31, 23, 59, 59, 999999), dt.datetime(1, 1, 1), None]
NEAR = dt.datetime(2020, 1, 2, 3, 4, 5, 6)


def write_int96(path, columns):
    return write_parquet(path, columns, use_deprecated_int96_timestamps=True, store_schema=False, row_group_size=2)


def test_int96_timestamps_keep_their_year_beside_shards_that_need_no_care(tmp_path):
    write_int96(tmp_path / "0.parquet", {"until": [NEAR]})
    write_int96(tmp_path / "1.parquet", {"until": [NEAR, NEAR, *FAR]})
    assert [row["until"] for row in in_order(recipe_of(tmp_path))] == [NEAR, NEAR, NEAR, *FAR]


def test_int96_timestamps_keep_their_year_inside_lists_and_structs(tmp_path):
    spans = [[{"n": 1, "until": time}] for time in FAR]
    assert in_order(recipe_of(write_int96(tmp_path / "a.parquet", {"spans": spans}))) == [{"spans": it} for it in spans]


def test_int96_nanoseconds_are_kept_or_refused_but_never_rounded(tmp_path):
    fine = pa.array([1, 2, 3], pa.timestamp("ns"))
    (batch,) = batches(recipe_of(write_int96(tmp_path / "a.parquet", {"at": fine})), evaluation=True)
    assert batch.arrow["at"].equals(fine)

    both = write_int96(tmp_path / "b.parquet", {"at": fine, "until": FAR})
    with pytest.raises(riffle.DataError, match=r"column 'at' of .*b\.parquet has nanoseconds.*`columns`"):
        rows(recipe_of(both))
    assert in_order(recipe_of(both, {"columns": ["until"]})) == [{"until": time} for time in FAR]


def test_times_that_python_cannot_hold_come_as_numpy_scalars_without_pandas(tmp_path):
    columns = {
        "at": pa.array([1000, 1001], pa.timestamp("ns")),
        "took": pa.array([[None], [1]], pa.list_(pa.duration("ns"))),
        "event": pa.StructArray.from_arrays([pa.array([0, 3_000_000], pa.date32())], ["day"]),
    }
    program = (
        "import sys; sys.path.insert(0, sys.argv[2]); import json, riffle\n"
        "(batch,) = riffle.Stream(json.loads(sys.argv[1]), 2, evaluation=True)\n"
        "assert batch.rows() == [{name: batch[name][n] for name in batch} for n in range(2)]\n"
        "print(batch.rows())"
    )
    write(tmp_path / "pandas.py", "raise ImportError")
    recipe = json.dumps(recipe_of(write_parquet(tmp_path / "a.parquet", columns)))
    found = subprocess.run([sys.executable, "-c", program, recipe, tmp_path], capture_output=True, text=True)
    expected = [
        {"at": dt.datetime(1970, 1, 1, microsecond=1), "took": [None], "event": {"day": dt.date(1970, 1, 1)}},
        {
            "at": np.datetime64(1001, "ns"),
            "took": [np.timedelta64(1, "ns")],
            "event": {"day": np.datetime64(3_000_000, "D")},
        },
    ]
    assert found.stdout == f"{expected}\n", found.stderr


def test_times_of_day_keep_their_nanoseconds(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"at": pa.array([1000, 1001], pa.time64("ns"))})
    assert batches(recipe_of(path), evaluation=True)[0]["at"] == [dt.time(microsecond=1), np.timedelta64(1001, "ns")]


def test_folders_that_differ_give_values_that_differ(tmp_path, caplog):
    write_jsonl(tmp_path / "month=01/zip=007/city=K%F6ln/a.jsonl", [{"n": 0}])
    write_jsonl(tmp_path / "month=02/zip=7/city=K%FCln/a.jsonl", [{"n": 1}])
    assert in_order(recipe_of(tmp_path)) == [
        {"n": 0, "month": 1, "zip": "007", "city": r"K\xf6ln"},
        {"n": 1, "month": 2, "zip": "7", "city": r"K\xfcln"},
    ]
    assert "zip=007 and zip=7 spell one number. So `zip` is read as text" in caplog.text


def test_a_run_of_the_release_keeps_its_values_and_is_told_what_was_wrong(tmp_path, release, caplog):
    pytest.importorskip("pandas", reason="release 1.0 needs it for nanoseconds")
    for folder in ("zip=007", "zip=7"):
        write_int96(tmp_path / folder / "a.parquet", {"until": FAR[:1] * 2})
    first, second = release.read(recipe_of(tmp_path), batch_size=2)

    (resumed,) = batches(recipe_of(tmp_path), 2, resume=first["checkpoint"])
    assert {"until": list(map(str, resumed["until"])), "zip": resumed["zip"].tolist()} == second["columns"]
    assert "keeps the wrong years" in caplog.text
    assert "keeps them as one" in caplog.text


@pytest.mark.parametrize("kind", ["parquet", "arrow", "tags", "h5"])
def test_shards_that_number_their_classes_differently_are_named(tmp_path, caplog, kind):
    datasets = pytest.importorskip("datasets")

    def save(name, classes):
        if kind == "h5":
            with h5py.File(tmp_path / f"{name}.h5", "w") as file:
                file["label"] = np.array([0], h5py.enum_dtype({word: n for n, word in enumerate(classes)}))
                file["n"] = [1]
            return
        label = datasets.ClassLabel(names=classes)
        features = datasets.Features({"label": [label] if kind == "tags" else label, "n": datasets.Value("int64")})
        table = datasets.Dataset.from_dict({"label": [[0] if kind == "tags" else 0], "n": [1]}, features)
        if kind == "arrow":
            table.map(cache_file_name=str(tmp_path / f"{name}.arrow"), function=dict)
        else:
            table.to_parquet(tmp_path / f"{name}.parquet")

    save("a", ["neg", "pos"])
    save("b", ["neg", "pos"])
    rows(recipe_of(tmp_path))
    save("c", ["pos", "neg"])
    rows(recipe_of(tmp_path, {"columns": ["n"]}))
    assert "classes" not in caplog.text
    rows(recipe_of(tmp_path))
    assert re.search(r"column `label` are \[0: neg, 1: pos\] in a\.\w+, but \[0: pos, 1: neg\] in c\.", caplog.text)


def test_a_column_may_be_called_on_or_no(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2))
    write(tmp_path / "mix.yaml", "sources: [{path: a.npy, format: {column: on}}]")
    assert in_order(tmp_path / "mix.yaml") == [{"on": 0}, {"on": 1}]
    assert in_order(recipe_of(tmp_path / "a.npy", {"format": {"column": "no"}})) == [{"no": 0}, {"no": 1}]
