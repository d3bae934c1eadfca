"""Keeps the most recently used of some things that are costly to make."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Pool:
    """Threads may share it. Eviction only drops a reference, so a value lives on while someone is using it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._making: dict[Hashable, threading.RLock] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int] = lambda _: 1) -> T:
        """The value for `key`. Threads that miss together wait for one call of `make`."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return cast(T, entry[0])
            turn = self._making.setdefault(key, threading.RLock())
        with turn:
            try:
                if entry := self._entries.get(key):
                    return cast(T, entry[0])
                value = make()
                self._keep(key, value, size(value))
                return value
            finally:
                with self._lock:
                    self._making.pop(key, None)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._used -= entry[1]

    def _keep(self, key: Hashable, value: object, size: int) -> None:
        evicted = []  # released after the lock, since closing a file can be slow
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = (value, size)
            self._used += size
            # The newest stays even if it alone is too large, or a huge footer would be parsed for every block.
            while self._used > self._capacity and len(self._entries) > 1:
                evicted.append(self._entries.popitem(last=False)[1])
                self._used -= evicted[-1][1]
