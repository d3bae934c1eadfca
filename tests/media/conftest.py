import pytest


@pytest.fixture(autouse=True)
def _one_server(private_server):
    pass
