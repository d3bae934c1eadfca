import pytest

from riffle import RecipeError
from tests.server.catalog.helpers import listing_of, names_in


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
