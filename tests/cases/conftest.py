import pytest


@pytest.fixture(autouse=True)
def _one_private_server(private_server):
    pass
