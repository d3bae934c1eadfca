"""How long a scan has left: the stored bytes that are still to do, over the rate so far."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_LEAST_SECONDS = 5  # of work, before its rate is believed
_report: ContextVar[Callable[[float], None] | None] = ContextVar("report", default=None)


def report_share(share: float) -> None:
    """A long task says how much of it is done, from 0 to 1."""
    if report := _report.get():
        report(share)


class Pace:
    """Of one kind of work, such as tokenizing, over all sources. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left: dict[str, float] = {}  # by source
        self._done = self._seconds = 0.0
        self._running, self._since = 0, 0.0  # time passes only while some source is at this work

    @property
    def seconds_left(self) -> float:
        """0 while it is not known."""
        with self._lock:
            self._add_time()
            is_known = self._done and self._seconds >= _LEAST_SECONDS
            return max(0.0, sum(self._left.values())) * self._seconds / self._done if is_known else 0.0

    def foresee(self, source: str, size: float) -> None:
        with self._lock:
            self._left[source] = size

    @contextmanager
    def running(self, source: str, size: int) -> Iterator[None]:
        self._change(source, size, 1)
        try:
            yield
        finally:
            self._change(source, 0, -1)

    def advance(self, source: str, size: float, is_work: bool = True) -> None:
        """What was found in the cache is no work, and says nothing of the rate."""
        with self._lock:
            self._left[source] -= size
            self._done += size * is_work

    @contextmanager
    def working(self, source: str, size: int) -> Iterator[None]:
        """Around one task, in its thread."""
        reached = 0.0

        def report(share: float) -> None:
            nonlocal reached
            self.advance(source, size * (share - reached))
            reached = share

        token = _report.set(report)
        try:
            yield
            report(1)
        finally:
            _report.reset(token)

    def _change(self, source: str, left: int, running: int) -> None:
        with self._lock:
            self._add_time()
            self._left[source] = left
            self._running += running

    def _add_time(self) -> None:
        now = monotonic()
        self._seconds, self._since = self._seconds + (now - self._since) * bool(self._running), now
