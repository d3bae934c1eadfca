"""Lets gRPC finish shutting down before a fork.

When its last channel closes, gRPC shuts down on threads of its own. A child forked meanwhile inherits their locks, and
hangs when it opens a channel. Nothing reports the end of that work, so this watches the threads. If another library has
a channel open, they do not end but sleep.
"""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

_THREAD_NAMES = ("grpc", "event_engine", "lifeguard")
_WAIT_SECONDS = 2.0
# Looks, a millisecond apart, that find all threads asleep. On a busy machine a shutdown had up to 10. A thread that
# only waits for a core does not count as asleep.
_MOST_IDLE_LOOKS = 100
_may_be_shutting_down = False


def note_channel() -> None:
    global _may_be_shutting_down
    _may_be_shutting_down = True


def wait_for_grpc() -> None:
    """Call it once all calls are hung up."""
    global _may_be_shutting_down
    deadline, before, idle_looks = time.monotonic() + _WAIT_SECONDS, None, 0
    while _may_be_shutting_down and idle_looks < _MOST_IDLE_LOOKS and time.monotonic() < deadline:
        threads, states = _grpc_threads()
        if threads == before and not states:  # a listing can miss a thread while another ends, so two must agree
            break
        before, idle_looks = threads, idle_looks + (states == {"S"})
        time.sleep(0.001)
    _may_be_shutting_down = False


def _grpc_threads() -> tuple[list[Path], set[str]]:
    """All threads of this process, and the states of those that are gRPC's."""
    threads, states = [], set()
    with contextlib.suppress(FileNotFoundError):  # only Linux has this folder
        threads = list(Path("/proc/self/task").iterdir())
    # Its Python threads may be the ones that drop its last reference.
    helpers = {str(thread.native_id) for thread in threading.enumerate() if _runs_grpc(thread)}
    for thread in threads:
        try:
            name, _, rest = (thread / "stat").read_text(errors="replace").partition("(")[2].rpartition(") ")
        except OSError:
            states.add("just ended")
            continue
        if name.startswith(_THREAD_NAMES) or thread.name in helpers:
            states.add(rest[:1])
    if helpers and not threads:  # their state is not known
        states.add("S")
    return threads, states


def _runs_grpc(thread: threading.Thread) -> bool:
    return str(getattr(getattr(thread, "_target", None), "__module__", "")).startswith("grpc.")
