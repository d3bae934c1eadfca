"""`clips` makes each run of consecutive rows a sample, whose columns gain a leading axis.

As a filter, it keeps the rows at which clips begin, so a clip is counted, shuffled and named as that row is. The
filters after it choose among clips, and the other stages work on single rows. catalog/index/clips.py reads the rest
of each clip.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle._wire.columns import VALUES_PER_ROW, VARIES
from riffle_server.formats.base import Ambiguous
from riffle_server.order.keys import Ints
from riffle_server.order.runs import Runs
from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.stages.base import Context, Filter
from riffle_server.stages.fields import NestedField
from riffle_server.stages.partition import first_missing, how_to_drop_missing, name_before_renaming
from riffle_server.stages.rows import Mask, Rows
from riffle_server.stages.splits import SplitsStage

MAX_LENGTH = 1 << 20
_CLIPS = "a mapping such as {length: 16, stride: 1, within: episode}"


@dataclass(frozen=True, slots=True)
class Clips:
    length: int
    stride: int = 1  # from the first row of one clip to that of the next
    within: str = ""

    def holding(self, rows: Runs) -> Runs:
        """The IDs at which a clip that holds any of these rows may begin."""
        return Runs.of(rows.starts - (self.length - 1), rows.lengths + self.length - 1)


class _ShardRuns(NamedTuple):
    """A run ends at a gap, and where `within` changes. Only those that can hold a clip are listed."""

    starts: list[int]
    lengths: list[int]
    short_rows: int  # in the others
    longest: int


class ClipsStage(Filter[Clips]):
    key = "clips"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Clips | None:
        if node.is_off:
            return None
        fields = node.fields(("length", "stride", "within"), _CLIPS, required=("length",))
        return Clips(
            fields["length"].integer(1, MAX_LENGTH),
            stride.integer(1) if (stride := fields.given("stride")) else 1,
            within.text("the name of a column") if (within := fields.given("within")) else "",
        )

    def prepare(self, context: Context) -> None:
        self._check_other_keys()
        length, within = self.options.length, self._find_within(context)
        arguments = repeat(length), repeat(within)
        found = [_ShardRuns(*each) for each in context.survey.summaries(_find_runs, self.reads, *arguments)]
        # For each shard and run: its first row, and from how many of its rows a whole clip fits.
        self._starts = [np.array(each.starts, np.int64) for each in found]
        self._counts = [np.array(each.lengths, np.int64) - length + 1 for each in found]
        short, longest = sum(each.short_rows for each in found), max(each.longest for each in found)
        ends = "a shard's end, a row that is left out" + (f", or a change in {self.options.within!r}" if within else "")
        if 0 < longest < length:
            raise self.error(
                f"there is no clip of {length:,} rows, since the longest run has {longest:,}. A run stops at {ends}. "
                "Lower the `length` of `clips`."
            )
        if short:
            self.warn(
                f"{short:,} of its rows are in no clip, since their runs are shorter than {length:,}. A run stops at "
                f"{ends}. A lower `length` of `clips` would keep them."
            )

    def _check_other_keys(self) -> None:
        for key in {"pack", "buckets"} & self.source.stages.keys():
            raise self.error(f"`clips` gives samples of one length, so `{key}` has nothing to do. Keep one of them.")
        splits, within = SplitsStage.of(self.source), self.options.within
        if splits and len(splits.shares) > 1 and splits.by != "column" and (within or splits.by != "range"):
            fix = f"`split_by: {{column: {within or 'episode'}}}`" + ("" if within else ", or `split_by: range`")
            raise self.error(f"`splits` would deal the rows of one episode to several splits. With `clips`, set {fix}.")

    def _find_within(self, context: Context) -> NestedField | None:
        if not self.options.within:
            return None
        column = self.find_column(name_before_renaming(self.options.within, self.source), context)
        if pa.types.is_nested(column.type):
            raise self.error(
                f"`clips` needs a number or text in each row of column {self.options.within!r}, but it holds "
                f"{column.type}. Name another column as `within`."
            )
        within = self.nested.get(column.name) or NestedField(column.name, (), "", column.type)
        self.reads = (within.column,)  # so that the scan meets and reports any damage that the survey met
        return within

    def keep(self, rows: Rows) -> Mask:
        starts, counts = self._starts[rows.shard.number], self._counts[rows.shard.number]
        if not len(starts):
            return np.zeros(len(rows.numbers), bool)
        runs = np.maximum(starts.searchsorted(rows.numbers, "right") - 1, 0)
        steps = rows.numbers - starts[runs]
        return np.asarray((steps >= 0) & (steps < counts[runs]) & (steps % self.options.stride == 0))

    def field(self, of_row: pa.Field) -> pa.Field:
        """A column as clips have it."""
        mark = (of_row.metadata or {}).get(VALUES_PER_ROW)
        mark = mark if mark in (None, VARIES) else b"%d" % (int(mark) * self.options.length)
        return pa.field(
            of_row.name, pa.list_(of_row.type, self.options.length), metadata=mark and {VALUES_PER_ROW: mark}
        )


def _find_runs(batches: Iterator[Rows], length: int, within: NestedField | None) -> _ShardRuns:
    starts: list[int] = []
    lengths: list[int] = []
    short_rows = longest = 0
    for firsts, counts in _runs_in(batches, within):
        is_long = counts >= length
        starts += firsts[is_long].tolist()
        lengths += counts[is_long].tolist()
        short_rows, longest = short_rows + int(counts[~is_long].sum()), int(counts.max(initial=longest))
    return _ShardRuns(starts, lengths, short_rows, longest)


def _runs_in(batches: Iterator[Rows], within: NestedField | None) -> Iterator[tuple[Ints, Ints]]:
    """The first rows and the lengths of the runs that end in each batch."""
    import pyarrow.compute as pc

    start, last, last_value = -1, -2, None  # an empty run, which no row continues
    for rows in batches:
        before = np.append(last, rows.numbers[:-1])
        begins = rows.numbers != before + 1
        if within:
            values = _episodes(rows, within)
            begins[0] |= values[0] != last_value
            begins[1:] |= np.asarray(pc.not_equal(values[1:], values[:-1]), bool)
            last_value = values[-1]
        starts = np.append(start, rows.numbers[begins])
        yield starts[:-1], before[begins] + 1 - starts[:-1]
        start, last = starts[-1], rows.numbers[-1]
    yield np.array([start]), np.array([last + 1 - start])


def _episodes(rows: Rows, within: NestedField) -> pa.Array:
    values = within.read(rows)
    if (row := first_missing(values, rows)) is not None:
        name = ".".join(filter(None, (within.column, *within.in_structs, within.in_json)))
        raise Ambiguous(
            f"row {row:,} has a null or NaN in column {name!r}, so `clips` cannot tell where it belongs. "
            f"{how_to_drop_missing(name, values)}"
        )
    return values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
