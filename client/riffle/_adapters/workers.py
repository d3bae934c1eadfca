"""The worker processes of riffle.torch.DataLoader.

PyTorch deals a sampler's indices to its workers in turn and returns the results in order. Here an index asks for the
worker's next batch, and the first to each worker carries the stream. So workers that live on can be sent to any place.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data

from riffle._batch.batch import Batch
from riffle._batch.tensors import pinned
from riffle._stream.cursor import Place
from riffle._stream.stream import Stream, cursor_of
from riffle._wire.errors import RiffleError

Transform = Callable[[Batch], Any]

_OPTIONS = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


class Extent(NamedTuple):
    """What adapters must know of a batch, whatever `transform` has made of it."""

    end: int = 0  # the position after the whole step
    valid: np.ndarray = np.zeros(0, bool)  # false for fillers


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
        self._results: Iterator[Result | RiffleError] = iter(())
        self._place: Place | None = None  # where the stream stands if the results continue it

    def take(self, stream: Stream) -> Result:
        """The next batch from the stream's place. The caller moves the stream."""
        cursor = cursor_of(stream)
        cursor.check_open()
        try:
            if cursor.place is not self._place:
                self._requests.stream = pickle.dumps(stream)
                self._own_generator.manual_seed(hash((cursor.opened.seed_key, stream.position, cursor.request.rank)))
                self._results = iter(self._loader)  # drops all that was prefetched
            self._place = None
            result = next(self._results)
            if isinstance(result, RiffleError):
                raise result
        except BaseException:
            self.stop()  # a worker may be dead, or in the middle of a batch
            raise
        self._place = result.place if result.place.epochs_ended == cursor.epochs_ended else None
        return result

    def stop(self) -> None:
        results: Any = self._loader._iterator
        self._loader._iterator, self._results, self._place = None, iter(()), None
        if results is not None:
            results._shutdown_workers()  # now, though a traceback may hold on to it


def transformed(transform: Transform | None, batch: Batch) -> Any:
    try:
        return batch if transform is None else transform(batch)
    except StopIteration as error:  # the loop would take it for the end of the epoch
        raise RuntimeError(f"`transform` raised StopIteration at step {batch.step}") from error
    except Exception as error:
        error.add_note(f"`transform` raised this at step {batch.step}. stream.batch_at({batch.step}) gives the batch.")
        raise


def worker_stream(stream: Stream) -> Stream:
    """The calling worker's share of the steps from the stream's place on."""
    info = torch.utils.data.get_worker_info()
    assert info is not None
    _end_with_parent(os.getpid())
    share = stream.for_worker(info.id, info.num_workers)
    cursor_of(share).rewinds = False
    return share


@functools.cache  # so once in each process
def _end_with_parent(_pid: int) -> None:
    """PyTorch's worker notices a killed parent too, but then waits for ever to hand it the batches that it has made."""
    parent, first_ppid = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:
        while parent and parent.is_alive() and os.getppid() == first_ppid:  # its other children can make it seem alive
            parent.join(1.0)
        os._exit(1)

    if parent is not None:
        threading.Thread(target=watch, name="riffle", daemon=True).start()


@dataclass(frozen=True, slots=True)
class Result:
    item: Any
    extent: Extent
    place: Place  # of the parent's stream, after this batch
    error: bytes | None = None  # what `transform` raised, pickled

    def pin_memory(self) -> Result:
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

    def __getitem__(self, request: bytes) -> Result | RiffleError | None:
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
        extent, place = Extent(batch._part.end, batch.valid), cursor_of(self._stream).place._replace(skip=0)
        try:
            return Result(transformed(self._transform, batch), extent, place)
        except Exception as error:
            return Result(None, extent, place, _pickled(error))


def _pickled(error: Exception) -> bytes:
    """With its traceback as a note. An error that does not survive pickling is made anew, as PyTorch does it."""
    text = "In a DataLoader worker:\n" + "".join(traceback.format_exception(error))
    error.add_note(text)
    for is_made_anew in (False, True):
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(type(error)(text) if is_made_anew else error)
            pickle.loads(pickled)
            return pickled
    return pickle.dumps(RuntimeError(text))


def _unchanged(result: Any) -> Any:
    return result
