import pytest

from riffle import RecipeError
from riffle_server.formats import registry
from riffle_server.recipe.values import FormatChoice

PLUGIN = """
from riffle_server.formats.base import Format

class Lines(Format):
    name = "lines"
    suffixes = (".lines",)
    def scan(self, shard): ...
    def read(self, shard, scan, piece, columns): ...

class Records(Lines):
    suffixes = (".tfrec",)
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "registry_plugin.py").write_text(PLUGIN)
    package = tmp_path / "registry_plugin-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: registry-plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[riffle.formats]\nlines = registry_plugin:Lines\nbroken = absent:Nothing\nzarr = registry_plugin:Records\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry._plugins.cache_clear()
    yield
    registry._plugins.cache_clear()


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_the_table_agrees_with_each_built_in_format(name):
    _, suffixes = registry.BUILT_IN[name]
    assert registry.format_class(name).name == name
    assert [registry.format_by_name(f"/data/x{suffix}") for suffix in suffixes] == [name] * len(suffixes)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/a.csv/B.JSONL.GZ", "jsonl"),
        ("/x.snappy.parquet", "parquet"),
        ("https://host/x.tar.xz?v=1.2", "webdataset"),
        ("/x.csv.bak", None),
    ],
)
def test_a_name_gives_the_format(path, name):
    assert registry.format_by_name(path) == name


def test_an_unknown_format_suggests_the_one_meant():
    with pytest.raises(RecipeError, match="Did you mean 'hdf5'"):
        registry.find_format(FormatChoice("h5"))


def test_a_plugin_is_found_by_name_and_suffix_though_another_is_broken(plugins):
    assert registry.find_format(FormatChoice("lines")).suffixes == (".lines",)
    assert registry.format_by_name("/data/x.LINES") == "lines"


def test_a_plugin_keeps_a_name_or_suffix_that_was_built_in_after_release_1_0(plugins):
    assert registry.format_class("zarr").__name__ == "Records"
    assert [registry.format_by_name(f"/x.{suffix}") for suffix in ("tfrec", "tfrecord")] == ["zarr", "tfrecord"]


def test_a_broken_plugin_is_named_with_its_fault(plugins):
    with pytest.raises(RecipeError, match=r"'broken' \(absent:Nothing\) does not load: ModuleNotFoundError"):
        registry.find_format(FormatChoice("broken"))
