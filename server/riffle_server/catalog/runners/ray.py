"""Runs the tasks of a scan on a Ray cluster. What they make goes to the state store, which every node must reach."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from riffle import RecipeError, RiffleError, Unavailable
from riffle._wire.ray_cluster import join_cluster
from riffle_server.catalog.index.pieces import PieceReader
from riffle_server.catalog.runners.tasks import Progress, Task, ThreadRunner, stored_bytes
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.cache.store_cache import StoreCache
from riffle_server.storage.state.store import Key, Store

T = TypeVar("T")
_LEAST_IN_FLIGHT = 16  # tasks that wait are what makes an autoscaling cluster grow


@contextlib.contextmanager
def ray_runner(state: str) -> Iterator[RayRunner]:
    """`state` is a URL or an absolute path."""
    ray, store, marker = join_cluster(), Store(state), ("indexing", secrets.token_hex(8))
    store.put(marker, b"", durable=False)
    try:
        yield RayRunner(ray, state, marker)
    finally:
        store.delete(marker)


class RayRunner:
    """Threads may share it. Each node looks for the record `marker`, to check that it has the same store."""

    def __init__(self, ray: Any, state: str, marker: Key) -> None:
        self._ray, self._store = ray, (state, marker)
        self._remote = ray.remote(_run_task)
        self._threads = ThreadRunner()

    def run(self, tasks: Sequence[Task[T]], cache: Cache, activity: str, progress: Progress) -> list[T]:
        progress.expect(activity, len(tasks))
        results: list[Any] = self._threads.map(lambda task: task.cached(cache), tasks, progress, is_local=False)
        missing = [index for index, result in enumerate(results) if result is None]
        progress.expect(f"{activity} on Ray", len(missing))
        left = [tasks[index] for index in missing]
        with progress.pace(activity).running(activity, sum(map(stored_bytes, left))):
            for index, result in zip(missing, self._run(left, activity, progress), strict=True):
                results[index] = result
        return results

    def _run(self, tasks: Sequence[Task[T]], activity: str, progress: Progress) -> list[T]:
        results: list[Any] = [None] * len(tasks)
        readers: dict[PieceReader, Any] = {}
        running: dict[Any, int] = {}
        started, failed = 0, len(tasks)  # the first task that is known to have failed
        try:
            while started < failed or any(index < failed for index in running.values()):
                if progress.cancelled:
                    raise InterruptedError("the scan was cancelled")
                most = max(_LEAST_IN_FLIGHT, 2 * self._ray.cluster_resources().get("CPU", 0))
                while started < failed and len(running) < most:
                    running[self._remote.remote(*self._pack(tasks[started], readers), *self._store)] = started
                    started += 1
                for done in self._ray.wait(list(running), num_returns=max(1, len(running) // 8), timeout=0.5)[0]:
                    index = running.pop(done)
                    results[index] = self._result(done)
                    if isinstance(results[index], RiffleError):
                        failed = min(failed, index)
                    progress.count()
                    progress.pace(activity).advance(activity, stored_bytes(tasks[index]))
        finally:
            for each in running:
                self._ray.cancel(each)
        if failed < len(tasks):
            raise results[failed]
        return results

    def _pack(self, task: Task[T], readers: dict[PieceReader, Any]) -> tuple[bytes, list[Any]]:
        """A task's reader holds the tokenizer, so it goes to Ray's object store once, and tasks refer to it."""
        references: list[Any] = []

        class Packer(pickle.Pickler):
            def persistent_id(_, value: object) -> int | None:
                if not isinstance(value, PieceReader):
                    return None
                if value not in readers:
                    readers[value] = self._ray.put(value)
                references.append(readers[value])
                return len(references) - 1

        Packer(packed := io.BytesIO()).dump(task)
        return packed.getvalue(), references

    def _result(self, reference: Any) -> object:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            return Unavailable(f"a Ray task failed. Check that every node has this version of Riffle. {error}")


# The rest runs in Ray's workers.


def _run_task(packed: bytes, references: list[Any], state: str, marker: Key) -> object:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return _fetch(references[number])

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a task has one CPU
    try:
        return Unpacker(io.BytesIO(packed)).load().run(_shared_cache(state, marker))
    except RiffleError as error:  # returned, since Ray would wrap it, and in its public class, which can be pickled
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "riffle")(str(error))


@lru_cache(4)
def _fetch(reference: Any) -> object:
    return join_cluster().get(reference)


@lru_cache(1)
def _shared_cache(state: str, marker: Key) -> Cache:
    store = Store(state)
    if not store.has(marker):
        raise RecipeError(
            f"the state store {store.location} is another one on the Ray node {os.uname().nodename}. "
            "Give --state a URL, or a folder that all nodes share."
        )
    return StoreCache(Path(tempfile.gettempdir()), 0, store)
