import importlib.util
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

from riffle import DataError, Unavailable
from riffle_server.formats.base import VALUES_PER_ROW
from riffle_server.formats.contract import check_format
from riffle_server.formats.tables import arrow
from riffle_server.formats.tables.arrow import Arrow
from riffle_server.formats.tables.parquet import Parquet
from tests.support.format_reading import damaged_copies, pieces_of, read_pieces, read_table, shard_at

FORMAT = Arrow()


@pytest.fixture(params=[pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
def write(request, tmp_path):
    def write(table, batch_rows=None, **options):
        return write_batches(request.param, tmp_path / "part.arrow", table.to_batches(batch_rows), table, **options)

    return write


def write_batches(new_writer, path, batches, like, **options):
    with new_writer(path, like.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path


def sample(rows, text_bytes=10):
    return pa.table(
        {
            "id": range(rows),
            "label": pa.array(["cat", "dog"][n % 2] for n in range(rows)).dictionary_encode(),
            "nested": [{"a": [n, None], "b": "x"} for n in range(rows)],
            "text": [str(n).ljust(text_bytes) for n in range(rows)],
        }
    )


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"compression": "lz4"}, {"use_legacy_format": True}])
def test_small_batches_are_joined_and_each_piece_is_one_request(write, options):
    table = sample(2500, text_bytes=1050)
    shard = shard_at(FORMAT, write(table, 100, **options))
    scan = FORMAT.scan(shard)

    assert [piece.rows for piece in pieces_of(scan)] == [1000, 1000, 500]
    read = read_pieces(FORMAT, shard, scan)
    assert read.equals(table)
    assert read["text"].num_chunks == 3

    shard.file.ranges.clear()
    assert read_pieces(FORMAT, shard, scan, ["text", "id"]).equals(table.select(["text", "id"]))
    assert len(shard.file.ranges) == 3


def test_the_contract_is_kept(write):
    check_format(FORMAT, write(sample(9), 4), sample(9).to_pylist())


def test_less_common_types_come_as_they_were_written(write):
    table = pa.table(
        {
            "nothing": pa.nulls(4),
            "view": pa.array(["a long enough text to leave the view"] * 4, pa.string_view()),
            "map": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int8())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24).reshape(4, 2, 3)),
            "large": pa.array([[1.5]] * 4, pa.large_list(pa.float32())),
            "labels": pa.array([["a"], ["b"]] * 2, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        }
    )
    path = write(table, 2)
    assert read_table(FORMAT, path).equals(table)
    for name in table.column_names:
        assert read_table(FORMAT, path, [name]).equals(table.select([name]))


def test_the_scan_passes_over_the_bodies_of_large_batches(write):
    shard = shard_at(FORMAT, write(pa.table({"a": np.arange(1 << 19)}), 1 << 17))
    assert len(FORMAT.scan(shard).pieces) == 4
    assert sum(stop - start for start, stop in shard.file.ranges) < 50_000


def test_a_huge_batch_comes_in_parts(write, monkeypatch):
    monkeypatch.setattr(arrow, "HUGE_PIECE_BYTES", 2000)
    monkeypatch.setattr(arrow, "READ_BATCH_BYTES", 1000)
    table = pa.table({"a": np.arange(500)})
    read = read_table(FORMAT, write(table))
    assert read.equals(table)
    assert [len(chunk) for chunk in read["a"].chunks] == [125] * 4


def test_a_shard_of_no_rows_has_a_schema_and_no_pieces(write):
    table = pa.table({"a": pa.array([], pa.int8())})
    scan = FORMAT.scan(shard_at(FORMAT, write(table)))
    assert (scan.schema, len(scan.pieces)) == (table.schema, 0)


def test_feather_is_read_and_its_first_version_is_refused(tmp_path):
    feather.write_feather(sample(10), tmp_path / "new.feather")
    assert read_table(FORMAT, tmp_path / "new.feather").equals(sample(10))

    (tmp_path / "old.feather").write_bytes(b"FEA1" + bytes(100) + b"FEA1")
    with pytest.raises(DataError, match="version 1"):
        read_table(FORMAT, tmp_path / "old.feather")


@pytest.mark.parametrize(
    ("new_writer", "words"),
    [(pa.ipc.new_stream, ["a", "ab", "abc", "x", "xy", "a"]), (pa.ipc.new_file, ["a", "ab", "abc"])],
)
def test_each_batch_gets_the_dictionary_that_was_in_force(tmp_path, new_writer, words):
    batches = [pa.record_batch({"letter": pa.array(list(word)).dictionary_encode()}) for word in words]
    path = write_batches(new_writer, tmp_path / "a.arrow", batches, batches[0], emit_dictionary_deltas=True)
    assert read_table(FORMAT, path)["letter"].to_pylist() == list("".join(words))


