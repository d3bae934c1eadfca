"""A stream as a PyTorch IterableDataset.

A loader that others build tells its dataset nothing of what the loop received, so with workers the parent's stream
never moves. Whatever would then repeat or lose batches raises instead.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.utils.data

from riffle._adapters.misuse import refuse_accelerate, refuse_caller
from riffle._adapters.workers import Transform, transformed, worker_stream
from riffle._stream.stream import Stream, begin_loop, cursor_of, go_to
from riffle._wire.errors import CheckpointError, RecipeError, RiffleError

_WOULD_REPEAT = (
    "this loop would repeat the last one: the DataLoader's workers read copies of the stream, which itself has not "
    "moved. Use riffle.torch.DataLoader, or pass persistent_workers=True."
)
_WOULD_LOSE = (
    "the last loop was left early, and the batches that the DataLoader's workers had prefetched would be lost. Use "
    "riffle.torch.DataLoader."
)


class IterableDataset(torch.utils.data.IterableDataset[Any]):
    """Yields `transform(batch)` for whole batches, so its loader needs `batch_size=None`."""

    __module__ = "riffle.torch"

    def __init__(self, stream: Stream, transform: Transform | None = None) -> None:
        if not isinstance(stream, Stream):
            raise RecipeError(f"the stream is a {type(stream).__name__}. Pass a riffle.Stream.")
        if transform is not None and not callable(transform):
            raise RecipeError(f"transform is {transform!r}. Pass a function that takes a batch.")
        self.stream, self.transform = stream, transform
        # All processes share this: the stream's jumps and position when workers last copied it.
        self._copied_at = torch.tensor([-1, -1], device="cpu").share_memory_()
        # The rest is used in workers only.
        self._share: Stream | None = None
        self._loop_ends_at: int | None = None  # the share's count of ended epochs once its loop is over
        self._is_restored = False

    def __len__(self) -> int:
        return len(self.stream)

    def __iter__(self) -> Iterator[Any]:
        try:
            refuse_accelerate(self)
            refuse_caller(sys._getframe(1), cursor_of(self.stream).request.evaluation)
            batches = self._loop_in_worker() if _in_worker() else self._loop_in_parent()
        except RiffleError as error:
            return raising(error)
        return map(functools.partial(transformed, self.transform), batches)  # a generator would end at an error

    def state_dict(self) -> dict[str, Any]:
        if not _in_worker():
            if self._was_copied_here():
                raise CheckpointError(
                    "the DataLoader's workers read copies of the stream, so this process does not know their place. "
                    "Save the state of a riffle.torch.DataLoader or of torchdata's StatefulDataLoader."
                )
            return self.stream.state_dict()
        share = self._own_share()
        place = cursor_of(share).place
        ended = place.epochs_ended == self._loop_ends_at
        return share.state_dict() | {"skip": place.skip, "ended": ended, "layout": _layout(share)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        stream = self._own_share() if _in_worker() else self.stream
        if state_dict and state_dict.get("layout") != _layout(stream):
            raise CheckpointError(
                "a StatefulDataLoader's state resumes only with the same number of workers and global batch size. "
                "The state of a riffle.torch.DataLoader resumes with any."
            )
        stream.load_state_dict(state_dict)
        if state_dict and _in_worker():
            place = cursor_of(stream).place
            go_to(stream, place._replace(skip=state_dict["skip"]))
            self._loop_ends_at, self._is_restored = place.epochs_ended + (not state_dict["ended"]), True

    def __getstate__(self) -> dict[str, Any]:
        refuse_accelerate(self)  # a spawned worker could not tell
        return self.__dict__

    def _loop_in_parent(self) -> Iterator[Any]:
        if self._was_copied_here():
            raise RiffleError(_WOULD_REPEAT)
        return iter(self.stream)

    def _loop_in_worker(self) -> Iterator[Any]:
        if cursor_of(self.stream).request.evaluation and not self._is_restored:
            begin_loop(self.stream)
            self._share = self._loop_ends_at = None
        share = self._own_share()
        cursor = cursor_of(share)
        # Worker 0 keeps the record, since its batch is the first that the loop asks for.
        if cursor.request.worker == 0 and not cursor.request.evaluation:
            if self._loop_ends_at is None and self._was_copied_here():
                raise RiffleError(_WOULD_REPEAT)
            self._copied_at.copy_(torch.tensor(self._here(), device="cpu"))
        is_over = self._loop_ends_at == cursor.epochs_ended
        if self._is_restored:
            self._is_restored = False
            return iter(() if is_over else share)
        if self._loop_ends_at is not None and not is_over:
            raise RiffleError(_WOULD_LOSE)
        self._loop_ends_at = cursor.epochs_ended + 1
        return iter(share)

    def _own_share(self) -> Stream:
        if self._share is None:
            self._share = worker_stream(self.stream)
        return self._share

    def _here(self) -> list[int]:
        return [cursor_of(self.stream).jumps, self.stream.position]

    def _was_copied_here(self) -> bool:
        return bool(self._copied_at.tolist() == self._here())


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _layout(stream: Stream) -> str | None:
    """What gives a worker's `skip` its meaning."""
    request, global_batch = cursor_of(stream).request, cursor_of(stream).global_batch
    return f"worker {request.worker} of {request.workers}, {global_batch}" if _in_worker() else None


def raising(error: RiffleError) -> Iterator[Any]:
    """An error in making an iterator would kill a persistent worker, and Lightning would hide it behind its own."""
    yield from ()
    raise error
