import itertools
import os
import shutil
import subprocess
import sys

import pytest

import riffle
from tests.cases.streams import write
from tests.support.servers import ServerProcess, write_recipe

ENTRY_POINTS = """[riffle.stages]
scale = tests.plugins.stages:Scale
length = tests.plugins.stages:Length
faulty = tests.plugins.stages:Faulty
missing = no_such_module:Stage
not_a_stage = json:JSONDecoder
"""


@pytest.fixture(scope="session")
def with_plugins(tmp_path_factory, pytestconfig):
    """The environment of a process in which the example and the tests' own stages are installed."""
    pytest.importorskip("setuptools")
    folder, root = tmp_path_factory.mktemp("plugins"), pytestconfig.rootpath
    source = shutil.copytree(root / "examples" / "stage_plugin", folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source], check=True)
    write(folder / "site/test_stages-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: test-stages\nVersion: 1\n")
    write(folder / "site/test_stages-1.dist-info/entry_points.txt", ENTRY_POINTS)
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), str(root), *sys.path])}


@pytest.fixture(scope="session")
def server(tmp_path_factory, with_plugins):
    recipes = write_recipe(tmp_path_factory.mktemp("served") / "recipes/unused.yaml", {"sources": ["a"]}).parent
    with ServerProcess(recipes, recipes.with_name("home"), env=with_plugins) as server:
        yield server


@pytest.fixture(scope="session")
def open_stream(server):
    numbers = itertools.count()

    def open_stream(recipe, batch_size=1000, **options):
        name = write_recipe(server.recipes / f"r{next(numbers)}.yaml", recipe).stem
        return riffle.Stream(name, batch_size, server=server.address, **options)

    return open_stream
