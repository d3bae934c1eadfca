"""PyTorch: a DataLoader that keeps a stream's place, and an IterableDataset for loaders that others build."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from riffle._adapters.extras import extra

with extra("riffle.torch", "torch"):
    import torch
    import torch.utils.data

from riffle._adapters.iterable import IterableDataset, raising
from riffle._adapters.misuse import refuse_caller
from riffle._adapters.workers import Extent, Transform, Workers, transformed
from riffle._batch.tensors import pinned
from riffle._stream.cursor import Place
from riffle._stream.stream import Stream, cursor_of, go_to
from riffle._wire.errors import RecipeError, RiffleError

__all__ = ["DataLoader", "IterableDataset"]

# The options that would change which samples come: their harmless values, and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "batch_size": ((None,), "The stream makes the batches: give it `batch_size`."),
    "drop_last": ((None, False), 'Give the stream `last="drop"`.'),
    "shuffle": ((None, False), "The recipe's `shuffle` sets the order."),
    "sampler": ((None,), "The recipe sets the order, and the stream divides it among ranks."),
    "batch_sampler": ((None,), "The recipe sets the order, and the stream makes the batches."),
    "collate_fn": ((None,), "Pass `transform`, which is given each whole batch."),
    "in_order": ((True,), "A checkpoint can only describe batches that came in order."),
}


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Yields `transform(batch)` for the batches of `stream`, the same for any number of workers.

    The stream moves on by each batch that is handed over, and by no other. A loop follows its `restore`, `seek` and
    `reweight` at once.
    """

    dataset: IterableDataset

    def __init__(
        self, stream: Stream, transform: Transform | None = None, num_workers: int = 0, **torch_options: Any
    ) -> None:
        for name, (harmless, instead) in _REFUSED.items():
            if torch_options.pop(name, harmless[0]) not in harmless:
                raise RecipeError(f"riffle.torch.DataLoader does not take `{name}`. {instead}")
        super().__init__(IterableDataset(stream, transform), batch_size=None, num_workers=num_workers, **torch_options)
        self._persistent: Workers | None = None
        self._extent = Extent()  # of the batch that was last handed over

    @property
    def stream(self) -> Stream:
        return self.dataset.stream

    def state_dict(self) -> dict[str, str]:
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state_dict)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        try:
            refuse_caller(sys._getframe(1), cursor_of(self.stream).request.evaluation)
        except RiffleError as error:
            return raising(error)
        return self._loop()

    def _loop(self) -> Iterator[Any]:
        """Reads nothing before the first batch is asked for, since frameworks make iterators that they never use."""
        return _Loop(self)


class _Loop(Iterator[Any]):
    """Runs to the end of the epoch.

    A batch whose transform raises is not counted, so a checkpoint or a new loop has it again. Calling `next` again
    skips it, as with PyTorch's loader.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._stream = loader, loader.stream
        self._batches = iter(loader.stream)  # this begins the loop, also if workers will do the reading
        self._epochs_ended = cursor_of(loader.stream).epochs_ended
        self._workers: Workers | None = None  # unless they are persistent, they end with this object
        self._failed: tuple[Place, Place] | None = None  # before and after the batch whose transform has just raised

    def __next__(self) -> Any:
        cursor = cursor_of(self._stream)
        if self._failed and cursor.place is self._failed[0]:
            go_to(self._stream, self._failed[1])
        self._failed, before = None, cursor.place
        if before.epochs_ended != self._epochs_ended:
            if self._workers is not None and not self._loader.persistent_workers:
                self._workers.stop()
            raise StopIteration
        return self._from_workers(before) if self._loader.num_workers else self._in_this_process(before)

    def _in_this_process(self, before: Place) -> Any:
        loader, batch = self._loader, next(self._batches)
        try:
            item = transformed(loader.dataset.transform, batch)
            item = pinned(item) if loader.pin_memory and torch.accelerator.is_available() else item
        except BaseException as error:
            self._failed = (before, cursor_of(self._stream).place) if isinstance(error, Exception) else None
            go_to(self._stream, before)
            raise
        loader._extent = Extent(batch._part.end, batch.valid)
        return item

    def _from_workers(self, before: Place) -> Any:
        loader = self._loader
        self._workers = self._workers or loader._persistent or Workers(loader, loader.dataset.transform)
        loader._persistent = self._workers if loader.persistent_workers else None
        result = self._workers.take(self._stream)
        if result.error is not None:
            self._failed = before, result.place
            raise pickle.loads(result.error)
        go_to(self._stream, result.place)
        loader._extent = result.extent
        return result.item
