"""Shards of every format, clean, messy and damaged, through streams."""

import gzip
import random
import re
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
import zstandard

import riffle
from tests.cases.streams import (
    batches,
    column,
    in_order,
    lines_of,
    recipe_of,
    rows,
    write,
    write_jsonl,
    write_parquet,
)
from tests.support.array_files import write_mds, write_tar
from tests.support.servers import write_recipe


def test_one_schema_holds_all_rows_of_shards_that_drift(tmp_path):
    write_jsonl(tmp_path / "0.jsonl", [{"note": None, "tags": [], "x": 1}] * 50_000 + [{"note": "late"}])
    write_jsonl(tmp_path / "1.jsonl", [{"tags": [{"k": 1}], "x": 1.5}])
    write_jsonl(tmp_path / "2.jsonl", [{"only": True}])

    found, nothing = in_order(recipe_of(tmp_path), 20_000), dict.fromkeys(["note", "tags", "x", "only"])

    assert found[:50_000] == [nothing | {"tags": [], "x": 1.0}] * 50_000
    assert found[50_000:] == [
        nothing | row for row in ({"note": "late"}, {"tags": [{"k": 1}], "x": 1.5}, {"only": True})
    ]
    write_jsonl(tmp_path / "3.jsonl", [{"x": "one"}])
    with pytest.raises(riffle.DataError, match=r"column 'x' .*3\.jsonl"):
        rows(recipe_of(tmp_path))


def test_a_line_far_over_the_limit_of_a_grpc_message_arrives_whole(tmp_path):
    texts = [str(n) for n in range(10_000)]
    texts[5000] = "0123456789" * 2_000_000
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert sorted(column("text", recipe_of(path))) == sorted(texts)


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "n,s\n1,é\n2,b\n"), ("a.jsonl", '{"n":1,"s":"é"}\n{"n":2,"s":"b"}\n')]
)
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path, name, text):
    clean = write(tmp_path / "clean" / name, text)
    saved = write(tmp_path / "saved" / name, "\ufeff" + text.rstrip().replace("\n", "\r\n"))
    [expected], [found] = batches(recipe_of(clean)), batches(recipe_of(saved))
    assert found.arrow.equals(expected.arrow)
    assert sorted(found["s"]) == ["b", "é"]


def test_clutter_and_empty_shards_add_no_rows(tmp_path):
    for n in range(4):
        write_parquet(tmp_path / f"part-{n}.parquet", {"id": [n]})
    write_parquet(tmp_path / "_temporary" / "part-0.parquet", {"id": [0]})
    write_parquet(tmp_path / "a.parquet", {"id": pa.array([], pa.string())})
    write(tmp_path / "_SUCCESS", "")
    write(tmp_path / ".part-0.crc", "crc")
    assert sorted(column("id", recipe_of(tmp_path))) == [0, 1, 2, 3]


def write_ids(path, ids):
    """A shard of the kind that the name says, whose first column holds `ids` in some form."""
    array, lines = np.array(ids), lines_of({"id": n} for n in ids).encode()
    match path.name.partition(".")[2]:
        case "parquet":
            write_parquet(path, {"id": ids})
        case "arrow":
            with pa.ipc.new_file(path, pa.schema([("id", pa.int64())])) as writer:
                writer.write_table(pa.table({"id": ids}))
        case "tar":
            write_tar(path, [(f"{n}.id", b"x") for n in ids])
        case "jsonl.gz":
            write(path, gzip.compress(lines))
        case "jsonl.zst":
            write(path, zstandard.compress(lines))
        case "h5":
            with h5py.File(path, "w") as file:
                file["id"] = array
        case "npy":
            np.save(path, array)
        case "npz":
            np.savez(path, id=array)
        case "mds":
            write_mds(path, {"id": "int"}, [{"id": n} for n in ids])


BINARY = ["parquet", "arrow", "tar", "h5", "npy", "npz", "mds"]


