"""Pins order version 1 and checkpoint format 1. A failure here means that users' runs would change: fix the code."""

import json
from pathlib import Path

import pytest

from tests.golden import cases

pytestmark = pytest.mark.usefixtures("private_server")


def recorded(file):
    return json.loads(Path(__file__).with_name(file).read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    cases.write_data(folder)
    return folder


@pytest.mark.parametrize("name", cases.CASES)
def test_the_order_is_that_of_the_first_release(folder, name):
    assert cases.order_of(folder, name) == recorded("orders.json")[name]


@pytest.mark.parametrize("name", cases.CHECKPOINTED)
def test_a_checkpoint_of_the_first_release_resumes_to_the_recorded_samples(folder, name):
    entry = recorded("checkpoints.json")[name]
    with cases.open_stream(folder, name, entry.pop("checkpoint")) as stream:
        assert cases.what_follows(stream) == entry


def test_no_two_cases_pin_the_same_order():
    assert len({entry["start"] for entry in recorded("orders.json").values()}) == len(cases.CASES)
