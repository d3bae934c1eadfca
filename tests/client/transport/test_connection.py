"""A stream rides out what happens to its server and to its own process, or gives up in time."""

import contextlib
import gc
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

import riffle
from riffle._transport import connection as _connection
from riffle._transport import patience as _patience
from riffle._transport import replicas as _replicas
from riffle._transport.call import Call
from riffle._transport.channel import Lost
from riffle.v1 import riffle_pb2 as pb
from tests.promises.faults.relay import Relay
from tests.support.numbered_rows import described, take, write_shards
from tests.support.servers import ServerProcess, free_port, write_recipe

STEPS = 400


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its memory is so small that a span has only a few steps."""
    root = tmp_path_factory.mktemp("connection")
    recipe = write_recipe(root / "mix.yaml", {"sources": [{"path": write_shards(root / "a", 2, 101, 3000)}]})
    with ServerProcess(recipe, root / "server", "--memory", "4MiB") as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    with riffle.Stream("mix", 3, server=server.address) as stream:
        return take(stream, STEPS)


class Link:
    """The way to a server, which a test can cut and close."""

    def __init__(self, server):
        self.is_up, self.attempts, self._server, self._cuts = True, 0, server, []
        self.relay = Relay(self._upstream, self._cuts)

    def open(self, patience):
        return riffle.Stream("mix", 3, server=riffle.Server(self.relay.address, patience=patience))

    def cut(self):
        self._cuts.append((0.5, happened := threading.Event()))
        return happened

    def _upstream(self):
        self.attempts += 1
        return self._server.address if self.is_up else None


@pytest.fixture
def link(server):
    link = Link(server)
    with contextlib.closing(link.relay):
        yield link


class Clock:
    """Stands in for `time`, so that waiting takes none."""

    def __init__(self):
        self.now, self.waits, self.on_sleep = 0.0, [], lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.waits.append(seconds)
        self.on_sleep()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(_patience, "time", clock := Clock())
    return clock


@pytest.fixture
def barren(server):
    """A replica that opens streams as the server does, and fails each when it is started."""
    with riffle.Stream("mix", 3, server=server.address) as stream:
        model = stream._cursor.opened

    def read(requests, context):
        opened = pb.Opened.FromString(model.SerializeToString())
        opened.checkpoint.CopyFrom(next(requests).open.checkpoint)
        opened.replica = 1
        yield pb.Reply(opened=opened).SerializeToString()
        if next(requests, None):
            mock.starts += 1
            time.sleep(mock.stall_seconds)
            context.abort(grpc.StatusCode.UNAVAILABLE, "it broke")

    handlers = {"Read": grpc.stream_stream_rpc_method_handler(read, pb.Request.FromString)}
    with ThreadPoolExecutor(4) as pool:
        mock = grpc.server(pool, [grpc.method_handlers_generic_handler("riffle.v1.Riffle", handlers)])
        mock.address, mock.starts, mock.stall_seconds = f"127.0.0.1:{mock.add_insecure_port('127.0.0.1:0')}", 0, 0
        mock.start()
        yield mock
        mock.stop(None).wait()


def take_until_unavailable(stream, match):
    batches = []
    with pytest.raises(riffle.Unavailable, match=match):
        while len(batches) < STEPS:
            batches += take(stream, 1)
    return batches


def test_a_server_that_is_not_there_is_tried_less_and_less_often_until_patience_ends(clock):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(riffle.Unavailable, match=f"at {address} for 20 seconds.*raise `patience`"):
        riffle.Stream("mix", 3, server=riffle.Server(address, patience=20))
    assert sum(clock.waits) == pytest.approx(20)
    assert clock.waits[0] < 0.1 and 1 <= max(clock.waits) <= 2 and len(clock.waits) < 60


def test_no_patience_means_one_attempt(link, clock, monkeypatch):
    calls, link.is_up = [], False
    monkeypatch.setattr(_connection, "Call", lambda *given: calls.append(given) or Call(*given))
    with pytest.raises(riffle.Unavailable):
        link.open(patience=0)
    assert (len(calls), clock.waits) == (1, [])


def test_a_cut_connection_needs_no_patience(link, expected):
    with link.open(patience=0) as stream:
        batches = take(stream, 5)
        for _ in range(3):
            happened = link.cut()
            while not happened.is_set():
                batches += take(stream, 1)
            batches += take(stream, 40)
    assert batches == expected[: len(batches)]
    assert link.attempts == 4


def test_a_stream_that_gave_up_goes_on_when_its_server_is_back(link, expected, clock):
    with link.open(patience=5) as stream:
        batches = take(stream, 5)
        link.is_up = False
        link.cut()
        batches += take_until_unavailable(stream, "for 5 seconds")
        for use in (lambda: stream.batch_at(9), lambda: stream.seek(9)):
            with pytest.raises(riffle.Unavailable, match="for 5 seconds"):
                use()
        link.is_up = True
        assert batches + take(stream, 50) == expected[: len(batches) + 50]


def test_a_pause_of_the_client_is_not_held_against_the_server(link, expected, clock):
    def pause_once_and_let_the_third_attempt_work():
        clock.now += 3600 * (len(clock.waits) == 1)
        link.is_up = len(clock.waits) > 1

    link.is_up, clock.on_sleep = False, pause_once_and_let_the_third_attempt_work
    with link.open(patience=1) as stream:
        assert take(stream, 5) == expected[:5]

    patience = _patience.Patience(riffle.Server("anywhere", patience=30), has_answered=True)
    clock.now += 3600  # this time within an attempt
    patience.bear(Lost())
    assert len(clock.waits) == 3


@pytest.mark.parametrize("use", [lambda stream: next(iter(stream)), lambda stream: stream.batch_at(7)])
def test_a_server_that_opens_streams_but_feeds_none_is_given_up(server, barren, clock, use):
    with riffle.Stream("mix", 3, server=server.address) as stream:
        checkpoint = stream.checkpoint()
    patient = riffle.Server(barren.address, patience=1)
    with riffle.Stream("mix", 3, server=patient, resume=checkpoint) as stream:
        with pytest.raises(riffle.Unavailable, match="it broke"):
            use(stream)
        assert 2 < barren.starts < 40


def test_a_replica_that_stalls_streams_rests_before_it_is_tried_again(server, barren, expected, monkeypatch):
    monkeypatch.setattr(_connection, "_LOOK_AROUND_SECONDS", 0)
    monkeypatch.setattr(_replicas, "time", clock := Clock())
    barren.stall_seconds = 1
    with riffle.Stream("mix", 3, server=f"{server.address},{barren.address}") as stream:
        batches = take(stream, 100)
        assert barren.starts == 1
        clock.now += 601
        while barren.starts == 1:
            batches += take(stream, 1)
            time.sleep(0.05)
        batches += take(stream, 50)
    assert barren.starts == 2
    assert batches == expected[: len(batches)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one may land in a finalizer
@pytest.mark.timeout(method="thread")  # the default needs the alarm too
def test_an_interrupt_at_any_moment_loses_and_repeats_nothing(server, expected):
    """The alarm is harmless within the test's own lines, so that the record of batches is beyond doubt."""
    rng, batches, interrupts = random.Random(0), [], 0

    def interrupt(_, frame):
        inside = [
            each for each, _ in traceback.walk_stack(frame) if each.f_globals["__name__"] == "riffle._stream.stream"
        ]
        if inside:
            raise KeyboardInterrupt

    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        with riffle.Stream("mix", 3, server=server.address) as stream:
            longest = 0.002
            while len(batches) < 150:
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, longest))
                    for batch in stream:
                        batches.append(batch)
                        longest = 0.002
                        signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5.5, -2.5))
                except KeyboardInterrupt:
                    interrupts, longest = interrupts + 1, longest * 4  # so that a slow machine gets on too
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert interrupts > 10
    assert [described(batch) for batch in batches] == expected[: len(batches)]


