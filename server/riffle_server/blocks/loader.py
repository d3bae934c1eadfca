"""Decodes blocks in threads: each once however many ask, and those that a consumer waits for first.

Recipes take turns, and none may have all the threads or all the memory, so one whose storage hangs stalls no other.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from riffle import Unavailable
from riffle_server.blocks.block import Block
from riffle_server.blocks.cache import BlockCache
from riffle_server.blocks.shelf import Shelf
from riffle_server.machine import CORES

_LOCAL_THREADS = min(max(2, CORES), 32)  # for one recipe
_TOKEN_THREADS = max(1, min(CORES // 2, 4))  # nothing to decode: more would only fight over the GIL
_REMOTE_THREADS = 32  # they mostly wait
_MOST_THREADS = 128
_REST_SECONDS = 5  # for which nothing is prefetched from storage that has failed


@dataclass(eq=False, slots=True)
class _Load:
    key: int
    cost: int  # bytes while it is decoded
    future: Future[Block] = field(default_factory=Future)
    needed: bool = False
    begun: bool = False


@dataclass(eq=False, slots=True)
class _Lane:
    """The loads of one shelf from local files, or those from remote ones."""

    shelf: Shelf
    threads: int
    needed: deque[_Load] = field(default_factory=deque)
    ahead: deque[_Load] = field(default_factory=deque)  # one that is needed meanwhile stands in both
    loads: dict[int, _Load] = field(default_factory=dict)  # waiting or running
    running: int = 0
    in_flight: int = 0
    rests_until: float = 0.0


class Loader:
    def __init__(self, cache: BlockCache, in_flight: int) -> None:
        """Blocks that are being decoded take at most `in_flight` bytes together, beyond one for each recipe."""
        self._cache, self._limit = cache, in_flight
        self._work_to_do = threading.Condition(threading.Lock())
        self._lanes: dict[tuple[Shelf, bool], _Lane] = {}  # the one whose turn it is comes first
        self._in_flight = self._threads = self._idle = 0

    def need(self, shelf: Shelf, keys: Iterable[int]) -> list[Future[Block]]:
        futures = []
        with self._work_to_do:
            for key in keys:
                lane = self._lane(shelf, key)
                if key not in lane.loads and (block := shelf.blocks.get(key)):
                    futures.append(Future[Block]())
                    futures[-1].set_result(block)
                    continue
                load = lane.loads.get(key) or self._new_load(lane, key)
                if not load.needed:
                    load.needed = True
                    lane.needed.append(load)
                futures.append(load.future)
            self._wake()
        return futures

    def prefetch(self, shelf: Shelf, keys: Iterable[int]) -> None:
        """A failure is dropped. It comes again when the block is needed."""
        missing = list(itertools.filterfalse(shelf.blocks.__contains__, keys))
        if not missing or self._cache.is_full:
            return
        with self._work_to_do:
            lanes = [lane for local in (True, False) if (lane := self._lanes.get((shelf, local)))]
            for lane in lanes:
                missing = list(itertools.filterfalse(lane.loads.__contains__, missing))
            for key in itertools.filterfalse(shelf.blocks.__contains__, missing):
                lane = self._lane(shelf, key)
                lane.ahead.append(self._new_load(lane, key))
            self._wake()

    def forget(self, shelf: Shelf) -> None:
        with self._work_to_do:
            self._lanes = {name: lane for name, lane in self._lanes.items() if lane.shelf is not shelf or lane.needed}

    def _lane(self, shelf: Shelf, key: int) -> _Lane:
        local = shelf.scanned_recipe.snapshots[shelf.locate(key)[0]].is_local
        if (shelf, local) not in self._lanes:
            only_tokens = all(snapshot.is_token_files for snapshot in shelf.scanned_recipe.snapshots)
            threads = _REMOTE_THREADS if not local else _TOKEN_THREADS if only_tokens else _LOCAL_THREADS
            self._lanes[shelf, local] = _Lane(shelf, threads)
        return self._lanes[shelf, local]

    def _new_load(self, lane: _Lane, key: int) -> _Load:
        load = lane.loads[key] = _Load(key, 2 * lane.shelf.estimate(key))
        return load

    def _wake(self) -> None:
        """Gets one more thread going if there is work for it. That one does the same."""
        if self._choose() is None:
            return
        if self._idle:
            self._idle -= 1
            self._work_to_do.notify()
        elif self._threads < _MOST_THREADS:
            self._threads += 1
            threading.Thread(target=self._work, name="load", daemon=True).start()

    def _choose(self) -> tuple[tuple[Shelf, bool], deque[_Load]] | None:
        """The queue whose first load may begin now."""
        for urgent in (True, False):
            for name, lane in self._lanes.items():
                waiting = lane.needed if urgent else lane.ahead
                while waiting and (waiting[0].begun or not (urgent or self._prefetches(lane))):
                    if not (load := waiting.popleft()).begun and not load.needed:
                        del lane.loads[load.key]
                if waiting and self._has_room(lane, waiting[0].cost, urgent):
                    return name, waiting
        return None

    def _prefetches(self, lane: _Lane) -> bool:
        return bool(lane.shelf.claims) and not self._cache.is_full and time.monotonic() >= lane.rests_until

    def _has_room(self, lane: _Lane, cost: int, urgent: bool) -> bool:
        own_limit = self._limit * (3 if urgent else 2) // 4
        fits = self._in_flight + cost <= self._limit and lane.in_flight + cost <= own_limit
        return not lane.running or (lane.running < lane.threads and fits)

    def _work(self) -> None:
        while True:
            self._run(*self._take())

    def _take(self) -> tuple[_Lane, _Load]:
        with self._work_to_do:
            while (chosen := self._choose()) is None:
                self._idle += 1
                self._work_to_do.wait()
            name, waiting = chosen
            lane = self._lanes[name] = self._lanes.pop(name)
            load = waiting.popleft()
            load.begun = True
            lane.running += 1
            lane.in_flight += load.cost
            self._in_flight += load.cost
            self._wake()
        return lane, load

    def _run(self, lane: _Lane, load: _Load) -> None:
        outcome: Block | Exception
        try:
            outcome = self._cache.load(lane.shelf, load.key)
        except Exception as error:
            outcome = error
        ended = [load]
        with self._work_to_do:
            lane.running -= 1
            lane.in_flight -= load.cost
            self._in_flight -= load.cost
            if isinstance(outcome, Unavailable):  # or each of the others would wait out the same fault in turn
                lane.rests_until = time.monotonic() + _REST_SECONDS
                ended += [each for each in lane.loads.values() if not each.begun]
            for each in ended:
                each.begun = True
                del lane.loads[each.key]
        for each in ended:
            if isinstance(outcome, Exception):
                each.future.set_exception(outcome)
            else:
                each.future.set_result(outcome)
