"""A batch: columns by name, and where each sample came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle._batch.padding import pad
from riffle._batch.span import Step
from riffle._wire.checkpoint import at_step, encode
from riffle._wire.columns import as_array, numbers_of
from riffle._wire.errors import RiffleError
from riffle._wire.packed import PackedColumns
from riffle._wire.python_values import python_rows
from riffle._wire.table import SpanTable
from riffle.v1.checkpoint_pb2 import Checkpoint


class Provenance(NamedTuple):
    """What all batches of a stream need to describe their samples."""

    source_names: tuple[str, ...]
    seed_key: int


class _NotRebuilt(RiffleError, TypeError):
    """A TypeError too, on which PyTorch makes a dict instead."""


class Batch(Mapping[str, Any]):
    """One rank's part of one step. Columns are converted when first asked for, and then kept.

    Numbers and arrays of one shape come as a NumPy array, masked if there are nulls. All else comes as a list.
    """

    __module__ = "riffle"
    __slots__ = ("_after", "_converted", "_part", "_provenance", "epoch", "step")

    def __init__(
        self,
        part: Step,
        step: int = 0,
        epoch: int = 0,
        after: tuple[Checkpoint, int, int] | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        if after is None or provenance is None:
            raise _NotRebuilt(
                "only a stream makes a riffle.Batch, so a framework cannot rebuild one to move it to a device. "
                "Give the framework `batch.torch()` or `dict(batch)`, as the result of `transform`. "
                "In place of a bare stream, Lightning needs riffle.lightning.DataModule."
            )
        self._part, self._after, self._provenance = part, after, provenance
        self.step, self.epoch = step, epoch
        self._converted: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._converted:
            table, start, stop = self._part[:3]
            self._check_has(name)
            self._converted[name] = table.columns.convert(name, start, stop)
        return self._converted[name]

    def __contains__(self, name: object) -> bool:
        return name in self._part.table.columns.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._part.table.columns.names)

    def __len__(self) -> int:
        """The number of columns, as for any mapping."""
        return len(self._part.table.columns.names)

    def __repr__(self) -> str:
        return f"<riffle.Batch of step {self.step}: {self._part.stop - self._part.start} samples of {', '.join(self)}>"

    @property
    def arrow(self) -> pa.RecordBatch:
        return self._part.table.columns.arrow(self._part.start, self._part.stop)

    @property
    def checkpoint(self) -> str:
        """Resumes after this batch. It is the same on every rank."""
        return encode(at_step(*self._after))

    @property
    def source(self) -> list[str]:
        """The name of each sample's source."""
        table, start, stop = self._part[:3]
        return list(map(self._provenance.source_names.__getitem__, table.sources[start:stop].tolist()))

    @property
    def position(self) -> np.ndarray:
        """Each sample's position in the one global order. A filler has that of the sample that it stands for."""
        part, offsets = self._part, self._offsets()
        return np.where(offsets < part.samples, part.position + offsets, part.end - 1)

    @property
    def valid(self) -> np.ndarray:
        """False for fillers."""
        table, start, stop = self._part[:3]
        valid = self._offsets() < self._part.samples
        return valid if table.valid is None else valid & table.valid[start:stop]

    @property
    def shard(self) -> list[str]:
        """The name of each sample's shard within its source."""
        shards = self._origin("shard")
        names: list[str] = shards.dictionary.take(shards.indices).to_pylist()
        return names

    @property
    def row_number(self) -> np.ndarray:
        """Each sample's row in its shard, counted from 0 whatever filters leave out."""
        return numbers_of(self._origin("row")).astype(np.int64)

    @property
    def seed(self) -> np.ndarray:
        """For each sample, 63 random bits that depend only on the stream's seed and the position."""
        x = (self.position.view(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(
            self._provenance.seed_key
        )
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        seeds: np.ndarray = ((x ^ (x >> np.uint64(31))) >> np.uint64(1)).view(np.int64)
        return seeds

    def rows(self) -> list[dict[str, Any]]:
        """A dict of plain Python values for each sample."""
        return python_rows(self.arrow)

    def padded(self, name: str, fill: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """A column as one array, with each row padded to the longest, and a mask that is False at the padding."""
        self._check_has(name)
        if isinstance(self._part.table.columns, PackedColumns):
            raise RiffleError('packed sequences are padded already. Their mask is batch["segment_ids"] != 0.')
        return pad(name, self.arrow.column(name), fill)

    def torch(self, device: Any = None) -> dict[str, Any]:
        """The columns, with tensors on `device` in place of arrays."""
        return _tensor_maker()(self, device)

    def _check_has(self, name: str) -> None:
        if name not in self:
            raise KeyError(f"the batch has no column {name!r}. It has: {', '.join(self)}")

    def _offsets(self) -> np.ndarray:
        part = self._part
        return np.array(part.kept, np.int64) if part.kept else np.arange(part.stop - part.start, dtype=np.int64)

    def _origin(self, kind: str) -> pa.Array:
        table, start, stop = self._part[:3]
        if kind in table.about:
            return table.about[kind][start:stop]
        if isinstance(table.columns, PackedColumns):
            raise RiffleError("a packed sequence comes from many rows. `riffle explain --positions` lists them.")
        raise RiffleError("this server does not say where samples come from. Upgrade it.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Takes only this batch's rows, and what has been written to its columns."""
        table, start, stop, *counts = self._part
        after = at_step(*self._after).SerializeToString()
        return _unpickle, (
            table.part(start, stop),
            counts,
            self.step,
            self.epoch,
            after,
            self._provenance,
            self._converted,
        )


def blank_rows(batch: Batch) -> np.ndarray:
    """Which fillers hold nothing, as for a banned row. The others are copies of a sample."""
    table, start, stop = batch._part[:3]
    return np.zeros(stop - start, bool) if table.valid is None else ~table.valid[start:stop]


def only_rows(batch: Batch, kept: np.ndarray) -> Batch:
    """The batch without the rows that the mask leaves out. It must keep one."""
    if kept.all():
        return batch
    part, indexes = batch._part, batch._part.start + np.flatnonzero(kept)
    table = SpanTable(part.table.rows.take(as_array(indexes)), part.table.sources[indexes])
    smaller = part._replace(table=table, start=0, stop=len(indexes), kept=tuple(batch._offsets()[kept].tolist()))
    return Batch(smaller, batch.step, batch.epoch, batch._after, batch._provenance)


@cache
def _tensor_maker() -> Callable[[Batch, Any], dict[str, Any]]:
    try:
        from riffle._batch.tensors import as_tensors
    except ImportError:
        raise RiffleError('Batch.torch() needs PyTorch: pip install "riffle-data[torch]"') from None
    return as_tensors


def _unpickle(
    rows: tuple[bytes, np.ndarray],
    counts: list[Any],
    step: int,
    epoch: int,
    after: bytes,
    provenance: Provenance,
    converted: dict[str, Any],
) -> Batch:
    table, checkpoint = SpanTable.from_part(*rows), Checkpoint.FromString(after)
    batch = Batch(
        Step(table, 0, len(table.rows), *counts),
        step,
        epoch,
        (checkpoint, checkpoint.step, checkpoint.position),
        provenance,
    )
    batch._converted = converted
    return batch
