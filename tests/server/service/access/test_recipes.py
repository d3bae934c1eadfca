import pytest

from riffle import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.recipe.parse import recipe_for_data
from riffle_server.service.access.recipes import ServedRecipes, recipe_at
from tests.server.service.helpers import write_recipes


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("recipes/blend.yaml", "blend"),
        ("recipes\\blend.yaml", "blend"),
        ("a/long/way/to/team/blend", "team/blend"),
        ("mix", "another-team/mix"),
        ("blnd", "blend"),
        ("secret", None),
        ("recipes/hidden/secret", None),
    ],
)
def test_a_wrong_name_gets_the_nearest_that_the_caller_may_read(tmp_path, asked, meant):
    served = ServedRecipes([write_recipes(tmp_path, "blend", "team/blend", "another-team/mix", "hidden/secret")])
    with pytest.raises(RecipeError) as error:
        served.locate(pb.RecipeRef(name=asked), lambda name: not name.startswith("hidden/")).load()
    assert str(error.value).partition("Did you mean ")[2].partition("?")[0] == (repr(meant) if meant else "")


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~old mix.yaml").write_text("{seed: 3, sources: [data]}")
    assert recipe_at("~old mix.yaml").seed == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["- s3://b/a", '[\n  "s3://b/a"\n]', "# note: mine\n---\n\n  - a.jsonl\n"])
def test_a_yaml_list_is_a_manifest_however_it_is_laid_out(tmp_path, text, encoding):
    (path := tmp_path / "shards.yaml").write_text(text, encoding)
    assert recipe_at(str(path)) == recipe_for_data(str(path))


def test_a_yaml_mapping_is_a_recipe_however_wrong_its_keys(tmp_path):
    (path := tmp_path / "mix.yaml").write_text("---\nsorces:\n- a.jsonl\n")
    with pytest.raises(RecipeError, match="Did you mean 'sources'"):
        recipe_at(str(path))
