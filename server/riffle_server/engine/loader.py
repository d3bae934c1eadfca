"""Decodes blocks in threads: each once however many ask, those that a consumer waits for first."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future

from riffle_server.catalog.tasks import CORES
from riffle_server.engine.block_cache import BlockCache
from riffle_server.engine.gather import Block
from riffle_server.engine.shelf import Shelf

_REMOTE_THREADS = 48  # they mostly wait
_NEEDED, _AHEAD = 0, 1


class _Pool:
    """Threads are started as they are needed, and stay."""

    def __init__(self, size: int) -> None:
        self.size, self.threads = size, 0
        self.queue: queue.PriorityQueue[tuple[int, int, Shelf, int, Future[Block]]] = queue.PriorityQueue()


class Loader:
    def __init__(self, cache: BlockCache, in_flight: int) -> None:
        """Blocks that are being decoded take at most `in_flight` bytes together, or are alone."""
        self._cache, self._limit = cache, in_flight
        self._in_flight = 0
        self._landed = threading.Condition()
        self._pools = {True: _Pool(min(max(2, CORES), 32)), False: _Pool(_REMOTE_THREADS)}  # by whether files are local
        self._numbers = itertools.count()

    def need(self, shelf: Shelf, keys: Iterable[int]) -> list[Future[Block]]:
        with self._cache.lock:
            return [self._ask(shelf, key, _NEEDED) for key in keys]

    def prefetch(self, shelf: Shelf, keys: Iterable[int]) -> None:
        """A failure is dropped. It comes again when the block is needed."""
        missing = list(itertools.filterfalse(shelf.blocks.__contains__, keys))
        if missing and not self._cache.is_full:
            with self._cache.lock:
                for key in itertools.filterfalse(shelf.loading.__contains__, missing):
                    self._ask(shelf, key, _AHEAD)

    def _ask(self, shelf: Shelf, key: int, urgency: int) -> Future[Block]:
        future = shelf.loading.get(key) or Future()
        if key in shelf.blocks and key not in shelf.loading:
            future.set_result(shelf.blocks[key])
        elif not future.running():  # one that is queued already is queued again, further ahead
            shelf.loading[key] = future
            pool = self._pools[shelf.contents.snapshots[shelf.locate(key)[0]].is_local]
            pool.queue.put((urgency, next(self._numbers), shelf, key, future))
            if pool.threads < pool.size:
                pool.threads += 1
                threading.Thread(target=self._work, args=(pool,), name="load", daemon=True).start()
        return future

    def _work(self, pool: _Pool) -> None:
        while True:
            self._load(*pool.queue.get())

    def _load(self, urgency: int, _: int, shelf: Shelf, key: int, future: Future[Block]) -> None:
        with self._cache.lock:
            if future.running() or future.done():
                return
            if urgency == _AHEAD and (self._cache.is_full or not shelf.claims):
                # If it is needed after all, it is in the queue a second time.
                if shelf.loading.get(key) is future:
                    del shelf.loading[key]
                return
            future.set_running_or_notify_cancel()
        cost = min(2 * shelf.estimate(key), self._limit)
        with self._landed:
            self._landed.wait_for(lambda: self._in_flight + cost <= self._limit)
            self._in_flight += cost
        outcome: Block | Exception
        try:
            outcome = self._cache.load(shelf, key)
        except Exception as error:
            outcome = error
        with self._landed:
            self._in_flight -= cost
            self._landed.notify_all()
        with self._cache.lock:
            if shelf.loading.get(key) is future:
                del shelf.loading[key]
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
