import gzip
import os
import subprocess
import sys
import zlib

import pytest

from riffle import DataError, RecipeError
from riffle_server.formats.contract import check_format
from riffle_server.formats.records.tfrecord import TfRecord
from tests.server.catalog.reading import Machine
from tests.support.format_reading import damaged_copies, read_table, shard_at
from tests.support.record_files import example, framed, some_rows
from tests.support.streamed import advice, recipe_for, streamed

pytest.importorskip("google_crc32c")
ROWS = some_rows()


def write(path, rows, compress=bytes):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(compress(framed(example(row) if isinstance(row, dict) else row for row in rows)))
    return path


@pytest.mark.parametrize(("compress", "pieces"), [(bytes, 2), (gzip.compress, 1), (zlib.compress, 1)])
def test_it_keeps_the_contract(tmp_path, compress, pieces):
    path = write(tmp_path / "a.tfrecord", ROWS, compress)
    check_format(TfRecord(), path, ROWS)
    assert len(TfRecord().scan(shard_at(TfRecord(), path)).pieces) == pieces


def test_feature_lists_are_lists_of_steps(tmp_path):
    steps = [{"reward": [1.0, 2.0], "joints": [[1, 2], [3]]}, {"reward": [], "joints": [[]]}]
    path = write(tmp_path / "a.tfrecord", [example({"id": n}, each) for n, each in enumerate(steps)])
    check_format(TfRecord(), path, [{"id": n} | each for n, each in enumerate(steps)])


def test_a_first_length_that_looks_like_gzip_is_a_length(tmp_path):
    path = write(tmp_path / "a.tfrecord", [bytes(0x8B1F)])
    assert read_table(TfRecord({"records": "bytes"}), path).to_pylist() == [{"record": bytes(0x8B1F)}]


@pytest.mark.parametrize("name", ["set-{}.tfrecord-00000-of-00001", "{}-00000-of-00001", "{}.tfrecords"])
def test_a_folder_gives_its_splits_from_disk_and_s3(tmp_path, s3, name):
    write(tmp_path / "d" / name.format("train"), [{"id": 1}])
    write(tmp_path / "d" / name.format("test"), [{"id": 2}])
    (tmp_path / "d/dataset_info.json").write_text("{}")
    if "tfrecord" in name:
        (tmp_path / "d/features.json").write_text('{"a": 1}')
    for keys in ({"path": "d"}, {"path": s3.upload(tmp_path / "d"), "storage": s3.options}):
        assert Machine(tmp_path).by_split("id", **keys) == {"train": [1], "test": [2]}


def test_a_folder_that_also_holds_a_table_gives_the_table_as_it_did(tmp_path):
    write(tmp_path / "d/a.tfrecord", [{"id": 1}])
    (tmp_path / "d/a.jsonl").write_text('{"id": 2}')
    reading = Machine(tmp_path).read("d")
    assert reading["id"] == [2] and "a.tfrecord" in reading.notes[0]
    assert Machine(tmp_path).read("d", format="tfrecord")["id"] == [1]


def test_a_run_of_release_1_0_keeps_the_files_that_it_took_for_the_data(tmp_path, release, private_server):
    write(tmp_path / "d/a.tfrecord", [{"id": 9}])
    (tmp_path / "d/rows.json").write_text('[{"id": 1}, {"id": 2}]')
    recipe = recipe_for(tmp_path / "d")
    [first] = release.read(recipe, 1, batch_size=1)
    assert streamed(tmp_path / "d", resume=first["checkpoint"]).rows == [{"id": 2}]
    assert streamed(tmp_path / "d").rows == [{"id": 9}]


