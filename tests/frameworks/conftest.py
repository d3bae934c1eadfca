import pytest

from tests.frameworks.rows import write_rows


@pytest.fixture
def rows(tmp_path, private_server):
    """rows(100, 50) is a recipe with a source for each number, of that many rows."""
    return lambda *sizes, **keys: write_rows(tmp_path, *sizes, **keys)
