"""Pins the order of cards, Delta tables and loose files. A failure means that users' runs would change."""

import json

import pytest

from tests.golden import folders

pytestmark = pytest.mark.usefixtures("private_server")


@pytest.mark.parametrize("name", folders.CASES)
def test_a_folder_gives_its_recorded_order_and_its_checkpoint_resumes(tmp_path, name):
    if name.startswith("delta"):
        pytest.importorskip("deltalake")
    recipe, entry = folders.write_case(tmp_path, name), json.loads(folders.RECORDED.read_text())[name]
    assert folders.digest_from(recipe) == entry["start"]
    if name not in folders.WITHOUT_CHECKPOINT:
        assert folders.digest_from(recipe, entry["checkpoint"]) == entry["then"]
