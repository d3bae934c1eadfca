import pytest

from tests.support.recipe_text import parse


@pytest.mark.parametrize("name", ["no", "007", "1.10", "true", "1e3", "2024-01-01", "1_000"])
def test_a_name_stays_as_it_was_written(name):
    recipe = parse(f"sources: [{{name: {name}, path: a}}]\nschedule: [{{at: 0, weights: {{{name}: 1}}}}]")
    assert recipe.sources[0].name == name
    assert recipe.schedule[0].weights == {name: 1}


def test_unnamed_sources_get_distinct_names_and_are_keyed_by_place():
    sources = parse("sources: [web/, en/train.csv, de/train.csv, x, x, 'https://u:pw@host/y.csv?sig=1']").sources
    assert [one.name for one in sources] == ["web", "en/train.csv", "de/train.csv", "x", "x-5", "y.csv"]
    assert [one.key for one in sources] == ["#0", "#1", "#2", "#3", "#4", "#5"]


def test_proportions_get_a_note_only_if_they_do_not_sum_to_one():
    text = "datasets: [{{path: a, target_proportion: 0.6}}, {{path: b, target_proportion: {}}}]"
    assert parse(text.format(0.4)).notes == ()
    assert "sum to 0.9" in parse(text.format(0.3)).notes[0]


@pytest.mark.parametrize(
    "blend", ["30 a 70 b", "a 30 b 70", "[30, a, 70, b]", "['30', a, '70', b]", "[[a, 30], [b, 70]]", "[30 a, 70 b]"]
)
def test_a_blend_loads_in_any_of_its_forms(blend):
    recipe = parse(f"blend: {blend}")
    assert [(one.paths[None], one.weight) for one in recipe.sources] == [(("/base/a",), 30), (("/base/b",), 70)]
    assert recipe.top.mix.rule == "weights"


def test_a_blend_of_paths_alone_is_proportional():
    recipe = parse("blend: a b")
    assert ([one.name for one in recipe.sources], recipe.top.mix.rule) == (["a", "b"], "proportional")


def test_paths_become_absolute(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (only,) = parse("sources: [{path: [~/a, ../b, 'file:///c/./d/', 's3://k/x/../y', 'e{0..1}.tar::f.tar']}]").sources
    assert only.paths[None] == ("/home/me/a", "/b", "/c/d", "s3://k/y", "/base/e{0..1}.tar", "/base/f.tar")
