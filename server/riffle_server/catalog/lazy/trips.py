"""Keeps files open that can only be read from their start, so that each block goes on where the one before ended."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from riffle_server.order.constants import MAX_OPEN_EXTENTS

T = TypeVar("T")
_OVERTAKEN = 2  # blocks that are kept when a later one is taken first, as happens between threads


class _Trip(Generic[T]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blocks: Iterator[T] | None = None
        self.next = 0
        self.wanted: list[int] = []  # by threads that wait for the lock
        self.passed: dict[int, T] = {}


class Trips(Generic[T]):
    """Threads may share it. Asking for an earlier block starts the trip again, which costs only time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[Hashable, _Trip[T]] = OrderedDict()

    def take(self, name: Hashable, begin: Callable[[], Iterator[T]], place: int, of: int) -> T:
        """Block number `place` of the `of` that `begin()` gives."""
        if of == 1:
            return next(begin())
        with self._lock:
            trip = self._open[name] = self._open.pop(name, _Trip[T]())
            trip.wanted.append(place)
            if len(self._open) > 2 * MAX_OPEN_EXTENTS:
                self._open.popitem(last=False)
        with trip.lock:
            try:
                return trip.passed.pop(place) if place in trip.passed else self._go_to(trip, begin, place)
            finally:
                trip.wanted.remove(place)
                if trip.next == of:
                    trip.blocks = None

    @staticmethod
    def _go_to(trip: _Trip[T], begin: Callable[[], Iterator[T]], place: int) -> T:
        blocks, trip.blocks = trip.blocks, None  # after an error, the next call starts again
        if blocks is None or place < trip.next:
            blocks, trip.next = begin(), 0
        while trip.next <= place:
            trip.passed[trip.next] = next(blocks)
            trip.next += 1
            kept = {*trip.wanted, *range(place - _OVERTAKEN, place)}
            trip.passed = {number: block for number, block in trip.passed.items() if number in kept}
        trip.blocks = blocks
        return trip.passed.pop(place)
