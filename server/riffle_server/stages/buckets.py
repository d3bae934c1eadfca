"""`buckets` divides every source by length, so that each step holds samples of about one length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa

from riffle import RecipeError
from riffle._wire.columns import as_array
from riffle_server.order.bucket_edges import Floats, rounded_up
from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.base import BlockStage, Context
from riffle_server.stages.partition import (
    as_floats,
    first_missing,
    how_to_drop_missing,
    is_number,
    name_before_renaming,
    number_text,
    parse_edges,
)
from riffle_server.stages.rows import Rows
from riffle_server.stages.tokens.packer import list_lengths

LENGTH = "riffle.length"  # the column that it makes. No batch has it
MAX_BUCKETS = 256
_PAIR = ("chosen_input_ids", "rejected_input_ids")
_BUCKETS = "a mapping such as {by: duration, budget: 80}"


@dataclass(frozen=True, slots=True)
class Buckets:
    by: str | tuple[str, ...]  # of several columns, the longest counts
    budget: Fraction  # for one rank's batch
    edges: tuple[float, ...] = ()  # a length at an edge lies in the bucket that ends there
    count: int | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else self.by


class BucketsStage(BlockStage[Buckets]):
    key = "buckets"
    level = "recipe"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Buckets | None:
        if node.is_off:
            return None
        fields = node.fields(("by", "budget", "edges", "count"), _BUCKETS, required=("by", "budget"))
        names = sorted({each.text("the name of a column") for each in fields["by"].one_or_more("names of columns")})
        by, budget = names[0] if len(names) == 1 else tuple(names), fields["budget"].number(positive=True)
        key, given = fields.one_of("edges", "count") or ("", node)
        if key != "edges":
            return Buckets(by, budget, count=given.integer(1, MAX_BUCKETS) if key else None)
        edges = parse_edges(given)
        if len(edges) >= MAX_BUCKETS:
            raise given.error(f"there are {len(edges):,} edges. Give fewer than {MAX_BUCKETS}.")
        if edges[0] <= 0 or edges[-1] > float(budget):
            raise given.error(f"each edge must be above 0, and at most the budget of {number_text(float(budget))}.")
        return Buckets(by, budget, edges)

    @classmethod
    def settings(cls, options: Buckets, source: Source) -> object:
        """The budget may change, as a batch size may."""
        return options.by, options.edges, options.count

    def digest(self, names: Sequence[str]) -> object:
        return self.options.by

    def prepare(self, context: Context) -> None:
        if "pack" in self.source.stages:
            raise RecipeError(
                f"{self.source.place}: `pack` makes all samples equally long, so `buckets` has nothing to do. Keep one."
            )
        columns = [self.find_column(name_before_renaming(name, self.source), context) for name in self.options.columns]
        for name, column in zip(self.options.columns, columns, strict=True):
            if not (_is_list(column.type) or is_number(column.type)):
                raise self.error(
                    f"`buckets` needs a number or a list in each row, but column {name!r} holds {column.type}. "
                    "Name another column. For text, add `tokenize` and name input_ids."
                )
        self.has_lists = any(_is_list(column.type) for column in columns)
        self.made_from[LENGTH] = tuple(column.name for column in columns)
        named = set(self.made_from[LENGTH])
        if len(named & set(_PAIR)) == 1 and set(_PAIR) <= set(context.schema.names):
            self.warn(
                "`buckets` goes by one side of each pair, so the other may take a batch over the budget. "
                f"Write `by: [{', '.join(_PAIR)}]`."
            )

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        columns = zip(self.options.columns, self.made_from[LENGTH], strict=True)
        lengths = [self._lengths(name, rows.columns[stored], rows) for name, stored in columns]
        return {LENGTH: as_array(np.maximum.reduce(lengths))}

    def _lengths(self, name: str, column: pa.Array, rows: Rows) -> Floats:
        if (row := first_missing(column, rows)) is not None:
            raise self.error(
                f"row {row:,} of {rows.shard.name} has a null or NaN in column {name!r}, so it is in no bucket. "
                f"{how_to_drop_missing(name, column)}"
            )
        lengths = list_lengths(column).astype(np.float64) if _is_list(column.type) else as_floats(column)
        if lengths.min() < 0:
            raise self.error(
                f"row {rows.numbers[lengths.argmin()]:,} of {rows.shard.name} has {number_text(lengths.min())} in "
                f'column {name!r}, which is no length. Mend it, or add `where: [[{name}, ">=", 0]]`.'
            )
        return lengths

    def upper_edges(self, lengths: Floats) -> Floats:
        """That of each length's bucket or, while the edges are yet to be chosen, the first that may be chosen."""
        if not self.options.edges:
            return rounded_up(lengths)
        edges = np.array([*self.options.edges, np.inf])
        return edges[edges.searchsorted(lengths)]


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_type")
