import gc
import resource

import psutil
import pyarrow as pa
import pytest

from riffle_server.blocks import spill as spill_module
from riffle_server.blocks.block import Columns
from riffle_server.blocks.spill import spill
from riffle_server.storage.cache.cache import Cache, CacheFull

BATCH = pa.record_batch({"number": range(10_000)})  # 80,000 bytes
COLUMNS = Columns(BATCH.schema)


def test_a_spill_is_mapped_nameless_and_counted_until_its_block_goes(tmp_path):
    cache = Cache(tmp_path / "yet to be made", 1 << 20)
    cache.room()
    gc.collect()
    descriptors, allocated = psutil.Process().num_fds(), pa.total_allocated_bytes()
    block = spill(cache, COLUMNS, iter([BATCH, BATCH[5:]]))
    assert psutil.Process().num_fds() <= descriptors and pa.total_allocated_bytes() <= allocated
    assert (block.chunks, block.memory, list(cache.folder.iterdir())) == ([BATCH, BATCH[5:]], 0, [])
    assert cache.used == cache.spilled > 160_000
    del block
    assert cache.used == 0


def test_a_spill_past_the_limit_is_refused(tmp_path):
    cache = Cache(tmp_path, 150_000)
    with pytest.raises(CacheFull, match="--disk"):
        spill(cache, COLUMNS, [BATCH, BATCH])
    assert cache.spilled == 0


def test_a_spill_that_the_folder_or_the_disk_refuses_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CacheFull):
        spill(Cache(tmp_path / "file", 1 << 20), COLUMNS, [BATCH])
    cache = Cache(tmp_path, 1 << 30)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(CacheFull, match="too large"):
            spill(cache, COLUMNS, [BATCH] * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.used == 0


def test_live_maps_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(spill_module, "MOST_MAPS", 2)
    monkeypatch.setattr(spill_module, "_mapped", type(spill_module._mapped)())
    cache = Cache(tmp_path, 1 << 20)
    held = [spill(cache, COLUMNS, [BATCH]) for _ in range(2)]
    with pytest.raises(CacheFull, match="mapped files"):
        spill(cache, COLUMNS, [BATCH])
    held.pop()
    assert spill(cache, COLUMNS, [BATCH]).chunks == [BATCH]


def test_a_failure_of_the_batches_themselves_is_not_a_full_cache(tmp_path):
    def batches():
        yield BATCH
        raise OSError("corrupt page")

    cache = Cache(tmp_path, 1 << 20)
    with pytest.raises(OSError, match="corrupt page"):
        spill(cache, COLUMNS, batches())
    assert cache.used == 0
