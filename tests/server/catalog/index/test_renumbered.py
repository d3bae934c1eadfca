"""Mounts such as gcsfuse give an unchanged file a new inode number."""

import os
import shutil

import pytest

from riffle_server.catalog.index.shards import ScanTask, checked_again, open_shard
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.access import Storage
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import FileChanged

LINES = b"a line of text\n" * 100_000  # so large that only samples of it are compared


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.txt").write_bytes(LINES)
    return tmp_path / "a.txt"


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1 << 30)


def task(path):
    return ScanTask(ListedShard(path.name, FormatChoice("text"), Storage().stat(str(path)), {}, {}), {}, False)


def replace_keeping_time(path, data):
    path.with_suffix(".new").write_bytes(data)
    shutil.copystat(path, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def test_a_renumbered_file_is_not_scanned_again_and_keeps_its_cached_work(path, cache):
    before = task(path).run(cache)
    replace_keeping_time(path, LINES)
    read = COUNTERS.bytes_read
    assert task(path).cached(cache).cache_key == before.cache_key
    assert open_shard(checked_again(before, {}), Storage()).file.read(0, 6).to_pybytes() == b"a line"
    assert COUNTERS.bytes_read - read < len(LINES) / 4


def test_another_file_of_the_same_size_and_time_is_noticed(path, cache):
    before = task(path).run(cache)
    replace_keeping_time(path, LINES.upper())
    assert task(path).cached(cache) is None
    assert task(path).run(cache).cache_key != before.cache_key
    with pytest.raises(FileChanged, match="has changed"):
        checked_again(before, {})


def test_the_fixed_time_of_a_reproducible_build_vouches_for_nothing(path, cache):
    os.utime(path, (1, 1))
    before = task(path).run(cache)
    replace_keeping_time(path, LINES[:300_000] + b"A" + LINES[300_001:])
    assert task(path).cached(cache) is None
    with pytest.raises(FileChanged, match="has changed"):
        checked_again(before, {})
