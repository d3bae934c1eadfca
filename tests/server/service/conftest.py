import pytest

from tests.server.service.helpers import announced, write_recipes
from tests.support.servers import ServerProcess


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """One server of the recipe "mix", for tests that leave it running. Each uses jobs and recipes of its own."""
    folder = tmp_path_factory.mktemp("common")
    with ServerProcess(write_recipes(folder, "mix"), folder / "home", "--metrics", "127.0.0.1:0") as server:
        server.url, server.folder = announced(server, "metrics"), folder
        yield server
