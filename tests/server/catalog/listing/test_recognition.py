import pytest

from riffle import DataError, RecipeError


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
