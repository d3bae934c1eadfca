"""What passes from stage to stage: some rows of one shard."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle_server.order.keys import Ints
from riffle_server.storage.file_list import FileListInfo
from riffle_server.storage.secrets import redact_path

TOKENS = "input_ids"
Mask = npt.NDArray[np.bool_]

# A row's ID names it within its source: the number of its shard, and below that its number in the shard.
_ROW_NUMBER_BITS = 39
MOST_ROWS = (1 << _ROW_NUMBER_BITS) - 1
ROW_ID = "riffle.row_id"  # a column of blocks that clients never get. A row that is withheld has ~ID there


def row_ids(shards: Ints | int, numbers: Ints) -> Ints:
    return (shards << _ROW_NUMBER_BITS) + numbers


def shards_and_rows(ids: Ints) -> tuple[Ints, Ints]:
    return ids >> _ROW_NUMBER_BITS, ids & MOST_ROWS


class SourceShards(NamedTuple):
    """All shards of a source. Those that the stream reads come first, by their numbers, and only they have `rows`."""

    key: str
    name: str
    names: Sequence[str]
    paths: Sequence[str]
    rows: Sequence[int]
    file_lists: Mapping[int, FileListInfo]  # the shards that are made of loose files
    by_byte: frozenset[int] = frozenset()  # shards whose rows are numbered by their first bytes, as a lazy scan has it
    rows_at: Callable[[int, Ints], Ints] | None = None  # of other shards: the rows that start at these bytes, or -1

    def place(self, shard: int, row: int) -> str:
        """For messages."""
        return f"{'the row at byte' if shard in self.by_byte else 'row'} {row:,} of {redact_path(self.paths[shard])}"


_SLICE_BYTES = 2 << 20


class ShardInfo(NamedTuple):
    """What stages know of a shard."""

    name: str  # within its source
    number: int  # among the source's shards
    rows: int
    rows_before: int  # in the source's earlier shards
    folders: Mapping[str, int | str | None]  # the columns that only its hive folders give


class Rows(NamedTuple):
    shard: ShardInfo
    numbers: Ints  # of the rows in the shard, rising
    columns: Mapping[str, pa.Array]

    def slices(self) -> Iterator[Rows]:
        """For work that is slow, or takes many times the memory of its input."""
        size = sum(each.nbytes for each in self.columns.values())
        count = max(1, len(self.numbers) * _SLICE_BYTES // max(size, 1))
        for first in range(0, len(self.numbers), count):
            columns = {name: each.slice(first, count) for name, each in self.columns.items()}
            yield Rows(self.shard, self.numbers[first : first + count], columns)

    def filter(self, kept: Mask) -> Rows:
        if kept.all():
            return self  # without a copy, so that mapped files stay mapped
        mask = pa.array(kept)
        return Rows(self.shard, self.numbers[kept], {name: each.filter(mask) for name, each in self.columns.items()})
