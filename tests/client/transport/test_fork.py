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
import os, time, grpc, riffle

channel, sleeps, sleep = grpc.insecure_channel("unix:never-used"), [], time.sleep
time.sleep = lambda seconds: sleeps.append(seconds) or sleep(seconds)
riffle._transport.fork._WAIT_SECONDS = 0.05
for _ in range(3):
    sleeps.clear()
    if not os.fork():
        os._exit(0)
    os.wait()
    print(bool(sleeps))
"""


def run(program, *arguments):
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_no_thread_of_grpc_is_left_at_a_fork_and_the_child_can_read(tmp_path, private_server):
    run(AFTER_STREAMS, write_rows(tmp_path / "rows.jsonl", [{"n": n} for n in range(10)]))


def test_a_channel_of_another_library_holds_up_only_the_first_fork():
    assert run(BESIDE_ANOTHER_USER) == ["True", "False", "False"]
