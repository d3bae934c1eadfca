from pathlib import Path

import pytest

from riffle import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.recipe.parse import recipe_for_data
from riffle_server.service.access.recipes import ServedRecipes, recipe_at
from tests.server.service.helpers import write_recipes
from tests.support.servers import write_recipe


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


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"train.jsonl": '{"a": 1}', "dataset_info.json": '{"features": {}}', "rows.json": '[{"sources": 1}]'},
        {"shards.yaml": "- s3://b/a", "empty.yaml": "", ".hidden.yaml": "sources: [a]", "mix.yaml.txt": "sources: [a]"},
    ],
    ids=["empty", "data", "near misses"],
)
def test_a_folder_without_a_recipe_is_not_served(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(RecipeError, match=f"there is no recipe in {tmp_path}"):
        ServedRecipes([tmp_path])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("MIX.JSON", '{"sources": ["a"]}'), ("a/mix.yml", "sorces:\r\n- a")])
def test_one_recipe_in_any_folder_is_enough_even_if_it_is_broken(tmp_path, name, text, encoding):
    (tmp_path / "empty").mkdir()
    (tmp_path / "recipes" / "a").mkdir(parents=True)
    (tmp_path / "recipes" / name).write_text(text, encoding)
    assert list(ServedRecipes([tmp_path / "empty", tmp_path / "recipes"]).files()) == [name.partition(".")[0]]


def test_recipes_that_are_mounted_as_a_kubernetes_config_map_are_served(tmp_path):
    write_recipe(tmp_path / "..2026_01_01" / "mix.yaml", {"sources": ["a"]})
    (tmp_path / "..data").symlink_to("..2026_01_01")
    (tmp_path / "mix.yaml").symlink_to("..data/mix.yaml")
    assert list(ServedRecipes([tmp_path]).files()) == ["mix"]


@pytest.mark.parametrize("deployment", ["compose", "kubernetes"])
def test_the_recipes_that_ship_for_deployments_are_served(deployment):
    assert list(ServedRecipes([Path(__file__).parents[4] / "deploy" / deployment / "recipes"]).files()) == ["mix"]
