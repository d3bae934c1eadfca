"""Replicas share the work, and nothing that happens to them shows in the batches."""

import contextlib
import os
import signal
import socket
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import riffle
from riffle._transport import call as _call
from riffle._transport import connection as _connection
from tests.promises.faults.relay import Relay
from tests.support.numbered_rows import described, take, write_shards
from tests.support.servers import ServerProcess, free_port, write_recipe
from tests.support.token_files import write_megatron


def mix_of(root, **settings):
    sources = [{"name": "a", "path": root / "a", "weight": 3}, {"name": "b", "path": root / "b", "weight": 1}]
    return {"epoch": 101, "shuffle": {"window": "8MiB"}, "sources": sources} | settings


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("replicas")
    write_shards(root / "a", 24, 20, 40_000)
    write_shards(root / "b", 8, 30, 30_000, first_id=1000)
    rng = np.random.default_rng(0)
    for shard in range(6):
        write_megatron(root / "tokens" / str(shard), [rng.integers(1, 999, n) for n in rng.integers(1, 900, 1100)])
    write_recipe(root / "served" / "mix.yaml", mix_of(root))
    for method in ("concat", "best_fit"):
        pack = {"length": 256, "method": method}
        write_recipe(root / "served" / f"{method}.yaml", {"pack": pack, "sources": [{"path": root / "tokens"}]})
    return root


@pytest.fixture(scope="module")
def five(root):
    """Their memory is small, so that a span holds a step or two, and a fault is never hidden by what was sent ahead."""
    flags = "--state", root / "state", "--memory", "64MiB"
    servers = [ServerProcess(root / "served", root / f"replica-{n}", *flags).launch() for n in range(5)]
    try:
        yield [server.wait_until_listening() for server in servers]
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(_connection, "_LOOK_AROUND_SECONDS", 0.05)


def joined(servers):
    return ",".join(server.address for server in servers)


def bytes_read(server):
    """From files, as the kernel counts them."""
    return psutil.Process(server.process.pid).io_counters().read_chars


def in_use(stream):
    return {call.endpoint.target.removeprefix("ipv4:") for call in stream._connection.calls}


class Paired:
    """A stream whose every batch is compared with that of a stream from one healthy server."""

    def __init__(self, server, healthy):
        self.stream = riffle.Stream("mix", 4, server=server)
        self._expected = riffle.Stream("mix", 4, server=healthy.address)

    def go_on(self, steps):
        assert take(self.stream, steps) == take(self._expected, steps)

    def go_on_until(self, condition):
        deadline = time.monotonic() + 100
        while not condition():
            assert time.monotonic() < deadline, f"it still reads from {in_use(self.stream)}"
            self.go_on(1)
            time.sleep(0.01)
        self.go_on(10)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self._expected.close()


def ranks_with_fillers(server):
    with contextlib.ExitStack() as stack:
        seats = [{"rank": rank, "world_size": 4, "last": last} for rank, last in ((0, "pad"), (3, "short"))]
        batches = [
            take(stack.enter_context(riffle.Stream("mix", 5, server=server, **consumer_id)), 8) for consumer_id in seats
        ]
    assert all(False in each[5][3] for each in batches), "the epoch's last step was meant to have fillers"
    return batches


def workers(server):
    with riffle.Stream("mix", 9, server=server) as stream:
        take(stream, 2)
        with stream.for_worker(0, 3) as first, stream.for_worker(2, 3) as last:
            return take(first, 7), take(last, 7)


def moves(server):
    with riffle.Stream("mix", 6, server=server) as stream:
        batches = [*take(stream, 3), described(stream.batch_at(40)), described(stream.batch_at(1)), *take(stream, 2)]
        stream.reweight({"a": 1, "b": 9})
        batches += take(stream, 15)
        stream.seek(1000)
        return batches + take(stream, 2)


def plainly(recipe, batch_size, steps, **options):
    def read(server):
        with riffle.Stream(recipe, batch_size, server=server, **options) as stream:
            return take(stream, steps)

    return read


WAYS = {
    "fillers": ranks_with_fillers,
    "workers": workers,
    "batch_at, reweight and seek": moves,
    "single_source": plainly("mix", {"a": 8, "b": 3}, 25, single_source=True),
    "evaluation": plainly("mix", 50, 16, evaluation=True),
    "concat": plainly("concat", 16, 10),
    "best_fit": plainly("best_fit", 16, 10),
}


@pytest.mark.parametrize("way", WAYS)
def test_one_two_three_and_five_replicas_give_the_same_batches(five, way):
    expected = WAYS[way](five[0].address)
    for count in (2, 3, 5):
        assert WAYS[way](joined(five[:count])) == expected, f"with {count} replicas"


