"""Answers an Open: finds the recipe's contents, and puts the stream where it asks to be."""

from __future__ import annotations

import asyncio
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from typing import TypeVar

from riffle import CheckpointError, RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.snapshot import Snapshot
from riffle_server.catalog.tasks import Progress
from riffle_server.engine.changes import naming_every_change
from riffle_server.engine.contents import Contents
from riffle_server.engine.course import Geometry, Standing
from riffle_server.engine.engine import Engine
from riffle_server.engine.navigator import Navigator
from riffle_server.engine.saved import Saved, pins_for
from riffle_server.recipe.node import normal_name
from riffle_server.recipe.values import Recipe
from riffle_server.service.jobs import Job, Jobs, is_alone
from riffle_server.service.scans import Scan

T = TypeVar("T")
_IDLE_SECONDS = 600  # for which contents outlive their last consumer, so that it can come back without a listing
_MOST_IDLE = 8


class Opener:
    def __init__(self, catalog: Catalog, engine: Engine, jobs: Jobs) -> None:
        self._catalog, self._engine, self._jobs = catalog, engine, jobs
        self._scans = ThreadPoolExecutor(32, "open")
        self._quick = ThreadPoolExecutor(4, "place")  # apart from the scans, which may take hours
        self._known: dict[tuple[str, bytes], Navigator] = {}  # by scope and identity
        self._used_at: dict[Navigator, float] = {}
        self._lock = threading.Lock()

    async def quickly(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._quick, work)

    def known(self, scope: str, identity: bytes) -> Navigator | None:
        return self._known.get((scope, identity))

    def snapshots(self, scope: str | None = None) -> dict[bytes, Snapshot]:
        """Those in use or lately so, by fingerprint: of one scope, or of all."""
        with self._lock:
            navigators = [each for key, each in self._known.items() if scope in (None, key[0])]
        return {snapshot.fingerprint: snapshot for each in navigators for snapshot in each.contents.snapshots}

    def scan(self, job: Job, recipe: Recipe, request: pb.Open, saved: Saved | None) -> Scan[Navigator]:
        """Ranks of one job share one listing, so that a file that lands between their starts cannot part them."""
        states = saved.message.phase.sources if saved else ()
        facts = (
            request.split,
            request.evaluation,
            request.identity,
            request.recipe.text,
            [s.fingerprint for s in states],
        )
        asked = hashlib.sha256(repr(facts).encode()).digest()
        scan = job.scans.get(asked)
        if scan is None or scan.failed or is_alone(request):
            scan = job.scans[asked] = Scan(self._scans, partial(self._find, job.scope, recipe, request, saved))
        return scan

    def place(self, scope: str, navigator: Navigator, request: pb.Open, saved: Saved | None) -> Standing:
        geometry = Geometry(
            request.world_size,
            request.batch_size,
            request.last == pb.LAST_DROP,
            request.single_source,
            {normal_name(name): size for name, size in request.batch_sizes.items()},
        )
        seed = request.seed if request.HasField("seed") else None
        standing = navigator.resume(geometry, saved, seed) if saved else navigator.start(geometry, seed)
        match request.WhichOneof("move"):
            case "seek_step":
                standing = navigator.seek(standing, request.seek_step)
            case "seek_epoch" if not saved:
                standing = navigator.seek_epoch(standing, request.seek_epoch)
            case "reweight":
                weights = {normal_name(name): _weight(name, text) for name, text in request.reweight.by_name.items()}
                standing = navigator.reweight(geometry, standing, weights)
        with self._lock:  # its job may have held on to it while it was forgotten here
            self._known.setdefault((scope, navigator.contents.identity), navigator)
            self._used_at[navigator] = time.monotonic()
        self._engine.shelf(standing.course)
        return standing

    def forget_idle(self) -> None:
        """Lets go of contents, and their blocks, that no stream has used for a while."""
        in_use = {consumer.course.contents for job in self._jobs.open.values() for consumer in job.consumers}
        now = time.monotonic()
        with self._lock:
            self._used_at.update({each: now for each in self._used_at if each.contents in in_use})
            idle = sorted(
                (each for each in self._used_at if each.contents not in in_use), key=self._used_at.__getitem__
            )
            for place, navigator in enumerate(idle):
                if now - self._used_at[navigator] > (_IDLE_SECONDS if place >= len(idle) - _MOST_IDLE else 5):
                    del self._used_at[navigator]
                    self._known = {key: each for key, each in self._known.items() if each is not navigator}
                    self._engine.forget(navigator.contents)

    def _find(self, scope: str, recipe: Recipe, request: pb.Open, saved: Saved | None, progress: Progress) -> Navigator:
        strict = bool(request.identity)
        with naming_every_change(recipe, saved):
            pins = pins_for(recipe, request.split, request.evaluation, saved, strict=strict) if saved else None
            found = self._catalog.find(recipe, request.split, pins, evaluation=request.evaluation, progress=progress)
        contents = Contents(recipe, request.split, found, request.evaluation)
        if strict and contents.identity != request.identity:
            raise CheckpointError(
                f"the server's recipe {recipe.name!r} is not the one that this stream opened. Give every server the "
                "same recipe, or open a new stream from the last checkpoint."
            )
        with self._lock:
            navigator = self._known.get((scope, contents.identity))
            if navigator is None or not _is_same(navigator.contents, contents):
                navigator = self._known[scope, contents.identity] = Navigator(contents)
            self._used_at[navigator] = time.monotonic()
        return navigator


def _is_same(known: Contents, found: Contents) -> bool:
    same_files = all(a is b for a, b in zip(known.snapshots, found.snapshots, strict=True))
    return same_files and known.recipe == found.recipe


def _weight(name: str, text: str) -> Fraction:
    try:
        weight = Fraction(text) if len(text) < 64 and abs(int(text.lower().partition("e")[2] or 0)) < 400 else None
    except (ValueError, ZeroDivisionError):
        weight = None
    if weight is None or weight < 0:
        raise RecipeError(f"reweight: the weight of {name!r} is {text[:64]}. Give a finite number, 0 or more.")
    return weight
