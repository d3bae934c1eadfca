"""Works out counts in threads, each once however many ask.

A caller waits for them by default. The server's threads serve all recipes and must not, so they ask within
`once_counted`, which tries again when the work that NotCounted names is done.
"""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

from riffle_server.catalog.runners.tasks import Progress

T = TypeVar("T")
_may_wait = ContextVar("may_wait", default=True)


class NotCounted(Exception):
    def __init__(self, activity: str, work: Sequence[Future[Any]]) -> None:
        self.activity, self.work = activity, work


@contextmanager
def without_waiting() -> Iterator[None]:
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


async def once_counted(
    work: Callable[[], T], in_thread: Callable[[Callable[[], T]], Awaitable[T]], progress: Progress | None = None
) -> T:
    """What `work` gives. It must leave all as it was if it raises NotCounted."""
    progress = progress or Progress()
    while True:
        try:
            return await in_thread(without_waiting()(work))
        except NotCounted as wait:
            waited_for = [future for future in wait.work if not future.done() or future.exception()]
            progress.expect(wait.activity, len(waited_for))
        for future in waited_for:
            await asyncio.wrap_future(future)
            progress.count()


class Threads:
    """Those of one recipe, so that one whose storage hangs stalls no other.

    Unlike an executor's, they end when idle, and a process that exits does not wait for what they have queued.
    """

    def __init__(self, count: int) -> None:
        self._free, self._lock = count, threading.Lock()
        self._queue: deque[Callable[[], None]] = deque()

    def submit(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._queue.append(work)
            if self._free:
                self._free -= 1
                threading.Thread(target=self._work, name="count", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._free += 1
                    return
                work = self._queue.popleft()
            work()


class Results(Generic[T]):
    """The latest results of `make`. A failure is not kept: whoever asks next has it tried again."""

    def __init__(self, make: Callable[[int], T], threads: Threads, activity: str) -> None:
        self._make, self._threads, self._activity = make, threads, activity
        self._lock = threading.Lock()
        self._futures: OrderedDict[int, Future[T]] = OrderedDict()
        self._most = 1 << 13

    def of(self, numbers: Sequence[int]) -> list[T]:
        with self._lock:
            self._most = max(self._most, 4 * len(numbers))
            futures = list(map(self._future, numbers))
        if not _may_wait.get() and not all(future.done() for future in futures):
            raise NotCounted(self._activity, futures)
        return [future.result() for future in futures]

    def here(self, number: int) -> T:
        """Works it out in the calling thread, unless it is known."""
        future = self._futures.get(number)
        return future.result() if future and future.done() else self._make(number)

    def _future(self, number: int) -> Future[T]:
        if number in self._futures:
            self._futures.move_to_end(number)
            return self._futures[number]
        future = self._futures[number] = Future[T]()
        future.set_running_or_notify_cancel()  # consumers share it, so none may cancel it
        if len(self._futures) > self._most:
            self._futures.popitem(last=False)
        self._threads.submit(partial(self._run, number, future))
        return future

    def _run(self, number: int, future: Future[T]) -> None:
        try:
            future.set_result(self._make(number))
        except BaseException as error:
            with self._lock:
                self._futures.pop(number, None)
            future.set_exception(error)
