import pytest

from tests.server.catalog.reading import advice

A, B = "a" * 40, "b" * 40
OF_2 = "train-00000-of-00002.pq train-00001-of-00002.pq"
OF_3 = "train-00000-of-00003.pq train-00001-of-00003.pq train-00002-of-00003.pq"


@pytest.mark.parametrize(
    ("files", "path", "warning", "advised"),
    [
        (f"{OF_2} {OF_3}", ".", "in sets of 2 and of 3", OF_2),
        (f"{OF_2} train.pq", ".", "train.pq is read as well as its parts", OF_2),
        ("x-0-of-1-0123abcd.pq x-0-of-1-4567abcd.pq", ".", "same shard of two uploads", None),
        ("x-00000-of-00003.tar x-00002-of-00003.tar", ".", "number 1 is the first that is missing", None),
        ("x.2_of_2.csv", "*.csv", "number 1 is the first that is missing", None),
        ("s-000.tar s-001.tar s-003.tar", ".", "lack s-002.tar", None),
        ("a.jsonl a.jsonl.gz", ".", "a.jsonl.gz looks like a copy of a.jsonl", None),
        ("a.jsonl a.parquet", ["a.jsonl", "a.parquet"], "a.parquet looks like a copy of a.jsonl", None),
        (["a.csv", "a (1).csv"], ".", "a (1).csv looks like a copy of a.csv", None),
        (["a.csv", "a - Copy.csv"], ".", "a - Copy.csv looks like a copy of a.csv", None),
        (f"snapshots/{A}/a.csv snapshots/{B}/a.csv", ".", "holds 2 versions of one dataset", "a.csv"),
    ],
)
def test_names_that_are_not_one_whole_set_get_a_warning_that_a_key_ends(data, files, path, warning, advised):
    data.write(files)
    [note] = data.listing(path).notes
    assert warning in note
    assert "`expect: {rows: N}`" in note
    assert data.listing(path, expect={"rows": 1}).notes == ()
    assert [data.names(**keys) for keys in advice(note)] == ([{"train": advised}] if advised else [])
    assert all(data.listing(**keys).notes == () for keys in advice(note))


@pytest.mark.parametrize(
    ("files", "path"),
    [
        (f"{OF_2} test-00000-of-00001.pq", "."),
        ("x-1-of-2.csv x-2-of-2.csv", "."),
        ("a/x-00000-of-00002.csv b/x-00001-of-00002.csv", "."),
        ("s-1/x-00000-of-00001.csv s-2/x-00000-of-00001.csv", "."),
        (OF_3, "train-00001-of-00003.pq"),
        ("s-000.tar s-001.tar s-002.tar", {"train": "s-00[02].tar", "test": "s-001.tar"}),
        ("2019.csv 2021.csv a/0.csv b/0.csv", "."),
        (["part (1).csv", "part (2).csv"], "."),
    ],
)
def test_whole_sets_and_files_named_outright_get_no_warning(data, files, path):
    data.write(files)
    assert data.listing(path).notes == ()


def test_a_file_that_a_link_gives_twice_gets_a_warning(data):
    data.write("v2/a.csv v2/b.csv")
    (data.folder / "latest").symlink_to("v2")
    [note] = data.listing().notes
    assert "latest/a.csv and" in note
    assert "one file, through a link" in note
