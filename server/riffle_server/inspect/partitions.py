"""What `partition` and `buckets` will cost a run: padding, and reading more than is delivered."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from riffle_server.inspect.forecast import Floats, Forecast
from riffle_server.order.bucket_edges import samples_within
from riffle_server.run.paces import bytes_read
from riffle_server.stages.buckets import BucketsStage


@dataclass(frozen=True, slots=True)
class Bucket:
    edge: float  # the upper one
    samples: int  # in one pass of every source
    drawn: int
    batch: int  # the samples of one rank in a step
    padding: float  # the share of a batch that is padded to the edge. Padding to its longest sample takes less
    filled: float  # the share of the budget that a whole batch's samples take

    @property
    def steps(self) -> int:
        """On one rank."""
        return math.ceil(self.drawn / self.batch)


@dataclass(frozen=True, slots=True)
class Reading:
    """Decoded bytes that are read, over those that are delivered."""

    uncached: float  # if no block is kept until another member or pass needs it
    cached: float  # if every block is
    bytes: int  # that this takes


def buckets_of(forecast: Forecast, budget: int, batch_size: int | None) -> list[Bucket]:
    """Those that hold any sample, in a run of `budget` samples."""
    scanned = forecast.scanned_recipe
    if not scanned.bucket_edges or not (options := BucketsStage.of(scanned.sources[0])):
        return []
    totals = np.zeros((len(scanned.bucket_edges), 4))
    for subset, drawn in zip(scanned.subsets, _drawn_by_subset(forecast, budget).tolist(), strict=True):
        if subset.samples and (members := scanned.snapshots[subset.source].members):
            length = float(members.lengths[subset.member])
            totals[subset.bucket] += subset.samples, length, drawn, drawn * length / subset.samples
    found = []
    for edge, (samples, length, drawn, drawn_length) in zip(scanned.bucket_edges, totals.tolist(), strict=True):
        if samples:
            mean = drawn_length / drawn if drawn else length / samples
            batch = min(samples_within(options.budget, edge), batch_size or budget)
            padding = max(0.0, 1 - mean / edge) if edge else 0.0
            found.append(Bucket(edge, int(samples), round(drawn), batch, padding, batch * mean / float(options.budget)))
    return found


def reading_by_source(forecast: Forecast, budget: int) -> dict[str, Reading]:
    """For the sources that have members, and a share of the run."""
    scanned, drawn, found = forecast.scanned_recipe, _drawn_by_subset(forecast, budget), {}
    for number, (source, snapshot) in enumerate(zip(scanned.sources, scanned.snapshots, strict=True)):
        own = scanned.subsets_of(number)
        if snapshot.members is not None and (delivered := float(drawn[own].sum()) * snapshot.size):
            read = bytes_read(snapshot, scanned.subsets[own], drawn[own].tolist())
            uncached, cached = (each * snapshot.samples / delivered for each in (read, min(read, snapshot.size)))
            found[source.name] = Reading(uncached, cached, round(min(read, snapshot.size)))
    return found


def _drawn_by_subset(forecast: Forecast, budget: int) -> Floats:
    """A leaf's buckets share its draws by their sizes."""
    scanned = forecast.scanned_recipe
    passes = forecast.drawn([budget])[0] / np.maximum([leaf.samples for leaf in scanned.leaves], 1)
    drawn: Floats = passes[[subset.leaf for subset in scanned.subsets]] * scanned.sizes
    return drawn
