"""`partition` as users meet it. tests/promises/test_partitions.py checks its order."""

import json
import re
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest
import yaml

import riffle
from riffle_server.stages.partition import MAX_MEMBERS
from tests.cases.streams import batches, column, recipe_of, segments, write, write_jsonl, write_parquet
from tests.support.commands import json_lines, run_here
from tests.support.servers import write_recipe

LANGS = ["en"] * 8 + ["de"] * 3 + ["fr"]
ROWS = [{"id": n, "lang": LANGS[n % 12], "score": n % 6} for n in range(240)]
BY_LANG = {"partition": {"by": "lang"}}


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "data" / "0.jsonl", ROWS[:100])
    return write_jsonl(tmp_path / "data" / "1.jsonl", ROWS[100:]).parent


def pairs(some_batches):
    return [pair for batch in some_batches for pair in zip(batch.source, batch["id"].tolist(), strict=True)]


def counts(some_batches):
    return Counter(source for source, _ in pairs(some_batches))


def members(path, **partition):
    with riffle.Stream(recipe_of(path, {"partition": partition}), 1) as stream:
        return [(source.name, source.size) for source in stream.sources]


def test_each_row_comes_once_as_a_sample_of_its_member_though_the_column_is_not_delivered(folder):
    found = pairs(batches(recipe_of(folder, BY_LANG | {"columns": ["id"]}), 16))
    assert sorted(found) == sorted((f"data/{row['lang']}", row["id"]) for row in ROWS)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (BY_LANG | {"mix": "equal"}, {"de": 80, "en": 80, "fr": 80}),
        ({"partition": {"by": "lang", "weights": {"en": 1, "de": 3, "fr": 0}}}, {"de": 180, "en": 60}),
        ({"partition": {"by": "score", "edges": [2, 4], "weights": [0, 1, 3]}}, {"2..4": 60, "4..": 180}),
    ],
)
def test_members_get_their_shares(folder, source, expected):
    expected = {f"data/{name}": count for name, count in expected.items()}
    assert counts(batches(recipe_of(folder, source), 16)) == pytest.approx(expected, abs=12)


@pytest.mark.parametrize(
    ("values", "edges", "expected"),
    [
        ([10, 9, -1, 9], None, [("-1", 1), ("9", 2), ("10", 1)]),
        ([True, False, True], None, [("false", 1), ("true", 2)]),
        ([0.0, -0.0, 2.5], None, [("0", 2), ("2.5", 1)]),
        ([2**63 - 1, 2**63 - 2], None, [(str(2**63 - 2), 1), (str(2**63 - 1), 1)]),
        (["a", "a ", ""], None, [('""', 1), ("a", 1), ('"a "', 1)]),
        (pa.array(["b", "a", "b"]).dictionary_encode(), None, [("a", 1), ("b", 2)]),
        (pa.array([0.1, 0.7, 2], pa.float32()), [0.7, 2], [("..0.7", 1), ("0.7..2", 1), ("2..", 1)]),
        ([1, 9], [2, 4], [("..2", 1), ("2..4", 0), ("4..", 1)]),
    ],
)
def test_each_value_or_range_is_a_member(tmp_path, values, edges, expected):
    found = members(write_parquet(tmp_path / "a.parquet", {"x": values}), by="x", edges=edges)
    assert found == [(f"data/{name}", size) for name, size in expected]


def test_a_range_that_is_empty_has_no_share_of_an_equal_mix(folder):
    source = {"partition": {"by": "score", "edges": [3, 50]}, "mix": "equal"}
    assert counts(batches(recipe_of(folder, source))) == pytest.approx({"data/..3": 120, "data/3..50": 120}, abs=12)


