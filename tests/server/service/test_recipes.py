import pytest

from riffle import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.recipes import ServedRecipes, recipe_at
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