@pytest.mark.parametrize(
    ("suffix", "kept"), [*((suffix, 0.6) for suffix in [*BINARY, "jsonl.gz", "jsonl.zst"]), *((s, 0) for s in BINARY)]
)
def test_a_shard_that_is_cut_short_is_named_or_left_out_whole(tmp_path, caplog, suffix, kept):
    for shard in range(5):
        write_ids(tmp_path / f"{shard}.{suffix}", list(range(100 * shard, 100 * shard + 100)))
    bad = tmp_path / f"0.{suffix}"
    write(bad, bad.read_bytes()[: int(bad.stat().st_size * kept)])

    with pytest.raises(riffle.DataError, match=re.escape(str(bad))):
        rows(recipe_of(tmp_path))
    found = rows(recipe_of(tmp_path, on_error="skip"))
    assert sorted(int(next(iter(row.values()))) for row in found) == list(range(100, 500))
    assert f"Left out a damaged shard: {bad}" in caplog.text


def test_text_in_parquet_that_is_not_utf8_is_an_error_that_names_it(tmp_path, caplog):
    texts = pa.array([b"fine", b"\xff\xfe"]).view(pa.string())
    write_parquet(tmp_path / "bad.parquet", {"id": [0, 1], "text": texts})
    write_parquet(tmp_path / "good.parquet", {"id": [2], "text": ["fine"]})
    nested = write_parquet(tmp_path / "_nested.parquet", {"text": pa.ListArray.from_arrays([0, 2], texts)})

    for path in (tmp_path, nested):
        with pytest.raises(riffle.DataError, match=r"column 'text' of .*(bad|nested)\.parquet"):
            rows(recipe_of(path))
    assert sorted(column("id", recipe_of(tmp_path, {"columns": ["id"]}))) == [0, 1, 2]
    # `where` makes the scan read the column, so the scan finds the damage.
    assert column("id", recipe_of(tmp_path, {"where": [["text", "=", "fine"]]}, on_error="skip")) == [2]
    assert "bad.parquet" in caplog.text


def test_joined_parts_and_long_windows_give_every_row(tmp_path):
    parts = [lines_of({"id": n} for n in range(first, first + 10)).encode() for first in (0, 10, 20)]
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    long_window = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    contents = {
        "a.jsonl.gz": b"".join(map(gzip.compress, parts)),
        "a.jsonl.zst": b"".join(map(zstandard.compress, parts)),
        "long.jsonl.zst": long_window.compress(b"".join(parts)) + long_window.flush(),
    }
    for name, content in contents.items():
        assert column("id", recipe_of(write(tmp_path / name, content)), evaluation=True) == list(range(30))
    with pytest.raises(riffle.DataError, match="max_window"):
        rows(recipe_of(tmp_path / "long.jsonl.zst", {"format": {"max_window": "128MiB"}}))


