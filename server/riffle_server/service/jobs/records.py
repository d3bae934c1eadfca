"""Job records in the state store: ("jobs", recipe, job). They are for people, and nothing resumes from them.

Replicas write the same record. Each merges its own consumers into what it has just read, so a write that loses a race
costs one update of the consumers that only its replica has. Streams never wait for any of this.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.jobs.jobs import Consumer, JobKey, Jobs
from riffle_server.service.jobs.places import describe_job
from riffle_server.storage.state.store import DamagedRecord, Key, Store

log = logging.getLogger(__name__)

JOBS = "jobs"
_VERSION = 1
_SECONDS, _LEAST_SECONDS = 1.0, 0.1  # between rounds; a consumer that leaves cuts the wait short
_REST = 20  # times the processor time of a round, so that records take at most a twentieth of a core
_THREADS = 4


class JobRecords:
    def __init__(self, store: Store, jobs: Jobs) -> None:
        self._store, self._jobs = store, jobs
        self._pool = ThreadPoolExecutor(_THREADS, "records")
        self._written: dict[JobKey, int] = {}  # a hash of what each record was made from
        self._round = asyncio.Lock()
        self._is_failing = False
        self.failures = 0

    async def keep_writing(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._jobs.has_departures.wait(), _SECONDS)
            self._jobs.has_departures.clear()
            cost = await asyncio.shield(self.write_changes())
            await asyncio.sleep(max(_LEAST_SECONDS, cost * _REST))

    async def write_changes(self) -> float:
        """Gives the processor time that it took."""
        async with self._round:
            # A stream that is opened only to ask for its commits must not wipe the places of the run before.
            everyone = self._jobs.recent_consumers().items()
            consumers = {key: loops for key, seen in everyone if (loops := [each for each in seen if each.reading])}
            self._written = {key: made_from for key, made_from in self._written.items() if key in consumers}
            return sum(await asyncio.gather(*(self._update(key, seen) for key, seen in consumers.items())))

    async def _update(self, key: JobKey, seen: list[Consumer]) -> float:
        cost, made_from = 0.0, hash(frozenset((each.consumer_id, each.step, each.run_order) for each in seen))
        if self._written.get(key) != made_from:
            try:
                cost = await asyncio.get_running_loop().run_in_executor(self._pool, self._write, key, seen)
            except Exception as error:
                self.failures += 1
                if not self._is_failing:
                    log.warning("Job records are not being stored, but streams go on. %s", error)
                self._is_failing = True
                return 0.0
            self._written[key], self._is_failing = made_from, False
        stored = set(seen)
        if left := {name: each for name, each in self._jobs.departed.pop(key, {}).items() if each not in stored}:
            self._jobs.departed[key] = left
        return cost

    def _write(self, key: JobKey, seen: list[Consumer]) -> float:
        began = time.thread_time()
        splits = describe_job(key, seen, _read(self._store, (JOBS, *key)), live=False)
        record = pb.JobRecord(version=_VERSION, splits=splits)
        self._store.put((JOBS, *key), record.SerializeToString(), durable=False)
        return time.thread_time() - began


def read_jobs(store: Store, allows: Callable[[str], bool], most: int) -> dict[JobKey, list[pb.JobStatus]]:
    """The latest records of the recipes that `allows` passes."""
    found: dict[JobKey, list[pb.JobStatus]] = {}
    keys = [each.key for each in sorted(store.list((JOBS,)), key=lambda each: -each.modified)]
    with ThreadPoolExecutor(2 * _THREADS, "records") as pool:
        while keys and len(found) < most:
            some, keys = keys[: most - len(found)], keys[most - len(found) :]
            for key, splits in zip(some, pool.map(lambda key: _read(store, key), some), strict=True):
                if splits and allows(splits[0].recipe):
                    found[splits[0].recipe, splits[0].job] = splits
                elif splits:  # a key does not spell out its recipe, but all with this part have the same
                    keys = [other for other in keys if other[1] != key[1]]
    return found


def _read(store: Store, key: Key) -> list[pb.JobStatus]:
    """A record that is damaged, or from a later release, counts as none."""
    try:
        record = pb.JobRecord.FromString(store.get(key) or b"")
    except DamagedRecord:
        return []
    return list(record.splits) if record.version == _VERSION else []
