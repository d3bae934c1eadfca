"""What snapshots cost in reads and memory, and how they meet files that change under them."""

import os
from collections import Counter

import h5py
import numpy as np
import pytest

from riffle import DataError, RecipeError
from riffle_server.catalog.catalog import Catalog
from riffle_server.recipe.parse import parse_recipe
from riffle_server.stages.tokenize import TokenizeStage
from riffle_server.stages.tokens.tokenizer import Tokenizer
from riffle_server.storage.backends.local import LocalFile
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.state.store import Store
from tests.cases.streams import recipe_of, write, write_jsonl, write_parquet
from tests.cases.test_tokenizing import text_of, write_tokenizer
from tests.support.token_files import write_megatron, write_tntidx


@pytest.fixture
def scan(tmp_path):
    """Each call is a new start of a server, with the cache of those before."""

    def start(path, source=None, disk=1 << 30, **settings):
        catalog = Catalog(Store(str(tmp_path / "_state")), Cache(tmp_path / "_cache", disk))
        [snapshot] = catalog.find(parse_recipe(recipe_of(path, source, **settings), "/", "mix"), "train").snapshots
        return snapshot

    return start


@pytest.fixture
def bytes_read(monkeypatch):
    """By the name of the file."""
    counts, fetch = Counter(), LocalFile._fetch

    def counting(file, start, stop):
        counts[file.path.rpartition("/")[2]] += stop - start
        return fetch(file, start, stop)

    monkeypatch.setattr(LocalFile, "_fetch", counting)
    return counts


def values(snapshot, name):
    blocks = (snapshot.reader.rows(block, (name,)) for block in snapshot.block_numbers)
    return [value for block in blocks for _, [array] in block for value in array.to_pylist()]


def write_hdf5(path, columns, **options):
    with h5py.File(path, "w") as file:
        for name, data in columns.items():
            file.create_dataset(name, data=data, **options)
    return path


def test_text_is_read_once_to_scan_it(tmp_path, scan, bytes_read):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": n} for n in range(1000)])
    scan(path)
    assert bytes_read == {"a.jsonl": path.stat().st_size}


def test_a_shard_that_its_folder_rules_out_is_not_read_again(tmp_path, scan, bytes_read):
    for year in (2023, 2024):
        write_parquet(tmp_path / f"year={year}" / f"{year}.parquet", {"id": [year, -year]})
    scan(tmp_path)
    bytes_read.clear()

    assert values(scan(tmp_path, {"where": [["id", ">", 0], ["year", "=", 2024]]}), "id") == [2024]
    assert list(bytes_read) == ["2024.parquet"]


def test_only_shards_that_are_read_as_views_count_as_mappable(tmp_path, scan):
    array = np.zeros((4, 8), np.float32)
    np.save(tmp_path / "plain.npy", array)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(array))
    np.savez_compressed(tmp_path / "deflated.npz", a=array)
    write_hdf5(tmp_path / "plain.h5", {"a": array})
    write_hdf5(tmp_path / "swapped.h5", {"a": array.astype(">f4")})
    write_hdf5(tmp_path / "chunked.h5", {"a": array}, compression="gzip")
    write_megatron(tmp_path / "plain", [[1]])
    write_tntidx(tmp_path / "fairseq", [[1]], fairseq=True)
    write_parquet(tmp_path / "a.parquet", {"a": [1]})
    paths = [path for path in tmp_path.iterdir() if path.suffix != ".bin"]

    for _ in ("scanned", "cached"):
        assert {path.name for path in paths if scan(path).is_mappable} == {"plain.npy", "plain.h5", "plain.idx"}
    assert scan(tmp_path / "plain.npy", splits="3,1").is_mappable
    assert not scan(tmp_path / "plain.npy", splits={"train": 3, "test": 1}).is_mappable
    write_hdf5(tmp_path / "plain-wider.h5", {"a": array.astype(np.float64)})
    assert not scan(tmp_path / "plain*.h5").is_mappable


@pytest.mark.parametrize("rows", [10, 150_000])
def test_a_text_shard_that_is_touched_in_mid_run_is_read_on(tmp_path, scan, rows):
    path = write(tmp_path / "a.csv", "id\n" + "1234567\n" * rows)
    snapshot = scan(path)
    os.utime(path, (1, 1))
    assert values(snapshot, "id") == [1234567] * rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: write(path, "id\n1\n3\n"), "has changed"),
        (lambda path: write(path, 'id\n"1'), "has changed"),
        (lambda path: path.unlink(), "has vanished"),
    ],
)
def test_a_shard_that_changes_in_mid_run_is_named(tmp_path, scan, change, message):
    path = write(tmp_path / "a.csv", "id\n1\n2\n")
    snapshot = scan(path, on_error="skip")
    os.utime(path, (1, 1))
    assert values(snapshot, "id") == [1, 2]
    change(path)
    with pytest.raises(DataError, match=rf"a\.csv {message}"):
        values(snapshot, "id")


def test_a_large_parquet_file_does_not_pass_for_unchanged_by_its_footer(tmp_path, scan):
    ids, plain = np.arange(300_000), {"compression": "none", "use_dictionary": False}
    snapshot = scan(write_parquet(tmp_path / "a.parquet", {"id": ids}, **plain))
    ids[[70_000, 70_001]] = 70_001, 70_000
    os.utime(write_parquet(tmp_path / "a.parquet", {"id": ids}, **plain), (1, 1))
    with pytest.raises(DataError, match=r"a\.parquet was written to"):
        values(snapshot, "id")


@pytest.fixture
def texts_tokenized(monkeypatch):
    monkeypatch.setattr(TokenizeStage, "needs_worker", False)  # so that the calls can be seen
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, texts: seen.extend(texts.to_pylist()) or encode(self, texts))
    return seen


