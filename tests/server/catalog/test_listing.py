import json
import re
import unicodedata

import fsspec
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import yaml

from riffle import DataError, RecipeError
from riffle_server.catalog.listing import list_shards
from riffle_server.recipe.parse import parse_recipe
from riffle_server.recipe.splits import canonical_split
from riffle_server.storage.access import Storage


class Data:
    def __init__(self, folder):
        self.folder = folder

    def write(self, names, content="one row of text\n"):
        for name in names.split() if isinstance(names, str) else names:
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def listing(self, path=".", **keys):
        return listing_of(path, str(self.folder), **keys)

    def names(self, path=".", **keys):
        return names_in(self.listing(path, **keys))

    def pasted(self, path="."):
        """What each `path:` that the error offers gives."""
        with pytest.raises(RecipeError) as error:
            self.listing(path)
        return [self.names(yaml.safe_load(offer)) for offer in re.findall(r"`path: (.*?)`", str(error.value))]


def listing_of(path, base="/", **keys):
    return list_shards(parse_recipe({"sources": [{"path": path, **keys}]}, base, "mix").sources[0], Storage())


def names_in(listing):
    return {split: " ".join(shard.name for shard in shards) for split, shards in listing.splits.items()}


def mds_index(*basenames, zipped=False):
    shards = [
        {
            "format": "mds",
            "raw_data": {"basename": name, "bytes": 3},
            "zip_data": {"basename": f"{name}.zstd"} if zipped else None,
        }
        for name in basenames
    ]
    return json.dumps({"shards": shards, "version": 2})


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path / "copy [1] {a,b}")  # the recipe's own folder is never a pattern


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (".", "B-10.JSONL a-08.jsonl a-09.jsonl a-10.jsonl sub/a-08.jsonl"),
        ("a-09.jsonl", "a-09.jsonl"),
        ("*.jsonl", "a-08.jsonl a-09.jsonl a-10.jsonl"),
        ("a-?[89].jsonl", "a-08.jsonl a-09.jsonl"),
        ("**/a-08.jsonl", "a-08.jsonl sub/a-08.jsonl"),
        ("s*", "sub/a-08.jsonl"),
        ("a-{08..10}.jsonl", "a-08.jsonl a-09.jsonl a-10.jsonl"),
        ("{a-10,sub/a-08}.jsonl", "a-08.jsonl a-10.jsonl"),
        ("a-{08..09}.jsonl::B-10.JSONL", "B-10.JSONL a-08.jsonl a-09.jsonl"),
        (["sub", "a-09.jsonl"], "a-08.jsonl a-09.jsonl"),
        (["sub", "a-08.jsonl"], "d/a-08.jsonl sub/a-08.jsonl"),
        ("sub\\a-08.jsonl", "a-08.jsonl"),
    ],
)
def test_each_form_of_path_gives_its_shards_in_order(data, path, expected):
    data.write("d/a-08.jsonl d/a-09.jsonl d/a-10.jsonl d/B-10.JSONL d/sub/a-08.jsonl")
    assert names_in(listing_of(path, f"{data.folder}/d")) == {"train": expected}


def test_a_file_that_exists_wins_over_its_reading_as_a_pattern(data):
    data.write(["a[1].csv", "a1.csv", "b{1,2}.csv"])
    assert data.names(["a[1].csv", "b{1,2}.csv"]) == {"train": "a[1].csv b{1,2}.csv"}


def test_a_glob_for_files_also_takes_folders_named_like_them(data):
    data.write("a.parquet b.parquet/part-0.parquet b.parquet/x/y/part-0.parquet")
    assert data.names("*.parquet") == {"train": "a.parquet b.parquet/part-0.parquet b.parquet/x/y/part-0.parquet"}


def test_clutter_is_passed_over_and_an_empty_shard_is_listed(data):
    data.write("_d/b.csv _d/_SUCCESS _d/.b.csv.crc _d/_temporary/b.csv _d/README.md _d/LICENSE _d/Thumbs.db")
    data.write("_d/~$b.csv _d/__MACOSX/b.csv _d/manifest.txt _d/mix.yaml _d/dataset_info.json")
    data.write("_d/a.csv", "")
    assert data.names("_d") == {"train": "a.csv b.csv"}
    assert data.listing("_d").notes == ()
    assert data.names("_*/_t*/*.csv") == {"train": "_d/_temporary/b.csv"}


