"""PyTorch: a DataLoader that keeps a stream's place, and an IterableDataset for loaders that others build."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from riffle._adapters.extras import extra

with extra("riffle.torch", "torch"):
    import torch
    import torch.utils.data

from riffle._adapters.iterable import IterableDataset, raising
from riffle._adapters.misuse import refuse_caller
from riffle._adapters.workers import Extent, Transform, Workers
from riffle._batch.tensors import pinned
from riffle._stream.stream import Stream, begin_loop, cursor_of, go_to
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
        if not self.num_workers:
            return self._in_this_process(iter(self.stream))
        begin_loop(self.stream)
        return self._from_workers(cursor_of(self.stream).epochs_ended)

    def _in_this_process(self, batches: Iterator[Any]) -> Iterator[Any]:
        stream, transform = self.stream, self.dataset.transform
        pins = self.pin_memory and torch.accelerator.is_available()
        while True:
            before = cursor_of(stream).place
            if (batch := next(batches, None)) is None:
                return
            try:
                item = batch if transform is None else transform(batch)
                item = pinned(item) if pins else item
            except BaseException:
                go_to(stream, before)  # the loop never received this batch
                raise
            self._extent = Extent.of(batch)
            yield item

    def _from_workers(self, epochs_ended: int) -> Iterator[Any]:
        stream, workers = self.stream, self._persistent or Workers(self, self.dataset.transform)
        self._persistent = workers if self.persistent_workers else None
        try:
            while cursor_of(stream).epochs_ended == epochs_ended:
                item, self._extent = workers.take(stream)
                yield item
        except GeneratorExit:
            raise
        except BaseException:
            self._persistent = None  # a worker may be dead, or in the middle of a batch
            raise
        finally:
            if workers is not self._persistent:
                workers.stop()