def test_each_text_is_tokenized_once_whatever_else_changes(tmp_path, scan, texts_tokenized):
    tokenize = {"tokenizer": write_tokenizer(tmp_path / "_tokenizer.json")}
    write_jsonl(tmp_path / "a.jsonl", [{"text": "w2"}])
    scan(tmp_path, tokenize=tokenize, pack={"length": 4})
    write_jsonl(tmp_path / "b.jsonl", [{"text": "w3", "url": "a new column"}])

    snapshot = scan(tmp_path, tokenize=tokenize, pack={"length": 8, "method": "best_fit"}, seed=1)

    assert values(snapshot, "input_ids") == [[2], [3]]
    assert texts_tokenized == ["w2", "w3"]


def test_a_lost_part_of_a_large_piece_is_made_again(tmp_path, scan, monkeypatch):
    monkeypatch.setattr("riffle_server.catalog.index.parts.PIECE_TOKENS", 10)
    documents = [[n] * 4 for n in range(2, 20)]
    path = write(tmp_path / "a.txt", "\n".join(map(text_of, documents)))
    snapshot = scan(path, tokenize={"tokenizer": write_tokenizer(tmp_path / "_tokenizer.json")})
    entries = sorted(tmp_path.glob("_cache/entries/tokens/*/*"))
    assert len(entries) == 6

    entries[2].unlink()
    assert values(snapshot, "input_ids") == documents


def test_tokens_that_cannot_fit_in_the_cache_are_refused(tmp_path, scan):
    path = write(tmp_path / "a.txt", "w2 " * 5000)
    with pytest.raises(RecipeError, match="Raise --disk"):
        scan(path, disk=4096, tokenize={"tokenizer": write_tokenizer(tmp_path / "_tokenizer.json")})


@pytest.mark.parametrize(("suffix", "write_shard"), [("parquet", write_parquet), ("h5", write_hdf5)])
def test_a_second_start_reads_no_shard_and_a_pass_opens_each_at_most_twice(tmp_path, scan, suffix, write_shard):
    shards, edges = 300, np.cumsum([0, *np.random.default_rng(0).integers(45, 56, 300)])
    for number in range(shards):
        write_shard(tmp_path / f"{number:03}.{suffix}", {"id": np.arange(edges[number], edges[number + 1])})
    scan(tmp_path)
    opens, requests = COUNTERS.opens, COUNTERS.requests

    snapshot = scan(tmp_path)
    assert (snapshot.rows, COUNTERS.opens, COUNTERS.requests) == (edges[-1], opens, requests)
    assert values(snapshot, "id") == list(range(edges[-1]))
    assert shards / 2 < COUNTERS.opens - opens <= 2 * shards


@pytest.mark.parametrize(("other", "offered"), [("val", "FILES"), ("development", ".../development.jsonl")])
def test_held_out_files_are_not_offered_for_training(tmp_path, scan, other, offered):
    for name in ("test", other):
        write_jsonl(tmp_path / "data" / f"{name}.jsonl", [{"id": 0}])
    with pytest.raises(RecipeError, match='no split "train"') as error:
        scan(tmp_path / "data")
    assert f"{{train: {offered}}}" in str(error.value)
    assert "`splits`" not in str(error.value)


def test_array_shards_that_disagree_are_noted(tmp_path):
    write_hdf5(tmp_path / "part0.h5", {"x": np.zeros((4, 3)), "labels": np.arange(4)})
    write_hdf5(tmp_path / "part1.h5", {"x": np.zeros((4, 3))})
    write_hdf5(tmp_path / "part2.h5", {"x": np.zeros((4, 5))})
    write_jsonl(tmp_path / "a.jsonl", [{"x": 0}])
    write_jsonl(tmp_path / "b.jsonl", [{"y": 0}])
    catalog = Catalog(Store(str(tmp_path / "_state")), Cache(tmp_path / "_cache", 1 << 30))

    def notes(pattern, **source):
        return catalog.find(parse_recipe(recipe_of(tmp_path / pattern, source), "/", "mix"), "train").notes

    missing, shapes = notes("*.h5")
    assert "column `labels` is in only 1 of 3 shards, such as part0.h5" in missing
    assert "column `x` has rows of shape [3] in part0.h5, but [5] in part2.h5" in shapes
    assert notes("part[01].h5", columns=["x"]) == notes("*.jsonl") == ()


def test_a_mistyped_dataset_is_told_those_that_exist(tmp_path, scan):
    path = write_hdf5(tmp_path / "a.h5", {"images": np.zeros((4, 3)), "labels": np.arange(4)})
    with pytest.raises(DataError, match=r"named 'lables'\. It has: images, labels\."):
        scan(path, {"format": {"name": "hdf5", "datasets": ["lables"]}})


@pytest.mark.parametrize(
    ("name", "content", "path", "advice"),
    [
        ("data/a.xlsx", b"PK\x03\x04\0\0", "data/a.xlsx", "Save it as CSV"),
        ("data/a.XLS", b"\xd0\xcf\x11\xe0\0\0", "data", "Save it as CSV"),
        ("mix.yaml", b"", "mix.yaml", "mix.yaml is empty. Write a recipe"),
    ],
)
def test_a_file_that_is_no_data_is_told_what_to_become(tmp_path, scan, name, content, path, advice):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RecipeError, match=advice):
        scan(tmp_path / path)


def test_a_missing_url_is_not_told_of_relative_paths(scan):
    with pytest.raises(RecipeError, match=r"does not exist\. Check the name of the bucket"):
        scan("memory://no-such-bucket/web/")
