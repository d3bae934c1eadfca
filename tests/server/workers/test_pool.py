import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest

from riffle import DataError, RecipeError
from riffle_server.storage.access import Storage
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import FileChanged
from riffle_server.workers.pool import WorkerFailed, WorkerPool


@pytest.fixture(scope="module")
def pool():
    pool = WorkerPool()
    yield pool
    pool.end_idle(0)


def listed(path, data):
    path.write_bytes(data)
    return Storage().file(Storage().stat(str(path)))


def read_whole(file):
    return file.open().read()


def nap():
    time.sleep(0.02)
    return os.getpid()


def read_for_ever(file):
    while True:
        file.read(0, 1)


def log_and_give(value):
    logging.getLogger("riffle_server.library").warning("about %s", "50%", extra={"rows": 3})
    return value


class Unusual(RecipeError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_unusual():
    raise Unusual("one", "two")


def count_but_die_once(marker):
    yield from range(3)
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    yield from range(3, 5)


def test_a_worker_starts_when_first_needed_and_is_used_again():
    pool = WorkerPool()
    assert pool.memory == 0
    [worker] = {pool.run(os.getpid, (), shard="a") for _ in range(3)}
    assert worker != os.getpid()
    assert pool.memory > 10 << 20
    pool.end_idle(0)
    assert (pool.memory, psutil.pid_exists(worker)) == (0, False)


def test_many_short_calls_spread_over_workers():
    pool = WorkerPool()
    pool.run(os.getpid, (), shard="a")
    with ThreadPoolExecutor(2) as threads:
        calls = threads.map(lambda _: pool.run(nap, (), shard="a", is_one_of_many=True), range(10))
        assert len(set(calls)) == 2
    pool.end_idle(0)


def test_results_and_log_records_reach_the_server(pool, caplog):
    batch = pa.record_batch({"text": ["x" * 1000] * 2000})
    assert pool.run(log_and_give, (batch,), shard="a") == batch
    assert [(record.getMessage(), record.rows) for record in caplog.records] == [("about 50%", 3)]


def test_errors_keep_their_class_or_the_nearest_one_that_can_travel(pool):
    with pytest.raises(ValueError, match="invalid literal"):
        pool.run(int, ("x",), shard="a")
    with pytest.raises(RecipeError, match=r"^one and two$"):
        pool.run(raise_unusual, (), shard="a")


def test_a_worker_s_reads_are_counted_and_checked_by_the_server(pool, tmp_path):
    file, before = listed(tmp_path / "a", b"0123456789"), COUNTERS.bytes_read
    assert pool.run(read_whole, (file,), shard="a") == b"0123456789"
    assert COUNTERS.bytes_read - before == 10
    (tmp_path / "a").write_bytes(b"changed")
    with pytest.raises(FileChanged):
        pool.run(read_whole, (file,), shard="a")


def test_a_crash_names_the_shard_and_the_pool_goes_on(pool):
    with pytest.raises(DataError, match=r"a\.bin crashes on it \(Segmentation fault") as raised:
        pool.run(ctypes.string_at, (0,), shard="a.bin")
    assert not isinstance(raised.value, WorkerFailed), "it happened twice, so it is damage"
    assert pool.run(abs, (-1,), shard="b.bin") == 1


def test_a_worker_that_is_killed_does_not_make_the_shard_damaged(pool):
    with pytest.raises(WorkerFailed, match=r"a\.bin ended twice \(Killed"):
        pool.run(signal.raise_signal, (signal.SIGKILL,), shard="a.bin")


def test_a_hang_is_stopped_even_if_it_keeps_reading(pool, tmp_path, monkeypatch):
    with pytest.raises(WorkerFailed, match=r"a\.bin made no progress for 0\.2 s"):
        pool.run(time.sleep, (600,), shard="a.bin", timeout=0.2)
    monkeypatch.setenv("RIFFLE_WORKER_PATIENCE", "0.2")
    with pytest.raises(WorkerFailed, match="raise RIFFLE_WORKER_PATIENCE"):
        pool.run(read_for_ever, (listed(tmp_path / "a", b"0123"),), shard="a.bin")
    monkeypatch.setenv("RIFFLE_WORKER_PATIENCE", "60")
    assert pool.run(time.sleep, (0.3,), shard="a.bin") is None


def test_a_stream_whose_worker_dies_once_repeats_and_skips_nothing(pool, tmp_path):
    assert list(pool.stream(count_but_die_once, (tmp_path / "died",), shard="a")) == [0, 1, 2, 3, 4]
    assert (tmp_path / "died").exists()


def test_a_small_budget_allows_two_workers_and_streams_that_wait_block_no_call():
    pool = WorkerPool(budget=0)
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: pool.run(os.getpid, (), shard="a"), range(20)))) <= 2
    streams = [pool.stream(range, (9,), shard="a") for _ in range(2)]
    assert [next(stream) for stream in streams] == [0, 0]
    assert pool.run(abs, (-1,), shard="a") == 1
    streams.clear()
    pool.end_idle(0)
    assert pool.memory == 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker ends when its call does")
def test_a_worker_that_is_stuck_in_a_library_ends_when_the_server_is_killed(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import ctypes, os\ndef stick():\n    print(os.getpid(), flush=True)\n    ctypes.PyDLL(None).sleep(600)\n"
    )
    script = "import stuck; from riffle_server.workers.pool import POOL; POOL.run(stuck.stick, (), shard='a')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.PIPE) as server:
        worker = psutil.Process(int(server.stderr.readline()))
        server.kill()
        watchdog = threading.Timer(30, worker.kill)
        watchdog.start()
        server.stderr.read()  # ends when the worker, which shares it, has gone
        assert watchdog.is_alive()
        watchdog.cancel()
