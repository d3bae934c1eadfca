"""Held-out rows stay held out, or there is a warning."""

import pytest

import riffle
from tests.cases.streams import column, recipe_of, write, write_jsonl, write_parquet
from tests.support.token_files import write_megatron

SHARES = {"train": 90, "validation": 10}
BY_PATIENT = {"splits": {"train": 1, "test": 1}, "split_by": {"column": "patient"}}


def numbered(first, count=1000):
    return [{"id": n} for n in range(first, first + count)]


def held_out(*paths, **settings):
    recipe = {"sources": [{"path": [str(path) for path in paths]}], "splits": SHARES, **settings}
    return set(column("id", recipe, split="validation"))


def test_no_path_name_or_new_shard_moves_a_row_that_is_split_by_content(tmp_path, caplog):
    first = write_jsonl(tmp_path / "ds" / "jan" / "part-0.jsonl", numbered(0))
    expected = held_out(first.parent, split_by="content")
    assert 70 < len(expected) < 130
    trained = column("id", recipe_of(tmp_path / "ds", splits=SHARES, split_by="content"))
    assert sorted([*trained, *expected]) == list(range(1000))

    second = write_jsonl(tmp_path / "ds" / "feb" / "part-0.jsonl", numbered(1000))
    both = held_out(first.parent, second.parent, split_by="content", seed=5)
    assert {n for n in both if n < 1000} == expected != {n - 1000 for n in both if n >= 1000}
    assert held_out(first.rename(tmp_path / "renamed.jsonl"), split_by="content") == expected
    assert not caplog.text


def test_a_split_by_content_is_the_same_packed_or_not(tmp_path):
    write_megatron(tmp_path / "a", [[n] for n in range(1, 300)])
    recipe = recipe_of(tmp_path / "a", splits=SHARES, split_by="content")
    plain, packed = (column("input_ids", recipe | more, split="validation") for more in ({}, {"pack": {"length": 1}}))
    assert sorted(plain) == sorted(packed) != []


def test_a_split_that_depends_on_a_folders_name_warns_until_split_by_is_stated(tmp_path, caplog):
    write_jsonl(tmp_path / "ds" / "data" / "a.jsonl", numbered(0))
    stated = held_out(tmp_path / "ds", split_by="hash")
    assert held_out(tmp_path / "ds" / "data") != stated and not caplog.text
    assert held_out(tmp_path / "ds") == stated
    assert "data/a.jsonl" in caplog.text and "`split_by: content`" in caplog.text


def test_rows_that_share_a_value_lie_in_one_split_whatever_holds_them(tmp_path):
    patients = [10**12 + n for n in range(200)]
    paths = [
        write_jsonl(tmp_path / "numbers.jsonl", [{"patient": n} for n in patients * 2]),
        write_parquet(tmp_path / "floats.parquet", {"patient": [float(n) for n in patients]}, row_group_size=7),
        write_parquet(tmp_path / "texts.parquet", {"patient": [str(n) for n in reversed(patients)]}),
        write_parquet(tmp_path / "bytes.parquet", {"patient": [b"%d" % n for n in patients]}),
    ]
    train, test = (
        [{int(each) for each in column("patient", recipe_of(path, **BY_PATIENT), split=split)} for path in paths]
        for split in ("train", "test")
    )
    assert (train, test) == ([train[0]] * 4, [set(patients) - train[0]] * 4)
    assert 75 < len(train[0]) < 125


def test_a_hive_folder_may_be_the_column(tmp_path):
    for patient in range(12):
        write_jsonl(tmp_path / f"patient={patient}" / "a.jsonl", numbered(0, 3))
    train, test = (column("patient", recipe_of(tmp_path, **BY_PATIENT), split=split) for split in ("train", "test"))
    assert train and test and sorted([*{*train}, *{*test}]) == list(range(12))


@pytest.mark.parametrize("values", [["a", "", None], [1.5, 2.0, float("nan")]])
def test_a_row_without_a_value_is_named_and_never_skipped(tmp_path, values):
    write_parquet(tmp_path / "a.parquet", {"patient": values})
    with pytest.raises(riffle.DataError, match=r"a\.parquet: row 2 has no value in column 'patient'"):
        column("patient", recipe_of(tmp_path, on_error="skip", **BY_PATIENT))


@pytest.mark.parametrize(
    ("row", "message"), [({"patients": 1}, "Did you mean 'patients'"), ({"patient": [1]}, "as text")]
)
def test_a_column_that_cannot_split_is_refused(tmp_path, row, message):
    with pytest.raises(riffle.RecipeError, match=message):
        column("patient", recipe_of(write_jsonl(tmp_path / "a.jsonl", [row]), **BY_PATIENT))


def test_loose_files_warn_unless_they_are_split_by_name(tmp_path, caplog):
    def names(split_by):
        source = {"format": "files"}
        return set(column("file", recipe_of(tmp_path, source, splits={"train": 1, "test": 1}, split_by=split_by)))

    for number in range(10, 40):
        write(tmp_path / f"{number}.png", b"x")
    before = names({"column": "file"})
    write(tmp_path / "0.png", b"x")
    assert names({"column": "file"}) - {"0.png"} == before and not caplog.text
    names("content")
    assert "Set `split_by: {column: file}`" in caplog.text
