from fractions import Fraction

import pytest

from riffle_server.recipe.parse import parse_recipe
from riffle_server.recipe.values import Shuffle
from riffle_server.stages.splits import Splits
from riffle_server.stages.tokenize import Tokenize
from riffle_server.stages.where import Condition
from tests.support.recipe_text import FULL, parse, source


def test_a_source_inherits_from_the_nearest_level_that_sets_a_key():
    web, gap, _ = parse(FULL).sources

    assert (web.shuffle, gap.shuffle) == (Shuffle(window=2**30), Shuffle(enabled=False))
    assert (web.stages.get("columns"), gap.stages.get("columns")) == (None, (("input", "input"),))
    assert web.stages.get("tokenize") == gap.stages.get("tokenize") == Tokenize("gpt2")
    assert gap.stages.get("splits") == Splits((("train", Fraction(49, 50)), ("validation", Fraction(1, 50))), "hash")


@pytest.mark.parametrize("off", ["null", "false"])
def test_a_source_turns_off_what_it_would_inherit(off):
    text = f"splits: 9,1\ntokenize: {{tokenizer: gpt2}}\nsources: [{{path: a, splits: {off}, tokenize: {off}}}]"
    (only,) = parse(text).sources
    assert (only.stages.get("splits"), only.stages.get("tokenize")) == (None, None)


@pytest.mark.parametrize("written", ['"969,30,1"', '"969, 30, 1"', "969/30/1", "[969, 30, 1]", "96.9% 3% 0.1%"])
def test_megatron_splits_cut_ranges(written):
    shares = (("train", Fraction(969, 1000)), ("validation", Fraction(30, 1000)), ("test", Fraction(1, 1000)))
    assert source(f"splits: {written}").stages.get("splits") == Splits(shares, "range")


def test_split_by_is_inherited_apart_from_the_shares():
    (only,) = parse("split_by: range\nsources: [{path: a, splits: {train: 1, test: 0}}]").sources
    assert only.stages.get("splits") == Splits((("train", 1),), "range")


def test_lists_of_conditions_are_alternatives():
    assert source("where: [[[a, '=', 007]], [[b, not in, [1, 2.5]], [c, '!=', null]]]").stages.get("where") == (
        (Condition("a", "==", "007"),),
        (Condition("b", "not in", (1, 2.5)), Condition("c", "!=", None)),
    )


def test_a_tokenizer_is_a_path_only_if_it_looks_like_one(tmp_path):
    (tmp_path / "mine").mkdir()

    def tokenizer(name):
        recipe = parse_recipe({"sources": ["a"], "tokenize": {"tokenizer": name}}, str(tmp_path), "mix")
        return recipe.sources[0].stages.get("tokenize").tokenizer

    assert [tokenizer(name) for name in ("org/model", "t.json", "./t", "mine")] == [
        "org/model",
        f"{tmp_path}/t.json",
        f"{tmp_path}/t",
        f"{tmp_path}/mine",
    ]


def test_storage_options_keep_their_types():
    assert source("storage: {key: 12345, anon: no, config_kwargs: {retries: 3}}").storage == {
        "key": "12345",
        "anon": False,
        "config_kwargs": {"retries": 3},
    }


@pytest.mark.parametrize(("written", "token"), [("false", False), ("true", True), ("0123", "0123"), ("1", "1")])
def test_a_token_may_be_a_flag_as_the_hub_takes_it(written, token):
    options = source(f"storage: {{token: {written}, secret: {written}}}").storage
    assert options == {"token": token, "secret": written}


def test_names_in_a_formats_options_are_not_taken_for_flags():
    chosen = source("format: {name: csv, header: yes, column_names: [no, 'on', 'true']}").format
    assert chosen.options == {"header": True, "column_names": ["no", "on", "true"]}


@pytest.mark.parametrize(
    ("written", "options"),
    [
        ("column: on, nulls: No, files: {a: off}", {"column": "on", "nulls": "No", "files": {"a": "off"}}),
        ("header: no, decode: 'off', parse_numbers: 'true'", {"header": False, "decode": False, "parse_numbers": True}),
        ("of_a_plug_in: on, quoted: 'on', word: 'true'", {"of_a_plug_in": True, "quoted": "on", "word": "true"}),
    ],
)
def test_a_word_is_a_flag_only_where_a_format_may_want_one(written, options):
    assert source(f"format: {{{written}}}").format.options == options