def test_text_in_csv_stays_as_written_across_blocks(tmp_path):
    texts = random.Random(0).choices(["null", "NA", "007", "a\n" * 200, 'say "hi",\r\n1,2\n' * 30], k=18_000)
    quoted = ('"' + text.replace('"', '""') + '"' if "\n" in text else text for text in texts)
    path = write(tmp_path / "a.csv", "id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(quoted)))

    assert path.stat().st_size > 3_000_000
    assert sorted((row["id"], row["text"]) for row in rows(recipe_of(path))) == list(enumerate(texts))


def test_hive_folders_below_the_source_are_columns(tmp_path):
    table = tmp_path / "run=7" / "table"
    for year in (2023, 2024):
        write_parquet(table / f"year={year}" / "0.parquet", {"id": range(year * 100, year * 100 + 50)})

    [batch] = batches(recipe_of(table, {"where": [["year", "=", 2024]]}), evaluation=True)

    assert batch.arrow.schema == pa.schema([("id", pa.int64()), ("year", pa.int32())])
    assert batch.rows() == [{"id": n, "year": 2024} for n in range(202400, 202450)]
    assert column("year", recipe_of(table, {"columns": ["year"]}), evaluation=True) == [2023] * 50 + [2024] * 50
    either = [[["year", "=", 2024], ["id", "<", 202401]], [["id", "=", 202307]]]
    assert column("id", recipe_of(table, {"where": either}), evaluation=True) == [202307, 202400]


def write_array(path, array):
    flat = pa.array(array.ravel())
    if path.suffix == ".npy":
        np.save(path, np.asfortranarray(array) if path.stem == "fortran" else array)
    elif path.suffix == ".npz":
        np.savez_compressed(path, array=array)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            chunks = {"chunks": (2, 3, 2), "compression": "gzip"} if path.stem == "chunked" else {}
            file.create_dataset("array", data=array, dtype=array.dtype.newbyteorder(">" if chunks else "<"), **chunks)
    elif path.suffix == ".mds":
        write_mds(path, {"array": f"ndarray:{array.dtype}:3,4"}, [{"array": row} for row in array])
    elif path.suffix == ".arrow":
        table = pa.table({"array": pa.FixedShapeTensorArray.from_numpy_ndarray(array)})
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        write_parquet(path, {"array": pa.array(array.tolist(), pa.list_(pa.list_(flat.type)))})
    return path


@pytest.mark.parametrize(
    "name", ["a.npy", "fortran.npy", "a.npz", "a.h5", "chunked.h5", "a.mds", "a.arrow", "a.parquet"]
)
@pytest.mark.parametrize(("dtype", "window"), [("uint8", "1GiB"), ("float32", "all")])
def test_arrays_keep_their_shape_and_dtype(tmp_path, name, dtype, window):
    array = np.arange(120).astype(dtype).reshape(10, 3, 4)
    found = [
        batch["array"]
        for batch in batches(recipe_of(write_array(tmp_path / name, array), shuffle={"window": window}), 4)
    ]

    assert [(each.shape, each.dtype) for each in found] == [((rows, 3, 4), dtype) for rows in (4, 4, 2)]
    assert sorted(np.concatenate(found).tolist()) == array.tolist()


def test_rows_of_many_megabytes_arrive_whole(tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (3, 6, 1024, 1024), np.uint8)
    found = batches(recipe_of(write_array(tmp_path / "a.h5", array)), 2, evaluation=True)
    assert np.array_equal(np.concatenate([batch["array"] for batch in found]), array)


@pytest.mark.slow
def test_a_binary_column_may_pass_2_gib_in_one_batch(tmp_path, serve):
    size, count = 64 << 20, 33
    with pq.ParquetWriter(
        tmp_path / "a.parquet",
        pa.schema([("blob", pa.binary())]),
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
    ) as writer:
        for n in range(count):
            writer.write_table(pa.table({"blob": [bytes([n]) * size]}))

    server = serve(write_recipe(tmp_path / "mix.yaml", recipe_of(tmp_path / "a.parquet")), "--memory", "6GiB")
    [batch] = batches("mix", count, server=server.address)

    blobs = (np.frombuffer(blob.as_buffer(), np.uint8) for blob in batch.arrow["blob"])
    assert sorted((blob.min(), blob.max(), len(blob)) for blob in blobs) == [(n, n, size) for n in range(count)]


def test_rows_with_no_columns_at_all_are_refused(tmp_path):
    with pytest.raises(riffle.DataError, match="column"):
        rows(recipe_of(write_jsonl(tmp_path / "a.jsonl", [{}, {}])))


def test_the_example_of_text_options_in_the_manual_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "text-formats.md").read_text("utf-8")
    [example] = re.findall(r"```yaml\n(.*?)```", page, re.S)
    write(tmp_path / yaml.safe_load(example)["sources"][0]["path"], "postcode;price\n10115;1,5\n")
    assert rows(str(write(tmp_path / "recipe.yaml", example))) == [{"postcode": "10115", "price": 1.5}]


def test_folders_written_by_datasets_give_its_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {
            "text": datasets.Value("string"),
            "label": datasets.ClassLabel(names=["no", "yes"]),
            "grid": datasets.Array2D((2, 2), "int16"),
            "meta": {"tags": datasets.Sequence(datasets.Value("string"))},
        }
    )
    given = [
        {"text": f"t{n}", "label": n % 2, "grid": [[n, 1], [2, 3]], "meta": {"tags": ["a"] * (n % 3)}}
        for n in range(30)
    ]
    splits = {
        "train": datasets.Dataset.from_list(given[:20], features),
        "test": datasets.Dataset.from_list(given[20:], features),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda _: {"text": "a cached copy"})
    write(tmp_path / "hub" / "README.md", "# A dataset\n")
    for name, split in splits.items():
        split.to_parquet(write(tmp_path / "hub" / "data" / f"{name}-00000-of-00001.parquet", ""))

    for folder in ("saved", "hub"):
        assert in_order(recipe_of(tmp_path / folder)) == given[:20]
        [batch] = batches(recipe_of(tmp_path / folder), split="test", evaluation=True)
        assert batch.rows() == given[20:]
        assert (batch["grid"].shape, batch["grid"].dtype) == ((10, 2, 2), "int16")
