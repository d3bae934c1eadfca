"""`filter` and `map` run plug-ins before the shuffle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle._wire.columns import as_array
from riffle_server.formats.base import Ambiguous
from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.stages.base import BlockStage, Context, Filter
from riffle_server.stages.plugins.calls import call_apply, call_keep, made_by, reads_of, with_columns
from riffle_server.stages.plugins.choices import Choices, parse_choices
from riffle_server.stages.rows import Mask, Rows
from riffle_server.workers.pool import POOL


class FilterStage(Filter[Choices]):
    key = "filter"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Choices | None:
        return parse_choices(node, "filter")

    def prepare(self, context: Context) -> None:
        names = (name for choice in self.options for name in reads_of(choice))
        self.reads = tuple({self.find_column(name, context).name: None for name in names})

    def keep(self, rows: Rows) -> Mask:
        # Copied, since the pickle of a slice would hold all that it was cut from.
        read = rows._replace(columns={name: pa.concat_arrays([rows.columns[name]]) for name in self.reads})
        return np.concatenate([np.empty(0, bool), *POOL.stream(_keep, (self.options, read), shard=rows.shard.name)])


class MapStage(BlockStage[Choices]):
    key = "map"
    level = "any"
    needs_worker = True

    @staticmethod
    def parse(node: Node, scope: Scope) -> Choices | None:
        return parse_choices(node, "map")

    def prepare(self, context: Context) -> None:
        read: dict[str, pa.Field] = {}
        made: dict[str, pa.Field] = {}
        for choice in self.options:
            read |= {name: self.find_column(name, context) for name in reads_of(choice) if name not in made}
            made |= {field.name: field for field in made_by(choice, pa.schema((read | made).values()))}
        for field in made.values():
            self.add_column(field, list(read))

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        batch = _as_batch(rows)
        try:
            for choice in self.options:
                batch = with_columns(batch, call_apply(choice, batch))
        except DataError as error:
            raise _in_rows(rows, error) from error
        return {name: batch[name] for name in names}


def _keep(choices: Choices, rows: Rows) -> Iterator[Mask]:
    """Each filter sees only the rows that those before it keep."""
    for part in rows.slices():
        batch, kept = _as_batch(part), np.ones(len(part.numbers), bool)
        try:
            for choice in choices:
                if len(batch):
                    kept[np.flatnonzero(kept)] = own = call_keep(choice, batch)
                    batch = batch.filter(as_array(own))
        except DataError as error:
            raise _in_rows(part, error) from error
        yield kept


def _as_batch(rows: Rows) -> pa.RecordBatch:
    """It has its length even without columns."""
    return pa.record_batch({"": pa.nulls(len(rows.numbers)), **rows.columns})


def _in_rows(rows: Rows, error: DataError) -> DataError:
    """The file is sound, so `on_error: skip` must not leave it out."""
    return Ambiguous(f"among rows {rows.numbers[0]:,} to {rows.numbers[-1]:,}, {error}")
