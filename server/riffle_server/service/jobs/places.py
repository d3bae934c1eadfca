"""Describes a job's consumers and their places, as job records and status hold them. No I/O.

What this server sees is laid over what was stored, for each rank and worker, so the result also has consumers that have
gone or that read from other replicas. Its size is bounded by the number of consumers plus a fixed number of counts.
"""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.jobs.jobs import Consumer, JobKey
from riffle_server.service.requests import sendable

_MOST_PLACES = 256
_MOST_COUNTS = 1 << 15  # places times sources


class _Entry(NamedTuple):
    status: pb.ConsumerStatus
    place_step: int  # earlier than the consumer's own, if its place was left out of a record
    place: Callable[[], pb.Place]  # worked out only if it is kept


def describe_job(
    key: JobKey, seen: Sequence[Consumer], stored: Iterable[pb.JobStatus], *, live: bool
) -> list[pb.JobStatus]:
    """One for each split. `live` adds what holds only for the moment."""
    splits = {(each.split, each.evaluation): each for each in stored}
    groups: dict[tuple[str, bool], list[Consumer]] = {}
    for consumer in seen:
        scanned = consumer.run_order.scanned_recipe
        groups.setdefault((scanned.split, scanned.evaluation), []).append(consumer)
    for split, consumers in groups.items():
        splits[split] = _describe_split(key, consumers, splits.get(split), live)
    return list(splits.values())


def _describe_split(key: JobKey, seen: list[Consumer], stored: pb.JobStatus | None, live: bool) -> pb.JobStatus:
    last = max(seen, key=lambda each: (each.connected, each.reading, each.heard_at))
    run, scanned = _run_of(last), last.run_order.scanned_recipe
    seen = [each for each in seen if _run_of(each) == run]
    job = pb.JobStatus(
        recipe=key[0],
        job=key[1],
        split=scanned.split,
        evaluation=scanned.evaluation,
        world_size=last.consumer_id.world_size,
        run=hashlib.sha256(repr(run).encode()).digest()[:8],
        sources=_sources(max(seen, key=lambda each: (each.connected, each.reading, each.step))),
    )
    entries = [_entry(each, live) for each in _one_for_each_id(seen)]
    if stored and stored.run == job.run:
        places = stored.places
        entries += [
            _Entry(each, places[each.place].step, partial(places.__getitem__, each.place)) for each in stored.consumers
        ]
    _add_consumers(job, _latest(entries))
    return job


def _run_of(consumer: Consumer) -> tuple[object, ...]:
    run_order, world_size = consumer.run_order, consumer.consumer_id.world_size
    return run_order.scanned_recipe.identity, run_order.rules.seed, run_order.steps.global_batch, world_size


def _one_for_each_id(seen: list[Consumer]) -> Iterable[Consumer]:
    reading_ranks = {each.consumer_id.rank for each in seen if each.reading and each.connected}
    loops = (each for each in seen if each.reading or each.consumer_id.rank not in reading_ranks)
    slowest_last = sorted(loops, key=lambda each: (each.connected, -each.step))
    return {each.consumer_id: each for each in slowest_last}.values()


def _entry(consumer: Consumer, live: bool) -> _Entry:
    own = consumer.consumer_id
    status = pb.ConsumerStatus(
        rank=own.rank, worker=own.worker, workers=own.workers, step=consumer.step, heard_at=consumer.heard_at
    )
    if live and consumer.connected:
        status.connected = True
        status.steps_per_second, status.waiting = consumer.pace()
    return _Entry(status, consumer.step, partial(_place, consumer))


def _latest(entries: list[_Entry]) -> list[_Entry]:
    """The latest of each rank and worker. A rank has as many workers as its latest entry says."""
    entries = sorted(entries, key=lambda each: (each.status.connected, each.status.heard_at))
    workers = {each.status.rank: each.status.workers for each in entries}
    current = (each for each in entries if each.status.workers == workers[each.status.rank])
    by_id = {(each.status.rank, each.status.worker): each for each in current}
    return [by_id[key] for key in sorted(by_id)]


def _add_consumers(job: pb.JobStatus, entries: list[_Entry]) -> None:
    places = {each.place_step: each.place for each in sorted(entries, key=lambda each: each.status.heard_at)}
    steps, most = sorted(places), max(2, min(_MOST_PLACES, _MOST_COUNTS // len(job.sources)))
    if len(steps) > most:
        steps = [steps[number * (len(steps) - 1) // (most - 1)] for number in range(most)]
    job.places.extend(places[step]() for step in steps)
    for entry in entries:
        job.consumers.append(entry.status)
        job.consumers[-1].place = bisect.bisect_right(steps, entry.place_step) - 1


def _place(consumer: Consumer) -> pb.Place:
    mark = consumer.mark()
    drawn = consumer.run_order.by_leaf(consumer.run_order.drawn(mark))
    return pb.Place(step=mark.step, position=mark.position, epoch=mark.epoch, drawn=drawn)


def _sources(consumer: Consumer) -> list[pb.SourceStatus]:
    run_order, mark = consumer.run_order, consumer.mark()
    scanned = run_order.scanned_recipe

    def shares(counts: Sequence[int]) -> list[float]:
        amounts = [count * scanned.sample_size(leaf) for leaf, count in enumerate(run_order.by_leaf(counts))]
        total = sum(amounts) or 1
        return [amount / total for amount in amounts]

    asked, delivered = shares(mark.phase.weighting.weights), shares((run_order.drawn(mark) - mark.phase.drawn).tolist())
    return [
        pb.SourceStatus(
            name=sendable(leaf.name),
            samples=leaf.samples * (leaf.source not in scanned.lazy),
            share_asked=a,
            share_delivered=d,
        )
        for leaf, a, d in zip(scanned.leaves, asked, delivered, strict=True)
    ]
