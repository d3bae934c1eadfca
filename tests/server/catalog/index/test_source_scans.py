import json
import shutil

import pytest

from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.index import source_scans
from riffle_server.recipe.parse import parse_recipe
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.state.store import Store
from tests.server.catalog.reading import Reading


class CountingCache(Cache):
    gets = 0

    def get(self, kind, key):
        self.gets += kind == "scans"
        return super().get(kind, key)


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def start(home, **keys):
    """What a new server reads, and how many scans it looks up."""
    cache = CountingCache(home / "cache", 1 << 30)
    recipe = parse_recipe({"sources": ["data"], **keys}, str(home), "mix")
    reading = Reading(Catalog(Store(str(home / "state")), cache).find(recipe, "train"))
    return (reading.rows, reading.pin, reading.notes), cache.gets


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(source_scans, "MANY_SHARDS", 4)
    (folder := tmp_path / "data").mkdir()
    for shard in range(6):
        write(folder / f"{shard}.jsonl", *({"id": shard, f"only_{shard % 2}": row} for row in range(shard)))
    return folder


def test_a_second_start_looks_up_one_entry_for_all_shards(tmp_path, data):
    first, _ = start(tmp_path)
    assert start(tmp_path) == (first, 1)


def test_shards_that_were_changed_added_or_removed_are_read_as_they_are_now(tmp_path, data):
    start(tmp_path)
    write(data / "2.jsonl", {"id": 20})
    write(data / "6.jsonl", {"id": 60})
    (data / "3.jsonl").unlink()

    changed, gets = start(tmp_path)
    assert (gets, start(tmp_path)) == (3, (changed, 1))
    shutil.rmtree(tmp_path / "cache")
    assert start(tmp_path)[0] == changed


def test_a_damaged_shard_is_scanned_again_at_each_start(tmp_path, data):
    (data / "2.jsonl").write_text('{"id": 1}\n{"id"\n{"id": 2}\n')
    first, _ = start(tmp_path, on_error="skip")
    assert "damaged" in str(first[2]) and start(tmp_path, on_error="skip") == (first, 2)
