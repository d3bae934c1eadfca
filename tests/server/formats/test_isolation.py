import gzip
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import riffle
from riffle_server.formats.isolation import LONG_TEXT_BYTES
from riffle_server.formats.text.jsonl import JsonLines
from riffle_server.recipe.parse import parse_recipe
from riffle_server.service.state import Resources
from riffle_server.workers.pool import POOL
from tests.support.servers import ServerProcess, write_recipe

# A shard's one line says what the library does with it.
PLUGIN = """
import ctypes, os, pathlib, signal, time
import pyarrow as pa
from riffle_server.formats import Format, Piece, Scan

def obey(file, when):
    order = file.read(0, file.size).to_pybytes().decode()
    if order == f"crash in {when}":
        ctypes.string_at(0)
    if order == f"be killed in {when}":
        signal.raise_signal(signal.SIGKILL)
    if order == f"hang in {when}":
        pathlib.Path(file.path + ".pid~").write_text(str(os.getpid()))
        os.rename(file.path + ".pid~", file.path + ".pid")
        ctypes.PyDLL(None).sleep(600)  # with Python's lock held
    return order

class Orders(Format):
    name, suffixes = "orders", (".order",)

    def scan(self, shard):
        obey(shard.file, "scan")
        return Scan.of(pa.schema({"order": pa.string()}), [Piece(1, 10, 0, 1)])

    def read(self, shard, scan, piece, columns):
        yield pa.record_batch({"order": [obey(shard.file, "read")]})
"""
ORDERS = ["behave", "crash in scan", "crash in read", "be killed in scan", "hang in scan"]


def start(home, **env):
    (home / "orders_plugin.py").write_text(PLUGIN)
    (package := home / "orders_plugin-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: orders-plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[riffle.formats]\norders = orders_plugin:Orders\n")
    for order in ORDERS:
        name = order.replace(" ", "-")
        (home / f"{name}.order").write_text(order)
        write_recipe(home / "recipes" / f"{name}.yaml", {"sources": [home / f"{name}.order"]})
        both = {"sources": [{"name": "both", "path": [home / "behave.order", home / f"{name}.order"]}]}
        if order != "behave":
            write_recipe(home / "recipes" / f"skip-{name}.yaml", both | {"on_error": "skip"})
    path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    return ServerProcess(home / "recipes", home, env={"PYTHONPATH": path, **env})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(tmp_path_factory.mktemp("orders")) as server:
        yield server


def orders(server, recipe):
    with riffle.Stream(recipe, 1, server=server.address) as stream:
        return [batch["order"][0] for batch in stream]


@pytest.mark.parametrize("name", ["crash-in-scan", "crash-in-read"])
def test_a_library_that_crashes_gives_an_error_that_names_the_shard_and_the_server_goes_on(server, name):
    with pytest.raises(riffle.DataError, match=rf"{name}\.order crashes"):
        orders(server, name)
    assert orders(server, "behave") == ["behave"]


def test_a_crash_that_recurs_is_damage_but_a_kill_is_not(server):
    assert orders(server, "skip-crash-in-scan") == ["behave"]
    with pytest.raises(riffle.DataError, match=r"be-killed-in-scan\.order ended twice"):
        orders(server, "skip-be-killed-in-scan")


def test_a_library_that_hangs_is_stopped_and_is_not_damage(tmp_path):
    with start(tmp_path, RIFFLE_WORKER_PATIENCE="3") as server:
        with pytest.raises(riffle.DataError, match=r"hang-in-scan\.order made no progress"):
            orders(server, "skip-hang-in-scan")
        assert orders(server, "behave") == ["behave"]


def test_another_job_streams_while_a_library_holds_python_s_lock(server):
    with ThreadPoolExecutor(1) as thread:
        hanging, stuck = thread.submit(orders, server, "hang-in-scan"), server.home / "hang-in-scan.order.pid"
        while not (stuck.exists() or hanging.done()):
            time.sleep(0.02)
        assert orders(server, "behave") == ["behave"]
        assert not hanging.done()
        (server.home / "hang-in-scan.order").write_text("behave")
        os.kill(int(stuck.read_text()), signal.SIGKILL)
        with pytest.raises(riffle.DataError, match="has changed"):
            hanging.result()


def rows_of(path, home):
    recipe = parse_recipe({"sources": [str(path)]}, "/", "rows")
    reader = Resources(str(home / "state"), home / "cache").catalog().find(recipe, "train").snapshots[0].reader
    return [arrays for block in range(len(reader.blocks)) for _, arrays in reader.rows(block, ("numbers",))]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_the_serving_process_parses_no_long_row_when_it_scans_or_reads(tmp_path, monkeypatch, name):
    rows = [[number] * 1000 for number in range(1000)]
    rows.insert(700, [10**15] * (LONG_TEXT_BYTES // 12))
    text = "".join(json.dumps({"numbers": row}) + "\n" for row in rows).encode()
    (tmp_path / name).write_bytes(gzip.compress(text, 1) if name.endswith(".gz") else text)
    sizes, parse, scan_run = {"scan": [], "read": []}, JsonLines.parse, JsonLines._scan_run
    monkeypatch.setattr(JsonLines, "parse", lambda *given: sizes["read"].append(len(given[2])) or parse(*given))
    monkeypatch.setattr(
        JsonLines, "_scan_run", lambda *given: sizes["scan"].append(len(given[2].data)) or scan_run(*given)
    )

    assert [row for [column] in rows_of(tmp_path / name, tmp_path) for row in column.to_pylist()] == rows
    assert 0 < max(sizes["scan"]) < LONG_TEXT_BYTES
    assert 0 < max(sizes["read"]) < LONG_TEXT_BYTES


def test_ordinary_files_start_no_worker(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"numbers": [1]}\n')
    POOL.end_idle(0)
    assert rows_of(tmp_path / "a.jsonl", tmp_path) == [[pa.array([[1]])]]
    assert POOL.memory == 0


def test_the_serving_process_never_opens_a_file_with_h5py(tmp_path, monkeypatch):
    h5py, numbers = pytest.importorskip("h5py"), np.arange(100)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("numbers", data=numbers, compression="gzip")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("numbers", data=numbers, scaleoffset=0)  # a filter that only h5py undoes
    monkeypatch.setattr(h5py, "File", None)
    for name in ("a.h5", "b.h5"):
        assert rows_of(tmp_path / name, tmp_path) == [[pa.array(numbers)]]