def test_a_feature_is_a_list_in_all_shards_if_it_is_in_one(tmp_path):
    write(tmp_path / "d/0.tfrecord", [example({"label": 7}, {"xy": [1, 2]}), {"other": 1}])
    write(tmp_path / "d/1.tfrecord", [example({"label": [1, 2]}, {"xy": [[3, 4]]})])
    reading = Machine(tmp_path).read("d")
    assert (reading["label"], reading["xy"]) == ([[7], None, [1, 2]], [[[1], [2]], None, [[3, 4]]])
    assert Machine(tmp_path).read("d/0.tfrecord", format={"lists": ["label"]})["label"] == [[7], None]


def test_a_stream_gets_arrays_text_and_raw_records(tmp_path, private_server):
    path = write(tmp_path / "a.tfrecord", [{"x": [1.0, 2.0], "text": "é".encode()}])
    assert streamed(path, format={"text": ["text"]}).rows == [{"text": "é", "x": [1.0, 2.0]}]
    with pytest.raises(DataError, match=r"record 0 .* is not a tf\.train\.Example") as error:
        streamed(write(tmp_path / "b.tfrecord", [b" a line"]), on_error="skip")  # which parses, as unknown fields
    assert streamed(tmp_path / "b.tfrecord", format=advice(error.value, "records")).rows == [{"record": b" a line"}]


def test_values_that_do_not_fit_their_column_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"feature 'x' of .*a\.tfrecord has another type in record 1"):
        read_table(TfRecord(), write(tmp_path / "a.tfrecord", [{"x": 1}, {"x": 1.5}]))
    with pytest.raises(DataError, match=r"b\.tfrecord has bytes that are no text"):
        read_table(TfRecord({"text": ["x"]}), write(tmp_path / "b.tfrecord", [{"x": b"\xff"}]))


def test_any_changed_byte_is_found(tmp_path):
    content = framed(map(example, some_rows(3, 20)))
    for number, copy in enumerate(damaged_copies(content, 100)):
        if not content.startswith(copy):
            (path := tmp_path / f"{number}.tfrecord").write_bytes(copy)
            with pytest.raises(DataError, match=path.name):
                read_table(TfRecord(), path)


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    path = write(tmp_path / "a.tfrecord", [{"id": 1}])
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(RecipeError, match=r'pip install "riffle-data\[tfrecord\]"'):
        read_table(TfRecord(), path)


WRITE_WITH_TENSORFLOW = """
import ast, sys, tensorflow as tf

def feature(values):
    values = values if isinstance(values, list) else [values]
    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0]) if values else int]
    return {kind: {"value": values}}

rows = [{name: feature(values) for name, values in row.items()} for row in ast.literal_eval(sys.stdin.read())]
for compression in ("", "GZIP", "ZLIB"):
    with tf.io.TFRecordWriter(f"examples{compression}.tfrecord", compression) as writer:
        for row in rows:
            writer.write(tf.train.Example(features={"feature": row}).SerializeToString())
with tf.io.TFRecordWriter("sequence.tfrecord") as writer:
    steps = {"feature_list": {name: {"feature": [row[name] for row in rows]} for name in ("id", "tokens")}}
    context = {"feature": {"box": rows[0]["box"]}}
    writer.write(tf.train.SequenceExample(context=context, feature_lists=steps).SerializeToString())
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_files_that_tensorflow_wrote_keep_the_contract(tmp_path):
    """TENSORFLOW_PYTHON may name an interpreter that has it already."""
    if not (python := os.environ.get("TENSORFLOW_PYTHON")):
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "tensorflow"], check=True)
        python = tmp_path / "tensorflow/bin/python"
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", "tensorflow-cpu"], check=True)
    subprocess.run([python, "-c", WRITE_WITH_TENSORFLOW], input=repr(ROWS), text=True, cwd=tmp_path, check=True)
    for compression in ("", "GZIP", "ZLIB"):
        check_format(TfRecord(), tmp_path / f"examples{compression}.tfrecord", ROWS)
    steps = {name: [row[name] for row in ROWS] for name in ("id", "tokens")}
    check_format(TfRecord(), tmp_path / "sequence.tfrecord", [{"box": ROWS[0]["box"]} | steps])