def test_it_may_go_by_a_field_of_json_text_or_by_a_folder(tmp_path):
    write_parquet(tmp_path / "d" / "y=1" / "a.parquet", {"meta": ['{"lang": "en"}', '{"lang": "de"}']})
    write_parquet(tmp_path / "d" / "y=2" / "a.parquet", {"meta": ['{"lang": "en"}']})
    assert members(tmp_path / "d", by="meta.lang") == [("data/de", 1), ("data/en", 2)]
    assert members(tmp_path / "d", by="y") == [("data/1", 2), ("data/2", 1)]


def test_weights_hold_in_a_split_that_lacks_one_of_their_values(folder):
    source = {"partition": {"by": "lang", "weights": {"en": 1, "de": 1, "fr": 1}}, "splits": "235,5"}
    recipe = recipe_of(folder, source | {"where": [["id", "!=", 239]]})
    assert sorted(column("id", recipe, split="validation", evaluation=True)) == [235, 236, 237, 238]


def test_values_that_the_weights_leave_out_are_named(folder, caplog):
    assert counts(batches(recipe_of(folder, {"partition": {"by": "lang", "weights": {"en": 1}}}))).keys() == {"data/en"}
    assert "`weights` does not name them: de, fr" in caplog.text


def test_reweight_names_members_or_their_source_and_the_checkpoint_keeps_it(folder):
    recipe = recipe_of(folder, BY_LANG, epoch="endless")
    with riffle.Stream(recipe, 20) as stream:
        stream.reweight({"data/fr": 1})
        assert counts(islice(stream, 2)) == {"data/fr": 40}
        with riffle.Stream(recipe, 20, resume=stream.checkpoint()) as resumed:
            assert pairs(islice(resumed, 2)) == pairs(islice(stream, 2))
        with pytest.raises(riffle.RecipeError, match="data/fr"):
            stream.reweight({"data/fi": 1})
        stream.reweight({"data": 1})
        assert [source.share for source in stream.sources] == pytest.approx([3 / 12, 8 / 12, 1 / 12])


def test_a_schedule_that_names_no_member_is_refused_at_the_start(folder):
    with pytest.raises(riffle.RecipeError, match="data/fi"):
        batches(recipe_of(folder, BY_LANG, schedule=[{"at": 10**6, "weights": {"data/fi": 1, "data/en": 1}}]))


def test_a_new_value_is_a_change_of_data(folder):
    recipe = recipe_of(folder, BY_LANG)
    checkpoint = batches(recipe, 16)[2].checkpoint
    write_jsonl(folder / "2.jsonl", [{"id": 240, "lang": "da", "score": 0}])
    assert len(pairs(batches(recipe, 16, resume=checkpoint))) == 240 - 48
    with riffle.Stream(recipe | {"accept_changes": ["data"]}, 241, resume=checkpoint) as stream:
        assert ("data/da", 240) in pairs([*stream, *stream])
    with pytest.raises(riffle.CheckpointError, match="partition"):
        batches(recipe_of(folder, {"partition": {"by": "score"}}), resume=checkpoint)


def test_packed_sequences_hold_the_documents_of_one_member(tmp_path):
    rows = [{"lang": LANGS[n % 12], "input_ids": [n + 1] * (1 + n % 5)} for n in range(120)]
    for method in ("concat", "best_fit"):
        recipe = recipe_of(write_jsonl(tmp_path / "a.jsonl", rows), BY_LANG, pack={"length": 16, "method": method})
        found = Counter(
            (source, token)
            for batch in batches(recipe, 4)
            for source, row in zip(batch.source, batch.rows(), strict=True)
            for segment in segments(row)
            for token in segment
        )
        assert found == Counter((f"data/{row['lang']}", token) for row in rows for token in row["input_ids"])