def test_what_might_be_data_is_passed_over_with_a_note(data):
    data.write("a.parquet a_stats.json b.parquet.tmp")
    assert data.names() == {"train": "a.parquet"}
    assert "a_stats.json, b.parquet.tmp" in data.listing().notes[0]


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ("train.csv test.csv categories.json", ".", {"train": "train.csv", "test": "test.csv"}),
        ("train.csv val.csv", "*.csv", {"train": "train.csv", "validation": "val.csv"}),
        ("a.csv x_dev2.csv", ".", {"train": "a.csv", "validation": "x_dev2.csv"}),
        ("latest.csv interval.csv", ".", {"train": "interval.csv latest.csv"}),
        ("train/unit_test.csv Test/0.csv", ".", {"train": "train/unit_test.csv", "test": "Test/0.csv"}),
        ("human_eval/train.csv", ".", {"train": "human_eval/train.csv"}),
        ("env=test/a.csv", ".", {"train": "env=test/a.csv"}),
        ("split=test/a.csv", ".", {"test": "split=test/a.csv"}),
        ("train.csv test.csv", "test.csv", {"train": "test.csv"}),
        ("train.csv test.csv", ["train.csv", "test.csv"], {"train": "test.csv train.csv"}),
        ("train-0.csv test-0.csv", "test-*.csv", {"train": "test-0.csv"}),
        ("test-0.csv", "*.csv", {"test": "test-0.csv"}),
        ("train.csv test.csv", {"train": "."}, {"train": "train.csv"}),
        (
            "train.csv test.csv",
            {"train": "test.csv", "dev": "train.csv"},
            {"train": "test.csv", "validation": "train.csv"},
        ),
        ("a/0.csv b/0.csv", {"test": "a", "train": "b"}, {"train": "0.csv", "test": "test/0.csv"}),
        ("c4-train.00000-of-00001.json.gz", ".", {"train": "c4-train.00000-of-00001.json.gz"}),
        ("part-00000-of-00001.pq", ".", {"train": "part-00000-of-00001.pq"}),
        (
            "train-00000-of-00001-3fa9.pq extra-00000-of-00001.pq",
            ".",
            {"train": "train-00000-of-00001-3fa9.pq", "extra": "extra-00000-of-00001.pq"},
        ),
        (
            "train_sft-00000-of-00001.pq train_gen-00000-of-00001.pq",
            ".",
            {"train_sft": "train_sft-00000-of-00001.pq", "train_gen": "train_gen-00000-of-00001.pq"},
        ),
        (
            "s-1/train-00000-of-00001.pq s-10/train-00000-of-00001.pq",
            ".",
            {"train": "s-1/train-00000-of-00001.pq s-10/train-00000-of-00001.pq"},
        ),
    ],
)
def test_names_decide_splits_unless_files_are_named_outright(data, files, path, expected):
    data.write(files)
    assert data.names(path) == expected


def test_a_split_has_one_name():
    assert [canonical_split(name) for name in ("val", "Dev", "testing", "Other")] == [
        "validation",
        "validation",
        "test",
        "Other",
    ]


@pytest.mark.parametrize(
    ("files", "offers"),
    [
        ("a.csv b.jsonl", ["a.csv", "b.jsonl"]),
        ("train.csv all.csv", ["train.csv", "all.csv train.csv"]),
        ("train_labels.csv 0.tar", ["0.tar", "train_labels.csv"]),
        ("train_test.csv", ["train_test.csv"]),
        (
            "a_train.csv b_train.csv c_train.csv d_train.csv x.csv",
            [
                "a_train.csv b_train.csv c_train.csv d_train.csv",
                "a_train.csv b_train.csv c_train.csv d_train.csv x.csv",
            ],
        ),
        (
            "de/train-00000-of-00001.pq en/train-00000-of-00001.pq",
            ["train-00000-of-00001.pq", "de/train-00000-of-00001.pq en/train-00000-of-00001.pq"],
        ),
    ],
)
def test_an_ambiguous_folder_offers_paths_that_work(data, files, offers):
    data.write(files)
    assert data.pasted() == [{"train": offer} for offer in offers]


def test_configs_that_a_dataset_card_declares_are_not_joined(data):
    data.write("main/train.jsonl socratic/train.jsonl")
    assert data.names() == {"train": "main/train.jsonl socratic/train.jsonl"}
    data.write("README.md", "---\nconfigs:\n- config_name: main\n- config_name: socratic\n---\n")
    with pytest.raises(RecipeError, match="several configs of a dataset: main, socratic"):
        data.listing()


def test_a_stated_format_picks_its_files_or_else_takes_what_is_there(data):
    data.write("mixed/a.csv mixed/b.jsonl plain/part-0 plain/part-1")
    assert data.names("mixed", format="csv") == {"train": "a.csv"}
    assert [shard.format.name for shard in data.listing("plain", format="jsonl").splits["train"]] == ["jsonl"] * 2


@pytest.mark.parametrize("path", ["000000_0", "."])
def test_a_file_with_no_suffix_is_told_by_its_content(data, path):
    data.write("000000_0", b"PAR1\0\0")
    assert data.listing(path).splits["train"][0].format.name == "parquet"
    data.write("000000_0", b"\1\2\0\0")
    with pytest.raises(RecipeError, match="`format: jsonl`"):
        data.listing(path)


