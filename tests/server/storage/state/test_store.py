import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from riffle import DataError, Unavailable
from riffle_server.storage.state import framing
from riffle_server.storage.state.store import DamagedRecord, Store
from tests.support.s3_proxy import S3Proxy

NAMES = [
    "a",
    "A",
    "",
    ".",
    "..",
    "../../out",
    "/",
    "a/b",
    "a.record",
    "\0",
    "x" * 1000,
    "x" * 1001,
    "é",
    "\udc80",
    "a\n",
]


@pytest.fixture(params=["folder", "memory", "s3"])
def store(request, tmp_path, monkeypatch):
    if request.param != "s3":
        yield Store(str(tmp_path / "state") if request.param == "folder" else f"memory://{uuid.uuid4().hex}")
        return
    s3 = request.getfixturevalue("s3")
    with S3Proxy(s3, seed=2, throttle=0.05, reset=0.05, cut=0.05) as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        yield Store(s3.new_prefix())


def test_no_name_escapes_or_collides(store, tmp_path):
    keys = [("jobs", name) for name in NAMES] + [("jobs", name, "b") for name in NAMES]
    keys.append(("jobs", str(store.listed_as(("A",))[0])))
    for key in keys:
        store.put(key, ascii(key).encode())
    store.put(("jobs-other", "a"), b"")
    assert [store.get(key) for key in keys] == [ascii(key).encode() for key in keys]
    records = store.list(("jobs",))
    assert sorted(store.get(record.key) for record in records) == sorted(ascii(key).encode() for key in keys)
    assert [record.key for record in store.list(("jobs", ".."))] == [store.listed_as(("jobs", "..", "b"))]
    assert {path.name for path in tmp_path.iterdir()} <= {"state"}
    for record in records:
        store.delete(record.key)
    assert [record.key for record in store.list()] == [("jobs-other", "a")]


def test_what_is_absent_stays_absent(store):
    store.delete(("a",))
    store.touch(("a",))
    assert (store.get(("a",)), store.has(("a",)), store.list()) == (None, False, [])


def test_touching_makes_a_record_newer_and_keeps_its_content(store):
    store.put(("a",), b"content")
    [before] = store.list()
    time.sleep(1.05 if store.location.startswith("s3") else 0.02)
    store.touch(("a",))
    assert store.list()[0].modified > before.modified
    assert store.get(("a",)) == b"content"


def test_readers_see_whole_records_while_others_write_and_delete(tmp_path):
    values = [bytes([number]) * 50_000 for number in range(4)]

    def work(value):
        store = Store(str(tmp_path))
        for _ in range(100):
            store.put(("a", "b", "c"), value, durable=False)
            assert store.get(("a", "b", "c")) in [*values, None]
            assert len(store.list()) <= 1
            store.delete(("a", "b", "c"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, values))


def test_every_flipped_or_missing_byte_is_noticed(tmp_path):
    store = Store(str(tmp_path))
    store.put(("a",), b"content")
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(DamagedRecord, match=str(path)):
                store.get(("a",))


def test_a_record_from_a_newer_version_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(framing, "_VERSION", 2)
        Store(str(tmp_path)).put(("a",), b"")
    with pytest.raises(DataError, match="Upgrade"):
        Store(str(tmp_path)).get(("a",))


def test_half_written_files_are_ignored_and_cleared_when_old(tmp_path):
    for name in ["a.record.old.tmp", "a.record.new.tmp", "notes.tmp"]:
        (tmp_path / name).write_bytes(b"half")
        if "new" not in name:
            os.utime(tmp_path / name, (0, 0))
    assert Store(str(tmp_path)).list() == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.record.new.tmp", "notes.tmp"]


def test_an_unwritable_store_names_itself_and_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match=f"{tmp_path}/file.*--state"):
        Store(str(tmp_path / "file")).put(("a",), b"")
