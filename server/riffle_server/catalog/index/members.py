"""The members into which `partition` and `buckets` divide a source, and how many rows of each lie in each block.

A block is read once for all members, and its rows are sorted by member. So each has one run of every block.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle._wire.columns import as_array, numbers_of
from riffle_server.formats.limits import READ_BATCH_BYTES
from riffle_server.order.bucket_edges import Floats
from riffle_server.order.keys import Ints
from riffle_server.stages.partition import PartitionStage


class Longest(NamedTuple):
    length: float = 0.0
    shard: int = 0
    row: int = 0


class Entries(NamedTuple):
    """One entry for each block and each member that has rows in it: by block, and then by member."""

    blocks: Ints
    members: Ints
    rows: Ints

    @staticmethod
    def of(blocks: Ints, members: Ints, rows: Ints) -> Entries:
        """These may come in any order, and repeat."""
        pairs, which = np.unique(blocks << 32 | members, return_inverse=True)
        return Entries(pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(which, rows, len(pairs)).astype(np.int64))


@dataclass(frozen=True, eq=False)
class Members:
    """Member number v * len(edges) + b has the rows of value v that lie in bucket b. It may have none."""

    values: tuple[str, ...]  # or ranges. Without a partition there is one, which is empty
    edges: Floats  # the upper one of each bucket. The last is infinite
    entries: Entries
    samples: Ints  # for each entry: its rows, or the sequences into which they are packed
    tokens: Ints  # for each member, if they are counted
    real_tokens: Ints
    lengths: Floats  # for each member, the sum of those by which it is bucketed
    longest: Longest

    def __len__(self) -> int:
        return len(self.values) * len(self.edges)

    def total(self, of_entries: Ints) -> Ints:
        """The sum for each member."""
        return np.bincount(self.entries.members, of_entries, len(self)).astype(np.int64)

    @cached_property
    def block_counts(self) -> Ints:
        """For each member, how many blocks hold any of its samples."""
        return self.total(np.sign(self.samples))

    def in_block(self, block: int) -> slice:
        """Of the entries."""
        return slice(*self.entries.blocks.searchsorted([block, block + 1]).tolist())

    def runs(self, member: int) -> tuple[Ints, Ints, Ints]:
        """The blocks that hold any of its samples, how many each holds, and the place of the first there."""
        by_member, edges, places = self._by_member
        own = by_member[edges[member] : edges[member + 1]]
        own = own[self.samples[own] > 0]
        return self.entries.blocks[own], self.samples[own], places[own]

    def in_buckets(self, edges: Sequence[float]) -> Members:
        """With fewer buckets, which meet at `edges`."""
        uppers = np.array([*edges, np.inf])
        joined = (np.arange(len(self.values))[:, None] * len(uppers) + uppers.searchsorted(self.edges)).ravel()
        entries = Entries.of(self.entries.blocks, joined[self.entries.members], self.entries.rows)
        count = len(self.values) * len(uppers)
        tokens = np.bincount(joined, self.tokens, count).astype(np.int64)
        lengths = np.bincount(joined, self.lengths, count).astype(np.float64)
        return replace(
            self,
            edges=uppers,
            entries=entries,
            samples=entries.rows,
            tokens=tokens,
            real_tokens=tokens,
            lengths=lengths,
        )

    def of_rows(self, partition: PartitionStage | None, values: pa.Array | None, lengths: pa.Array | None) -> Ints:
        """The member of each row, from the columns that the stages make. It is negative for an unknown value."""
        members: Ints = np.zeros(1, np.int64) if lengths is None else self.edges.searchsorted(numbers_of(lengths))
        if partition:
            texts, which = partition.classify(values)
            numbers = np.array([self._numbers.get(text, -1) for text in texts], np.int64)
            members = members + numbers[which] * len(self.edges)
        return members

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {value: number for number, value in enumerate(self.values)}

    @cached_property
    def _by_member(self) -> tuple[Ints, Ints, Ints]:
        blocks, members, _ = self.entries
        before = np.cumsum(self.samples) - self.samples
        edges = np.append(0, np.cumsum(np.bincount(members, minlength=len(self))))
        return np.argsort(members, kind="stable"), edges, before - before[blocks.searchsorted(blocks)]


def taken(batches: Sequence[pa.RecordBatch], order: Ints) -> Iterator[pa.RecordBatch]:
    """The rows of all `batches` in this order, a few at a time, so that a huge block is never held twice."""
    starts = np.cumsum([0, *map(len, batches)])
    # Older pyarrows have no `nbytes` for the views that hold clips.
    columns = [column for batch in batches for column in batch.columns]
    size = sum(each.get_total_buffer_size() if pa.types.is_list_view(each.type) else each.nbytes for each in columns)
    for wanted in np.array_split(order, min(len(order), size // READ_BATCH_BYTES + 1)):
        if len(batches) == 1:
            yield batches[0].take(as_array(wanted))
            continue
        rising = np.sort(wanted)
        rows = np.split(rising, rising.searchsorted(starts[1:-1]))
        parts = [batch.take(as_array(own - start)) for batch, own, start in zip(batches, rows, starts, strict=False)]
        yield pa.concat_batches(parts).take(as_array(rising.searchsorted(wanted)))
