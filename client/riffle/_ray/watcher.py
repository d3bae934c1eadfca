"""Asks Ray where the replicas of one name are, and keeps the answer in a file: the roster.

It is a process of its own, one for each machine, because Ray hangs in a forked process such as a DataLoader worker,
and waits for minutes when its head is away. It runs by path and imports only Ray, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

NAMESPACE = "riffle"
_IDLE_SECONDS = 60


def replica_actors(name: str) -> dict[str, Any]:
    """The actors by their names, which are NAME/0, NAME/1 and so on."""
    import ray

    actors = {}
    for each in ray.util.list_named_actors(all_namespaces=True):
        if each["namespace"] == NAMESPACE and each["name"].rpartition("/")[0] == name:
            with contextlib.suppress(ValueError):  # stopped just now
                actors[each["name"]] = ray.get_actor(each["name"], NAMESPACE)
    return actors


def _watch(roster: Path, name: str, cluster: str) -> None:
    import ray

    ray.init(cluster, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    addresses: dict[str, str | None] = {}
    questions: dict[str, Any] = {}  # at most one for each actor, or they would pile up while it restarts
    while True:
        actors = replica_actors(name)
        questions = {key: questions.get(key) or actor.address.remote() for key, actor in actors.items()}
        answered, _ = ray.wait(list(questions.values()), num_returns=len(questions), timeout=2)
        for key in [key for key, question in questions.items() if question in answered]:
            try:
                addresses[key] = ray.get(questions.pop(key))
            except ray.exceptions.RayError:
                addresses[key] = None
        draft = roster.with_suffix(".draft")
        draft.write_text(" ".join(filter(None, map(addresses.get, sorted(actors)))))
        draft.replace(roster)
        time.sleep(1)


def _end_when_unwanted(roster: Path) -> None:
    """Readers touch the .wanted file."""
    try:
        while time.time() - roster.with_suffix(".wanted").stat().st_mtime < _IDLE_SECONDS:
            time.sleep(1)
        roster.unlink()
    finally:
        os._exit(0)


def _main(path: str, name: str, cluster: str) -> None:
    roster = Path(path)
    with roster.with_suffix(".wanted").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # another watcher is at work
            return
        if os.fork():  # whoever started this waits for it, and so leaves no zombie
            return
        os.ftruncate(2, 0)
        threading.Thread(target=_end_when_unwanted, args=[roster], daemon=True).start()
        _watch(roster, name, cluster)


if __name__ == "__main__":
    _main(*sys.argv[1:])
