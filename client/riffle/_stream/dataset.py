"""The map-style view of one epoch. The server works out what an index means, so nothing here grows with the data."""

from __future__ import annotations

import logging
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, SupportsIndex, overload

import numpy as np

from riffle._batch.span import tables_of
from riffle._stream import arguments
from riffle._transport.connection import Connection, again
from riffle._transport.server import PRIVATE, Server, server_for
from riffle._wire.errors import RecipeError, RiffleError
from riffle._wire.recipe import RecipeArgument, recipe_reference
from riffle._wire.table import SpanTable
from riffle.v1 import riffle_pb2 as pb

log = logging.getLogger("riffle")

Sample = dict[str, Any]
_AT_ONCE = 1024  # indexes in one Fetch


class Dataset:
    """One epoch of a recipe: `dataset[i]` is the i-th sample that a stream gives in that epoch.

    A sample is a dict of what a batch's columns hold for it, with None for nulls. A slice or a list of indexes gives a
    list of samples. Threads may share a dataset, and it can be pickled or forked.
    """

    __module__ = "riffle"

    def __init__(
        self,
        recipe: RecipeArgument,
        *,
        server: Server | str | None = None,
        split: str = "train",
        seed: int | None = None,
        epoch: int = 0,
        evaluation: bool = False,
    ) -> None:
        server = server_for(server)
        request = arguments.basic_request(recipe_reference(recipe, server.address == PRIVATE), split, seed, evaluation)
        request.seek_epoch = arguments.whole_number("epoch", epoch)
        self._connect(server, has_answered=False)
        try:
            opened = self._connection.open(request, everywhere=False)
            if any(source.bucket for source in opened.checkpoint.phase.sources):
                raise RecipeError(
                    "a Dataset gives single samples, but the recipe has `buckets`, which makes batches. Take it out, "
                    "or use riffle.Stream."
                )
            if not opened.epoch_steps:
                raise RecipeError(
                    "a Dataset needs a length, but the recipe has `epoch: endless`. Give `epoch` a number of samples, "
                    "or use riffle.Stream."
                )
        except BaseException:
            self._finalizer()
            raise
        for warning in opened.warnings:
            log.warning("%s", warning)
        self._request = again(request, opened.checkpoint, opened)  # later calls get the same files, or an error
        self._length = opened.epoch_steps  # a step is one sample here

    def _connect(self, server: Server, has_answered: bool) -> None:
        self._connection = Connection(server, has_answered)
        self._finalizer = weakref.finalize(self, self._connection.close)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<riffle.Dataset of {self._length:,} samples, epoch {self._request.checkpoint.epoch}>"

    @overload
    def __getitem__(self, index: SupportsIndex) -> Sample: ...

    @overload
    def __getitem__(self, index: slice | Iterable[SupportsIndex]) -> list[Sample]: ...

    def __getitem__(self, index: Any) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return self.__getitems__(range(self._length)[index])
        if isinstance(index, Iterable) and not isinstance(index, str | bytes) and getattr(index, "ndim", 1) > 0:
            return self.__getitems__(index)
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Iterable[SupportsIndex]) -> list[Sample]:
        """Many samples for few round trips. PyTorch's DataLoader calls this with each batch's indexes."""
        plain = indexes.tolist() if hasattr(indexes, "tolist") else indexes
        return list(self._samples([self._checked(index) for index in plain]))

    def __iter__(self) -> Iterator[Sample]:
        return self._samples(range(self._length))

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Server, bytes, int]:
        return self._connection.server, self._request.SerializeToString(), self._length

    def __setstate__(self, state: tuple[Server, bytes, int]) -> None:
        server, request, self._length = state
        self._request = pb.Open.FromString(request)
        self._connect(server, has_answered=True)

    def _checked(self, index: Any) -> int:
        if isinstance(index, bool) or not isinstance(index, SupportsIndex):  # a mask would pass for 0s and 1s
            raise TypeError(f"a Dataset's index is a whole number, a slice or a list of numbers, not {index!r}")
        number = operator.index(index)
        if not -self._length <= number < self._length:
            raise IndexError(f"index {number:,} is out of range for {self._length:,} samples")
        return number % self._length

    def _samples(self, indexes: Sequence[int]) -> Iterator[Sample]:
        for first in range(0, len(indexes), _AT_ONCE):
            table = self._fetch(indexes[first : first + _AT_ONCE])
            if table.valid is not None and not table.valid.all():
                _warn_of_fillers()
            names = table.columns.names
            for values in zip(*(_values(table, name) for name in names), strict=True):
                yield dict(zip(names, values, strict=True))

    def _fetch(self, indexes: Sequence[int]) -> SpanTable:
        if not self._finalizer.alive:
            raise RiffleError("the dataset is closed.")
        with self._connection.lock:
            try:
                while True:
                    if not self._connection.calls:
                        self._connection.open(self._request, everywhere=False)
                    self._connection.send(fetch=pb.Fetch(indexes=indexes))
                    if parts := self._connection.receive():
                        return tables_of(parts)[0]
            except BaseException:  # or the next Fetch would get this one's answer
                self._connection.hang_up()
                raise


@cache
def _warn_of_fillers() -> None:
    log.warning(
        "A Dataset has given a filler of zeros in place of a banned row, and nothing marks it. To keep fillers out of "
        "the loss, read a Stream and use `batch.valid`."
    )


def _values(table: SpanTable, name: str) -> Iterable[Any]:
    """A sample's value must not depend on whether those that were fetched with it have nulls."""
    column = table.columns.convert(name, 0, len(table.rows))
    if not isinstance(column, np.ma.MaskedArray):
        return list(column)
    nulls = table.rows.column(name).is_null().to_pylist()
    return [
        None if null else value if np.ma.is_masked(value) else bare
        for null, value, bare in zip(nulls, column, column.data, strict=True)
    ]
