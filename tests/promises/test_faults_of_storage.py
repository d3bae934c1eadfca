"""What a running server does when its bucket fails or changes, and when its budgets or its disk run out.

A kill in the middle of a scan is in tests/client/test_private.py.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from tests.promises.checkers import check_bounded
from tests.promises.faults import sandbox
from tests.support.numbered_rows import shard_bytes, take, text_of, write_shards
from tests.support.s3 import KEY, SECRET, SPARE_KEY, SPARE_SECRET
from tests.support.s3_proxy import S3Proxy
from tests.support.servers import ServerProcess, write_recipe

MIB = 1 << 20
ROWS, TEXT = 100, 10_000  # a shard is about a block


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards") / "data", 4, ROWS, TEXT)


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, s3):
    """A server that soon gives up on S3, and reads little ahead. Tests add their recipes to its folder."""
    home = tmp_path_factory.mktemp("impatient")
    write_recipe(home / "served" / "first.yaml", {"sources": [{"path": "unused"}]})
    env = {"RIFFLE_STORAGE_PATIENCE": "0.3"}
    with ServerProcess(home / "served", home, "--memory", "4MiB", "--reread", env=env) as server:
        yield server


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3, seed=1) as proxy:
        yield proxy


def add_recipe(server, name, url, storage):
    recipe = {"shuffle": False, "on_error": "skip", "sources": [{"path": url, "storage": storage}]}
    write_recipe(server.recipes / f"{name}.yaml", recipe)


def read_into(rows, stream):
    for batch in stream:
        rows += zip(batch["id"].tolist(), batch["text"], strict=True)
    return rows


def first_rows(count):
    return [(number, text_of(number, TEXT)) for number in range(count)]


def test_throttling_and_an_expired_key_change_nothing(s3, proxy, shards, serve, tmp_path):
    def offer(key, secret):
        (tmp_path / "new").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
        (tmp_path / "new").replace(tmp_path / "credentials")

    settings = {"shuffle": {"window": "2MiB"}, "on_error": "skip"}
    in_s3 = {"path": s3.upload(shards), "storage": {"endpoint_url": proxy.endpoint}}
    write_recipe(tmp_path / "served" / "s3.yaml", settings | {"sources": [in_s3]})
    write_recipe(tmp_path / "served" / "local.yaml", settings | {"sources": [{"path": shards}]})
    offer(KEY, SECRET)
    env = {"AWS_ACCESS_KEY_ID": "", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}
    server = serve(tmp_path / "served", "--memory", "6MiB", "--reread", env=env)
    with riffle.Stream("local", 20, server=server.address) as stream:
        expected = take(stream, 120)

    proxy.rates["throttle"] = 0.3
    with riffle.Stream("s3", 20, server=server.address) as stream:
        batches = take(stream, 40)
        offer(SPARE_KEY, SPARE_SECRET)
        proxy.expired_keys.add(KEY)
        batches += take(stream, 40)
        proxy.rates.clear()
        batches += take(stream, 40)
    assert batches == expected
    assert proxy.faults["throttle"] and proxy.faults["expired"]


def test_a_lasting_fault_names_the_shard_skips_nothing_and_can_be_waited_out(s3, proxy, shards, impatient):
    add_recipe(impatient, "lasting", s3.upload(shards), proxy.options)
    proxy.throttled_names.add("002.parquet")
    with pytest.raises(riffle.Unavailable, match=r"002\.parquet"):
        riffle.Stream("lasting", 10, server=impatient.address)
    proxy.throttled_names.clear()

    with riffle.Stream("lasting", 10, server=impatient.address) as stream:
        proxy.throttled_names.add("002.parquet")
        rows = []
        for _ in range(2):
            with pytest.raises(riffle.Unavailable, match=r"002\.parquet"):
                read_into(rows, stream)
        assert 0 < len(rows) == stream.position <= 2 * ROWS
        proxy.throttled_names.clear()
        assert read_into(rows, stream) == first_rows(4 * ROWS)


def test_a_new_shard_is_for_new_jobs_and_an_overwritten_one_is_an_error(s3, shards, impatient):
    add_recipe(impatient, "changing", url := s3.upload(shards), s3.options)
    with riffle.Stream("changing", 10, server=impatient.address, job="old") as stream:
        checkpoint = next(iter(stream)).checkpoint
    s3.put(f"{url}/000a.parquet", shard_bytes(range(9000, 9000 + ROWS), TEXT))  # sorts among the others

    with riffle.Stream("changing", 10, server=impatient.address, job="new") as stream:
        assert (stream.sources[0].shards, len(read_into([], stream))) == (5, 5 * ROWS)
    with riffle.Stream("changing", 10, server=impatient.address, job="old", resume=checkpoint) as stream:
        assert read_into([], stream) == first_rows(4 * ROWS)[10:]

    with riffle.Stream("changing", 10, server=impatient.address, job="old", resume=checkpoint) as stream:
        s3.put(f"{url}/002.parquet", shard_bytes(range(7000, 7000 + ROWS), TEXT))
        rows = []
        with pytest.raises(riffle.DataError, match=r"002\.parquet"):
            read_into(rows, stream)
    assert rows == first_rows(4 * ROWS)[10 : 10 + len(rows)]


class Scale(NamedTuple):
    """In MiB."""

    data: int
    memory: int
    disk: int
    window: int
    batch: int


WORDS = 512  # in a row
SCALES = [Scale(64, 16, 32, 16, 2), pytest.param(Scale(2048, 256, 512, 256, 32), marks=pytest.mark.slow)]


def words_of(ids):
    return (ids[:, None] * WORDS + np.arange(WORDS)).ravel()


@pytest.fixture(scope="module", params=SCALES, ids=["small", "full size"])
def scale(request):
    return request.param


@pytest.fixture(scope="module")
def big(scale, tmp_path_factory):
    home, paths = tmp_path_factory.mktemp("big"), []
    for number, ids in enumerate(np.split(np.arange(scale.data * 256), 16)):
        words = pa.Array.from_buffers(pa.binary(8 * WORDS), len(ids), [None, pa.py_buffer(words_of(ids))])
        paths.append(home / f"{number:02}.parquet")
        options = {"row_group_size": 256, "compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.table({"id": ids, "words": words}), paths[-1], **options)
    for name, window in {"big": scale.window, "too_big": scale.data}.items():
        write_recipe(
            home / "served" / f"{name}.yaml", {"shuffle": {"window": f"{window}MiB"}, "sources": [{"path": paths}]}
        )
    yield home / "served"
    for path in paths:
        path.unlink()


def own_memory(server):
    """Leaves out mapped files, which the kernel may take back at any time."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