def test_streams_leave_no_thread_or_descriptor_behind(link):
    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    def use_streams():
        with riffle.Stream("mix", 3, server=f"{link.relay.address},127.0.0.1:{free_port()}") as stream:
            link.cut()
            take(stream, 40)
            stream.batch_at(2)
            stream.seek(1)
            take(pickle.loads(pickle.dumps(stream)), 1)  # which is never closed
        with pytest.raises(riffle.RecipeError):
            riffle.Stream("absent", 3, server=link.relay.address)

    with link.open(patience=None):  # gRPC keeps a few descriptors of its own while it is in use
        threads, descriptors = held()
        for _ in range(3):
            use_streams()
        deadline = time.monotonic() + 30
        while (now := held())[0] > threads or now[1] > descriptors:
            assert time.monotonic() < deadline, f"{now} threads and descriptors, after {threads, descriptors}"
            time.sleep(0.2)


FORKS = """
import os, sys, riffle
stream = riffle.Stream("mix", 3, server=sys.argv[1])
for _ in range(5):
    print(next(iter(stream))["id"].tolist(), flush=True)
    if not os.fork():
        print(next(iter(stream))["id"].tolist(), flush=True)
        sys.exit()
    assert os.wait()[1] == 0
"""


def test_a_fork_goes_on_from_the_same_place_in_silence(server, expected):
    result = subprocess.run([sys.executable, "-c", FORKS, server.address], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    steps = [step + in_child for step in range(5) for in_child in (0, 1)]
    assert result.stdout.splitlines() == [str(expected[step][-1]["id"].to_pylist()) for step in steps]
