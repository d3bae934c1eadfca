import random
import re
from fractions import Fraction
from pathlib import Path

import pytest

from riffle import RecipeError
from riffle_server.recipe.parse import is_recipe_text, parse_recipe_text, recipe_for_data
from riffle_server.recipe.values import FormatChoice, Mix, Pack
from riffle_server.stages.template import Template
from riffle_server.stages.where import Condition
from tests.support.recipe_text import FULL, parse


def test_every_key_reaches_its_value():
    recipe = parse(FULL)
    web, gap, other = recipe.sources

    assert (recipe.seed, recipe.by, recipe.epoch, recipe.skip_damaged) == (7, "tokens", 1_000_000, True)
    assert recipe.accept_changes == {"weights", "data"}
    assert recipe.pack == Pack(2048, "input_ids", "best_fit", "truncate", True, 0, 1)
    assert recipe.top.mix == Mix("temperature", 2, 65536)
    assert recipe.top.members[1].mix == Mix("unimax", budget=1000, max_passes=4)
    assert [(entry.at, entry.weights, entry.mix) for entry in recipe.schedule] == [
        (1000, {"café": Fraction(1, 10), "tasks/gap": Fraction(9, 10)}, None),
        (2000, None, Mix("equal")),
    ]
    assert web.paths == {None: ("/base/web", "s3://corpus/more")}
    assert (web.scale, web.expect_rows, web.expect_tokens, web.storage) == (2, 7473, 1361845, {"anon": True})
    assert web.format == FormatChoice("tokens", {"dtype": "uint16"})
    assert gap.paths == {"train": ("/base/gap-development.tsv",), "validation": ("/base/gap-validation.tsv",)}
    assert gap.stages.get("where") == ((Condition("score", ">=", 3), Condition("lang", "in", ("en", "no"))),)
    assert gap.stages.get("template") == (Template("input", ("{x} ", ""), ("Pronoun-offset",)),)
    assert (other.key, other.name, other.place) == (
        "tasks/#1",
        "tasks/other.jsonl",
        "mix.yaml line 30, sources[1].sources[1]",
    )


def test_a_scale_that_changes_nothing_gets_a_note():
    assert "no effect" in parse("mix: equal\nsources: [{path: a, scale: 2}]").notes[0]


@pytest.mark.parametrize(
    ("written", "eos"), [("", None), (", eos: null", False), (", eos: false", False), (", eos: 0", 0)]
)
def test_eos_can_be_left_alone_turned_off_or_zero(written, eos):
    assert parse(f"sources: [a]\npack: {{length: 8{written}}}").pack.eos is eos