def test_one_name_stands_for_the_replicas_that_it_has_at_each_moment(five, hasty, monkeypatch):
    """Each address of loopback plays a machine, where a relay passes the one port on to a replica."""
    port, hosts, resolve = free_port(), ["127.0.0.2", "127.0.0.3"], socket.getaddrinfo

    def name_service(host, *arguments, **options):
        names = hosts if host == "riffle.test" else [host]
        return [answer for name in names for answer in resolve(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", name_service)
    with contextlib.ExitStack() as stack:
        for number, server in enumerate(five[:3], 2):
            relay = Relay(lambda server=server: server.address, listen=(f"127.0.0.{number}", port))
            stack.callback(relay.close)
        paired = stack.enter_context(Paired(f"riffle.test:{port}", five[4]))
        paired.go_on(5)
        assert in_use(paired.stream) == {f"127.0.0.2:{port}", f"127.0.0.3:{port}"}
        hosts.append("127.0.0.4")
        paired.go_on_until(lambda: len(in_use(paired.stream)) == 3)
        hosts.clear()  # the name service fails, just when the stream must reconnect
        paired.stream._connection.hang_up()
        paired.go_on(5)
        assert len(in_use(paired.stream)) == 3


def test_two_addresses_of_one_replica_count_once(five, hasty):
    alias = Relay(lambda: five[0].address)
    with contextlib.closing(alias), Paired(joined([five[0], alias, five[1]]), five[4]) as paired:
        paired.go_on(30)
        assert in_use(paired.stream) == {five[0].address, five[1].address}


def test_a_replica_that_dies_is_left_and_when_it_joins_again_it_gets_work(five, hasty, monkeypatch):
    sent, next_span = Counter(), _call.Call.next_span

    def counting(call):
        part = next_span(call)
        sent[call.endpoint.shown] += len(part.span.tables[0].places)
        return part

    with Paired(joined(five[:3]), five[4]) as paired:
        paired.go_on(5)
        five[0].kill()
        try:
            paired.go_on_until(lambda: len(in_use(paired.stream)) == 2)
        finally:
            five[0].start()
        paired.go_on_until(lambda: len(in_use(paired.stream)) == 3)
        monkeypatch.setattr(_call.Call, "next_span", counting)
        paired.go_on(150)  # nearly a pass, and a third of the blocks are due to it
    assert all(sent[server.address] for server in five[:3])


def test_a_replica_that_hangs_is_left_and_batch_at_does_not_wait_for_it(five, hasty, monkeypatch):
    opened = []
    monkeypatch.setattr(_call, "SILENCE_SECONDS", 3)
    monkeypatch.setattr("riffle._transport.replicas._REST_PER_STALL", 0)
    with Paired(joined(five[:2]), five[4]) as paired:
        paired.go_on(5)
        five[0].process.send_signal(signal.SIGSTOP)
        try:
            paired.go_on_until(lambda: in_use(paired.stream) == {five[1].address})
            with monkeypatch.context() as patch:
                patch.setattr(_connection, "Call", lambda *given: opened.append(given[1].shown) or _call.Call(*given))
                paired.stream.batch_at(3)
            assert opened == [five[1].address]
        finally:
            five[0].process.send_signal(signal.SIGCONT)
        paired.go_on_until(lambda: len(in_use(paired.stream)) == 2)


@pytest.fixture(scope="module")
def stranger(root):
    """Serves other things under the same names: other rows, and another way to pack."""
    write_shards(root / "other" / "a", 24, 20, 40_000, first_id=1)
    (root / "other" / "b").symlink_to(root / "b")
    write_recipe(root / "strange" / "mix.yaml", mix_of(root / "other"))
    pack = {"length": 256, "method": "concat", "eos": 1}
    write_recipe(root / "strange" / "concat.yaml", {"pack": pack, "sources": [{"path": root / "tokens"}]})
    with ServerProcess(root / "strange", root / "stranger") as server:
        yield server


@pytest.mark.parametrize("recipe", ["mix", "concat"], ids=["other data", "another recipe"])
def test_a_replica_that_differs_is_refused_at_the_start(five, stranger, recipe):
    with pytest.raises(riffle.CheckpointError, match=f"replica {stranger.address} differs from {five[0].address}"):
        riffle.Stream(recipe, 4, server=joined([five[0], stranger]))


def test_a_replica_that_comes_back_with_other_data_is_never_read_from(five, stranger, hasty, caplog):
    behind = [five[1]]
    relay = Relay(lambda: behind[0].address)
    with contextlib.closing(relay), Paired(joined([relay, five[0]]), five[4]) as paired:
        paired.go_on(5)
        behind[0] = stranger
        paired.stream._connection.hang_up()
        paired.go_on(40)
        assert in_use(paired.stream) == {five[0].address}
    assert caplog.text.count(f"Not reading from replica {relay.address}") == 1


def test_a_wrong_move_is_refused_at_once_while_a_replica_is_away(five):
    with Paired(f"127.0.0.1:{free_port()},{joined(five[:2])}", five[4]) as paired:
        with pytest.raises(riffle.RecipeError, match="nobody"):
            paired.stream.reweight({"nobody": 1})
        paired.go_on(5)
        assert len(in_use(paired.stream)) == 2


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_four_replicas_each_read_a_quarter_of_the_bytes(tmp_path, serve):
    (tmp_path / "data").mkdir()
    first = tmp_path / "data" / "0.npy"
    np.lib.format.open_memmap(first, "w+", np.uint8, (50 << 8, 4096)).flush()  # 50 blocks that take no disk
    for number in range(1, 40):
        os.link(first, first.with_stem(str(number)))
    recipe = write_recipe(tmp_path / "big.yaml", {"sources": [{"path": "data"}]})
    servers = [serve(recipe) for _ in range(4)]
    with riffle.Stream("big", 1000, server=joined(servers)) as stream:
        scanned = np.array([*map(bytes_read, servers)])
        assert sum(len(batch.position) for batch in stream) == 2000 << 8
    shares = ([*map(bytes_read, servers)] - scanned) / (2000 << 20)
    print("shares of the data that the replicas read:", shares)
    assert all(0.2 <= share <= 0.3 for share in shares)
    assert 1 <= shares.sum() <= 1.1
