"""Takes a table's samples through the sample stages, in slices.

A slice passes all stages before its thread takes another. So storage and the workers are busy at once, and the files
that `load` has fetched are held only until they are decoded. Each recipe has its own threads: a store that hangs
stalls no other.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from riffle import DataError
from riffle_server.machine import CORES
from riffle_server.order.keys import Ints
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.stages.media.bad_samples import BadSamplesStage
from riffle_server.stages.samples import SampleBatch

_LEAST_SLICE_BYTES, _MOST_SLICE_BYTES = 2 << 20, 8 << 20  # each slice costs about a millisecond of Python
_COPIES = 3  # of a slice, while it is passed to a worker and back
_LEAST_SAMPLES = 8  # fewer small ones are not worth a call
_WAITING_THREADS = 8  # beyond one for each core: they wait for storage


class Staging:
    """The consumers of a scanned recipe share one."""

    def __init__(self, scanned: ScannedRecipe, memory: int) -> None:
        self._scanned = scanned
        sizes = enumerate(scanned.staged_sizes)
        self._peaks = np.array([max(size.peak, scanned.sample_bytes(source)) for source, size in sizes])
        affordable = memory // (_COPIES * max(_LEAST_SLICE_BYTES, int(self._peaks.max())))
        self._count = max(2, min(affordable, CORES + _WAITING_THREADS))
        self._slice_bytes = min(max(_LEAST_SLICE_BYTES, memory // (_COPIES * self._count)), _MOST_SLICE_BYTES)
        self._threads = ThreadPoolExecutor(self._count, "stage")

    def start(self, sources: Ints, gather: Callable[[slice], SampleBatch]) -> list[Future[SampleBatch]]:
        """At least one slice, even of no samples. In the results, `bad` holds whole sentences."""
        by_bytes = -(-int(self._peaks[sources].sum()) // self._slice_bytes)
        count = max(1, min(len(sources), max(by_bytes, min(self._count, len(sources) // _LEAST_SAMPLES))))
        edges = np.linspace(0, len(sources), count + 1).round().astype(int).tolist()
        return [self._threads.submit(self._run, gather, slice(*each)) for each in pairwise(edges)]

    def _run(self, gather: Callable[[slice], SampleBatch], part: slice) -> SampleBatch:
        samples = gather(part)
        for stage in self._scanned.changing_stages:
            samples = stage.apply(samples)
        return samples._replace(bad={index: self._report(samples, index) for index in sorted(samples.bad)})

    def _report(self, samples: SampleBatch, index: int) -> str:
        number = int(samples.sources[index])
        source = self._scanned.sources[number]
        origin = "A sequence" if samples.row_ids is None else self._scanned.origin(number, samples.row_ids[index])
        problem = f'{origin}, in source "{source.name}": {samples.bad[index]}.'
        if not BadSamplesStage.of(source):
            raise DataError(f"{problem} Mend it, or set `on_bad_sample: filler` to go on with a filler in its place.")
        return f"{problem} A filler takes its place."
