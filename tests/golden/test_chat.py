"""Pins the tokens, masks and order of conversations and pairs. A failure means that users' runs would change."""

import json

import pytest

from tests.golden import chat

pytestmark = pytest.mark.usefixtures("private_server")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chat")


@pytest.mark.parametrize("name", chat.CASES)
def test_a_recipe_gives_its_recorded_batches_and_its_checkpoint_resumes(folder, name):
    recipe, entry = chat.write_case(folder, name), json.loads(chat.RECORDED.read_text())[name]
    assert (chat.read(recipe)[0], chat.read(recipe, entry["checkpoint"])[0]) == (entry["start"], entry["then"])
