"""The open jobs and their consumers. All of it lives on the event loop."""

from __future__ import annotations

import asyncio
import copy
import logging
import time
from collections import deque
from dataclasses import dataclass, field

from riffle import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.delivery.spans import ConsumerId
from riffle_server.order.steps import Mark
from riffle_server.recipe.values import Recipe
from riffle_server.run.run_order import RunOrder
from riffle_server.run.seeker import Seeker
from riffle_server.service.jobs.rates import Rates
from riffle_server.service.jobs.scans import Scan

log = logging.getLogger(__name__)

JobKey = tuple[str, str]  # scope and name
Reading = tuple[str, bool, int, bytes]  # what a rank asks for: split, evaluation, world size and the recipe's text
_STARVED_SECONDS = 2.0  # a loop that has batches acknowledges more often than this
_DORMANT_SECONDS = 30  # for which a job with no calls waits for ranks that have not come yet
_MOST_UNSTORED_JOBS = 256
_MOST_STEPS_AHEAD = 1 << 26  # no span is longer, whatever a client acknowledges


@dataclass(slots=True)
class Totals:
    samples: int = 0  # sent
    bytes: int = 0
    bad_samples: int = 0  # sent as fillers
    waited_seconds: float = 0.0  # for which loops have waited for data


@dataclass(eq=False, slots=True)
class Consumer:
    """One open stream."""

    consumer_id: ConsumerId
    run_order: RunOrder
    step: int  # the next one of its loop, as last acknowledged
    # Where the last two spans that it took begin. A worker acknowledges a span while its loop stands before it.
    base: Mark
    earlier_base: Mark
    unacknowledged: deque[Mark] = field(default_factory=deque)  # where each span on its way begins
    reading: bool = False  # it has asked for spans; a DataLoader's parent never does
    passing: bool = False  # it wants one span or single samples, so it is no loop and has no place
    connected: bool = True
    waited_seconds: float = 0.0
    heard_at: float = field(default_factory=time.time)
    rates: Rates = field(init=False)

    def __post_init__(self) -> None:
        self.rates = Rates((self.step, self.waited_seconds))

    def acknowledge(self, ack: pb.Ack, spans: int) -> float:
        """Gives the seconds for which its loop has waited."""
        for _ in range(spans):
            self.earlier_base, self.base = self.base, self.unacknowledged.popleft()
        self.step, self.heard_at = ack.step, time.time()
        waited = min(ack.waited_seconds, 86_400) if ack.waited_seconds > 0 else 0  # it may be NaN
        self.waited_seconds += waited
        return waited

    def mark(self) -> Mark:
        """The mark of its loop's next step."""
        run_order, start = self.run_order, self.base if self.base.step <= self.step else self.earlier_base
        if run_order.scanned_recipe.evaluation and self.step < start.step:  # it has started again
            start = run_order.origin
        ahead = min(max(self.step - start.step, 0), run_order.steps.left(start), _MOST_STEPS_AHEAD)
        return run_order.steps.advance(start, ahead)

    def pace(self) -> tuple[float, float]:
        """Steps in a second, and the share of time for which its loop waits, both over the last seconds."""
        steps, waiting = self.rates.per_second((self.step, self.waited_seconds))
        # A loop reports a wait only once it is over.
        starved = self.reading and not self.unacknowledged and time.time() - self.heard_at > _STARVED_SECONDS
        return steps, 1.0 if starved else min(waiting, 1.0)


@dataclass(eq=False, slots=True)
class Job:
    scope: str  # the recipe's name on a shared server
    name: str
    recipe: Recipe  # as it was when the job opened
    local_digest: bytes  # of the first rank's own copy of that
    consumers: set[Consumer] = field(default_factory=set)
    # What its ranks have opened or are opening, by what they asked for. A rank that comes later takes the same.
    scans: dict[bytes, Scan] = field(default_factory=dict)
    calls: int = 0  # open ones, those that wait for a scan included
    # What it reads, and the ranks that have opened that. Streams that reconnect bring both back after a restart.
    seekers: dict[Reading, Seeker] = field(default_factory=dict)
    ranks: dict[Reading, set[int]] = field(default_factory=dict)

    def awaits(self, request: pb.Open) -> bool:
        """Whether the request is the first of its rank for something that other ranks have opened."""
        ranks = self.ranks.get(reading_of(request))
        return ranks is not None and request.rank not in ranks

    def forget(self, seeker: Seeker) -> None:
        """Streams that open from now on get a new scan in its place."""
        self.scans = {key: scan for key, scan in self.scans.items() if not scan.gave(seeker)}
        self.seekers = {key: each for key, each in self.seekers.items() if each is not seeker}


def reading_of(request: pb.Open) -> Reading:
    return request.split, request.evaluation, request.world_size, request.recipe.text


def _job_name(request: pb.Open, recipe: Recipe) -> str:
    seed = request.seed if request.HasField("seed") else recipe.seed
    seed = request.checkpoint.seed if request.HasField("checkpoint") else seed
    return request.job or f"{recipe.name[:128]}-{request.split[:64]}-seed{seed}-world{request.world_size}"


