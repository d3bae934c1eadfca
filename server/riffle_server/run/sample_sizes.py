"""Measures how large samples become in the sample stages, which no scan has seen.

Replicas must cut their spans alike, so each measures the same few rows of the first and last block of a source.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle._wire.columns import as_array
from riffle_server.order.keys import Ints
from riffle_server.stages.samples import SampleBatch, SampleStage
from riffle_server.workers.pool import WorkerFailed

MEASURED_ROWS = 4  # of each block
_THREADS = 8


class SampleSize(NamedTuple):
    """Mean bytes."""

    sent: int = 0
    peak: int = 0  # after any one stage, as when a large photo is loaded and not yet cropped


_ASSUMED = SampleSize(256 << 10, 1 << 20)  # if no row could be measured


def measure(
    stages: Sequence[SampleStage[Any]],
    blocks: Sequence[int],
    read: Callable[[int, int], Iterator[tuple[Ints, pa.RecordBatch]]],
) -> list[SampleSize]:
    """`blocks` counts each source's, or is 0 to pass it over. `read` gives a block's rows with their IDs."""

    def some_rows(source: int, block: int) -> list[SampleBatch]:
        with _unless_bad():
            for ids, rows in (each for each in read(source, block) if len(each[0])):
                chosen = np.unique(np.linspace(0, len(ids) - 1, MEASURED_ROWS).astype(np.int64))[:, None]
                sources, valid = np.array([source]), np.ones(1, bool)
                return [SampleBatch(rows.take(as_array(row)), sources, ids[row], row, valid) for row in chosen]
        return []

    def sizes(sample: SampleBatch) -> list[int]:
        found = []
        with _unless_bad():
            for stage in stages:
                sample = stage.apply(sample)
                found.append(sample.rows.nbytes)
        return found if len(found) == len(stages) else []

    ends = [(source, block) for source, count in enumerate(blocks) if count for block in {0, count - 1}]
    measured: list[list[SampleSize]] = [[] for _ in blocks]
    with ThreadPoolExecutor(_THREADS, "measure") as pool:
        samples = [sample for some in pool.map(lambda end: some_rows(*end), ends) for sample in some]
        for sample, found in zip(samples, pool.map(sizes, samples), strict=True):
            measured[sample.sources[0]] += [SampleSize(found[-1], max(found))] if found else []
    return [_mean(own or [_ASSUMED]) if count else SampleSize() for own, count in zip(measured, blocks, strict=True)]


def _mean(sizes: list[SampleSize]) -> SampleSize:
    return SampleSize(*(sum(each) // len(sizes) for each in zip(*sizes, strict=True)))


@contextlib.contextmanager
def _unless_bad() -> Iterator[None]:
    """Bad data is reported when the stream comes to it."""
    try:
        yield
    except WorkerFailed:
        raise
    except DataError:
        pass
