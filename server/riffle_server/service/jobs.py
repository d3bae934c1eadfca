"""The open jobs and their consumers. All of it lives on the event loop."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from riffle_server.engine.course import Course
from riffle_server.engine.navigator import Navigator
from riffle_server.engine.spans import Seat
from riffle_server.order.steps import Mark
from riffle_server.service.scans import Scan


@dataclass(eq=False, slots=True)
class Consumer:
    """One open stream."""

    seat: Seat
    course: Course
    opened: Mark
    step: int  # the next one of its loop, as last acknowledged
    base: Mark  # a mark at or before `step`
    reading: bool = False  # it has asked for spans; a DataLoader's parent never does
    samples: int = 0  # sent so far
    bytes: int = 0
    waited_seconds: float = 0.0  # for which its loop has waited for data
    active_at: float = field(default_factory=time.time)

    def mark(self) -> Mark:
        """Where its loop stands."""
        return self.course.steps.seek(self.base, min(max(self.step, self.base.step), self.base.step + (1 << 24)))


@dataclass(eq=False, slots=True)
class Job:
    scope: str  # the recipe's name on a shared server
    name: str
    consumers: set[Consumer] = field(default_factory=set)
    # What its ranks have opened or are opening, by what they asked for. A rank that comes later takes the same.
    scans: dict[bytes, Scan[Navigator]] = field(default_factory=dict)
    calls: int = 0  # open ones, those that wait for a scan included


class Jobs:
    def __init__(self) -> None:
        self.open: dict[tuple[str, str], Job] = {}

    def enter(self, scope: str, name: str) -> Job:
        job = self.open.setdefault((scope, name), Job(scope, name))
        job.calls += 1
        return job

    def leave(self, job: Job, consumer: Consumer | None) -> None:
        if consumer:
            job.consumers.discard(consumer)
        job.calls -= 1
        if not job.calls:
            del self.open[job.scope, job.name]
