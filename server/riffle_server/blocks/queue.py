"""Runs the store's loads in threads: each once however many ask, and those that a consumer waits for first.

Recipes take turns, and none may have all the threads or all the memory, so one whose storage hangs stalls no other.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import filterfalse

from riffle import Unavailable
from riffle_server.blocks.block import Block
from riffle_server.blocks.block_set import BlockSet
from riffle_server.machine import CORES

_LOCAL_THREADS = min(max(2, CORES), 32)  # for one recipe
_FEW_THREADS = max(1, min(CORES // 2, 4))  # where there is little to decode, more would only fight over the GIL
_TINY_SHARD_BYTES = 32 << 10
_REMOTE_THREADS = 32  # they mostly wait
_MOST_THREADS = 128
_REST_SECONDS = 5  # for which nothing is prefetched from storage that has failed


@dataclass(eq=False, slots=True)
class _Lane:
    """The loads of one set from local files, or those from remote ones. A key is in one of the three at most."""

    block_set: BlockSet
    threads: int
    ahead: OrderedDict[int, int] = field(default_factory=OrderedDict)  # with the bytes that each takes to decode
    needed: OrderedDict[int, int] = field(default_factory=OrderedDict)
    running: dict[int, int] = field(default_factory=dict)
    futures: dict[int, Future[Block]] = field(default_factory=dict)  # of those that a consumer waits for
    rests_until: float = 0.0


class LoadQueue:
    def __init__(self, load: Callable[[BlockSet, int], Block], limit: int, is_full: Callable[[], bool]) -> None:
        """Loads that are running take at most `limit` bytes together, beyond one for each recipe."""
        self._load, self._limit, self._is_full = load, limit, is_full
        self._work_to_do = threading.Condition(threading.Lock())
        self._lanes: dict[tuple[BlockSet, bool], _Lane] = {}  # the one whose turn it is comes first
        self._in_flight = self._threads = self._idle = self._busy = 0

    def need(self, block_set: BlockSet, keys: Iterable[int]) -> list[Future[Block]]:
        futures = []
        with self._work_to_do:
            for key in keys:
                lane, future = self._lane(block_set, key), Future[Block]()
                future.set_running_or_notify_cancel()  # consumers share it, so none may cancel it
                if block := block_set.blocks.get(key):
                    future.set_result(block)
                else:
                    future = lane.futures.setdefault(key, future)
                    if key not in lane.running:
                        lane.needed[key] = lane.ahead.pop(key, 0) or 2 * block_set.estimate(key)
                futures.append(future)
            self._wake()
        return futures

    def prefetch(self, block_set: BlockSet, keys: Iterable[int]) -> None:
        missing = list(filterfalse(block_set.blocks.__contains__, keys))
        if not missing or self._is_full():
            return
        with self._work_to_do:
            for lane in filter(None, (self._lanes.get((block_set, local)) for local in (True, False))):
                for known in (lane.ahead, lane.needed, lane.running):
                    missing = list(filterfalse(known.__contains__, missing))
            for key in filterfalse(block_set.blocks.__contains__, missing):
                self._lane(block_set, key).ahead[key] = 2 * block_set.estimate(key)
            self._wake()

    def _lane(self, block_set: BlockSet, key: int) -> _Lane:
        snapshots = block_set.scanned_recipe.snapshots
        local = snapshots[block_set.locate(key)[0]].is_local
        if (block_set, local) not in self._lanes:
            light = all(each.is_token_files or each.size < each.shard_count * _TINY_SHARD_BYTES for each in snapshots)
            threads = _REMOTE_THREADS if not local else _FEW_THREADS if light else _LOCAL_THREADS
            self._lanes[block_set, local] = _Lane(block_set, threads)
        return self._lanes[block_set, local]

    def _wake(self) -> None:
        """Gets one more thread going if there is work for it. That one does the same.

        One that is between loads will look by itself. Each further thread would keep free memory of its own.
        """
        if self._threads > self._idle + self._busy or self._choose() is None:
            return
        if self._idle:
            self._idle -= 1
            self._work_to_do.notify()
        elif self._threads < _MOST_THREADS:
            threading.Thread(target=self._work, name="load", daemon=True).start()
            self._threads += 1

    def _choose(self) -> tuple[tuple[BlockSet, bool], OrderedDict[int, int]] | None:
        """The lane and the queue whose first load may begin now."""
        now = time.monotonic()
        for name, lane in list(self._lanes.items()):
            if not lane.block_set.reservations or self._is_full() or now < lane.rests_until:
                lane.ahead.clear()
            if not (lane.ahead or lane.needed or lane.running or now < lane.rests_until):
                del self._lanes[name]
        for urgent, own_limit in ((True, self._limit * 3 // 4), (False, self._limit // 2)):
            for name, lane in self._lanes.items():
                if waiting := lane.needed if urgent else lane.ahead:
                    room = min(self._limit - self._in_flight, own_limit - sum(lane.running.values()))
                    if not lane.running or (len(lane.running) < lane.threads and next(iter(waiting.values())) <= room):
                        return name, waiting
        return None

    def _work(self) -> None:
        while True:
            self._run(*self._take())

    def _take(self) -> tuple[_Lane, int]:
        with self._work_to_do:
            while (chosen := self._choose()) is None:
                self._idle += 1
                self._work_to_do.wait()
            name, waiting = chosen
            lane = self._lanes[name] = self._lanes.pop(name)
            key, lane.running[key] = waiting.popitem(last=False)
            self._in_flight += lane.running[key]
            self._busy += 1
            self._wake()
        return lane, key

    def _run(self, lane: _Lane, key: int) -> None:
        outcome: Block | Exception
        try:
            outcome = self._load(lane.block_set, key)
        except Exception as error:
            outcome = error
        with self._work_to_do:
            self._in_flight -= lane.running.pop(key)
            self._busy -= 1
            ended = [key]
            if isinstance(outcome, Unavailable):  # or each of the others would wait out the same fault in turn
                lane.rests_until = time.monotonic() + _REST_SECONDS
                ended += lane.needed
                lane.needed.clear()
            futures = [lane.futures.pop(each) for each in ended if each in lane.futures]
        for future in futures:
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
