"""Keeps the state store from growing for ever. Any number of servers may prune one store at once.

The rule: a job record goes 30 days after its last change, or once 1,000 others are newer. A shared cache entry goes 90
days after it was written. A snapshot goes 90 days after a job last had it open, unless a commit needs it. Commits stay.
"""

from __future__ import annotations

import contextlib
import time

from riffle._wire import checkpoint as _checkpoint
from riffle_server.catalog.catalog import SNAPSHOTS
from riffle_server.service.jobs.commits import COMMITS, fingerprints_in, read_commits
from riffle_server.service.jobs.records import JOBS
from riffle_server.storage.state.store import DamagedRecord, Key, Store

_DAY = 86_400
_JOB_SECONDS, _SNAPSHOT_SECONDS, _CACHE_SECONDS = 30 * _DAY, 90 * _DAY, 90 * _DAY
MOST_JOBS = 1000
_SNAPSHOTS_AT_ONCE = 1000


def prune(store: Store) -> int:
    """Gives the number of records removed. Servers touch the snapshots of their open jobs, so those are never old."""
    now = time.time()
    jobs = sorted(store.list((JOBS,)), key=lambda each: -each.modified)
    old = [each.key for index, each in enumerate(jobs) if index >= MOST_JOBS or now - each.modified > _JOB_SECONDS]
    old += [each.key for each in store.list(("cache",)) if now - each.modified > _CACHE_SECONDS]
    for key in old:
        store.delete(key)
    return len(old) + _prune_snapshots(store)


def _prune_snapshots(store: Store) -> int:
    if not _old_snapshots(store):
        return 0
    needed = _needed_by_commits(store)  # raises if any commit cannot be read
    removed: dict[Key, bytes | None] = {}
    try:
        for key in sorted(_old_snapshots(store) - needed)[:_SNAPSHOTS_AT_ONCE]:
            with contextlib.suppress(DamagedRecord):
                removed[key] = store.get(key)
            store.delete(key)
    finally:
        for key in _needed_by_commits(store) & removed.keys():  # by a commit that came meanwhile
            if record := removed.pop(key):
                store.put(key, record)
    return len(removed)


def _old_snapshots(store: Store) -> set[Key]:
    return {each.key for each in store.list((SNAPSHOTS,)) if time.time() - each.modified > _SNAPSHOT_SECONDS}


def _needed_by_commits(store: Store) -> set[Key]:
    checkpoints = (_checkpoint.decode(each.checkpoint) for each in read_commits(store, (COMMITS,)))
    return {store.listed_as((SNAPSHOTS, each.hex())) for one in checkpoints for each in fingerprints_in(one)}
