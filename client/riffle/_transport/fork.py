"""Lets gRPC finish shutting down before a fork.

When its last channel closes, gRPC shuts down on threads of its own. A child forked meanwhile inherits their locks, and
hangs when it opens a channel. Nothing reports the end of that work, so this watches the threads.
"""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

_THREAD_NAMES = ("grpc", "event_engine", "lifeguard")
_WAIT_SECONDS = 2.0
_RESPITE_SECONDS = 600.0
_next_wait = 0.0


def wait_for_grpc() -> None:
    """Call it once all calls are hung up."""
    global _next_wait
    began, before = time.monotonic(), None
    while began >= _next_wait:
        names = _native_threads()
        # A listing can miss a thread while another ends, so only two that agree are believed.
        if names == before and not any(name.startswith(_THREAD_NAMES) for name in names) and not _has_helpers():
            return
        if time.monotonic() - began > _WAIT_SECONDS:  # another library keeps gRPC alive, so it is not shutting down
            _next_wait = began + _RESPITE_SECONDS
        before = names
        time.sleep(0.001)


def _native_threads() -> list[str]:
    names = []
    with contextlib.suppress(FileNotFoundError):  # only Linux has this folder
        for thread in list(Path("/proc/self/task").iterdir()):
            try:
                names.append((thread / "comm").read_text(errors="replace"))
            except OSError:
                names.append("grpc, for all that is known")
    return names


def _has_helpers() -> bool:
    """gRPC's Python threads may be the ones that drop its last reference."""
    targets = (getattr(thread, "_target", None) for thread in threading.enumerate())
    return any(str(getattr(target, "__module__", "")).startswith("grpc.") for target in targets)
