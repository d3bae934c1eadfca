import json
import random

import pytest

import riffle
from riffle import AccessDenied
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileChanged
from tests.support.hub import URL, StandInHub
from tests.support.web import web_server

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture
def hub():
    hub = StandInHub({"a.bin": DATA, "z/b.bin": b"b", "z/deep/c.bin": b"c", "z/_hidden/d.bin": b"d"})
    with web_server(hub.answer) as endpoint:
        hub.options = {"endpoint": endpoint, "token": False}
        yield hub


def opened(options):
    storage = Storage(options)
    return storage.file(storage.stat(f"{URL}/a.bin"))


def test_a_listing_keeps_the_spelling_of_its_folder_and_agrees_with_stat(hub):
    storage = Storage(hub.options)
    for root in (URL, f"{URL}@main"):
        listed = storage.walk(f"{root}/z/", skip=lambda name: name.startswith("_"))
        assert listed == [storage.stat(f"{root}/z/b.bin"), storage.stat(f"{root}/z/deep/c.bin")]
        assert [info.path for info in storage.walk(root, depth=1)] == [f"{root}/a.bin"]
    assert storage.is_folder(URL) and not storage.is_folder(f"{URL}/a.bin")
    assert storage.stat(f"{URL}/z") is storage.stat(f"{URL}/absent") is storage.stat(f"{URL}x/a.bin") is None
    assert storage.walk(f"{URL}/absent") == []


def test_a_push_changes_no_listed_file_and_the_next_listing_sees_it(hub):
    file = opened(hub.options)
    hub.push({"a.bin": DATA[::-1]})
    assert Storage(hub.options).file(file.info).read(5, 50).to_pybytes() == DATA[5:50]
    new = opened(hub.options)
    assert new.info.version != file.info.version
    assert new.read(5, 50).to_pybytes() == DATA[::-1][5:50]


def test_a_file_keeps_its_version_through_commits_that_leave_it_alone(hub):
    before = opened(hub.options).info
    hub.push({"a.bin": DATA})
    assert opened(hub.options).info == before


def test_a_commit_that_was_squashed_away_has_vanished(hub):
    file = opened(hub.options)
    hub.commits.clear()
    with pytest.raises(FileChanged, match=r"a\.bin has vanished"):
        file.read(0, 10)


def test_a_read_fetches_only_its_range(hub):
    opened(hub.options).read(100, 161)
    assert hub.downloads == [61]


def test_a_gated_repository_is_refused_at_once_in_the_hubs_words_and_a_token_opens_it(hub, monkeypatch):
    hub.token = "hf_granted"
    options = {"endpoint": hub.options["endpoint"]}
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(AccessDenied, match=r"a\.bin: .*Access to org/data is restricted.*HF_TOKEN"):
        opened(options).read(0, 10)
    assert len(hub.downloads) == 1
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert opened(options).read(0, 10).to_pybytes() == DATA[:10]


def test_a_stream_reads_the_hub(hub):
    hub.push({f"data/{number}.jsonl": json.dumps({"id": number}).encode() for number in range(3)})
    recipe = {"sources": [{"path": f"{URL}/data", "storage": hub.options}], "shuffle": False}
    with riffle.Stream(recipe, batch_size=3) as stream:
        assert [batch["id"].tolist() for batch in stream] == [[0, 1, 2]]
