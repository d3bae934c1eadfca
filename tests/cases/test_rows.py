"""`splits`, `where`, `template` and `columns`, through streams."""

import datetime
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import riffle
from tests.cases.streams import column, in_order, recipe_of, rows, write, write_jsonl, write_parquet

SHARES = {"train": 7, "validation": 2, "test": 1}


@pytest.fixture
def numbers(tmp_path):
    for shard in range(3):
        ids = range(2000 * shard, 2000 * (shard + 1))
        columns = {"id": ids, "odd": [n % 2 for n in ids], "text": [f"{n:900}" for n in ids]}
        write_parquet(tmp_path / "numbers" / f"{shard}.parquet", columns, row_group_size=500)
    return tmp_path / "numbers"


@pytest.mark.parametrize("by", ["hash", "range"])
def test_splits_are_disjoint_complete_and_free_of_seed_and_filter(numbers, by):
    recipe = recipe_of(numbers, {"columns": ["id"]}, splits=SHARES, split_by=by)
    found = {split: sorted(column("id", recipe, split=split)) for split in SHARES}

    assert sorted(n for ids in found.values() for n in ids) == list(range(6000))
    assert [len(ids) / 600 for ids in found.values()] == pytest.approx(list(SHARES.values()), abs=0.2)
    assert sorted(column("id", recipe, split="test", seed=99)) == found["test"]
    recipe["sources"][0]["where"] = [["odd", "=", 1]]
    assert sorted(column("id", recipe, split="test")) == [n for n in found["test"] if n % 2]


def test_a_new_shard_moves_no_row_to_another_hashed_split(numbers):
    recipe = recipe_of(numbers, {"columns": ["id"]}, splits=SHARES)
    before = column("id", recipe, split="test", evaluation=True)
    write_parquet(numbers / "00.parquet", {"id": range(-100, 0)})
    assert [n for n in column("id", recipe, split="test", evaluation=True) if n >= 0] == before


def test_dealing_rows_to_a_split_that_has_files_gets_a_warning(tmp_path, caplog):
    write_jsonl(tmp_path / "train.jsonl", [{"id": n} for n in range(10)])
    write_jsonl(tmp_path / "test.jsonl", [{"id": -1}])
    assert column("id", recipe_of(tmp_path, splits="8,1,1"), split="test") == [-1]
    assert 'the 10.0% of its training rows that `splits` deals to "test" are in no split' in caplog.text


def test_expect_counts_the_files_before_splits_and_where(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": n, "input_ids": [1, 2, 3]} for n in range(10)])
    source = {"where": [["id", ">", 2]], "splits": "1,1"}
    assert sorted(column("id", recipe_of(path, source | {"expect": {"rows": 10, "tokens": 30}}))) == [3, 4]
    with pytest.raises(riffle.DataError, match="has 30 tokens"):
        rows(recipe_of(path, source | {"expect": {"tokens": 6}}))


def test_choosing_columns_changes_no_order(numbers):
    whole = column("id", recipe_of(numbers, shuffle={"window": "2MiB"}))
    assert column("n", recipe_of(numbers, {"columns": {"n": "id"}}, shuffle={"window": "2MiB"})) == whole
    assert whole != sorted(whole)


@pytest.fixture
def scored(tmp_path):
    columns = {
        "id": range(6),
        "score": [1, 2, None, 4, 5, 6],
        "lang": ["en", "de", "en", None, "fr", "no"],
        "day": [datetime.date(2024, 1, n + 1) for n in range(6)],
        "hash": pa.array([2**64 - 1 - n for n in range(6)], pa.uint64()),
        "at": pa.array(range(6), pa.timestamp("s")),
    }
    return write_parquet(tmp_path / "scored.parquet", columns)


@pytest.mark.parametrize(
    "where",
    [
        [("score", ">=", 2), ("lang", "in", ["en", "de", "no"])],
        [[("score", "<", 2)], [("lang", "=", "fr")]],
        [("score", "!=", 2)],
        [("score", ">", 1.5)],
        [("lang", "not in", ["en"])],
    ],
)
def test_where_keeps_what_pyarrow_keeps(scored, where):
    expected = pq.read_table(scored, filters=where)["id"].to_pylist()
    assert column("id", recipe_of(scored, {"where": where}), evaluation=True) == expected


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        (["score", "=", None], [2]),
        (["day", "<=", "2024-01-02"], [0, 1]),
        (["hash", "=", 2**64 - 2], [1]),
        (["hash", ">", 5], [0, 1, 2, 3, 4, 5]),
        (["score", "in", [1.5, 2]], [1]),
    ],
)
def test_where_compares_nulls_dates_and_wide_numbers(scored, condition, ids):
    assert column("id", recipe_of(scored, {"where": [condition]}), evaluation=True) == ids


@pytest.mark.parametrize("condition", [["lang", "in", [1]], ["score", "=", "2"], ["at", ">", 2024], ["scor", "=", 1]])
def test_a_condition_that_makes_no_sense_is_refused(scored, condition):
    with pytest.raises(riffle.RecipeError, match=f"column '{condition[0]}'"):
        rows(recipe_of(scored, {"where": [condition]}))


def test_braces_in_data_stay_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "{n} {0.__class__} {{", "n": 7}, {"text": None, "n": 8}])
    source = {"template": {"text": "<{text}>", "both": "{{{n}}} {text}"}, "columns": ["text", "both"]}
    assert in_order(recipe_of(path, source)) == [
        {"text": "<{n} {0.__class__} {{>", "both": "{7} {n} {0.__class__} {{"},
        {"text": "<>", "both": "{8} "},
    ]


def test_the_rename_that_a_type_conflict_shows_settles_it(tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"label": 1}])
    second = write_jsonl(tmp_path / "b.jsonl", [{"label": "yes", "why, then: {x}": "so"}])
    recipe = {"sources": [{"name": "a", "path": str(first)}, {"name": "b", "path": str(second)}]}
    with pytest.raises(riffle.RecipeError, match='\'label\' is int64 in source "a", but string in "b"') as raised:
        rows(recipe)

    recipe["sources"][1] |= yaml.safe_load(re.search("`(columns: .*)`", str(raised.value))[1])
    assert in_order(recipe) == [
        {"label": 1, "b_label": None, "why, then: {x}": None},
        {"label": None, "b_label": "yes", "why, then: {x}": "so"},
    ]


def test_a_conflict_in_a_column_that_is_left_out_does_no_harm(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "meta": 1}])
    write_jsonl(tmp_path / "b.jsonl", [{"id": 2, "meta": "x"}])
    assert in_order(recipe_of(tmp_path, {"columns": ["id"]})) == [{"id": 1}, {"id": 2}]


def test_codes_stay_text_in_the_shards_where_they_look_like_numbers(tmp_path):
    write(tmp_path / "a.csv", "code,n\n1.50,1\n")
    write(tmp_path / "b.csv", "code,n\n007,2\n")
    assert column("code", recipe_of(tmp_path), evaluation=True) == ["1.50", "007"]
    assert column("n", recipe_of(tmp_path, {"where": [["code", "=", "1.50"]]})) == [1]
