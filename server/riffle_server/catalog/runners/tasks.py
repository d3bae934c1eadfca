"""Runs the work of a scan, one task for each shard, and counts it for whoever shows progress."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

from riffle.v1 import riffle_pb2 as pb
from riffle_server.catalog.runners.pace import Pace
from riffle_server.machine import CORES
from riffle_server.storage.cache.cache import Cache

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)
_LONG_SECONDS = 300


class Task(Protocol[T_co]):
    """Work on one shard. It can be pickled, so another machine may run it.

    One whose time follows its shard's size also has `stored_bytes`, by which a scan tells how long it has left.
    """

    @property
    def is_local(self) -> bool: ...

    def cached(self, cache: Cache) -> T_co | None: ...

    def run(self, cache: Cache) -> T_co: ...


class JsonTask(NamedTuple):
    """A Task whose result is of JSON values, and is kept in the cache under `key`."""

    work: Callable[[], Any]
    key: str
    is_local: bool

    def cached(self, cache: Cache) -> Any:
        record = cache.get("results", self.key)
        return record and json.loads(record)

    def run(self, cache: Cache) -> Any:
        cache.put("results", self.key, record := json.dumps(self.work()).encode())
        return json.loads(record)


class Progress:
    """What a scan has done so far. Any thread may read or add to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.activity = ""
        self.done = self.total = 0  # shards
        self.cancelled = False
        self.advice = ""  # for a scan that will take long
        self._paces: dict[str, Pace] = {}

    def expect(self, activity: str, shards: int) -> None:
        with self._lock:
            self.activity = activity
            self.total += shards

    def count(self) -> None:
        with self._lock:
            self.done += 1

    def pace(self, activity: str) -> Pace:
        """Activities that begin with the same word share one."""
        with self._lock:
            return self._paces.setdefault(activity.partition(" ")[0], Pace())

    def message(self) -> pb.Progress:
        with self._lock:
            left = round(max((pace.seconds_left for pace in self._paces.values()), default=0))
        advice = self.advice if left >= _LONG_SECONDS else ""
        return pb.Progress(
            activity=self.activity, shards_done=self.done, shards=self.total, seconds_left=left, advice=advice
        )


def stored_bytes(task: Task[object]) -> int:
    return getattr(task, "stored_bytes", 0)


class Runner(Protocol):
    def run(self, tasks: Sequence[Task[T]], cache: Cache, activity: str, progress: Progress) -> list[T]:
        """The results of the tasks, in order. The first that fails, in order, raises."""


class ThreadRunner:
    """Each scan feeds the pool a few tasks at a time, so that a short scan is not queued behind a long one."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(128, "scan")

    def run(self, tasks: Sequence[Task[T]], cache: Cache, activity: str, progress: Progress) -> list[T]:
        def finish(task: Task[T]) -> T:
            if (result := task.cached(cache)) is not None:
                pace.advance(activity, stored_bytes(task), is_work=False)
                return result
            with pace.working(activity, stored_bytes(task)):
                return task.run(cache)

        progress.expect(activity, len(tasks))
        with (pace := progress.pace(activity)).running(activity, sum(map(stored_bytes, tasks))):
            return self.map(finish, tasks, progress, is_local=all(task.is_local for task in tasks))

    def map(self, function: Callable[[U], T], tasks: Sequence[U], progress: Progress, *, is_local: bool) -> list[T]:
        results: list[Any] = [None] * len(tasks)
        failures: dict[int, BaseException] = {}
        waiting = iter(range(len(tasks)))

        def work() -> None:
            while not failures and (index := next(waiting, None)) is not None:
                try:
                    if progress.cancelled:
                        raise InterruptedError("the scan was cancelled")
                    results[index] = function(tasks[index])
                    progress.count()
                except BaseException as error:
                    failures[index] = error

        threads = CORES if is_local else 32  # remote work mostly waits
        others = [self._pool.submit(work) for _ in range(min(threads, len(tasks)) - 1)]
        work()
        for other in others:
            if not other.cancel():
                other.result()
        if failures:
            raise failures[min(failures)]
        return results
