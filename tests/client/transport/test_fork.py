"""A fork waits for gRPC's threads to end. Each test has a process of its own, where nothing else uses gRPC."""

import subprocess
import sys

import pytest

from tests.support.commands import write_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="threads are listed in /proc")

# Hooks run in reverse, so this one runs after Riffle's. Arrow's threads have other names.
AFTER_STREAMS = """
import os, sys
from pathlib import Path

def name_of(thread):
    try:
        return (thread / "comm").read_text()
    except OSError:
        return "event_engine, just ended"

def grpc_threads():
    return [name for name in map(name_of, Path("/proc/self/task").iterdir()) if "event_engine" in name]

at_forks = []
os.register_at_fork(before=lambda: at_forks.extend(grpc_threads()))

import riffle
riffle._transport.fork._WAIT_SECONDS = 100  # for a busy machine
with riffle.Stream(sys.argv[1], 1) as stream:
    for step in range(10):
        stream.seek(step)
        assert grpc_threads(), "gRPC has renamed its threads"
        if not os.fork():
            os._exit(0 if at_forks else stream.batch_at(step).step != step)
        assert os.wait()[1] == 0
        assert at_forks == []
"""

BESIDE_ANOTHER_USER = """
import os, sys, time, grpc, riffle

channel, sleep = grpc.insecure_channel(f"unix:{sys.argv[1]}.never-used"), time.sleep
riffle._transport.fork._WAIT_SECONDS = 1000  # a fork that waited for the threads to end would outlast the test

def fork():
    sleeps = []
    time.sleep = lambda seconds: sleeps.append(seconds) or sleep(seconds)
    if not os.fork():
        os._exit(0)
    os.wait()
    print(bool(sleeps))

fork()
with riffle.Stream(sys.argv[1], 1):
    fork()
    fork()
"""

WHILE_THREADS_READ = """
import os, signal, sys, threading, riffle
from concurrent.futures import ThreadPoolExecutor

dataset, stream, done = riffle.Dataset(sys.argv[1]), riffle.Stream(sys.argv[1], 1), threading.Event()
first, have_read = dataset[0]["n"], [threading.Event(), threading.Event()]

def keep(reading, has_read):
    while not done.is_set():
        assert reading() == first
        has_read.set()

with ThreadPoolExecutor(2) as pool:
    readers = pool.map(keep, [lambda: dataset[0]["n"], lambda: stream.batch_at(0)["n"][0]], have_read)
    try:
        for _ in range(6):
            for has_read in have_read:
                has_read.clear()
                assert has_read.wait(60)
            if not os.fork():
                signal.alarm(30)
                os._exit(int(dataset[0]["n"] != first))
            assert os.wait()[1] == 0
    finally:
        done.set()
    list(readers)
"""


def run(program, *arguments):
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_no_thread_of_grpc_is_left_at_a_fork_and_the_child_can_read(tmp_path, private_server):
    run(AFTER_STREAMS, write_rows(tmp_path / "rows.jsonl", [{"n": n} for n in range(10)]))


def test_a_fork_does_not_wait_for_the_channel_of_another_library(tmp_path, private_server):
    assert run(BESIDE_ANOTHER_USER, write_rows(tmp_path / "rows.jsonl", [{"n": 0}])) == ["False", "True", "False"]


def test_a_child_forked_while_other_threads_read_can_read(tmp_path, private_server):
    run(WHILE_THREADS_READ, write_rows(tmp_path / "rows.jsonl", [{"n": n} for n in range(10)]))
