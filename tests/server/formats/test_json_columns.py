"""The option `as_json`, in the formats that hold JSON and in those that hold typed values."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from riffle import DataError
from riffle_server.formats import Ambiguous
from riffle_server.formats.contract import check_format
from riffle_server.formats.json_columns import to_json
from riffle_server.formats.registry import find_format
from riffle_server.formats.schema import JSON_TEXT, join_schemas
from riffle_server.formats.text.json_array import Json
from riffle_server.formats.text.jsonl import JsonLines
from riffle_server.recipe.values import FormatChoice
from tests.support.streamed import advice, streamed
from tests.support.text_shards import json_lines, read_rows, shard_at, use_small_blocks

ARGUMENTS = [{"n": 3}, {"town": "Alby"}, {"n": 0.5}]
CALLS = [{"id": n, "calls": [{"name": "f", "arguments": each}]} for n, each in enumerate(ARGUMENTS)]


def any_value(generator, depth=0):
    kind = generator.randrange(7 if depth < 3 else 5)
    text = "".join(generator.choices('ab"\\:,{}[] \n\té\0', k=generator.randrange(6)))
    if kind < 5:
        return [None, True, generator.randrange(-9, 10**40), generator.random(), text][kind]
    values = [any_value(generator, depth + 1) for _ in range(generator.randrange(3))]
    return values if kind == 5 else dict(zip(["v", text], values, strict=False))


@pytest.mark.usefixtures("private_server")
def test_tool_calls_warn_and_the_advice_gives_them_as_written(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json_lines(CALLS))
    rows, [warning] = streamed(path)
    assert rows[0]["calls"][0]["arguments"] == {"n": 3.0, "town": None}
    written = [{"id": row["id"], "calls": json.dumps(row["calls"])} for row in CALLS]
    assert streamed(path, format=advice(warning, "as_json")) == (written, [])
    assert streamed(path, format={"as_json": []}) == (rows, [])
    assert streamed(path, columns=["id"]).warnings == []


@pytest.mark.parametrize(
    ("late", "warns"),
    [
        ({"né": 0.5}, True),
        ({"né": 0.5, "b": "x", "c": 1}, True),
        ({"né": 3, "b": "x"}, True),
        ({"né": 3.0, "b": None}, False),
        (None, False),
    ],
)
def test_objects_that_change_warn_wherever_they_come(tmp_path, late, warns):
    usual = [{"top": 1.5, "meta": {"né": 0.5, "b": "x"}}] * 20
    for rows in ([*usual, {"top": 1, "meta": late}], [{"meta": late}, *usual]):
        scan = JsonLines().scan(shard_at(tmp_path / "a", json_lines(rows)))
        assert [warning.column for warning in scan.warnings] == ["meta"] * warns


@pytest.mark.parametrize(
    "values",
    [
        [[{"content": "Hi"}], [{"content": [{"type": "text", "text": "Hi"}]}]],
        ["a7", 8],
        [[0, 4, "X"]],
        [0.5, 2**60 + 1],
        [10**40],
        [{f"key{n}": 1} for n in range(20_000)],
    ],
)
def test_values_that_have_no_one_type_raise_a_question_whose_advice_works(tmp_path, values):
    shard = shard_at(tmp_path / "a", json_lines({"n": 1, "a, b": value} for value in values))
    with pytest.raises(Ambiguous) as error:
        JsonLines().scan(shard)
    assert [json.loads(row["a, b"]) for row in read_rows(JsonLines(advice(error.value, "as_json")), shard)] == values
    assert read_rows(JsonLines(advice(error.value, "ignore")), shard) == [{"n": 1}] * len(values)


def test_the_advice_on_shards_whose_types_differ_joins_them(tmp_path):
    shards = [shard_at(tmp_path / str(n), json_lines([{"id": id}])) for n, id in enumerate(["a7", 8])]
    with pytest.raises(DataError) as error:
        join_schemas((shard.file.path, JsonLines().scan(shard).schema) for shard in shards)
    format = JsonLines(advice(error.value, "as_json"))
    assert JSON_TEXT in join_schemas(("", format.scan(shard).schema) for shard in shards).field("id").metadata
    assert [read_rows(format, shard) for shard in shards] == [[{"id": '"a7"'}], [{"id": "8"}]]


def test_numbers_and_escapes_keep_their_spelling(tmp_path):
    shard = shard_at(tmp_path / "a", '{"v" : [1.50,1e5, "\\u00e9"] }\n{"\\u0076":-0}\n{"v": null}\n{}')
    texts = [row["v"] for row in read_rows(JsonLines({"as_json": ["v"]}), shard)]
    assert texts == ['[1.50,1e5, "\\u00e9"]', "-0", None, None]


def test_any_value_comes_back_wherever_the_cuts_fall(tmp_path, monkeypatch):
    generator = random.Random(0)
    for _ in range(15):
        use_small_blocks(monkeypatch, generator.randint(20, 300))
        rows = [{"w": {"v": 'x"v":'}, "v": any_value(generator), "n": n} for n in range(15)]
        for content in (json_lines(rows), json.dumps(rows, indent=1), gzip.compress(json.dumps(rows).encode())):
            read = read_rows(Json({"as_json": ["v"]}), shard_at(tmp_path / "a", content))
            assert [row | {"v": json.loads(row["v"] or "null")} for row in read] == rows


def test_parquet_gives_its_json_and_text_as_stored_and_its_structs_without_the_added_keys(tmp_path):
    texts = [json.dumps(row["calls"]) for row in CALLS]
    arguments = pa.array(ARGUMENTS).type  # the calls' type is stated, since older pyarrows sort the keys
    calls = pa.list_(pa.struct({"name": pa.string(), "arguments": arguments}))
    table = pa.Table.from_pylist(CALLS, pa.schema({"id": pa.int64(), "calls": calls})).append_column("text", [texts])
    pq.write_table(table.append_column("json", pa.array(texts, pa.json_())), tmp_path / "a.parquet")
    format = find_format(FormatChoice("parquet", {"as_json": ["calls", "text", "json"]}))
    shard = shard_at(tmp_path / "a.parquet")
    assert read_rows(format, shard) == [{"id": n, "calls": it, "text": it, "json": it} for n, it in enumerate(texts)]


def test_json_lines_keep_the_contract_with_the_option(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json_lines(CALLS))
    check_format(JsonLines({"as_json": ["calls"]}), path, [it | {"calls": json.dumps(it["calls"])} for it in CALLS])


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (['a"\\\n', "\t\0é", None, ""], None),
        ([[1, None], None, [], [2]], None),
        ([[0.1, 1e300], [float("nan"), float("-inf")], None], pa.list_(pa.float64(), 2)),
        ([{"a": {"b": [True]}}, None, {}, {"a": {}, 'é"': "x"}], None),
        ([{"k": 1, "l": None}, None, {}], pa.map_(pa.string(), pa.int8())),
        (["x", None, "x"], pa.dictionary(pa.int8(), pa.string())),
    ],
)
def test_typed_values_become_the_json_that_python_writes(values, kind):
    expected = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    array = pa.array(values, kind)
    assert (to_json(array).to_pylist(), to_json(array[1:]).to_pylist()) == (expected, expected[1:])


def test_bytes_are_refused_by_the_scan(tmp_path):
    pq.write_table(pa.table({"image": [{"bytes": b"\xff"}]}), tmp_path / "a.parquet")
    with pytest.raises(Ambiguous, match=r"'image' of .*a\.parquet holds bytes"):
        find_format(FormatChoice("parquet", {"as_json": ["image"]})).scan(shard_at(tmp_path / "a.parquet"))
