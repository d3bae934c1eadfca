"""How a stream names its server, and its recipe there."""

import pytest

import riffle
from riffle._transport.channel import metadata
from riffle._transport.server import server_for
from tests.support.commands import numbered_source
from tests.support.servers import ServerProcess, write_recipe


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The one row of each recipe tells which it is."""
    root = tmp_path_factory.mktemp("names")
    write_recipe(root / "served" / "mix.yaml", {"sources": [numbered_source(root, "top", 1)]})
    write_recipe(root / "served" / "team" / "mix.yaml", {"sources": [numbered_source(root, "team", 1)]})
    with ServerProcess(root / "served", root / "server") as server:
        yield server


def only_row(recipe, **options):
    with riffle.Stream(recipe, 1, **options) as stream:
        return stream.batch_at(0)["id"][0]


@pytest.mark.parametrize(
    ("name", "row"), [("mix", "top-0"), ("mix.yaml", "top-0"), ("team/mix", "team-0"), ("team/mix.yaml", "team-0")]
)
def test_a_recipe_is_named_with_its_folder_and_with_or_without_its_suffix(server, name, row):
    assert only_row(name, server=server.address) == row


def test_the_variable_names_the_server_unless_the_argument_does(server, private_server, tmp_path, monkeypatch):
    own = {"sources": [numbered_source(tmp_path, "own", 1)]}
    monkeypatch.setenv("RIFFLE_SERVER", server.address)
    assert only_row("mix") == "top-0"
    with pytest.raises(riffle.RecipeError, match="a dict cannot be sent"):
        only_row(own)
    assert only_row(own, server="local") == "own-0"


def test_a_local_file_of_the_name_must_equal_the_served_one(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    served = (server.recipes / "mix.yaml").read_text()
    (tmp_path / "mix.yaml").write_text(served)
    assert only_row("mix", server=server.address) == only_row(tmp_path / "mix.yaml", server=server.address) == "top-0"
    (tmp_path / "mix.yaml").write_text(served.replace("top", "other"))
    with pytest.raises(riffle.RecipeError, match="differs"):
        only_row("mix", server=server.address)


def test_variables_fill_in_what_a_server_leaves_unsaid(monkeypatch):
    variables = {"secret": "s", "ca": "ca.pem", "cert": "cert.pem", "key": "key.pem", "patience": 7}
    for name, value in variables.items():
        monkeypatch.setenv(f"RIFFLE_{name.upper()}", str(value))
    assert server_for("host:1") == server_for(riffle.Server("host:1")) == riffle.Server("host:1", **variables)
    explicit = riffle.Server("host:1", secret="t", ca="a", cert="b", key="c", patience=0)
    assert server_for(explicit) == explicit

    monkeypatch.setenv("RIFFLE_PATIENCE", "long")
    with pytest.raises(riffle.RecipeError, match="RIFFLE_PATIENCE is 'long'"):
        server_for("host:1")


@pytest.mark.parametrize("wrong", [{"address": ","}, {"secret": b"s"}, {"cert": "a"}, {"key": "a"}, {"patience": -1}])
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(riffle.RecipeError, match=str(*wrong)):
        riffle.Server(**{"address": "host:1"} | wrong)


def test_an_empty_secret_keeps_the_variable_from_being_sent(monkeypatch):
    monkeypatch.setenv("RIFFLE_SECRET", "s")
    assert metadata(server_for(riffle.Server("host:1"))) == (("authorization", "Bearer s"),)
    assert metadata(server_for(riffle.Server("host:1", secret=""))) == ()
