import pytest

from tests.server.catalog.helpers import Data
from tests.server.catalog.reading import Machine


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path / "copy [1] {a,b}")  # the recipe's own folder is never a pattern


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
