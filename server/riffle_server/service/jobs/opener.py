"""Answers an Open: finds the scanned recipe, and puts the stream where it asks to be."""

from __future__ import annotations

import asyncio
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import TypeVar

from riffle import CheckpointError, RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.blocks.store import BlockStore
from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.listing.listing import showing_notes
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.recipe.node import normal_name
from riffle_server.recipe.values import Recipe
from riffle_server.run.changes import naming_every_change, showing_steps
from riffle_server.run.run_order import Geometry, StreamState
from riffle_server.run.saved import Saved, as_begun, pins_for
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.service.access.recipes import recipe_name
from riffle_server.service.jobs.jobs import Job, Jobs, is_alone
from riffle_server.service.jobs.scans import Scan
from riffle_server.storage.secrets import redact_path

T = TypeVar("T")
_IDLE_SECONDS = 600  # for which a scanned recipe outlives its last consumer, so that it can come back without a listing
_MOST_IDLE = 8


class Opener:
    def __init__(self, catalog: Catalog, blocks: BlockStore, jobs: Jobs) -> None:
        self._catalog, self._blocks, self._jobs = catalog, blocks, jobs
        self._scans = ThreadPoolExecutor(32, "open")
        self._quick = ThreadPoolExecutor(4, "seek")  # apart from the scans, which may take hours
        self._known: dict[tuple[str, bytes], Seeker] = {}  # by scope and identity
        self._used_at: dict[Seeker, float] = {}
        self._lock = threading.Lock()

    async def quickly(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._quick, work)

    def known(self, scope: str, identity: bytes, saved: Saved | None) -> Seeker | None:
        seeker = self._known.get((scope, identity))
        if seeker and saved and as_begun(seeker.scanned_recipe.recipe, saved) != seeker.scanned_recipe.recipe:
            return None  # the same files, but only one of the two runs reads them as release 1.0 did
        return seeker

    def snapshots(self, scope: str | None = None) -> dict[bytes, Snapshot]:
        """Those in use or lately so, by fingerprint: of one scope, or of all."""
        with self._lock:
            seekers = [each for key, each in self._known.items() if scope in (None, key[0])]
        return {snapshot.fingerprint: snapshot for each in seekers for snapshot in each.scanned_recipe.snapshots}

    def scan(self, job: Job, recipe: Recipe, request: pb.Open, saved: Saved | None) -> Scan:
        """Ranks of one job share one listing, so that a file that lands between their starts cannot part them."""
        states = saved.message.phase.sources if saved else ()
        facts = (
            request.split,
            request.evaluation,
            request.identity,
            request.recipe.text,
            [(state.fingerprint, state.corrected) for state in states],
        )
        asked = hashlib.sha256(repr(facts).encode()).digest()
        scan = job.scans.get(asked)
        if scan is None or scan.failed or is_alone(request):
            scan = job.scans[asked] = Scan(self._scans, partial(self._find, job.scope, recipe, request, saved))
        return scan

    def seek(self, scope: str, seeker: Seeker, request: pb.Open, saved: Saved | None) -> StreamState:
        geometry = Geometry(
            request.world_size,
            request.batch_size,
            request.last == pb.LAST_DROP,
            request.single_source,
            {normal_name(name): size for name, size in request.batch_sizes.items()},
        )
        seed = request.seed if request.HasField("seed") else None
        with _showing_steps(request, saved):
            strict = bool(request.identity)
            stream = seeker.resume(geometry, saved, seed, strict) if saved else seeker.start(geometry, seed)
        match request.WhichOneof("move"):
            case "seek_step":
                stream = seeker.seek(stream, request.seek_step)
            case "seek_epoch" if not saved:
                stream = seeker.seek_epoch(stream, request.seek_epoch)
            case "reweight":
                weights = {normal_name(name): _weight(name, text) for name, text in request.reweight.by_name.items()}
                stream = seeker.reweight(geometry, stream, weights)
        with self._lock:  # its job may have held on to it while it was forgotten here
            self._known.setdefault((scope, seeker.scanned_recipe.identity), seeker)
            self._used_at[seeker] = time.monotonic()
        self._blocks.block_set(stream.run_order)
        return replace(stream, mark=stream.run_order.lazy.counted(stream.mark))

    def forget_idle(self) -> None:
        """Lets go of scanned recipes, and their blocks, that no stream has used for a while."""
        in_use = {consumer.run_order.scanned_recipe for job in self._jobs.open.values() for consumer in job.consumers}
        now = time.monotonic()
        with self._lock:
            self._used_at.update({each: now for each in self._used_at if each.scanned_recipe in in_use})
            idle = sorted(
                (each for each in self._used_at if each.scanned_recipe not in in_use), key=self._used_at.__getitem__
            )
            for number, seeker in enumerate(idle):
                if now - self._used_at[seeker] > (_IDLE_SECONDS if number >= len(idle) - _MOST_IDLE else 5):
                    del self._used_at[seeker]
                    self._known = {key: each for key, each in self._known.items() if each is not seeker}
                    self._blocks.forget(seeker.scanned_recipe)

    def _find(self, scope: str, recipe: Recipe, request: pb.Open, saved: Saved | None, progress: Progress) -> Seeker:
        strict = bool(request.identity)
        recipe = as_begun(recipe, saved) if saved else recipe
        with _showing_steps(request, saved), naming_every_change(recipe, saved):
            pins = pins_for(recipe, request.split, request.evaluation, saved, strict=strict) if saved else None
            found = self._catalog.find(recipe, request.split, pins, evaluation=request.evaluation, progress=progress)
        with showing_notes(found.listing_notes):
            scanned = ScannedRecipe(recipe, request.split, found, request.evaluation, progress)
        if strict and scanned.identity != request.identity:
            raise CheckpointError(
                f"the server's recipe {recipe.name!r} is not the one that this stream opened. Give every server the "
                "same recipe, `ban` and `seen`, or open a new stream from the last checkpoint."
            )
        with self._lock:
            seeker = self._known.get((scope, scanned.identity))
            if seeker is None or not _is_same(seeker.scanned_recipe, scanned):
                seeker = self._known[scope, scanned.identity] = Seeker(scanned)
            self._used_at[seeker] = time.monotonic()
        _ = seeker.scanned_recipe.staged_sizes  # here, where waiting for storage holds up no other stream
        return seeker


def _is_same(known: ScannedRecipe, found: ScannedRecipe) -> bool:
    same_files = all(a is b for a, b in zip(known.snapshots, found.snapshots, strict=True))
    same_rows = all(a.table == b.table for a, b in zip(known.row_sets, found.row_sets, strict=True))
    return same_files and same_rows and known.recipe == found.recipe


def _showing_steps(request: pb.Open, saved: Saved | None) -> AbstractContextManager[None]:
    """A stream that reconnects cannot edit its run, and a dict has no file to name."""
    reference = request.recipe
    served = f"{recipe_name(reference.name).rpartition('/')[2]}.yaml"
    path = "RECIPE_FILE" if reference.json else reference.path or served
    return showing_steps(None if request.identity else saved, redact_path(path))


def _weight(name: str, text: str) -> Fraction:
    try:
        weight = Fraction(text) if len(text) < 64 and abs(int(text.lower().partition("e")[2] or 0)) < 400 else None
    except (ValueError, ZeroDivisionError):
        weight = None
    if weight is None or weight < 0:
        raise RecipeError(f"reweight: the weight of {name!r} is {text[:64]}. Give a finite number, 0 or more.")
    return weight