def test_token_files_keep_their_companions_and_a_headerless_npy_is_one(data):
    data.write("olmo/a.npy olmo/a.csv.gz trove/a.ds trove/a.ds.index", b"\1\0\2\0")
    data.write("arrays/a.npy", b"\x93NUMPY\1\0")
    found = [data.listing(folder).splits["train"] for folder in ("olmo", "trove", "trove/a.ds", "arrays")]
    assert [(shard.format.name, list(shard.companions)) for (shard,) in found] == [
        ("tokens", ["csv"]),
        ("tokens", ["index"]),
        ("tokens", ["index"]),
        ("npy", []),
    ]


@pytest.mark.parametrize("stated", [{}, {"format": "megatron"}])
@pytest.mark.parametrize("path", [".", "web", "web.idx", "web.bin", "*.bin", "*.idx", "w*", "*eb"])
def test_a_megatron_pair_is_one_shard_however_it_is_named(data, path, stated):
    data.write("web.idx web.bin web_train_indexmap_10ns_2048sl_1234s_doc_idx.npy")
    (shard,) = data.listing(path, **stated).splits["train"]
    assert (shard.name, shard.format.name) == ("web.idx", "megatron")
    assert shard.companions["bin"].path == f"{data.folder}/web.bin"


@pytest.mark.parametrize(
    ("files", "path", "missing"),
    [("a.idx", ".", "a.bin"), ("a.idx", "a", "a.bin"), ("a.bin", "a", "a.idx"), ("a.idx a.bin b.bin", ".", "b.idx")],
)
def test_half_a_megatron_pair_is_an_error(data, files, path, missing):
    data.write(files)
    with pytest.raises(DataError, match=missing):
        data.listing(path)


@pytest.mark.parametrize("name", ["manifest.txt", "web.txt", "web"])
@pytest.mark.parametrize(
    "content",
    [
        "# all of it\n\ntest.jsonl\n  sub/é b.jsonl  # the rest\npair\n".encode(),
        'test.jsonl\r\n"sub\\é b.jsonl"\r\npair.bin'.encode("utf-16"),
        "./test.jsonl\rsub/é b.jsonl\rpair.idx\r".encode("cp1252"),
        unicodedata.normalize("NFD", "test.jsonl\nsub/é b.jsonl\npair\n").encode("utf-8-sig"),
        "---\n- test.jsonl\n- 'sub/é b.jsonl'\n- pair\n".encode(),
        '["test.jsonl", "sub/é b.jsonl", "pair"]'.encode(),
    ],
    ids=range(6),
)
def test_a_manifest_means_the_same_however_it_was_saved(data, name, content):
    data.write(["d/test.jsonl", "d/sub/é b.jsonl", "d/pair.idx", "d/pair.bin", "d/unlisted.jsonl"])
    data.write(f"d/{name}", content)
    assert data.names(f"d/{name}") == {"train": "pair.idx test.jsonl é b.jsonl"}


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a.jsonl\n\nb.jsnol", 3),
        ("a.jsnol", 1),
        ("/moved/x\n/moved/y", 1),
        ("corpus_0O", 1),
        ("x_text_document", 1),
        ("corpus_00\noops", 2),
    ],
)
def test_a_manifest_with_a_wrong_line_is_never_read_as_a_corpus(data, content, line):
    data.write("a.jsonl corpus_00.idx corpus_00.bin")
    data.write("web.txt", content)
    with pytest.raises(RecipeError, match=rf"web.txt line {line}: .* does not exist.*`format: text`"):
        data.listing("web.txt")


@pytest.mark.parametrize(
    "content",
    [
        "",
        "First Citizen:\nSpeak, and/or see a.txt for more.\n",
        "emma\nolivia\n",
        "https://x.test/a\n",
        "- milk\n- eggs\n",
        "x" * 50_000,
    ],
    ids=range(6),
)
def test_a_corpus_is_not_taken_for_a_manifest(data, content):
    data.write("input.txt", content)
    assert data.names("input.txt") == {"train": "input.txt"}


def test_the_format_settles_what_a_text_file_is(data):
    data.write("a.jsonl")
    data.write("web.txt web.csv", "a.jsonl\n")
    assert data.names("web.txt", format="text") == {"train": "web.txt"}
    assert data.names("web.txt", format="jsonl") == {"train": "a.jsonl"}
    assert data.names("web.csv", format="manifest") == {"train": "a.jsonl"}


def test_a_manifest_in_a_folder_of_text_is_not_data(data):
    data.write("a.txt")
    data.write("manifest.txt files.txt", "a.txt\n")
    assert data.names() == {"train": "a.txt"}


