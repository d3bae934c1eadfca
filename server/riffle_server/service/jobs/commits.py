"""Commits in the state store: ("commits", recipe, job, label, time).

Each commit is a record of its own, and of one label's records the latest holds. So replicas need no lock, and a write
that arrives late undoes nothing. Whoever writes a record then removes the label's older ones.
"""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from riffle import DataError
from riffle._wire import checkpoint as _checkpoint
from riffle.v1 import riffle_pb2 as pb
from riffle.v1.checkpoint_pb2 import Checkpoint
from riffle_server.catalog.catalog import SNAPSHOTS, Catalog
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.run.saved import read_checkpoint
from riffle_server.storage.state.store import DamagedRecord, Key, Store

log = logging.getLogger(__name__)

COMMITS = "commits"
_VERSION = 1
_THREADS = 8
_SYNCED_SECONDS = 3600  # for which a snapshot that was made durable is trusted to be there


class Commits:
    """For the event loop. The store is used from threads that do nothing else."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._store = catalog, catalog.store
        self._pool = ThreadPoolExecutor(_THREADS, "commit")
        self._writing: dict[tuple[Key, str], asyncio.Future[int]] = {}
        self._synced_at: dict[bytes, float] = {}  # by fingerprint

    async def add(self, scope: str, request: pb.CommitRequest, snapshots: Mapping[bytes, Snapshot]) -> int:
        """Gives `CommitReply.outdated_by`. Ranks that commit the same at the same moment share one write."""
        same = (COMMITS, scope, request.job, request.label), _checkpoint.encode(request.checkpoint)
        if same not in self._writing:
            write = asyncio.get_running_loop().run_in_executor(self._pool, self._write, *same, request, snapshots)
            self._writing[same] = write
            write.add_done_callback(lambda _: self._writing.pop(same).exception())  # its callers may have gone
        return await asyncio.shield(self._writing[same])

    async def of_job(self, scope: str, job: str) -> list[pb.CommitsReply.Entry]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pool, read_commits, self._store, (COMMITS, scope, job))

    def _write(self, label: Key, text: str, request: pb.CommitRequest, snapshots: Mapping[bytes, Snapshot]) -> int:
        read_checkpoint(request.checkpoint)
        at = request.time or time.time_ns()
        own = (*label, f"{at:020d}")
        record = {"version": _VERSION, "label": request.label, "time": at, "checkpoint": text}
        self._store.put(own, json.dumps(record).encode())
        # After the commit: pruning looks for commits once more after it deletes, so one of the two puts things right.
        self._sync_snapshots(fingerprints_in(request.checkpoint), snapshots)
        keys = [each.key for each in self._store.list(label)] or [own]
        for key in keys[:-1]:
            self._store.delete(key)
        if keys[-1][-1] == own[-1]:
            return 0
        latest = _read(self._store, keys[-1])
        return 0 if latest and latest.checkpoint == text else int(keys[-1][-1])

    def _sync_snapshots(self, fingerprints: Iterable[bytes], in_use: Mapping[bytes, Snapshot]) -> None:
        def sync(fingerprint: bytes) -> None:
            if fingerprint in in_use:
                self._catalog.remember(in_use[fingerprint])
            key = SNAPSHOTS, fingerprint.hex()
            try:
                record = self._store.get(key)
            except DamagedRecord:
                record = None
            if record is None:
                log.warning("A commit needs snapshot %s, which is not stored. A resume will look for it.", key[1])
            else:
                self._store.put(key, record)
                self._synced_at[fingerprint] = time.monotonic()

        stale = time.monotonic() - _SYNCED_SECONDS
        self._synced_at = {each: at for each, at in self._synced_at.copy().items() if at > stale}
        with ThreadPoolExecutor(_THREADS, "commit") as pool:
            list(pool.map(sync, set(fingerprints) - self._synced_at.copy().keys()))


def read_commits(store: Store, prefix: Key) -> list[pb.CommitsReply.Entry]:
    """The commits below `prefix`, oldest first."""
    while True:
        latest = {record.key[:-1]: record.key for record in store.list(prefix)}
        with ThreadPoolExecutor(_THREADS, "commit") as pool:
            found = [each for each in pool.map(lambda key: _read(store, key), latest.values()) if each is not None]
        if len(found) == len(latest):  # or one was replaced after the listing
            return sorted(found, key=lambda each: each.time)


def fingerprints_in(checkpoint: Checkpoint) -> set[bytes]:
    return {source.fingerprint for source in checkpoint.phase.sources}


def _read(store: Store, key: Key) -> pb.CommitsReply.Entry | None:
    data = store.get(key)
    if data is None:
        return None
    record = json.loads(data)
    if record["version"] > _VERSION:
        raise DataError(
            f"a commit in {store.location} has format {record['version']}, and this server reads up to {_VERSION}. "
            "Upgrade it."
        )
    return pb.CommitsReply.Entry(label=record["label"], checkpoint=record["checkpoint"], time=record["time"])
