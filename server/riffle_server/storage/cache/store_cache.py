"""A cache for work that is done for other machines."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.state.store import DamagedRecord, Store

T = TypeVar("T")


class StoreCache(Cache):
    """Keeps its entries in the state store alone, and raises when the store fails.

    An ordinary cache would take an entry on this machine's disk for work done, which no replica could then find.
    """

    def __init__(self, folder: Path, limit: int, store: Store) -> None:
        super().__init__(folder, limit, store)
        self._store = store

    def _get_local(self, name: str) -> None:
        return None

    def _put_local(self, name: str, data: bytes) -> bool:
        return False

    def _ask_shared(self, ask: Callable[[Store], T]) -> T | None:
        try:
            return ask(self._store)
        except DamagedRecord:
            return None

    def _start_survey(self) -> None:
        self._surveyed.set()
