"""What holds for every kind of place."""

import random
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from riffle import DataError, RecipeError
from riffle_server.storage.access import Storage
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import FileChanged

DATA = random.Random(0).randbytes(100_000)


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


@pytest.fixture(params=["disk", "mapped", "file", "memory", "s3", "http"])
def place(request, tmp_path):
    kind = request.param
    storage, root, target, put, delete = Storage(mapped=kind == "mapped"), str(tmp_path), tmp_path, write, Path.unlink
    if kind == "file":
        root = f"file://{tmp_path}"
    elif kind == "memory":
        memory = fsspec.filesystem("memory")
        root = target = f"memory://{uuid.uuid4().hex}"
        put, delete = memory.pipe_file, memory.rm_file
    elif kind == "s3":
        s3 = request.getfixturevalue("s3")
        root = target = s3.new_prefix()
        storage, put, delete = Storage(s3.options), s3.put, s3.delete
    elif kind == "http":
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        request.addfinalizer(server.server_close)
        request.addfinalizer(server.shutdown)
        root = f"http://127.0.0.1:{server.server_port}"

    def locate(name):
        return target / name if isinstance(target, Path) else f"{target}/{name}"

    def add(name, data=DATA):
        put(locate(name), data)
        return storage.file(storage.stat(f"{root}/{name}"))

    return SimpleNamespace(kind=kind, storage=storage, root=root, add=add, delete=lambda name: delete(locate(name)))


def test_threads_read_exactly_their_ranges_and_are_counted(place):
    file = place.add("a.bin")
    rng = random.Random(1)
    ranges = [(0, len(DATA)), *(sorted(rng.sample(range(len(DATA)), 2)) for _ in range(12))]
    before = COUNTERS.bytes_read
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda span: file.read(*span).to_pybytes(), ranges))
    assert got == [DATA[start:stop] for start, stop in ranges]
    assert COUNTERS.bytes_read - before == sum(map(len, got))
    assert file.read(7, 7).to_pybytes() == place.add("empty", b"").read(0, 0).to_pybytes() == b""


def test_a_range_outside_the_file_is_refused(place):
    file = place.add("a.bin")
    for span in [(-1, 5), (5, 4), (0, len(DATA) + 1), (0, 1 << 60)]:
        with pytest.raises(DataError, match=r"a\.bin has 100,000 bytes"):
            file.read(*span)


def test_the_file_object_seeks_and_reads(place):
    reader = place.add("a.bin").open(4096)
    assert reader.read(10) == DATA[:10]
    reader.seek(-20, 2)
    assert reader.read(100) == DATA[-20:]
    reader.seek(50)
    assert reader.read() == DATA[50:]


def test_a_listing_is_fresh_sorted_pruned_and_agrees_with_stat(place):
    def names(**options):
        return [info.path.removeprefix(place.root + "/z/") for info in place.storage.walk(place.root + "/z", **options)]

    for name in ["a/b", "a-b", "a.b", "a/c/d", "_hidden/e", "_f"]:
        place.add(f"z/{name}", b"x")
    place.add("zz", b"x")
    assert names() == ["_f", "_hidden/e", "a-b", "a.b", "a/b", "a/c/d"]
    assert names(depth=1) == ["_f", "a-b", "a.b"]
    assert names(depth=2, skip=lambda name: name.startswith("_")) == ["a-b", "a.b", "a/b"]
    late = place.add("z/late", b"x")
    assert place.storage.walk(place.root + "/z/", skip=lambda name: name != "late") == [late.info]
    assert place.storage.is_folder(place.root + "/z/")
    assert not place.storage.is_folder(place.root + "/zz")
    assert not place.storage.is_folder(place.root + "/nowhere/")
    assert place.storage.stat(place.root + "/z/") is place.storage.stat(place.root + "/nowhere") is None
    assert place.storage.walk(place.root + "/nowhere") == []


def test_names_are_literal(place):
    if place.kind == "http":
        pytest.skip("names in HTTP URLs are escaped")
    for name in ["a[1]*.bin", "é +%20?x=1#y:z@w"]:
        file = place.add(name, name.encode())
        assert [file.read(0, file.size).to_pybytes() for _ in range(2)] == [name.encode()] * 2
        assert file.info in place.storage.walk(place.root)


def test_a_file_that_was_overwritten_or_deleted_is_never_read(place):
    file = place.add("a.bin")
    file.read(0, 10)
    file.check()
    place.add("a.bin", DATA[::-1] + b"more")
    for use in (file.check, lambda: file.read(0, 10)):
        with pytest.raises(FileChanged, match=r"a\.bin has changed"):
            use()
    place.delete("a.bin")
    for use in (file.check, lambda: file.read(0, 10)):
        with pytest.raises(FileChanged, match=r"a\.bin has vanished"):
            use()


def test_a_memo_belongs_to_one_version(place):
    file = place.add("a.bin")
    assert file.memo("footer", lambda: "old", len) == "old"
    assert place.storage.file(file.info).memo("footer", lambda: "made again", len) == "old"
    assert place.add("a.bin", b"new").memo("footer", lambda: "new", len) == "new"


def test_an_unknown_protocol_is_a_recipe_error():
    with pytest.raises(RecipeError, match="s4://bucket/a"):
        Storage().stat("s4://bucket/a")


def test_local_paths_import_no_remote_library(tmp_path):
    code = f"""
import sys
from riffle_server.storage import access
from riffle_server.storage.cache import cache
from riffle_server.storage.state import store
access.Storage().walk({str(tmp_path)!r}), store.Store({str(tmp_path)!r}).list()
assert not {{"fsspec", "s3fs", "botocore"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_chain_of_urls_is_not_taken_for_a_missing_file():
    with pytest.raises(RecipeError, match="Remove `simplecache::`"):
        Storage().stat("simplecache::memory://bucket/a.jsonl")