def test_origins_bans_and_explain_name_the_stored_rows(folder, tmp_path):
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "data", "shard": "1.jsonl", "row": 7}])
    plain, banned = (batches(recipe_of(folder, BY_LANG, **keys))[0] for keys in ({}, {"ban": str(ban)}))
    ids = plain["id"].tolist()
    assert [100 * int(shard[0]) + row for shard, row in zip(plain.shard, plain.row_number, strict=True)] == ids
    assert banned.valid.tolist() == [each != 107 for each in ids]

    file = write_recipe(tmp_path / "r.yaml", recipe_of(folder, BY_LANG))
    [found] = json_lines("explain", file, "--row", f"{folder / '1.jsonl'}:7", "--json")
    assert found["position"] == ids.index(107)
    explained = run_here("explain", file, "--positions", "5:9", "--json")[0]
    ban = write(tmp_path / "explained.jsonl", explained)
    assert [at for at, ok in enumerate(batches(recipe_of(folder, BY_LANG, ban=str(ban)))[0].valid) if not ok] == [
        5,
        6,
        7,
        8,
    ]


def test_too_many_values_are_refused_before_the_rest_is_read(tmp_path):
    many = write_parquet(tmp_path / "a.parquet", {"x": range(MAX_MEMBERS + 1)})
    with pytest.raises(riffle.RiffleError, match=r"over 4,096 values.*`edges`"):
        members(many, by="x")
    # The null, far into the shard, would be another error.
    late = write_parquet(tmp_path / "b.parquet", {"x": [*range(600_000), None]}, row_group_size=10_000)
    with pytest.raises(riffle.RiffleError, match="over 4,096 values"):
        members(late, by="x")
    assert len(members(write_parquet(tmp_path / "c.parquet", {"x": range(MAX_MEMBERS)}), by="x")) == MAX_MEMBERS


@pytest.mark.parametrize("values", [["a", None], [1.0, float("nan")], pa.array([1.0, None], pa.float32())])
def test_a_null_is_refused_with_advice_that_works(tmp_path, values):
    file = write_parquet(tmp_path / "a.parquet", {"x": values})
    with pytest.raises(riffle.RiffleError, match=r"row 1 of a\.parquet") as error:
        members(file, by="x")
    advice = yaml.safe_load(re.search("`(where: .*?)`", str(error.value))[1])
    file = write(tmp_path / "r.yaml", json.dumps(recipe_of(file, {"partition": {"by": "x"}} | advice)))
    assert len(column("x", file)) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"partition": {"by": "lng"}}, "lang"),
        ({"partition": {"by": "lang", "edges": [1]}}, "needs numbers for `edges`"),
        ({"partition": {"by": "score", "edges": [4, 2]}}, "rising order"),
        ({"partition": {"by": "score", "edges": [2], "weights": [1]}}, "1 weights for 2 ranges"),
        ({"partition": {"by": "lang", "weights": {"eng": 1}}}, "names 'eng'.*de, en, fr"),
        ({"partition": {"by": "lang", "weights": {"en": 1}}, "mix": "equal"}, "ignores the partition's weights"),
        ({"mix": "equal"}, "or a `partition`"),
    ],
)
def test_mistakes_are_refused(folder, source, message):
    with pytest.raises(riffle.RiffleError, match=message):
        batches(recipe_of(folder, source))


def test_plan_shows_the_members_and_what_they_read(folder, tmp_path):
    file = write_recipe(tmp_path / "r.yaml", recipe_of(folder, BY_LANG | {"mix": "equal"}))
    [plan], text = json_lines("plan", file, "--json"), run_here("plan", file)[0]
    found = [(each["name"], each["rows"], each["drawn"], each["passes"]) for each in plan["sources"]]
    assert found == [("data/de", 60, 80, pytest.approx(4 / 3)), ("data/en", 160, 80, 0.5), ("data/fr", 20, 80, 4)]
    # Each pass of each member needs all of the data.
    assert (plan["reading"]["data"]["uncached"], plan["reading"]["data"]["cached"]) == pytest.approx((35 / 6, 1))
    assert "data: reads about 5.83 times what it delivers, or 1.00 times if" in text
    assert re.search(r"^total +2 +240 ", text, re.MULTILINE)

    file = write_recipe(tmp_path / "r.yaml", recipe_of(folder, BY_LANG))
    assert "data: reads about 1.00 times what it delivers." in run_here("plan", file)[0]
