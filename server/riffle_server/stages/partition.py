"""`partition` makes a source a group, whose members are its rows of one value of a column, or of one range of it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pyarrow as pa

from riffle_server.order.keys import Ints
from riffle_server.recipe.node import Node, normal_name, parse_number
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.base import BlockStage, Context
from riffle_server.stages.columns import ColumnsStage
from riffle_server.stages.rows import Rows

VALUE = "riffle.value"  # the column that it makes. No batch has it
MAX_MEMBERS = 4096  # of one source. A checkpoint lists each
_MAX_NAME = 200  # characters
_PARTITION = "a mapping such as {by: lang} or {by: score, edges: [2, 4]}"


@dataclass(frozen=True, slots=True)
class Partition:
    by: str
    edges: tuple[float, ...] = ()  # a value at an edge lies in the range that begins there
    weights: tuple[tuple[str, Fraction], ...] = ()  # by value or range


class PartitionStage(BlockStage[Partition]):
    key = "partition"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Partition | None:
        if node.is_off:
            return None
        fields = node.fields(("by", "edges", "weights"), _PARTITION, required=("by",))
        edges = parse_edges(listed) if (listed := fields.given("edges")) else ()
        weights = _weights(given, edges) if (given := fields.given("weights")) else ()
        return Partition(fields["by"].text("the name of a column"), edges, weights)

    @classmethod
    def settings(cls, options: Partition, source: Source) -> object:
        return options.by, options.edges

    def digest(self, names: Sequence[str]) -> object:
        return self.options.by

    def prepare(self, context: Context) -> None:
        column = self.find_column(name_before_renaming(self.options.by, self.source), context)
        kind, held = column.type, f"column {self.options.by!r} holds {column.type}"
        self._is_number = is_number(kind)
        if self.options.edges and not self._is_number:
            raise self.error(f"`partition` needs numbers for `edges`, but {held}. Remove them, or name another column.")
        if pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
            raise self.error(f"`partition` needs a number or text in each row, but {held}. Name another column.")
        self.made_from[VALUE] = (column.name,)
        self._met: set[str] = set()

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        column = rows.columns[self.made_from[VALUE][0]]
        if (row := first_missing(column, rows)) is not None:
            raise self.error(
                f"row {row:,} of {rows.shard.name} has a null or NaN in column {self.options.by!r}, so it is in no "
                f"member of the `partition`. {how_to_drop_missing(self.options.by, column)}"
            )
        if not self.options.edges:  # checked as rows go by, so that no long scan comes before a refusal
            self._met.update(_texts(column.unique()))
            self.check_values(self._met.copy())
        return {VALUE: column}

    def classify(self, column: pa.Array) -> tuple[list[str], Ints]:
        """Some values or ranges as text, and which of them each row has."""
        if not self.options.edges:
            encoded = column.dictionary_encode()
            return _texts(encoded.dictionary), encoded.indices.to_numpy().astype(np.int64)
        numbers = column.to_numpy() if pa.types.is_floating(column.type) else as_floats(column)
        edges = np.array(self.options.edges).astype(numbers.dtype)  # a stored float32 of 0.7 is not below 0.7
        return range_names(self.options.edges), edges.searchsorted(numbers, side="right")

    def in_order(self, values: Collection[str]) -> list[str]:
        """All members, given the values that the rows have."""
        if self.options.edges:
            return range_names(self.options.edges)
        self.check_values(values)
        return sorted(values, key=(lambda value: (float(value), value)) if self._is_number else None)

    def check_values(self, values: Collection[str]) -> None:
        if len(values) > MAX_MEMBERS:
            fix = "Group the numbers with `edges`" if self._is_number else "Keep some of them with `where`"
            raise self.error(
                f"column {self.options.by!r} has over {MAX_MEMBERS:,} values, the most that a `partition` may have. "
                f"{fix}, or name another column."
            )
        if max(map(len, values), default=0) > _MAX_NAME:
            raise self.error(
                f"column {self.options.by!r} has a value of over {_MAX_NAME} characters, too long to name a member of "
                "the `partition`. Name another column."
            )


def member_names(values: Sequence[str]) -> list[str]:
    """As a recipe can spell them. Values that differ only in outer spaces or in how accents are composed get quotes."""
    names = [normal_name(value) for value in values]
    uses = Counter(names)
    pairs = zip(values, names, strict=True)
    return [name if name and (uses[name] == 1 or name == value) else json.dumps(value) for value, name in pairs]


def range_names(edges: Sequence[float]) -> list[str]:
    return [f"{low}..{high}" for low, high in pairwise(["", *(number_text(edge) for edge in edges), ""])]


def number_text(number: float | np.floating) -> str:
    return np.format_float_positional(number + 0, trim="-")  # the sum turns -0 into 0


def parse_edges(node: Node) -> tuple[float, ...]:
    edges: list[float] = []
    members = node.one_or_more("a rising list of numbers, such as [2, 4]")
    if len(members) >= MAX_MEMBERS:
        raise node.error(f"there are {len(members):,} edges. Give fewer than {MAX_MEMBERS:,}.")
    for member in members:
        if (number := parse_number(member.item.text)) is None or abs(number) > 10**30:
            raise member.expected("a number between -1e30 and 1e30")
        if edges and float(number) <= edges[-1]:
            raise member.error(f"it does not come after {number_text(edges[-1])}. Put the edges in rising order.")
        edges.append(float(number))
    return tuple(edges)


def name_before_renaming(name: str, source: Source) -> str:
    """The recipe may call a column by the new name that `columns` gives it."""
    return dict(ColumnsStage.of(source) or ()).get(name, name)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def as_floats(column: pa.Array) -> np.ndarray:
    floats: np.ndarray = column.cast(pa.float64(), safe=False).to_numpy()
    return floats


def first_missing(column: pa.Array, rows: Rows) -> int | None:
    """The number of the first row with a null or NaN."""
    if not (column.null_count or pa.types.is_floating(column.type)):
        return None
    missing = rows.numbers[column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)]
    return int(missing[0]) if len(missing) else None


def how_to_drop_missing(name: str, column: pa.Array) -> str:
    condition = '">=", -1.0e+300' if pa.types.is_floating(column.type) else '"!=", null'
    return f"Fill it in, or leave such rows out with `where: [[{json.dumps(name, ensure_ascii=False)}, {condition}]]`."


def _texts(values: pa.Array) -> list[str]:
    if pa.types.is_floating(values.type):
        return [number_text(value) for value in values.to_numpy()]
    texts: list[str] = values.cast(pa.large_string()).to_pylist()
    return texts


def _weights(node: Node, edges: tuple[float, ...]) -> tuple[tuple[str, Fraction], ...]:
    if edges:
        names = range_names(edges)
        members = node.members(f"a list of {len(names)} weights, one for each range")
        if len(members) != len(names):
            raise node.error(
                f"there are {len(members)} weights for {len(names)} ranges ({', '.join(names[:20])}). Give each one."
            )
    else:
        entries = node.entries("weights by value, such as {en: 3, de: 1}")
        names, members = [normal_name(name) for name in entries], list(entries.values())
        if len(set(names)) < len(names):
            raise node.error("a value is given twice, in two spellings. Keep one.")
    weights = [member.number() for member in members]
    if not any(weights):
        raise node.error("all weights are 0. Give at least one member a weight above 0.")
    return tuple(zip(names, weights, strict=True))
