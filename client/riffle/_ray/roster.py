"""Resolves `ray:NAME` and `ray:NAME@CLUSTER` by reading what the watcher writes. It never imports Ray."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import re
import time
from pathlib import Path

from riffle._local.detached import runtime_folder, start_python
from riffle._ray import watcher
from riffle._wire.errors import RecipeError
from riffle._wire.ray_cluster import check_installed

log = logging.getLogger("riffle")

_FRESH_SECONDS = 6
_WAIT_SECONDS = 20  # for a watcher to join the cluster


def check_name(name: str) -> None:
    """Certificates carry it as a host name."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9.-]*", name)):
        raise RecipeError(f"{name!r} cannot name replicas on Ray. Use a letter, then letters, digits, dots and dashes.")


def replica_addresses(name: str, cluster: str) -> list[str]:
    """While Ray does not answer, these are the addresses that it last gave."""
    check_name(name)
    check_installed()
    cluster = cluster or os.environ.get("RAY_ADDRESS") or "auto"
    roster = runtime_folder() / f"ray-{hashlib.sha256(f'{name}@{cluster}'.encode()).hexdigest()[:12]}"
    roster.with_suffix(".wanted").touch()
    if _age(roster) > _FRESH_SECONDS:
        _start_watcher(roster, name, cluster)
        deadline = time.monotonic() + _WAIT_SECONDS
        while _age(roster) == math.inf and time.monotonic() < deadline:
            time.sleep(0.05)
    try:
        return roster.read_text().split()
    except FileNotFoundError:
        log.warning("Ray at %s has not said where %s is. See %s.", cluster, name, roster.with_suffix(".log"))
        return []


def _age(roster: Path) -> float:
    try:
        return time.time() - roster.stat().st_mtime
    except FileNotFoundError:
        return math.inf


def _start_watcher(roster: Path, name: str, cluster: str) -> None:
    # A Ray worker's variables would make the watcher a part of that worker's job.
    environment = {key: value for key, value in os.environ.items() if key not in ("RAY_JOB_ID", "RAY_RAYLET_PID")}
    with roster.with_suffix(".log").open("ab") as output:
        start_python([watcher.__file__, str(roster), name, cluster], environment, output)
