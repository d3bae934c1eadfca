"""The private server comes when it is needed, is shared, and goes without a trace."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import riffle
from tests.support.numbered_rows import take, write_shards
from tests.support.s3_proxy import S3Proxy
from tests.support.servers import write_recipe

# Prints its ids of the first epoch, and stays until its input ends.
RANK = """
import sys, riffle
with riffle.Stream(sys.argv[1], 5) as stream:
    print(*(number for batch in stream for number in batch["id"][batch.valid]), flush=True)
    sys.stdin.read()
"""


class Machine:
    """A user's folders, and the processes that a test has started with them."""

    def __init__(self, runtime):
        self.folder = runtime / f"riffle-{os.getuid()}"
        self.ranks = []

    def start_rank(self, recipe, rank=0, world_size=1):
        env = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.ranks.append(subprocess.Popen([sys.executable, "-c", RANK, recipe], env=env, text=True, **pipes))
        return self.ranks[-1]

    def server(self):
        [path] = self.folder.glob("*.grpc")
        return psutil.Process(int(path.suffixes[0][1:]))

    def leftovers(self):
        return sorted(path.name for path in self.folder.iterdir() if path.name != "lock")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(prefix="rf") as runtime:
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        yield (machine := Machine(Path(runtime)))
        for rank in machine.ranks:
            with rank:
                rank.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_after_a_kill_in_a_scan_four_ranks_share_one_server_which_ends_after_the_last(machine, s3, tmp_path):
    url, shared_memory = s3.upload(write_shards(tmp_path / "data", 6, 20, 100)), set(Path("/dev/shm").glob("riffle*"))
    with S3Proxy(s3) as proxy:
        recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [{"path": url, "storage": proxy.options}]})
        proxy.throttled_names.add("005.parquet")  # so the scan cannot end
        trainer = machine.start_rank(recipe)

        def scanned():
            return [path for path in tmp_path.glob("cache/riffle/entries/*/*/*") if path.suffix != ".tmp"]

        wait_until(lambda: proxy.faults["throttle"] and scanned())
        killed = machine.server()
        killed.kill()
        trainer.kill()
        wait_until(lambda: has_ended(killed))
        os.truncate(scanned()[0], scanned()[0].stat().st_size // 2)  # as a machine that lost power may leave it
        proxy.throttled_names.clear()

        ranks = [machine.start_rank(recipe, rank, 4) for rank in range(4)]
        assert sorted(int(number) for rank in ranks for number in rank.stdout.readline().split()) == list(range(120))
    server = machine.server()
    assert server.pid != killed.pid

    ranks[0].stdin.close()
    ranks[1].terminate()
    ranks[2].kill()
    time.sleep(2.5)  # longer than it lingers
    assert not has_ended(server)
    ranks[3].kill()
    wait_until(lambda: has_ended(server))
    assert machine.leftovers() == []
    assert set(Path("/dev/shm").glob("riffle*")) == shared_memory


def test_it_comes_back_after_a_kill_or_sigterm_in_mid_stream(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("RIFFLE_MEMORY", "4MiB")  # so that little is sent ahead
    with riffle.Stream(write_shards(tmp_path / "data", 2, 200, 3000), 4) as stream:
        expected = take(stream, 150)
        stream.seek(0)
        batches, servers = take(stream, 10), [machine.server()]
        for end in (psutil.Process.kill, psutil.Process.terminate):
            end(servers[-1])
            wait_until(lambda: has_ended(servers[-1]))
            batches += take(stream, 70)
            servers.append(machine.server())
    assert batches == expected
    assert len({server.pid for server in servers}) == 3
    wait_until(lambda: has_ended(servers[-1]))
    assert machine.leftovers() == []


def can_connect(path, user):
    """From a child, since a process cannot take a user's rights back."""
    if not (child := os.fork()):
        try:
            os.setuid(user)
            os._exit(socket.socket(socket.AF_UNIX).connect_ex(str(path)))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_only_this_user_can_reach_it(machine, tmp_path):
    machine.folder.parent.chmod(0o755)
    with riffle.Stream(write_shards(tmp_path / "data", 1, 5, 10), 4):
        assert machine.folder.stat().st_mode & 0o777 == 0o700
        assert machine.server().net_connections("inet") == []
        for path in [*machine.folder.glob("*.grpc"), *machine.folder.glob("*.lease")]:
            assert can_connect(path, os.getuid())
            assert os.getuid() or not can_connect(path, 65534)


def test_a_folder_that_others_may_enter_is_refused(machine):
    machine.folder.mkdir()
    machine.folder.chmod(0o755)
    with pytest.raises(riffle.Unavailable, match="a folder that only you can enter"):
        riffle.Stream("anything", 4)


def test_a_bad_setting_is_named_and_leaves_nothing_behind(machine, monkeypatch):
    monkeypatch.setenv("RIFFLE_MEMORY", "lots")
    with pytest.raises(riffle.RecipeError, match=r"private server cannot start.*RIFFLE_MEMORY.*lots"):
        riffle.Stream("anything", 4)
    assert machine.leftovers() == []


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="ranks cannot be bound to cores here")
def test_a_rank_that_is_bound_to_one_core_starts_it_on_all(machine, tmp_path):
    cores = os.sched_getaffinity(0)
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n')
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [tmp_path / "a.jsonl"]})
    os.sched_setaffinity(0, [min(cores)])
    try:
        rank = machine.start_rank(recipe)
    finally:
        os.sched_setaffinity(0, cores)
    assert rank.stdout.readline() == "1\n"
    assert os.sched_getaffinity(machine.server().pid) >= cores
