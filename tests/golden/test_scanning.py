"""Pins how the first release cut text and tars. A failure here means that users' runs would change: fix the code."""

import json

import pytest

from tests.golden import scanning

pytestmark = pytest.mark.usefixtures("private_server")


@pytest.mark.parametrize("name", scanning.CASES)
def test_files_give_the_order_of_the_first_release_and_its_checkpoints_resume(tmp_path, name):
    recipe, entry = scanning.write_case(tmp_path, name), json.loads(scanning.RECORDED.read_text())[name]
    assert scanning.digest_from(recipe) == entry["start"]
    if name not in scanning.WITHOUT_CHECKPOINT:
        assert scanning.digest_from(recipe, entry["checkpoint"]) == entry["then"]
