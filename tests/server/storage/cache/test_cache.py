import gc
import os
import resource
import shutil

import psutil
import pyarrow as pa
import pytest

from riffle_server.storage.cache import cache as cache_module
from riffle_server.storage.cache.cache import Cache, CacheFull
from riffle_server.storage.state.store import Store

BATCH = pa.record_batch({"number": range(10_000)})  # 80,000 bytes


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
    assert cache.spill([BATCH], BATCH.schema) == [BATCH]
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
    with pytest.raises(CacheFull):
        cache.spill([BATCH], BATCH.schema)
    full, shared = caplog.messages
    assert str(cache.folder) in full and "--disk" in full and "--state" in shared


def test_a_spill_is_mapped_nameless_and_counted_until_its_last_buffer_goes(tmp_path):
    cache = Cache(tmp_path, 1 << 20)
    cache.room()
    gc.collect()
    descriptors, allocated = psutil.Process().num_fds(), pa.total_allocated_bytes()
    spilled = cache.spill(iter([BATCH, BATCH]), BATCH.schema)
    assert psutil.Process().num_fds() <= descriptors and pa.total_allocated_bytes() <= allocated
    assert (spilled, files(tmp_path)) == ([BATCH, BATCH], [])
    view = spilled[1]["number"].slice(5).to_numpy()
    del spilled
    assert cache.used == cache.spilled > 160_000
    assert view[0] == 5
    del view
    assert cache.used == 0


def test_batches_with_their_own_dictionaries_and_slices_spill(tmp_path):
    batches = [pa.record_batch({"word": pa.array(list(text)).dictionary_encode()})[1:] for text in ["aab", "xyz", "q"]]
    assert Cache(tmp_path, 1 << 20).spill(batches, batches[0].schema) == batches


def test_a_spill_past_the_limit_is_refused_and_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, 200_000)
    cache.put("scan", "a", bytes(100_000))
    with pytest.raises(CacheFull, match="--disk"):
        cache.spill([BATCH, BATCH], BATCH.schema)
    assert cache.spilled == 0 and cache.has("scan", "a")


def test_a_spill_that_the_disk_refuses_is_refused(tmp_path):
    cache = Cache(tmp_path, 1 << 30)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(CacheFull, match="too large"):
            cache.spill([BATCH] * 100, BATCH.schema)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.used == 0


def test_live_maps_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MOST_MAPS", 2)
    cache = Cache(tmp_path, 1 << 20)
    held = [cache.spill([BATCH], BATCH.schema) for _ in range(2)]
    with pytest.raises(CacheFull, match="mapped files"):
        cache.spill([BATCH], BATCH.schema)
    held.pop()
    assert cache.spill([BATCH], BATCH.schema) == [BATCH]


def test_a_failure_of_the_batches_themselves_is_not_a_full_cache(tmp_path):
    def batches():
        yield BATCH
        raise OSError("corrupt page")

    cache = Cache(tmp_path, 1 << 20)
    with pytest.raises(OSError, match="corrupt page"):
        cache.spill(batches(), BATCH.schema)
    assert cache.used == 0
