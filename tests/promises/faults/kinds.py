"""The faults. Each function strikes a site, and returns when the fault has landed and been mended.

`target` picks a server among the site's. All other choices come from `rng`.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.promises.faults import sandbox
from tests.promises.faults.history import Violation
from tests.promises.faults.site import BUCKET, FOLDER, REPLICAS, SITES


def _hold(rng, long_share=0.0):
    """A long fault outlasts the silence after which a client gives a server up."""
    time.sleep(10 if rng.random() < long_share else rng.uniform(0.1, 1.5))


def kill_server(site, target, rng):
    site.kill_server(site.slots[target])
    site.start_server(site.slots[target])


def terminate_server(site, target, rng):
    server = site.servers[site.slots[target]]
    server.send_signal(signal.SIGTERM)
    site.wait_for(lambda: server.exit_status() is not None, "a server to obey SIGTERM")
    if server.exit_status():
        raise Violation("Recovery", f"a server answered SIGTERM with status {server.exit_status()}.")
    kill_server(site, target, rng)


def pause_server(site, target, rng):
    server = site.servers[site.slots[target]]
    server.send_signal(signal.SIGSTOP)
    _hold(rng, long_share=0.15)
    server.send_signal(signal.SIGCONT)


def kill_in_commit(site, target, rng):
    """The server dies when its write has left for S3, just before or after S3 stores it."""
    when_stored, killed = rng.random() < 0.5, threading.Event()

    def on_write(path, is_stored):
        if "/commits/" not in path or is_stored != when_stored or killed.is_set():
            return True
        site.job.commit_wish.unlink(missing_ok=True)
        site.kill_server(site.slots[target])
        killed.set()
        return False

    site.job.commit_wish.touch()
    site.proxy.on_write = on_write
    site.wait_for(killed.is_set, "a commit")
    site.start_server(site.slots[target])


def add_replica(site, target, rng):
    """A new replica joins, and then an old one leaves for good."""
    joining, leaving = site.spare_slot, site.slots[target]
    site.add_server(joining)
    _hold(rng)
    site.kill_server(leaving)
    del site.servers[leaving]
    site.slots[target], site.spare_slot = joining, leaving


def partition(site, target, rng):
    """Some ranks lose all packets to and from one replica, while the others go on reading from it."""
    world_size = site.job.plan["world_size"]
    ranks = rng.sample(range(world_size), max(world_size - rng.randint(1, 2), 1))
    with sandbox.dropping([site.relays[rank][site.slots[target]].port for rank in ranks]):
        _hold(rng, long_share=0.3)


def end_client(number, site, target, rng):
    site.job.kill(number)
    site.job.start(rng, from_commit=rng.random() < 0.4)


def pause_client(site, target, rng):
    ranks = site.job.ranks()
    rank = ranks[int(rng.random() * len(ranks))]
    rank.suspend()
    _hold(rng, long_share=0.03)
    rank.resume()


def cut_connection(site, target, rng):
    happened = threading.Event()
    site.cuts.append((rng.random(), happened))
    site.wait_for(happened.is_set, "a connection to cut")


def spoil_s3(fault, site, target, rng):
    planned = [site.proxy.plan(fault) for _ in range(rng.randint(1, 3))]
    site.wait_for(planned[-1].is_set, "a request to S3")


def fill_cache(site, target, rng):
    """Takes all the room on the cache's disk, and any that comes free, until a block has been read."""
    ballast, until, sent = site.disk / "ballast", time.monotonic() + rng.uniform(0.1, 1.5), site.proxy.bytes_sent

    def is_over():
        with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass
        return time.monotonic() > until and site.proxy.bytes_sent > sent + (1 << 20)

    assert site.disk.is_mount()
    site.wait_for(is_over, "a block to be read while the disk is full")
    ballast.unlink(missing_ok=True)


def scribble_on_cache(site, target, rng):
    """Changes a byte of, cuts short, swaps or removes a third of the files. Servers meet them when they restart."""
    files = []

    def has_files():
        files[:] = sorted(path for path in site.disk.glob("server-*/entries/*/*/*") if path.suffix != ".tmp")
        return files

    site.wait_for(has_files, "a file in the cache")
    for path in rng.sample(files, -(-len(files) // 3)):
        with contextlib.suppress(OSError):  # its server has removed it, or the disk is full
            data = path.read_bytes() or b"?"
            at = rng.randrange(len(data))
            changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            path.write_bytes(rng.choice([changed, data[:at], rng.choice(files).read_bytes()]))
            if rng.random() < 0.1:
                path.unlink()


@dataclass(frozen=True)
class Kind:
    strike: Callable
    weight: int  # how many in a thousand faults
    sites: tuple = SITES
    holds: tuple = ()  # what no other fault of its round may hold. "server" stands for the target
    needs_sandbox: bool = False


KINDS = {
    "kill_server": Kind(kill_server, 30, (FOLDER, FOLDER, BUCKET), ("server",)),
    "terminate_server": Kind(terminate_server, 30, (FOLDER, BUCKET, REPLICAS), ("server",)),
    "pause_server": Kind(pause_server, 45, (FOLDER, BUCKET), ("server",)),
    "kill_in_commit": Kind(kill_in_commit, 30, (BUCKET,), ("server",)),
    "kill_replica": Kind(kill_server, 30, (REPLICAS,), ("server",)),
    "pause_replica": Kind(pause_server, 35, (REPLICAS,), ("server",)),
    "add_replica": Kind(add_replica, 30, (REPLICAS,), ("server", "slots")),
    "partition": Kind(partition, 35, (REPLICAS,), ("slots",), needs_sandbox=True),
    "kill_client": Kind(partial(end_client, signal.SIGKILL), 40, holds=("job",)),
    "terminate_client": Kind(partial(end_client, signal.SIGTERM), 30, holds=("job",)),
    "pause_client": Kind(pause_client, 55, holds=("job",)),
    "cut_connection": Kind(cut_connection, 170),
    "s3_error": Kind(partial(spoil_s3, "throttle"), 90),
    "s3_reset": Kind(partial(spoil_s3, "reset"), 80),
    "s3_delay": Kind(partial(spoil_s3, "delay"), 70),
    "s3_short_body": Kind(partial(spoil_s3, "cut"), 100),
    "full_cache": Kind(fill_cache, 35, holds=("disk",), needs_sandbox=True),
    "scribbled_cache": Kind(scribble_on_cache, 65, holds=("files",)),
}