@pytest.mark.parametrize(
    ("path", "manifest", "message"),
    [
        ("a-1.jsnol", "", r"mix, sources\[0\]: .*a-1.jsnol does not exist. Did you mean 'a-1.jsonl'"),
        ("a-{1..2}.jsonl", "", r"a-2.jsonl, which is part of a-\{1..2\}.jsonl, does not exist"),
        ("a-{1..99999999999}.jsonl", "", "stands for over"),
        ("*.csv", "", "matches no file"),
        ("empty", "", "holds no data files"),
        ([".", "a-1.jsonl"], "", "a-1.jsonl is listed twice"),
        ({"train": "a-1.jsonl", "test": "a-1.jsonl"}, "", "listed twice"),
        ("manifest.txt", "a-1.jsonl\n./a-1.jsonl", r"line 2: .*listed twice \(first at .*line 1\)"),
        ("manifest.txt", "# nothing", "lists nothing"),
        ("manifest.txt", "manifest.txt", "line 1: .*is a manifest too"),
        pytest.param("manifest.txt", "x" * 9000, "line 1: .*does not exist", id="long"),
        ("manifest.txt", "a-1.jsonl/x", "line 1: .*does not exist"),
    ],
)
def test_a_wrong_path_is_named_with_its_place(data, path, manifest, message):
    data.write("a-1.jsonl empty/_SUCCESS")
    data.write("manifest.txt", manifest)
    with pytest.raises(RecipeError, match=message):
        data.listing(path)


def test_an_option_that_the_format_lacks_is_told_with_its_place(data):
    data.write("a.parquet")
    with pytest.raises(RecipeError, match=r"sources\[0\]: format parquet has no option 'colour'"):
        data.listing(format={"colour": 1})


def test_a_saved_dataset_gives_only_the_files_of_its_state(data):
    data.write("dataset_dict.json", json.dumps({"splits": ["train", "dev", "hard"]}))
    for split in ("train", "dev", "hard"):
        data.write(f"{split}/0.arrow {split}/old.arrow {split}/cache-0123456789abcdef.arrow {split}/dataset_info.json")
        data.write(f"{split}/state.json", json.dumps({"_data_files": [{"filename": "0.arrow"}]}))
    assert data.names() == {"train": "train/0.arrow", "validation": "dev/0.arrow", "hard": "hard/0.arrow"}
    assert data.names("hard") == {"train": "0.arrow"}


def test_an_mds_shard_counts_once_and_must_be_there(data):
    data.write("index.json", mds_index("0/a.mds", "1/a.mds", "1/b.mds", zipped=True))
    data.write("0/index.json", mds_index("a.mds", zipped=True))
    data.write("0/a.mds 0/a.mds.zstd 1/a.mds.zstd 1/b.mds.zstd", "mds")
    data.write("1/b.mds", "m")  # half unpacked
    assert data.names() == data.names("index.json") == {"train": "0/a.mds 1/a.mds.zstd 1/b.mds.zstd"}
    assert data.names("0/*.mds*") == {"train": "a.mds"}

    (data.folder / "1/a.mds.zstd").unlink()
    with pytest.raises(DataError, match=r"1/a.mds.zstd is missing, but .*index.json lists it"):
        data.listing()
    data.write("index.json", mds_index("0/a.mds")[:-20])
    with pytest.raises(DataError, match=r"index\.json is damaged"):
        data.listing()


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


def test_a_long_manifest_in_a_store_takes_few_requests(tmp_path, monkeypatch):
    store, base = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{base}/{number}{suffix}": b"x" for number in range(200) for suffix in (".idx", ".bin")})
    store.pipe_file(f"{base}/manifest.txt", "\n".join(map(str, range(200))).encode())
    requests = []
    for method in ("stat", "is_folder"):
        original = getattr(Storage, method)
        monkeypatch.setattr(
            Storage, method, lambda self, path, call=original: requests.append(path) or call(self, path)
        )

    assert len(listing_of("manifest.txt", base).splits["train"]) == 200
    assert len(requests) < 40
    store.rm(base, recursive=True)


@pytest.mark.parametrize(
    ("folder", "counts"),
    [
        ("nlp/banking77", {"train": 1, "test": 1}),
        ("nlp/gsm8k", {"train": 1, "test": 1}),
        ("nlp/gap", {"development": 1, "validation": 1, "test": 1}),
        ("nlp/xcopa", {"validation": 3, "test": 3}),
        ("nlp/blimp", {"train": 12}),
        ("text/tinyshakespeare/input.txt", {"train": 1}),
        ("megatron", {"train": 2}),
        ("mds/naive", {"train": 2}),
        ("hdf5", {"train": 5}),
        ("webdataset", {"train": 3}),
    ],
)
def test_real_folders_give_their_splits(shared_data, folder, counts):
    assert {split: len(shards) for split, shards in listing_of(str(shared_data / folder)).splits.items()} == counts
