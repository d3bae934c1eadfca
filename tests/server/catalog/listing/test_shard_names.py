import fsspec
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from riffle_server.catalog.listing.listing import list_shards
from riffle_server.recipe.parse import parse_recipe
from riffle_server.storage.access import Storage
from tests.server.catalog.helpers import listing_of, names_in


def test_partitions_are_typed_as_pyarrow_types_them(tmp_path):
    root = tmp_path / "run=1"
    for index, folder in enumerate(
        ["year=2023/id=07/lang=a%2Fb", "year=__HIVE_DEFAULT_PARTITION__/id=x", "year=01/id=7"]
    ):
        (root / folder).mkdir(parents=True)
        pq.write_table(pa.table({"n": [index]}), root / folder / f"{index}.parquet")
    rows = pyarrow.dataset.dataset(root, partitioning="hive").to_table().to_pylist()
    expected = {f"{row['n']}.parquet": {key: row[key] for key in ("year", "id", "lang")} for row in rows}

    for path in (str(root), [str(folder) for folder in root.iterdir()]):
        shards = listing_of(path).splits["train"]
        assert {shard.name.split("/")[-1]: shard.partition for shard in shards} == expected


@pytest.mark.parametrize("path", [".", "*/*.jsonl", "manifest.txt", "{a,b}/0.jsonl"])
def test_a_copy_in_a_store_has_the_same_names(data, path, tmp_path):
    store, base = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for name, content in {"a/0.jsonl": b"{}", "b/0.jsonl": b"{}", "manifest.txt": b"a/0.jsonl\nb/0.jsonl"}.items():
        data.write(name, content)
        store.pipe_file(f"{base}/{name}", content)
    assert names_in(listing_of(path, base)) == data.names(path) == {"train": "a/0.jsonl b/0.jsonl"}
    store.rm(base, recursive=True)


def test_a_copy_on_s3_has_the_same_names(data, s3):
    data.write(["lang=é n/a[1].idx", "lang=é n/a[1].bin", "lang=de/a.idx", "lang=de/a.bin", "_tmp/a.idx"])
    data.write("manifest.txt", "lang=é n/a[1]\nlang=de/\n")
    base = s3.upload(data.folder)
    for path in (".", "*/*.bin", "manifest.txt"):
        source = parse_recipe({"sources": [path], "storage": s3.options}, base, "mix").sources[0]
        listing = list_shards(source, Storage(source.storage))
        assert names_in(listing) == data.names(path)
        assert {shard.partition["lang"] for shard in listing.splits["train"]} == {"de", "é n"}


@pytest.mark.parametrize(
    ("spellings", "values"),
    [
        ("01 1 2", ["01", "1", "2"]),
        ("-0 0", ["-0", "0"]),
        ("%FE %FF", ["\\xfe", "\\xff"]),
        ("01 02", [1, 2]),
    ],
)
def test_no_two_folder_names_become_one_value(data, spellings, values):
    data.write([f"id={spelling}/a.csv" for spelling in spellings.split()])
    assert [shard.partition["id"] for shard in data.listing().splits["train"]] == values
