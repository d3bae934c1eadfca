import json
import re
from fractions import Fraction
from pathlib import Path

import pytest
import yaml

from riffle import RecipeError
from riffle_server.recipe.parse import is_recipe_text, parse_recipe, parse_recipe_text
from tests.support.recipe_text import FULL, parse, source


@pytest.mark.parametrize(
    "raw",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.encode("utf-16-le"),
        FULL.encode("utf-16-be"),
        FULL.encode("cp1252"),
        FULL.replace("name: café", "name: cafe\u0301").encode(),
        FULL.replace("\n", "\r\n").encode(),
        FULL.replace("\n", "\r").encode(),
        f"---\n{FULL}---\n".encode(),
        FULL.replace("seed: 7", 'seed: "7"').replace("0.1,", "10%,").replace("true", "Yes").encode(),
        json.dumps(yaml.safe_load(FULL.replace("no]", "'no']")), indent="\t").encode(),
    ],
    ids=range(11),
)
def test_a_recipe_means_the_same_however_it_was_saved(raw):
    assert parse_recipe_text(raw, "/base", "mix", "mix.yaml") == parse(FULL)
    assert is_recipe_text(raw)


def test_a_recipe_means_the_same_without_libyaml(monkeypatch):
    expected = parse(FULL)
    monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    assert parse(FULL) == expected


def test_json_with_escaped_emoji_loads():
    assert parse(json.dumps({"sources": [{"name": "😀", "path": "a"}]})).sources[0].name == "😀"


def test_a_dict_may_hold_paths_tuples_and_floats():
    data = {"sources": ({"path": Path("a"), "weight": 0.1}, {"path": "/b", "weight": Fraction(9, 10)})}
    assert [(one.paths[None], one.weight) for one in parse_recipe(data, "s3://bucket/x", "mix").sources] == [
        (("s3://bucket/x/a",), Fraction(1, 10)),
        (("/b",), Fraction(9, 10)),
    ]


def test_anchors_and_merges_share_settings():
    first, second = parse("sources:\n- &a {name: a, path: x, columns: [t]}\n- {<<: *a, name: b}").sources
    assert (second.name, second.paths, second.stages.get("columns")) == ("b", first.paths, first.stages.get("columns"))


def test_a_dict_that_holds_itself_is_refused():
    data = {}
    data["sources"] = [data]
    with pytest.raises(RecipeError, match="levels deep"):
        parse_recipe(data, "/base", "mix")


@pytest.mark.parametrize("libyaml", [True, False])
@pytest.mark.parametrize(
    "storage",
    [
        "hunter2",
        "[hunter2]",
        "{secret:hunter2}",
        "{secret: *hunter2}",
        "{secret: !hunter2 x}",
        "{secret: 'hunter2}",
        "{secret: @hunter2}",
        "{a: 1}\nsecret:hunter2: 1",
    ],
)
def test_no_message_shows_a_value_under_storage(storage, libyaml, monkeypatch):
    if not libyaml:
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    with pytest.raises(RecipeError) as error:
        parse(f"sources: [a]\nstorage: {storage}")
    assert "hunter2" not in str(error.value)
    assert error.value.__cause__ is None


@pytest.mark.parametrize("libyaml", [True, False])
@pytest.mark.parametrize(("space", "name"), [("\xa0", "no-break space (U+00A0)"), ("\u3000", "space (U+3000)")])
@pytest.mark.parametrize(
    "lines",
    [
        "seed:_7\nsources: [a]",
        "seed:_7\n\n# more\nsources: [a]",
        "sources:_[a]",
        "sources:_\n- a",
        "sources: [{path:_a}]",
        "sources: [{path: a, where: [[lang, in, [en,_de]]]}]",
        "sources: [{path: a, template: {x:_'y'}}]",
        "sources: [a_# old\n]",
        "__shuffle: false\nsources: [a]",
    ],
)
def test_a_space_that_yaml_takes_for_text_is_named_with_its_line(lines, space, name, libyaml, monkeypatch):
    if not libyaml:
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    text = f"#{space}pasted\nby: samples\n{lines.replace('_', space)}\nepoch: 5\n"
    with pytest.raises(RecipeError, match=rf"[Ll]ine 3 has [\w ]*{re.escape(name)}"):
        parse(text)


def test_a_no_break_space_stays_inside_text_and_is_dropped_after_it():
    only = source("where: [[city, in, [Le\xa0Mans, Nice\xa0, '\xa0']]], template: {x: 'Q\xa0:\xa0{q}'}")
    assert only.stages.get("where")[0][0].value == ("Le\xa0Mans", "Nice", "\xa0")
    assert only.stages.get("template")[0].literals == ("Q\xa0:\xa0", "")


def test_curly_quotes_are_not_taken_for_part_of_a_value():
    with pytest.raises(RecipeError, match="line 1: a curly quote"):
        source("where: [[lang, '!=', “en”]]")
    assert source("where: [[title, in, ['“Up”', say “hi”]]]").stages.get("where")[0][0].value == ("“Up”", "say “hi”")


def test_a_fence_copied_with_a_recipe_is_named():
    with pytest.raises(RecipeError, match=r"line 1: .*Remove the lines of ```"):
        parse("```yaml\nsources: [a]\n```\n")


def test_an_anchor_may_be_defined_again():
    sources = parse("sources:\n- {name: a, path: &p x}\n- {name: b, path: &p y}\n- {name: c, path: *p}").sources
    assert sources[2].paths == sources[1].paths != sources[0].paths


def test_a_comment_as_in_javascript_is_named_with_a_form_that_works():
    text = '{\n  // the data\n  "sources": ["a"]\n}'
    with pytest.raises(RecipeError, match="Start a comment with #"):
        parse(text)
    assert parse(text.replace("//", "#")) == parse("sources: [a]")
