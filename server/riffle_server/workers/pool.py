"""Runs functions in worker processes, so that the serving process stays free to answer, and outlives a crash.

    POOL.run(function, (batch, options), shard=path)

The function must be importable, and its arguments and result picklable. A File among the arguments can be read there.
What it raises or logs is raised or logged here. It must be pure: after a crash it is called once more.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from riffle import DataError, RecipeError, RiffleError, Unavailable
from riffle_server import native
from riffle_server.machine import CORES
from riffle_server.workers.channel import Channel, Message, error_message

T = TypeVar("T")

_PATIENCE = "RIFFLE_WORKER_PATIENCE"
_START = "import sys; sys.path[:] = sys.argv[2:]; from riffle_server.workers.worker import main; main(int(sys.argv[1]))"
_START_SECONDS = 0.25  # about what a start takes, so a call first waits this long for a worker that is busy
_IDLE_SECONDS = 60
_NEW_WORKER_BYTES = 64 << 20
_SWOLLEN_BYTES = 512 << 20  # a worker is ended after a call that leaves it larger than this and half the budget
_REMOTE_WORKERS = 32  # they mostly wait
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class WorkerFailed(DataError):
    """A worker was killed or ran out of time. The machine may be to blame, so the shard may well be sound."""


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                    env={"OPENBLAS_NUM_THREADS": "1", **os.environ},  # or NumPy starts a thread for each core
                    stdin=subprocess.PIPE,
                    stdout=2,  # what a library prints must not mix with a command's output
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the server
                )
            except OSError as error:
                ours.close()
                raise Unavailable(f"Cannot start a worker process: {error}. Check the machine's limits.") from None
        self._channel, self._is_ready = Channel(ours), False
        self.memory = _NEW_WORKER_BYTES
        self.reads_remote = self.is_computing = False  # it is not computing while its caller holds an item
        self.idle_since = 0.0

    def answers(self, call: Message, timeout: float) -> Iterator[tuple[str, Any]]:
        """Items, and then a result or an error. Raises EOFError if the process dies, and TimeoutError if it hangs."""
        connection = self._channel.connection
        connection.settimeout(None)
        if not self._is_ready:
            try:
                self._is_ready = self._channel.receive()[0] == "ready"
            except EOFError:
                raise Unavailable("A worker process ended as it started. The server's log says why.") from None
        self._channel.send(call)
        # Reading is progress, until the files have been read several times over.
        left, unread = timeout, 4 * sum(file.size for file in call.files.values())
        while left > 0:
            began = time.monotonic()
            connection.settimeout(left)
            kind, value = self._channel.receive()
            left -= time.monotonic() - began
            if kind == "log":
                if (logger := logging.getLogger(value.name)).isEnabledFor(value.levelno):
                    logger.handle(value)
            elif kind in ("read", "check"):
                size = self._serve(call, kind, *value)
                if (unread := unread - size) >= 0 < size:  # each MiB adds a second, since one row may be huge
                    left = min(max(left, timeout) + size / (1 << 20), 10 * timeout)
            else:
                yield kind, value
                left = timeout
        raise TimeoutError

    def _serve(self, call: Message, kind: str, info: Any, start: int = 0, stop: int = 0) -> int:
        file = call.files[info]
        try:
            if kind == "check":
                file.check()
            answer = Message("result", file.read(start, stop))
        except RiffleError as error:
            answer = error_message(error)
        self._channel.connection.settimeout(None)  # the worker is waiting for it
        self._channel.send(answer)
        return stop - start

    def end(self) -> int:
        """How it ended: a status, or minus a signal."""
        self.process.kill()
        self._channel.connection.close()
        self.process.communicate()
        return self.process.returncode


class WorkerPool:
    """Threads may share it. Workers start when they are needed, and serve one call at a time."""

    def __init__(self, budget: int = 1 << 30) -> None:
        self.budget = budget  # bytes for all workers together. Two may run in any case
        self.is_in_worker = False
        self._changed = threading.Condition()
        self._workers: list[_Worker] = []
        self._idle: list[_Worker] = []

    @property
    def memory(self) -> int:
        """The bytes that the workers held when their last calls ended."""
        return sum(worker.memory for worker in list(self._workers))

    def run(
        self,
        function: Callable[..., T],
        args: Sequence[Any],
        *,
        shard: str,
        timeout: float | None = None,
        is_one_of_many: bool = False,
    ) -> T:
        """`function(*args)`. A crash, or `timeout` seconds without progress, is a DataError that names `shard`.

        One of many short calls starts a worker at once if all are busy. None would wait long enough to do so otherwise.
        """
        if self.is_in_worker:
            return function(*args)
        results: list[T] = list(self._call(Message("call", (function, args, False)), shard, timeout, is_one_of_many))
        return results[0]

    def stream(
        self, function: Callable[..., Iterable[T]], args: Sequence[Any], *, shard: str, timeout: float | None = None
    ) -> Iterator[T]:
        """As `run`, for a generator. It runs only a little ahead of the caller, and each item has `timeout` anew."""
        if self.is_in_worker:
            yield from function(*args)
            return
        # One item is held back, so that the worker is free again by the time that the last is used.
        with contextlib.closing(self._call(Message("call", (function, args, True)), shard, timeout)) as values:
            item = next(values)
            for following in values:
                yield item
                item = following

    def end_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        """Gives back the memory of workers that have had no call for so long."""
        with self._changed:
            old = [worker for worker in self._idle if worker.idle_since <= time.monotonic() - seconds]
            self._idle = [worker for worker in self._idle if worker not in old]
        for worker in old:
            self._end(worker)

    def _call(self, call: Message, shard: str, timeout: float | None, is_one_of_many: bool = False) -> Generator[Any]:
        """The items, and then the result."""
        seconds, given, endings = timeout or _patience(), 0, list[int]()
        while len(endings) < 2:
            worker = self._take(any(not file.is_local for file in call.files.values()), is_one_of_many)
            try:
                for number, (kind, value) in enumerate(worker.answers(call, seconds)):
                    if kind != "item":
                        break
                    if number == given:
                        given, worker.is_computing = given + 1, False
                        yield value
                        worker.is_computing = True
            except EOFError:
                endings.append(self._end(worker))
                continue
            except TimeoutError:
                self._end(worker)
                fix = "" if timeout else f", or raise {_PATIENCE} if the work is only slow"
                raise WorkerFailed(
                    f"work on {shard} made no progress for {seconds:g} s, and was stopped. Check the file{fix}."
                ) from None
            except BaseException:  # it is in the middle of the call
                self._end(worker)
                raise
            self._give_back(worker)
            if kind == "error":
                raise value
            yield value
            return
        raise _died(shard, endings)

    def _take(self, reads_remote: bool, is_one_of_many: bool) -> _Worker:
        with self._changed:
            while True:
                starts_at_once = not self._workers or (is_one_of_many and self._has_room(reads_remote))
                if self._changed.wait_for(lambda: self._idle, 0 if starts_at_once else _START_SECONDS):
                    worker = self._idle.pop()
                    if worker.process.poll() is None:
                        break
                    self._end(worker)
                elif self._has_room(reads_remote):
                    self._workers.append(worker := _Worker())
                    break
            worker.reads_remote, worker.is_computing = reads_remote, True
            return worker

    def _has_room(self, reads_remote: bool) -> bool:
        """Calls that wait for remote storage are counted apart, so that a store that hangs stalls no other work."""
        count = len(self._workers)
        alike = sum(worker.is_computing and worker.reads_remote == reads_remote for worker in self._workers)
        if count < 2 or not alike:
            return True
        return alike < (_REMOTE_WORKERS if reads_remote else CORES) and self.memory * (count + 1) <= self.budget * count

    def _give_back(self, worker: _Worker) -> None:
        worker.memory = native.private_memory(worker.process.pid) or _NEW_WORKER_BYTES
        if worker.memory > max(_SWOLLEN_BYTES, self.budget // 2):
            self._end(worker)
            return
        with self._changed:
            worker.is_computing, worker.idle_since = False, time.monotonic()
            self._idle.append(worker)
            self._changed.notify()

    def _end(self, worker: _Worker) -> int:
        with self._changed:
            self._workers.remove(worker)
        return worker.end()


def _patience() -> float:
    text = os.environ.get(_PATIENCE) or "60"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise RecipeError(f"{_PATIENCE} is {text!r}. Set it to a number of seconds, such as 60.")


def _died(shard: str, endings: list[int]) -> DataError:
    how = signal.strsignal(-endings[-1]) if endings[-1] < 0 else f"exit status {endings[-1]}"
    if all(-ending in _CRASHES for ending in endings):  # in two processes, so the shard is the cause
        return DataError(f"the library that handles {shard} crashes on it ({how}). Write or copy the file again.")
    return WorkerFailed(
        f"the worker process that handled {shard} ended twice ({how}). If the machine ran out of memory, give the "
        "server more, or split the file's largest rows."
    )


POOL = WorkerPool()