def test_lists_of_numbers_that_seem_regular_are_marked(write):
    columns = {
        "before": [{"a": 1, "b": ["x"]}] * 4,
        "image": [[[1, 2, 3], [4, 5, 6]]] * 4,
        "ragged": [[1], [1, 2], [1], [1]],
        "differs_by_batch": [[1], [1], [1, 2], [1, 2]],
        "missing": [[1, 2], None, [1], [1]],
    }
    schema = FORMAT.scan(shard_at(FORMAT, write(pa.table(columns), 2))).schema
    marks = {field.name: (field.metadata or {}).get(VALUES_PER_ROW) for field in schema}
    assert marks == dict.fromkeys(columns) | {"image": b"6"}


def test_a_shard_cut_at_any_eighth_byte_is_refused(write, tmp_path):
    content = write(sample(4), 2).read_bytes()
    for size in range(0, len(content), 8):  # every message starts at one of these
        path = tmp_path / f"{size}.arrow"
        path.write_bytes(content[:size])
        with pytest.raises(DataError, match=path.name):
            FORMAT.scan(shard_at(FORMAT, path))


def test_two_streams_in_one_file_are_refused_rather_than_half_read(tmp_path):
    path = write_batches(pa.ipc.new_stream, tmp_path / "a.arrow", sample(2).to_batches(), sample(2))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="follow the end"):
        read_table(FORMAT, path)


def test_an_offset_outside_its_buffer_is_refused(write):
    path = write(pa.table({"text": ["abc", "defg", "hi"]}))
    path.write_bytes(path.read_bytes().replace(struct.pack("<4i", 0, 3, 7, 9), struct.pack("<4i", 0, 3, 700, 9)))
    with pytest.raises(DataError, match=path.name):
        read_table(FORMAT, path)


def test_a_storage_fault_comes_out_as_itself(write):
    shard = shard_at(FORMAT, write(sample(4)))
    scan = FORMAT.scan(shard)
    shard.file.fault = Unavailable("the store did not answer")
    with pytest.raises(Unavailable):
        read_pieces(FORMAT, shard, scan)
    with pytest.raises(Unavailable):
        FORMAT.scan(shard)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_damaged_shard_gives_a_data_error_or_valid_rows(write, tmp_path, compression):
    refused = 0
    for number, content in enumerate(damaged_copies(write(sample(6), 3, compression=compression).read_bytes(), 300)):
        path = tmp_path / f"{number}.arrow"
        path.write_bytes(content)
        try:
            read_table(FORMAT, path).validate(full=True)
        except DataError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 100


WRITE_WITH_DATASETS = """
import sys
import datasets as d
from riffle_server.formats.tables.arrow import Arrow
from riffle_server.formats.tables.parquet import Parquet
from tests.support.format_reading import read_table
import pyarrow as pa

folder = sys.argv[1]
features = d.Features(
    grid=d.Array2D((2, 3), "uint8"),
    pair=d.List(d.Value("int32"), length=2),
    inner={"grid": d.Array2D((1, 1), "int16")},
    label=d.ClassLabel(names=["a", "b"]),
)
rows = [{"grid": [[n] * 3] * 2, "pair": [n, -n], "inner": {"grid": [[n]]}, "label": n % 2} for n in range(6)]
dataset = d.Dataset.from_list(rows, features)
dataset.save_to_disk(folder, num_shards=1)
dataset.to_parquet(f"{folder}/data.parquet")
for format, name in [(Arrow(), "data-00000-of-00001.arrow"), (Parquet(), "data.parquet")]:
    table = read_table(format, f"{folder}/{name}")
    with pa.ipc.new_file(f"{folder}/{name}.seen", table.schema) as writer:
        writer.write_table(table)
"""


def test_shards_from_datasets_read_the_same_with_and_without_it_imported(tmp_path, request):
    if not importlib.util.find_spec("datasets"):
        pytest.skip("datasets is not installed")
    subprocess.run([sys.executable, "-c", WRITE_WITH_DATASETS, tmp_path], check=True, cwd=request.config.rootpath)
    rows = [{"grid": [[n] * 3] * 2, "pair": [n, -n], "inner": {"grid": [[n]]}, "label": n % 2} for n in range(6)]

    for format, name in [(FORMAT, "data-00000-of-00001.arrow"), (Parquet(), "data.parquet")]:
        table = read_table(format, tmp_path / name)
        assert table.to_pylist() == rows
        assert table.schema.field("grid").metadata == {VALUES_PER_ROW: b"6"}
        assert table.schema.field("pair").type == pa.list_(pa.int32(), 2)
        assert table.equals(pa.ipc.open_file(tmp_path / f"{name}.seen").read_all(), check_metadata=True)