def on_disk(server):
    """Spilled blocks have no names, so they show only as maps."""
    maps = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if str(server.home / "cache") in line]
    named = sum(path.stat().st_size for path in (server.home / "cache").rglob("*") if path.is_file())
    return named + sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def peaks_of_three_epochs(server, scale):
    """Checks every byte, and returns for each epoch the most memory and disk that the server took."""
    peaks = []
    with riffle.Stream("big", scale.batch * 256, server=server.address) as stream:
        at_rest = own_memory(server)
        for _ in range(3):
            ids, readings = [], []
            for batch in stream:
                ids.append(batch["id"])
                words = batch.arrow["words"]
                got = np.frombuffer(words.buffers()[1], np.int64, len(words) * WORDS, words.offset * 8 * WORDS)
                assert np.array_equal(got, words_of(ids[-1]))
                readings.append((own_memory(server) - at_rest, on_disk(server)))
            assert np.array_equal(np.sort(np.concatenate(ids)), np.arange(scale.data * 256))
            peaks.append(dict(zip(("memory", "disk"), np.max(readings, axis=0).tolist(), strict=True)))
    print("peaks in MiB:", [{name: size // MIB for name, size in peak.items()} for peak in peaks])
    return peaks


def limits(scale):
    # The allocators keep some freed memory. It is far less than the data of three epochs.
    return {"memory": (scale.memory * 3 // 2 + 64) * MIB, "disk": scale.disk * MIB}


def budgets(scale):
    return "--memory", f"{scale.memory}MiB", "--disk", f"{scale.disk}MiB"


@pytest.mark.timeout(900)
def test_memory_and_cache_level_off_and_only_what_cannot_fit_is_refused(big, scale, serve):
    server = serve(big, *budgets(scale))
    peaks = peaks_of_three_epochs(server, scale)
    check_bounded(peaks, limits(scale))
    assert peaks[-1]["disk"] > MIB, "the window was meant to pass the memory"
    assert "can take no more" not in server.log.read_text()
    with pytest.raises(riffle.RecipeError, match=r"--memory.*--disk.*window"):
        riffle.Stream("too_big", 10, server=server.address)


@pytest.mark.timeout(900)
def test_a_disk_that_fills_early_costs_only_speed_and_a_warning(big, scale, tmp_path, caplog):
    if sandbox.obstacle():
        pytest.skip(sandbox.obstacle())
    (cache := tmp_path / "cache").mkdir()
    mount = f'mount -t tmpfs -o size={scale.disk // 8}m small "$0" && exec "$@"'
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, cache
    with ServerProcess(big, tmp_path, *budgets(scale), prefix=prefix) as server:
        check_bounded(peaks_of_three_epochs(server, scale), limits(scale))
    [warning] = [line for line in server.log.read_text().splitlines() if "can take no more" in line]
    assert str(cache) in warning and "--disk" in warning
    assert caplog.text.count("reads blocks again and again") == 1