def test_a_path_to_data_is_a_recipe_of_one_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = recipe_for_data("web/")
    assert [(one.key, one.name, one.paths) for one in recipe.sources] == [("#0", "web", {None: (f"{tmp_path}/web",)})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a recipe"),
        ("seed: 1", "it has no sources"),
        ("sources: []", "line 1, sources: expected a list"),
        ("sources:\n- path: a\n  wieght: 1", r"line 3, sources\[0\]: unknown key 'wieght'. Did you mean 'weight'"),
        ("sources: [a]\nseed: 1\nseed: 2", "line 3: 'seed' was already given on line 2"),
        ('{"sources": ["a"], "seed": 1, "seed": 2}', "already given"),
        ("sources:\n\t- a", "line 2: .*not tabs"),
        ("sources:\n- path: *.jsonl", "line 2: .*Put quotes"),
        ("sources: [a]\n---\nsources: [b]", "line 3: a second document"),
        ("sources: !!python/object/apply:os.getcwd []", "tags are not read"),
        ("sources: [a]\nblend: a", "cannot both be given"),
        ("sources: [{name: a}]", "no `path`"),
        ("sources: [{name: a, path: x}, {name: a, path: y}]", r"sources\[1\]: the name 'a' is taken"),
        ("sources: [{name: '#1', path: x}, y]", "does not start with #"),
        ("sources: [{path: a, weight: -1}]", r"sources\[0\].weight: expected a number that is 0 or more"),
        ("sources: [{path: a, weight: .inf}]", "weight: expected a number"),
        ("sources: [{path: a, weight: 1e999}]", "weight: expected a number"),
        ("sources: [{path: a, weight: true}]", "weight: expected a number"),
        ("sources:\n- path: a\n  weight: 0,6", "Write decimals as 0.5"),
        ("sources: [{path: a, weight: 0}]", "all weights are 0"),
        ("sources: [{path: a, weight: 1}, b]", r"sources\[1\]: it has no weight"),
        ("sources: [{path: a, weight: 1}]\nmix: equal", "line 2, mix: .*ignores the weights"),
        ("sources: [a]\nmix: {temperature: 0}", "mix.temperature: expected a number above 0"),
        ("sources: [a]\nmix: {temperature: 1, cap: -1}", "mix.cap: expected a number above 0"),
        ("sources: [a]\nmix: {unimax: {budget: 5}}", "`max_passes` is missing"),
        ("sources: [a]\nepoch: endles", "Did you mean 'endless'"),
        ("sources: [a]\nepoch: 1.5", "whole number"),
        ("sources: [a]\nshuffle: {window: lots}", "shuffle.window: 'lots' is not a size"),
        ("sources: [a]\nsplits: 0.9", "splits: expected shares"),
        ("sources: [a]\nsplits: {val: 1, dev: 1}", "another name for 'validation'"),
        ("sources: [a]\npack: {length: 0}", "pack.length"),
        ("sources: [a]\nschedule: [{at: 5, mix: equal}, {at: 5, mix: equal}]", r"schedule\[1\].at: .*rising order"),
        ("sources: [{name: g, sources: [a]}]\nschedule: [{at: 5, weights: {a: 1}}]", "Did you mean 'g/a'"),
        ("sources: [{name: g, sources: [a]}]\nschedule: [{at: 5, weights: {g: 1, g/a: 1}}]", "not both"),
        ("sources: [a]\nschedule: [{at: 5, weights: {a: 0}}]", "all weights are 0"),
        ("sources: [{path: a, where: [[x, like, 1]]}]", r"where\[0\]\[1\]: expected one of"),
        ("sources: [{path: a, where: [[x, in, en]]}]", "a list after `in`"),
        ("sources: [{path: a, template: {x: '{a'}}]", "template.x: the { at character 1"),
        ("sources: [{path: a, template: {x: {a}}}]", "Put quotes"),
        ("sources: [{path: a, columns: [x, x]}]", "given twice"),
        ("blend: 30 a 70", "do not pair up"),
        pytest.param("sources: " + "[" * 50_000, "levels deep", id="nesting"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
            "once repeats are written out",
            id="aliases",
        ),
        ("sources: &a [*a]", "names no anchor"),
    ],
)
def test_a_mistake_is_told_with_its_place(text, message):
    with pytest.raises(RecipeError, match=message) as error:
        parse(text)
    assert str(error.value).startswith("mix.yaml line ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("blend: a b", True),
        ("sources:\n\t- broken", True),
        ('{"datasets": [', True),
        ('// exported\n{\n  "sources": ["a"]\n}', True),
        ('/* two\nlines */ {"sources": ["a"]}', True),
        ('```json\n{"sources": ["a"]}\n```', True),
        ("- sources: a", False),
        ("- a.jsonl\n- b.jsonl", False),
        ('{"sources": ["x"]}\n{"sources": ["y"]}\n', False),
        ('[{"sources": ["x"]}]', False),
        ('{"text": "x"}', False),
    ],
)
def test_a_recipe_is_told_from_manifests_and_data(text, expected):
    assert is_recipe_text(text.encode()) is expected


def test_a_damaged_recipe_is_refused_or_valid():
    rng = random.Random(1)
    words = re.findall(r"\w+|\s+|.", FULL)
    strays = [
        *words,
        "null",
        "[]",
        "{}",
        "-1",
        "1e999",
        "nan",
        "&a ",
        "*a",
        "!x",
        "\0",
        "\t",
        "%",
        "~",
        "1/0",
        "<<",
        '""',
    ]
    outcomes = set()
    for _ in range(2000):
        damaged = list(words)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choices(strays, k=rng.choice([0, 1, 1]))
        raw = bytearray("".join(damaged).encode())
        if rng.random() < 0.2:
            raw[rng.randrange(len(raw))] = rng.randrange(256)
        try:
            recipe = parse_recipe_text(bytes(raw), "/base", "mix", "mix.yaml")
        except RecipeError as error:
            assert str(error).startswith("mix.yaml line ")
            outcomes.add("refused")
            continue
        outcomes.add("valid")
        assert (
            len({one.name for one in recipe.sources}) == len({one.key for one in recipe.sources}) == len(recipe.sources)
        )
        for one in recipe.sources:
            assert all(path.startswith("/") or "://" in path for paths in one.paths.values() for path in paths)
            assert one.stages.get("splits") is None or sum(share for _, share in one.stages.get("splits").shares) == 1
    assert outcomes == {"refused", "valid"}


def test_the_recipes_in_the_reference_parse():
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 4
    for example in examples:
        assert parse(example).notes == ()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("splits: {validation: 0.1}", "{train: 0.9, validation: 0.1}"),
        ('splits: {validation: "10%"}', "{train: 0.9, validation: 0.1}"),
        ("temperature: 2", "line 2: `temperature` belongs under `mix`, as in `mix: {temperature: 2}`"),
        ("cap: 100", "line 2: `cap` belongs under `mix`"),
    ],
)
def test_a_likely_slip_is_shown_its_right_form(line, advice):
    with pytest.raises(RecipeError, match=re.escape(advice)):
        parse(f"sources: [a]\n{line}")
