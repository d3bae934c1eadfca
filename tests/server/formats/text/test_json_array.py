import gzip
import json

import pytest

from riffle import DataError
from riffle_server.formats import Ambiguous
from riffle_server.formats.text.json_array import Json
from riffle_server.formats.text.jsonl import JsonLines
from tests.support.streamed import advice
from tests.support.text_shards import json_lines, read_rows, shard_at, use_small_blocks

ROWS = [{"id": n, "text": 'é"},{]' + "\\" * n, "inner": [{"a": [n, n]}, {"a": []}]} for n in range(12)]
SAVED = {
    "compact": json.dumps(ROWS, separators=(",", ":")),
    "indented": "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\r\n",
    "utf-16": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "gzip": gzip.compress(json.dumps(ROWS).encode()),
    "trailing comma": json.dumps(ROWS)[:-1] + ",]",
    "lines": json_lines(ROWS),
}


@pytest.mark.parametrize("block_bytes", [40, 150, 1 << 20])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, monkeypatch, way, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    assert read_rows(Json(), shard_at(tmp_path / "a.json", SAVED[way])) == ROWS


def test_a_large_array_on_one_line_is_cut_into_pieces(tmp_path):
    rows = [{"id": n, "text": "}, {" * 250} for n in range(2500)]
    shard = shard_at(tmp_path / "a.json", json.dumps(rows))
    scan = Json().scan(shard)
    assert len(scan.pieces) == 3
    assert read_rows(Json(), shard, scan) == rows


@pytest.mark.parametrize("content", ["", "[]", " [\n]\n"])
def test_an_empty_array_has_no_pieces(tmp_path, content):
    assert len(Json().scan(shard_at(tmp_path / "a.json", content)).pieces) == 0


def test_an_array_cut_anywhere_is_an_error(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch, 40)
    content = json.dumps(ROWS[:3])
    for size in range(1, len(content)):
        with pytest.raises(DataError, match=r"a\.json"):
            Json().scan(shard_at(tmp_path / "a.json", content[:size]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n"text"]', "line 3: a row must be a JSON object"),
        ('[\n{"a": 1},\n{"a": }]', "line 3: the row is not valid JSON"),
        ("[" + '{"a": 1},\n' * 20 + "null]", "line 21: a row must be a JSON object"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows the end of the array"),
        ('{"version": 1, "data": [{"a": 1}]}', "holds one object.*`format: jsonl`"),
        ('{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}', "holds one object"),
    ],
)
def test_other_json_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        Json().scan(shard_at(tmp_path / "a.json", content))


def test_an_array_read_as_json_lines_names_the_right_format(tmp_path):
    with pytest.raises(DataError, match="`format: json`"):
        JsonLines().scan(shard_at(tmp_path / "a.jsonl", json.dumps(ROWS)))


@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
@pytest.mark.parametrize(
    "save", [str.encode, lambda text: text.encode("utf-16"), lambda text: gzip.compress(text.encode())]
)
@pytest.mark.parametrize(
    "document",
    [
        {"version": 1, "data": ROWS},
        {"é": ["data", {"data": [{"a": 1}]}], "note": '"data": [{', "my, rows": ROWS, "more": [1, "x"] * 30},
        {"result": {"count": 12, "page": {}, "rows": ROWS}},
    ],
)
def test_the_advice_on_rows_in_a_field_gives_those_rows(tmp_path, monkeypatch, document, save, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    monkeypatch.setattr("riffle_server.formats.text.text_file._SKIP_BYTES", 5)
    shard = shard_at(tmp_path / "a.json", save(json.dumps(document, ensure_ascii=False) + "\n"))
    with pytest.raises(Ambiguous, match="holds one object") as error:
        Json().scan(shard)
    assert read_rows(Json(advice(error.value, "field")), shard) == ROWS


def test_a_field_is_read_only_from_one_whole_object_that_has_it(tmp_path):
    content = json.dumps({"train": ROWS[:1], "test": [], "n": 1})
    assert read_rows(Json({"field": "test"}), shard_at(tmp_path / "a.json", content)) == []
    with pytest.raises(Ambiguous, match="`field: train`"):
        Json({"field": "dev"}).scan(shard_at(tmp_path / "a.json"))
    for other in (f"{content}\n{content}", *(content[:size] for size in range(1, len(content)))):
        with pytest.raises(DataError, match=r"a\.json"):
            Json({"field": "train"}).scan(shard_at(tmp_path / "a.json", other))
