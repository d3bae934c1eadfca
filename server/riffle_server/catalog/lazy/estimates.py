"""Estimates the size of a lazy source from a few of its blocks. Only reports use it: the order never does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from riffle_server.catalog.lazy.snapshot import LazySnapshot
from riffle_server.catalog.runners.tasks import Progress, ThreadRunner
from riffle_server.catalog.sampling import spread_over


class Estimate(NamedTuple):
    samples: int
    rows: int
    stored_rows: int  # before any stage drops some
    tokens: int
    blocks: int
    sample: list[int]  # the blocks that were counted and hold any sample
    counted: int  # all that were


def estimate(snapshot: LazySnapshot, progress: Progress) -> Estimate:
    """Blocks are chosen by their stored bytes, and each stands for an equal share of those."""
    counter, extents, runner = snapshot.counter, snapshot.counter.extents, ThreadRunner()
    points, activity = spread_over(extents.run_bytes), f"sampling {snapshot.reader.pieces.source.name}"

    def blocks_at(point: tuple[int, float]) -> Sequence[int]:
        own = extents.in_run(point[0])
        if len(first := extents[own.start].blocks) == 1:
            return range(first.start, first.start + len(own))
        return [block for each in counter.blocks_in(own) for block in each]

    progress.expect(activity, len(points))
    stands_for: dict[int, float] = {}  # so many blocks
    for (run, share), own in zip(points, runner.map(blocks_at, points, progress, is_local=True), strict=True):
        if own:  # a damaged file that is skipped has none
            block, weight = own[int(share * len(own))], extents.stored_bytes / extents.run_bytes[run] / len(points)
            stands_for[block] = stands_for.get(block, 0) + weight * len(own)
    progress.expect(activity, len(stands_for))
    counts, weights = runner.map(counter.counts.here, [*stands_for], progress, is_local=True), [*stands_for.values()]

    def total(field: str) -> int:
        return round(float(np.dot([getattr(each, field) for each in counts], weights)))

    sample = [block for block, count in zip(stands_for, counts, strict=True) if count.samples]
    totals = total("samples"), total("rows"), total("stored_rows"), total("tokens")
    return Estimate(*totals, round(sum(weights)), sample, len(counts))
