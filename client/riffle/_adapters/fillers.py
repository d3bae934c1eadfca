"""Keeps fillers out of a framework's loss.

They are taken out of a batch before its transform sees it, so whatever that returns holds none. A batch with nothing
else cannot be skipped, since the other ranks wait for this one. The model gets real samples in its place, a stand-in,
and the adapter throws their gradients away.
"""

from __future__ import annotations

from typing import Any

from riffle._adapters.workers import Transform
from riffle._batch.batch import Batch, blank_rows, only_rows
from riffle._stream.stream import Stream, cursor_of
from riffle._wire.errors import RecipeError


class _OnlyBlanks:
    """What a loader gives in place of such a batch. A class stays itself when a worker pickles it."""


class WithoutFillers:
    """With `keeps_copies`, the fillers that bring the last step of an epoch to its size stay."""

    def __init__(self, transform: Transform | None, keeps_copies: bool) -> None:
        self._transform, self._keeps_copies = transform, keeps_copies
        self._stand_in: Batch | None = None
        self.has_stood_in = False  # for the last item

    def __call__(self, batch: Batch) -> Any:
        filled, valid = ~blank_rows(batch), batch.valid
        if not filled.any():
            return _OnlyBlanks
        batch = only_rows(batch, filled if self._keeps_copies or not valid.any() else valid)
        return batch if self._transform is None else self._transform(batch)

    def or_stand_in(self, item: Any, stream: Stream) -> Any:
        """For the loop's process. `item` is what the loader gave."""
        self.has_stood_in = item is _OnlyBlanks
        if self.has_stood_in:
            self._stand_in = self._stand_in or _find_samples(stream)
            return self(self._stand_in)
        return item


def _find_samples(stream: Stream) -> Batch:
    is_evaluation = cursor_of(stream).request.evaluation
    ahead = (stream.step + number**3 // 100 + number for number in range(200))  # the next few, then ever further
    for step in range(len(stream)) if is_evaluation else ahead:
        if not blank_rows(batch := stream.batch_at(step)).all():
            return batch
    raise RecipeError("this rank gets only fillers, so there is nothing to give the model. Check the recipe's `ban`.")
