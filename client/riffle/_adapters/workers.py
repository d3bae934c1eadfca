"""The worker processes of riffle.torch.DataLoader.

PyTorch deals a sampler's indices to its workers in turn and returns the results in order. Here an index asks for the
worker's next batch, and the first to each worker carries the stream. So workers that live on can be sent to any place.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data

from riffle._batch.batch import Batch
from riffle._batch.tensors import pinned
from riffle._stream.cursor import Place
from riffle._stream.stream import Stream, cursor_of, go_to
from riffle._wire.errors import RiffleError

Transform = Callable[[Batch], Any]

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class Extent(NamedTuple):
    """What adapters must know of a batch, whatever `transform` has made of it."""

    rows: int = 0
    samples: int = 0  # its rows without the fillers
    end: int = 0  # the position after the whole step
    valid: np.ndarray = np.zeros(0, bool)  # false for fillers

    @staticmethod
    def of(batch: Batch) -> Extent:
        part = batch._part
        return Extent(part.stop - part.start, part.samples, part.end, batch.valid)


class Workers:
    """Starts its processes when the first batch is taken."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any], transform: Transform | None) -> None:
        self._requests = _Requests(loader.num_workers)
        self._own_generator = torch.Generator()  # or PyTorch would draw the workers' seed from the model's
        self._loader = torch.utils.data.DataLoader(
            _Reader(transform),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            persistent_workers=True,
            generator=loader.generator or self._own_generator,
            **{name: getattr(loader, name) for name in _OPTIONS},
        )
        self._results: Iterator[_Result | RiffleError] = iter(())
        self._place: Place | None = None  # where the stream stands if the results continue it

    def take(self, stream: Stream) -> tuple[Any, Extent]:
        """Moves `stream` on by one batch. Returns what was made of it, and its extent."""
        cursor = cursor_of(stream)
        cursor.check_open()
        if cursor.place is not self._place:
            self._requests.stream = pickle.dumps(stream)
            self._own_generator.manual_seed(hash((cursor.opened.seed_key, stream.position, cursor.request.rank)))
            self._results = iter(self._loader)  # drops all that was prefetched
        self._place = None
        result = next(self._results)
        if isinstance(result, RiffleError):
            raise result
        after = result.place._replace(skip=0)
        self._place = after if after.epochs_ended == cursor.epochs_ended else None
        go_to(stream, after)
        return result.item, result.extent

    def stop(self) -> None:
        results: Any = self._loader._iterator
        self._loader._iterator, self._results, self._place = None, iter(()), None
        if results is not None:
            results._shutdown_workers()  # now, though a traceback may hold on to it


def worker_stream(stream: Stream) -> Stream:
    """The calling worker's share of the steps from the stream's place on."""
    info = torch.utils.data.get_worker_info()
    assert info is not None
    share = stream.for_worker(info.id, info.num_workers)
    cursor_of(share).rewinds = False
    return share


@dataclass(frozen=True, slots=True)
class _Result:
    item: Any
    extent: Extent
    place: Place  # of the worker's stream, after this batch

    def pin_memory(self) -> _Result:
        return replace(self, item=pinned(self.item))


@dataclass(slots=True)
class _Requests:
    workers: int
    stream: bytes = b""

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain([self.stream] * self.workers, itertools.repeat(b""))


class _Reader(torch.utils.data.Dataset[Any]):
    """Lives in a worker. Requests past the epoch's end get None, which the parent never takes."""

    def __init__(self, transform: Transform | None) -> None:
        self._transform = transform
        self._stream: Stream | None = None

    def __getitem__(self, request: bytes) -> _Result | RiffleError | None:
        try:
            if request:
                if self._stream is not None:
                    self._stream.close()
                self._stream = worker_stream(pickle.loads(request))
                self._batches = iter(self._stream)
            if self._stream is None or (batch := next(self._batches, None)) is None:
                return None
        except RiffleError as error:
            return error  # if it were raised, PyTorch would bury its message in a traceback
        item = batch if self._transform is None else self._transform(batch)
        return _Result(item, Extent.of(batch), cursor_of(self._stream).place)


def _unchanged(result: Any) -> Any:
    return result
