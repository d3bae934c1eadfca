"""Wherever a recipe names a column, a dotted name reaches into structs and JSON text."""

import io
import json
import re
import tarfile

import pytest
import yaml

import riffle
from tests.cases.streams import column, in_order, recipe_of, unpadded, write_jsonl, write_parquet
from tests.cases.test_tokenizing import write_tokenizer

METAS = [{"lang": "en" if n % 2 else "de", "text": f"w{n}", "ids": [n], "by": {"user.id": n}} for n in range(2, 30)]


def in_structs(folder):
    return write_parquet(folder / "a.parquet", {"meta": METAS}, row_group_size=5), "meta"


def in_json_text(folder):
    return write_jsonl(folder / "a.jsonl", [{"meta": json.dumps(meta, indent=1)} for meta in METAS]), "meta"


def in_json_in_structs(folder):
    return write_parquet(folder / "a.parquet", {"a.b": [{"c": json.dumps(meta).encode()} for meta in METAS]}), "a.b.c"


def in_a_webdataset(folder):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for number, meta in enumerate(METAS):
            member, data = tarfile.TarInfo(f"{number}.json"), json.dumps(meta).encode("utf-8-sig")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return folder / "a.tar", "json"


@pytest.fixture(params=[in_structs, in_json_text, in_json_in_structs, in_a_webdataset])
def data(request, tmp_path):
    return request.param(tmp_path)


def test_where_template_and_columns_take_fields(data):
    path, meta = data
    source = {
        "where": [[f"{meta}.lang", "=", "en"], [f"{meta}.by.user.id", "<", 6]],
        "template": {"input": f"{{{meta}.lang}}: {{{meta}.text}}"},
        "columns": ["input", {"user": f"{meta}.by.user.id"}, f"{meta}.lang"],
    }
    assert in_order(recipe_of(path, source)) == [
        {"input": f"en: w{n}", "user": n, f"{meta}.lang": "en"} for n in (3, 5)
    ]


def test_a_field_of_text_is_tokenized(data, tmp_path):
    (path, meta), pack = data, {"length": 8, "eos": False}
    tokenize = {"tokenizer": write_tokenizer(tmp_path / "tokenizer.json"), "column": f"{meta}.text"}
    assert unpadded(in_order(recipe_of(path, tokenize=tokenize, pack=pack))) == list(range(2, 30))


def test_a_field_of_tokens_is_packed(data):
    pack = {"length": 8, "column": f"{data[1]}.ids"}
    assert unpadded(in_order(recipe_of(data[0], pack=pack))) == list(range(2, 30))


@pytest.mark.parametrize("store", [dict, json.dumps])
def test_labels_beside_a_field_of_tokens_warn_and_the_advice_packs_them(tmp_path, caplog, store):
    path = write_parquet(tmp_path / "a.parquet", {"meta": [store({"ids": [5, 6], "labels": [-100, 6]})]})
    pack = {"length": 4, "column": "meta.ids"}
    assert "labels" not in in_order(recipe_of(path, pack=pack))[0]
    packed, left_out = map(yaml.safe_load, re.findall(r"`(columns: .*?)`", caplog.messages[0]))

    caplog.clear()
    assert unpadded(in_order(recipe_of(path, packed, pack={"length": 4})), "labels") == [-100, 6]
    assert unpadded(in_order(recipe_of(path, left_out, pack=pack))) == [5, 6]
    assert not caplog.messages


def test_a_field_of_text_is_tokenized_in_a_source_that_also_stores_tokens(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"meta": [{"text": "w7"}], "input_ids": [[3]]})
    tokenize = {"tokenizer": write_tokenizer(tmp_path / "tokenizer.json"), "column": "meta.text"}
    assert column("input_ids", recipe_of(path, tokenize=tokenize)) == [[7]]


def test_a_field_splits_as_a_column_of_its_values_would(data, tmp_path):
    def users(path, name):
        settings = {"splits": {"train": 1, "test": 1}, "split_by": {"column": name}}
        return sorted(column("user", recipe_of(path, {"columns": {"user": name}}, **settings)))

    plain = write_jsonl(tmp_path / "plain.jsonl", [{"id": n} for n in range(2, 30)])
    assert users(data[0], f"{data[1]}.by.user.id") == users(plain, "id")


def test_a_field_that_no_row_has_is_refused(data):
    with pytest.raises(riffle.RecipeError, match=r"\.language', which it lacks"):
        in_order(recipe_of(data[0], {"where": [[f"{data[1]}.language", "=", "en"]]}))


def test_a_column_of_the_exact_name_comes_first(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"meta": [{"lang": "de"}], "meta.lang": ["en"]})
    assert column("x", recipe_of(path, {"columns": {"x": "meta.lang"}})) == ["en"]


@pytest.mark.parametrize(
    ("last", "expected"), [('{"x": 2.5}', [1.0, None, None, None, 2.5]), ('{"x": "é"}', ["1", None, None, None, "é"])]
)
def test_a_field_of_json_has_a_type_that_holds_the_values_of_all_shards(tmp_path, last, expected):
    write_parquet(tmp_path / "a.parquet", {"meta": ['{"x": 1}', None, "{}", "[1]"]})
    write_parquet(tmp_path / "b.parquet", {"meta": [last]})
    assert column("x", recipe_of(tmp_path, {"columns": {"x": "meta.x"}}), evaluation=True) == expected


def test_text_that_is_not_json_is_named_when_the_stream_opens(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"meta": ['{"x": 1}', "{'x': 1}"]})
    with pytest.raises(riffle.DataError, match=r"a\.parquet: column 'meta' is not JSON in row 1"):
        riffle.Stream(recipe_of(tmp_path, {"columns": ["meta.x"]}), 1)
