import os
import shutil

import pytest

from riffle_server.storage.cache.cache import Cache, CacheFull
from riffle_server.storage.state.store import Store


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_least_recently_used_entries_make_way(tmp_path):
    cache = Cache(tmp_path, 3500)
    for key in "abc":
        assert cache.put("scan", key, key.encode() * 1000)
    assert cache.get("scan", "a") == b"a" * 1000
    cache.put("scan", "d", bytes(1000))
    assert [key for key in "abcd" if cache.has("scan", key)] == ["a", "c", "d"]
    assert cache.used == sum(path.stat().st_size for path in files(tmp_path)) <= 3500


def test_a_restart_with_a_lower_limit_prunes_the_oldest_and_only_its_own(tmp_path):
    first = Cache(tmp_path, 10_000)
    for age, key in enumerate("bac"):
        first.put("scan", key, bytes(1000))
        os.utime(next(path for path in files(tmp_path) if path.name == key), (100 - age, 100 - age))
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    second = Cache(tmp_path, 1500)
    assert second.room() == 1500 - second.used < 500
    assert sorted(path.name for path in files(tmp_path)) == ["b", "notes.txt"]


def test_a_scribbled_or_deleted_folder_costs_only_its_entries(tmp_path):
    cache = Cache(tmp_path / "cache", 1 << 20)
    for key in "abc":
        cache.put("scan", key, key.encode())
    a, b, c = sorted(files(tmp_path))
    a.write_bytes(b"scribble" * 3)
    b.write_bytes(c.read_bytes())
    assert [cache.get("scan", key) for key in "abc"] == [None, None, b"c"]
    shutil.rmtree(cache.folder)
    assert (cache.get("scan", "c"), cache.used) == (None, 0)
    assert cache.put("scan", "c", b"again")
    assert cache.get("scan", "c") == b"again"


def test_a_shared_entry_is_copied_down(tmp_path):
    store = Store(str(tmp_path / "state"))
    assert Cache(tmp_path / "one", 0, store).put("scan", "ab", b"facts")
    other = Cache(tmp_path / "two", 1000, store)
    assert other.has("scan", "ab")
    assert other.get("scan", "ab") == b"facts"
    shutil.rmtree(tmp_path / "state")
    assert other.get("scan", "ab") == b"facts"


def test_an_unusable_folder_and_store_warn_once_each(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file", 1 << 20, Store(str(tmp_path / "file")))
    assert [cache.put("scan", key, b"x") for key in "abc"] == [False] * 3
    assert (cache.get("scan", "a"), cache.has("scan", "a"), cache.used) == (None, False, 0)
    full, shared = caplog.messages
    assert str(cache.folder) in full and "--disk" in full and "--state" in shared


def test_the_oldest_entries_make_way_for_a_spill_but_not_for_one_that_cannot_fit(tmp_path):
    cache = Cache(tmp_path, 3500)
    for key in "abc":
        cache.put("scan", key, bytes(1000))
    with cache.reserving(1000):
        with pytest.raises(CacheFull, match="--disk"), cache.reserving(2600):
            pass
        assert [key for key in "abc" if cache.has("scan", key)] == ["b", "c"]
        assert cache.spilled == 1000
    assert cache.spilled == 0


def test_entries_also_make_way_when_the_disk_fills_before_the_limit_is_reached(tmp_path, monkeypatch):
    cache = Cache(tmp_path, 1 << 30)
    for key in "abc":
        cache.put("scan", key, bytes(1000))
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with cache.reserving(1500):
        assert [key for key in "abc" if cache.has("scan", key)] == ["c"]