def _separate_name(request: pb.Open, recipe: Recipe) -> str:
    """For a run of an edited recipe, while a run of the earlier one holds the default name."""
    return f"{_job_name(request, recipe)}-{request.recipe.local_digest[:4].hex()}"


def is_alone(request: pb.Open) -> bool:
    """Two streams like this are two runs, though their default names are the same."""
    return request.world_size == 1 and not request.job and not request.identity


class Jobs:
    def __init__(self) -> None:
        self.open: dict[JobKey, Job] = {}
        self._dormant: dict[JobKey, tuple[Job, float]] = {}  # with no calls, and since when
        self.totals = Totals()
        # Consumers that have gone, until their last places are stored: the last one of each split, rank and worker.
        self.departed: dict[JobKey, dict[tuple[str, bool, ConsumerId], Consumer]] = {}
        self.has_departures = asyncio.Event()

    def recipe_for(self, scope: str, request: pb.Open, served: Recipe | RecipeError) -> tuple[Recipe, list[str]]:
        """The recipe that a request gets, and warnings. It may set the request's `job`.

        A late rank takes its job's recipe, whatever has become of the served file, but never in silence.
        """
        job = self._joined_by(scope, request) if request.recipe.name else None
        if job and (served == job.recipe or request.recipe.local_digest in (b"", job.local_digest)):
            request.job = job.name
            warning = (
                f"The server's recipe {scope!r} has changed, but job {job.name!r} is open and keeps the one that it "
                "began with. If this is a new run, give it a `job` name of its own."
            )
            return job.recipe, [] if served == job.recipe else [warning]
        if isinstance(served, RecipeError):
            raise served
        if job is None:
            return served, []
        if request.job:
            raise RecipeError(
                f"job {job.name!r} is open with an earlier version of recipe {scope!r} than your file. Give a new "
                "run a `job` name of its own, or restore the file to join this one."
            )
        request.job = _separate_name(request, served)
        return served, [f"Job {job.name!r} reads an earlier version of the recipe, so this is a separate job."]

    def _joined_by(self, scope: str, request: pb.Open) -> Job | None:
        """The open job of which the request is another rank."""
        if request.job or is_alone(request):
            return self.open.get((scope, request.job))
        jobs = [job for job in self.open.values() if job.scope == scope]
        named = (job for name in (_separate_name, _job_name) for job in jobs if job.name == name(request, job.recipe))
        return next(named, None)

    def is_late(self, scope: str, request: pb.Open, recipe: Recipe) -> bool:
        """Whether the request's job has been waiting for its rank."""
        key = scope, _job_name(request, recipe)
        job = self.open.get(key) or self._dormant.get(key, (None, 0))[0]
        return job is not None and job.awaits(request)

    def enter(self, scope: str, request: pb.Open, recipe: Recipe) -> Job:
        """Counts a call of the request's job, and opens the job if need be.

        A rank closes its calls when it forks, so a job with none may still be starting, and is kept for a while. If a
        rank that has already joined it opens a new stream, that is a new run and gets a new job.
        """
        name = _job_name(request, recipe)
        job, _ = self._dormant.pop((scope, name), (None, 0))
        if not (job and job.recipe == recipe and (request.identity or job.awaits(request))):
            job = Job(scope, name, recipe, request.recipe.local_digest)
        job = self.open.setdefault((scope, name), job)
        job.ranks.setdefault(reading_of(request), set()).add(request.rank)
        if not job.calls:
            log.info("A job opened.", extra={"recipe": scope, "job": name, "world_size": request.world_size})
        job.calls += 1
        return job

    def leave(self, job: Job, consumer: Consumer | None) -> None:
        if consumer:
            job.consumers.discard(consumer)
            consumer.connected = False
            if consumer.reading:
                self._remember(job, consumer)
        job.calls -= 1
        if not job.calls:
            del self.open[job.scope, job.name]
            log.info("A job closed.", extra={"recipe": job.scope, "job": job.name})
            if any(len(ranks) < world_size for (_, _, world_size, _), ranks in job.ranks.items()):
                self._dormant[job.scope, job.name] = job, time.monotonic()

    def forget_dormant(self) -> None:
        now = time.monotonic()
        self._dormant = {key: each for key, each in self._dormant.items() if now - each[1] < _DORMANT_SECONDS}

    def recent_consumers(self) -> dict[JobKey, list[Consumer]]:
        """The loops that are here or were lately, as copies that any thread may read."""
        found = {key: list(departed.values()) for key, departed in self.departed.items()}
        for key, job in self.open.items():
            if loops := [copy.copy(each) for each in job.consumers if not each.passing]:
                found.setdefault(key, []).extend(loops)
        return found

    def roll_rates(self) -> None:
        for job in self.open.values():
            for consumer in job.consumers:
                consumer.rates.roll((consumer.step, consumer.waited_seconds))

    def _remember(self, job: Job, consumer: Consumer) -> None:
        scanned = consumer.run_order.scanned_recipe
        departed = self.departed.setdefault((job.scope, job.name), {})
        departed[scanned.split, scanned.evaluation, consumer.consumer_id] = consumer
        if len(self.departed) > _MOST_UNSTORED_JOBS:  # the store is failing
            del self.departed[next(iter(self.departed))]
        self.has_departures.set()
